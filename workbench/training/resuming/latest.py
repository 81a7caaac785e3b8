"""What a run's folder holds, and which of its checkpoints to resume from.

There is no index to fall out of date. Each file says which run it is from and which save it was, so one rename commits
a save together with all that the folder knows.
"""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.base.errors import WorkbenchError, quoted
from workbench.base.files import PathLike, as_path, finish_commit
from workbench.checkpoints.datafile import DataFile, reading
from workbench.checkpoints.formats.archive import list_members
from workbench.checkpoints.formats.paths import looks_like_checkpoint, usual_choice
from workbench.checkpoints.layer_matching import natural
from workbench.checkpoints.reader import CheckpointReader, read_checkpoint
from workbench.checkpoints.stored import StoredTensor
from workbench.tensors.ranks import from_all_ranks, rank, world_size
from workbench.training.resuming import runs

BEST, DAMAGED = "best.pth", ".damaged"
_RUN_FILE = re.compile(r"checkpoint(?=-)(-epoch\d+)?(-step\d+)?\.pth")


def file_name(progress: runs.Progress) -> str:
    counts = "".join(f"-{kind}{count:04}" for kind, count in progress._asdict().items() if count is not None)
    return f"checkpoint{counts}.pth"


@dataclass(frozen=True)
class SavedCheckpoint:
    """`run` is None in another program's file. `serial` counts a `CheckpointFolder`'s saves, and is 0 if unrecorded."""

    path: Path
    progress: runs.Progress
    modified: int
    metric: float | None
    best_metric: float | None
    run: str | None
    is_managed: bool  # whether a `CheckpointFolder` wrote it under this name, and so may delete it
    serial: int
    mode: str | None
    replaced_runs: Sequence[str]

    def by_progress(self) -> tuple[Any, ...]:
        """A copy called "best" yields to the file that it copies."""
        return *self.progress.sort_key(), "best" not in self.path.name, self.modified, natural(self.path.name)

    def by_save(self) -> tuple[Any, ...]:
        return self.serial, *self.by_progress()


@dataclass
class FolderContents:
    path: Path
    readable: list[SavedCheckpoint] = field(default_factory=list)
    damaged: dict[Path, WorkbenchError] = field(default_factory=dict)

    def managed(self) -> list[SavedCheckpoint]:
        """The files of a `CheckpointFolder`'s present run, from the last save to the first."""
        files = [each for each in self.readable if each.is_managed]
        replaced = {run for each in files for run in each.replaced_runs}
        files = sorted((each for each in files if each.run not in replaced), key=SavedCheckpoint.by_save, reverse=True)
        if len(by_run := {each.run: each.path.name for each in reversed(files)}) > 1:
            raise WorkbenchError(
                f"'{self.path}' holds checkpoints of different runs, such as {quoted(by_run.values())}. "
                "Give each run a folder of its own."
            )
        return files

    def latest_first(self) -> list[SavedCheckpoint]:
        by_progress = sorted(self.readable, key=SavedCheckpoint.by_progress, reverse=True)
        managed = self.managed()
        if not managed or not (last := managed[0]).serial:
            return by_progress
        loose = [each for each in by_progress if each.run == last.run and not each.is_managed]
        ahead = [each for each in loose if last.progress.is_before(each.progress) and each.modified >= last.modified]
        return [*ahead, *managed, *(each for each in loose if each not in ahead and any(each.progress))]


def read_folder(folder: PathLike) -> FolderContents:
    contents = FolderContents(root := as_path(folder))
    if root.is_file():
        raise WorkbenchError(f"'{root}' is a file. Give the folder that holds a run's checkpoints.")
    finish_commit(root)
    with reading(root):
        entries = sorted(root.iterdir()) if root.exists() else []
    for path in (each for each in entries if not each.name.startswith(".") and each.suffix != DAMAGED):
        try:
            with reading(path):
                is_checkpoint = looks_like_checkpoint(path) or is_checkpoint_folder(path)
                if is_checkpoint and (checkpoint := read_checkpoint(path)):
                    contents.readable.append(_described(checkpoint, path))
        except WorkbenchError as error:
            contents.damaged[path] = error
    return contents


