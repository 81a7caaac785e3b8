"""Atomic writes: a reader sees the old file or the whole new one."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from workbench.base.errors import WorkbenchError

PathLike = str | os.PathLike[str]


def as_path(value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise WorkbenchError(f"Expected a path, but got {type(value).__name__}. Pass a string or a pathlib.Path.")
    return Path(value).expanduser()


@contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path to write, and move it onto `path` if the block succeeds. Creates missing folders."""
    final = as_path(path)
    partial = final.parent / f".{final.name}.{secrets.token_hex(4)}.partial"
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
        usual_mode = partial.stat().st_mode
        partial.unlink()
        yield partial
        with suppress(OSError):  # safetensors writes files that only their owner can read
            partial.chmod(usual_mode)
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(final)
    except OSError as error:
        raise WorkbenchError(f"Cannot write '{final}': {error.strerror or error}. Choose another path.") from error
    finally:
        with suppress(OSError):
            partial.unlink()
