"""A `torch.export` program as a file."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch

from workbench.saving.export.signature import MARK, Runner, named_tensors


def is_marked(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith(f"/{MARK}") for name in archive.namelist())


class _ErrorOnClose(io.FileIO):
    """If a write raises, PyTorch's archive writer fails again in its destructor, which aborts the process."""

    _error: OSError | None = None

    def write(self, data: Any) -> int:
        left = whole = memoryview(data).cast("B")
        try:
            while left and self._error is None:
                left = left[super().write(left) :]
        except OSError as error:
            self._error = error.with_traceback(None)
        return len(whole)

    def __exit__(self, *raised: Any) -> None:
        super().__exit__(*raised)
        if self._error is not None:
            raise self._error


def write(program: torch.export.ExportedProgram, path: Path) -> Runner:
    with _ErrorOnClose(path, "wb") as stream:
        torch.export.save(program, stream, extra_files={MARK: ""})
    with path.open("rb") as stream:
        loaded = torch.export.load(stream).module()
    return lambda call: list(named_tensors(call.run(loaded)).values())