def _described(checkpoint: CheckpointReader, path: Path) -> SavedCheckpoint:
    position, progress = runs.recorded_position(checkpoint), runs.recorded_progress(checkpoint)
    origin = checkpoint.extras.get(runs.ORIGIN, {}) if position else {}
    has_our_name = path.is_file() and path.name in (BEST, file_name(progress))
    return SavedCheckpoint(
        path,
        progress,
        modified=path.stat().st_mtime_ns,
        metric=runs.recorded_number(checkpoint, "metric"),
        best_metric=runs.recorded_number(checkpoint, "best_metric"),
        run=position.run if position else None,
        is_managed=position is not None and has_our_name and ("serial" in origin or not origin),
        serial=int(origin.get("serial", 0)),
        mode=origin.get("mode"),
        replaced_runs=tuple(origin.get("replaced_runs", ())),
    )


def is_checkpoint_folder(folder: Path) -> bool:
    """Whether the folder is one checkpoint, such as shards with an index, and not a run's collection of them."""
    finish_commit(folder)
    names = [entry.name for entry in folder.iterdir()] if folder.is_dir() else []
    if any(name.endswith(".distcp") for name in names):
        return True
    is_run = any(map(_RUN_FILE.fullmatch, names)) or any(folder.glob("[!.]*/*.distcp"))
    return usual_choice(names) is not None and not is_run


def verify(checkpoint: CheckpointReader, *, collective: bool = False) -> None:
    """Read all of it, if it has checksums. If `collective`, every rank calls this, and they share out the shards."""
    if checkpoint.format == "torch":
        with reading(checkpoint.files[0]):
            for blob in list_members(DataFile.at(checkpoint.files[0])).values():
                for _ in blob.stream(0, blob.size, 1 << 22):
                    pass
    elif checkpoint.format == "distributed":
        tensors, failure = list(_stored_tensors(checkpoint._contents.root)), None
        try:
            for tensor in tensors[rank() :: world_size()] if collective else tensors:
                tensor.read()
        except WorkbenchError as error:
            failure = str(error)
        if failure := next(filter(None, from_all_ranks(failure)), None) if collective else failure:
            raise WorkbenchError(failure)


def _stored_tensors(value: Any) -> Iterator[StoredTensor]:
    if isinstance(value, StoredTensor):
        yield value
    for item in value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ():
        yield from _stored_tensors(item)


def latest_whole(
    contents: FolderContents, *, resuming: bool = False, collective: bool = False
) -> SavedCheckpoint | None:
    """It warns of each damaged file that it passes over. When `resuming`, it is an error if all are damaged."""
    damaged, found = dict(contents.damaged), None
    for each in contents.latest_first():
        try:
            checkpoint = read_checkpoint(each.path)
            verify(checkpoint, collective=collective and runs.is_training_checkpoint(checkpoint))
        except WorkbenchError as error:
            damaged[each.path] = error
        else:
            found = each
            break
    if resuming and found is None and (lost := [path for path in damaged if _is_named_like_checkpoint(path)]):
        raise WorkbenchError(
            f"Every checkpoint in '{contents.path}' is damaged: {quoted(path.name for path in lost)}. "
            f"{damaged[lost[-1]]} To start again from nothing, move them away or use another folder."
        )
    for cause in damaged.values():
        warnings.warn(f"Passing over a damaged checkpoint. {cause}", stacklevel=3)
    if resuming and found is not None and not found.serial:
        _warn_of_later_saves(found, contents)
    return found


def _is_named_like_checkpoint(path: Path) -> bool:
    """A new run's folder may already hold code.zip or tokens.bin, which do not read as checkpoints either."""
    suffixes = ("", ".pth", ".pt", ".ckpt", ".tar", ".safetensors")
    return path.is_dir() or path.suffix in suffixes or re.search("checkpoint|ckpt|epoch|step", path.name) is not None


def _warn_of_later_saves(found: SavedCheckpoint, contents: FolderContents) -> None:
    later = (each for each in contents.readable if each.modified > found.modified and "best" not in each.path.name)
    if behind := [each.path.name for each in later if each.progress.is_before(found.progress)]:
        warnings.warn(
            f"Resuming from '{found.path}', which has come furthest, though {quoted(behind)} was written after it. "
            "If the folder holds two runs, name the file to resume from.",
            stacklevel=4,
        )


def latest_checkpoint(folder: PathLike) -> Path | None:
    """A `CheckpointFolder`'s last save. In any other folder, the highest epoch and step, or else the newest file.

    None if there is none. A damaged file is passed over with a warning.
    """
    found = latest_whole(read_folder(folder))
    return found.path if found else None
