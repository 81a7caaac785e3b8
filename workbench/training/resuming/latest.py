"""Finding the latest checkpoint in a folder that is fit to resume from."""

import numbers
import re
import warnings
from pathlib import Path
from typing import Any

from workbench.base.errors import WorkbenchError
from workbench.base.files import PathLike, as_path
from workbench.checkpoints.datafile import DataFile, reading
from workbench.checkpoints.formats.archive import list_members
from workbench.checkpoints.formats.paths import looks_like_checkpoint, usual_choice
from workbench.checkpoints.layer_matching import natural
from workbench.checkpoints.reader import CheckpointReader, read_checkpoint

RUN_FILE = re.compile(r"checkpoint(?=-)(?:-epoch(\d+))?(?:-step(\d+))?\.pth")  # as `CheckpointFolder` names them


def recorded_number(checkpoint: CheckpointReader, *keys: str) -> Any:
    """The first of these extras that is a number."""
    for key in keys:
        value = checkpoint.extras.get(key)
        value = value.item() if getattr(value, "shape", None) in ((), (1,)) and value is not None else value
        if isinstance(value, numbers.Real):
            return value
    return None


def is_checkpoint_folder(folder: Path) -> bool:
    """Whether the folder is one checkpoint, such as shards with an index, and not a run's collection of them."""
    names = [entry.name for entry in folder.iterdir()] if folder.is_dir() else []
    return usual_choice(names) is not None and not any(map(RUN_FILE.fullmatch, names))


def _verify(checkpoint: CheckpointReader) -> None:
    """Read the whole file, if it has checksums. Its size was checked on opening."""
    if checkpoint.format == "torch":
        for blob in list_members(DataFile.at(checkpoint.files[0])).values():
            for _ in blob.stream(0, blob.size, 1 << 22):
                pass


def latest_checkpoint(folder: PathLike) -> Path | None:
    """The readable checkpoint with the highest epoch and step, or the newest if they record neither.

    None if there is none. A damaged file is passed over with a warning.
    """
    root = as_path(folder)
    if root.is_file():
        raise WorkbenchError(f"'{root}' is a file. Give the folder that holds a run's checkpoints.")
    with reading(root):
        entries = sorted(root.iterdir()) if root.exists() else []
    found = []
    for path in entries:
        try:
            with reading(path):
                if looks_like_checkpoint(path) or is_checkpoint_folder(path) or any(path.glob("*.distcp")):
                    checkpoint = read_checkpoint(path)
                    if checkpoint:
                        found.append((_progress(checkpoint, path), path, checkpoint))
        except WorkbenchError as error:
            warnings.warn(f"Passing over a damaged checkpoint. {error}", stacklevel=2)
    for _, path, checkpoint in sorted(found, key=lambda item: item[0], reverse=True):
        try:
            _verify(checkpoint)
        except WorkbenchError as error:
            warnings.warn(f"Passing over a damaged checkpoint. {error}", stacklevel=2)
        else:
            return path
    return None


def _progress(checkpoint: CheckpointReader, path: Path) -> tuple[Any, ...]:
    epoch, step = recorded_number(checkpoint, "epoch"), recorded_number(checkpoint, "step", "global_step", "iteration")
    # With an epoch and no step, the epoch is over. A copy called "best" yields to the file that it copies.
    position = (-1, -1 if step is None else step) if epoch is None else (epoch, float("inf") if step is None else step)
    return *position, "best" not in path.name, path.stat().st_mtime_ns, natural(path.name)
