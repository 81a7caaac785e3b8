"""A folder of shards that is either whole or absent.

It is built under a hidden name beside its destination, and renamed last. A shard gets its real name there only at the
end, and a second run of the same job keeps those that were finished.
"""

import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from workbench.base.errors import WorkbenchError
from workbench.base.formatting import short_number
from workbench.checkpoints.formats.safetensors_file import require_writable
from workbench.checkpoints.sharded.writer import write_safetensors
from workbench.checkpoints.stored import StoredTensor

Shard = dict[str, StoredTensor]
_JOB = ".job"
_HEADER_BYTES = 400  # for each tensor, in its shard's header and in the index, besides its name


def in_bytes(count: float) -> str:
    return f"{short_number(count)}{'' if count >= 999.5 else ' '}B"


def split_into_shards(tensors: Mapping[str, StoredTensor], shard_size: int) -> dict[str, Shard]:
    require_writable(tensors)
    shards: list[Shard] = []
    room = 0
    for name, tensor in tensors.items():
        if not shards or tensor.nbytes > room:
            shards.append({})
            room = shard_size
        shards[-1][name] = tensor
        room -= tensor.nbytes
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": each for number, each in enumerate(shards, 1)}


class Output:
    """`job` identifies the work: equal jobs give equal files. `extras` are other files, as text or as paths to copy."""

    def __init__(self, path: Path, job: str, shards: dict[str, Shard], extras: dict[str, str | Path]) -> None:
        self.path, self.job, self.shards, self.extras = path, job, shards, extras
        self._final = path.resolve()
        self._staging = self._final.parent / f".{self._final.name}.partial"

    def is_done(self) -> bool:
        """Whether an earlier run finished this very job."""
        try:
            same = json.loads((self._final / MANIFEST).read_bytes())["job"] == self.job
            sizes = ((self._final / name).stat().st_size > _size(shard) for name, shard in self.shards.items())
            return bool(same) and all(sizes) and all((self._final / name).exists() for name in (INDEX, *self.extras))
        except (OSError, ValueError, LookupError, TypeError):
            return False

    def finished_shards(self) -> list[str]:
        if not (self._staging / _JOB).is_file() or (self._staging / _JOB).read_bytes() != self.job.encode():
            return []
        return [name for name in self.shards if any((self._staging / n).is_file() for n in (name, f"{name}.done"))]

    def check(self) -> None:
        """Refuse now what would otherwise fail hours later."""
        with self._blaming():
            if self._final.exists() and (not self._final.is_dir() or any(self._final.iterdir())):
                raise WorkbenchError(f"'{self.path}' already exists. Delete it, or name a new folder.")
            if self._final.is_mount() or self._final == Path.cwd().resolve():
                raise WorkbenchError(f"'{self.path}' is in use, and cannot be replaced. Name a new folder inside it.")
            above = next(folder for folder in self._final.parents if folder.exists())
            if not above.is_dir() or not os.access(above, os.W_OK):
                raise WorkbenchError(f"Cannot write '{self.path}': '{above}' is not a writable folder. Name another.")
            needed = sum(_size(shard) + _overhead(shard) for shard in self.shards.values()) + (1 << 16)
            needed += sum(len(each) if isinstance(each, str) else each.stat().st_size for each in self.extras.values())
            left_over = sum(file.stat().st_size for file in self._staging.iterdir()) if self._staging.is_dir() else 0
            if needed > (free := shutil.disk_usage(above).free + left_over):
                raise WorkbenchError(
                    f"'{self.path}' needs {in_bytes(needed)}, and its disk has {in_bytes(free)} free. "
                    "Make room, or write to another disk. Nothing was written."
                )

    @contextmanager
    def writing(self) -> Iterator[list[str]]:
        """Yields the shards that are still to write. The folder appears when the block ends."""
        with self._blaming(" What is finished is kept: mend that, and run this again to carry on."):
            self._staging.mkdir(parents=True, exist_ok=True)
            with _locked(self._staging, self.path):
                finished = self.finished_shards()
                for name in finished:
                    if (self._staging / name).is_file():
                        (self._staging / name).replace(self._staging / f"{name}.done")
                kept = {_JOB, *(f"{name}.done" for name in finished)} if finished else set()
                for file in self._staging.iterdir():
                    if file.name not in kept:
                        file.unlink()
                try:
                    self._put(_JOB, self.job) if not finished else None
                    yield [name for name in self.shards if name not in finished]
                except WorkbenchError:  # the source is at fault, so a second run would get no further
                    shutil.rmtree(self._staging, ignore_errors=True)
                    raise
                self._finish()

    def write_shard(self, name: str, held: Mapping[str, int], progress: Callable[[int], object]) -> None:
        partial = self._staging / "writing"
        try:
            write_safetensors(partial, self.shards[name], {}, held, progress)
            partial.replace(self._staging / f"{name}.done")
        finally:
            partial.unlink(missing_ok=True)

    def _finish(self) -> None:
        for name, content in self.extras.items():
            self._put(name, content)
        index = {
            "metadata": {"total_size": sum(map(_size, self.shards.values()))},
            "weight_map": {key: name for name, shard in self.shards.items() for key in shard},
        }
        self._put(f"{INDEX}.done", json.dumps(index, indent=2) + "\n")
        for name in (*self.shards, INDEX):
            (self._staging / f"{name}.done").replace(self._staging / name)
        if self._final.is_dir():
            self._final.rmdir()
        self._staging.rename(self._final)
        (self._final / _JOB).unlink()

    def _put(self, name: str, content: str | Path) -> None:
        if isinstance(content, Path):
            shutil.copyfile(content, self._staging / name)
        else:
            (self._staging / name).write_text(content, encoding="utf-8", newline="\n")
        _sync(self._staging / name)

    @contextmanager
    def _blaming(self, advice: str = " Name another folder.") -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise WorkbenchError(f"Cannot write '{self.path}': {error.strerror or error}.{advice}") from error


def _size(shard: Shard) -> int:
    return sum(tensor.nbytes for tensor in shard.values())


def _overhead(shard: Shard) -> int:
    return sum(_HEADER_BYTES + 2 * len(name) for name in shard)


def _sync(path: Path) -> None:
    with path.open("rb+") as written:
        os.fsync(written.fileno())


@contextmanager
def _locked(folder: Path, shown: Path) -> Iterator[None]:
    """The system drops the lock when its process dies, so a killed run blocks nothing."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise WorkbenchError(f"Another run is writing '{shown}'. Wait for it, or name another folder.") from None
        except OSError:
            pass  # some network file systems have no locks
        yield
    finally:
        os.close(handle)


INDEX, MANIFEST = "model.safetensors.index.json", "surgery.json"
