"""Writing inputs and outputs as NumPy files, to check a model in another runtime."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from workbench.base import arguments
from workbench.base.errors import WorkbenchError, quoted
from workbench.base.files import OverwriteRule, PathLike, as_path, atomic_write
from workbench.model.running.observing import observing
from workbench.tensors.batches import batch_size, call_model, named_tensors, to_device
from workbench.tensors.chunks import require_values
from workbench.training.environment import model_device

Arrays = dict[str, np.ndarray[Any, Any]]
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)
# Marks, so that the next export may replace a file. A .npy header has room for none but a space, within its padding.
_NPZ_COMMENT = b"written by workbench"
_NPY_END, _MARKED_NPY_END, _NPY_HEADER_BYTES = b"), } ", b"),  }", 128


def export_batch(
    batch: Any, path: PathLike, *, per_sample: bool = False, start: int = 0, overwrite: bool = False
) -> list[Path]:
    """Write a batch to a `.npy` or `.npz` file, and return the paths. A `.npy` file holds only one tensor.

    Arrays in a `.npz` file are named by their keys, as in "image" or "0.mask". With `per_sample=True`, "x.npz" becomes
    "x-0000.npz" and so on, counting from `start`; a scalar, such as a loss, goes into each. bfloat16 becomes float32.
    Files that workbench did not write are replaced only with `overwrite`.
    """
    return _write(_plan(batch, as_path(path), per_sample, start), overwrite)


def export_run(
    model: nn.Module,
    inputs: Any,
    folder: PathLike,
    *,
    suffix: str = ".npz",
    per_sample: bool = False,
    start: int = 0,
    overwrite: bool = False,
) -> list[Path]:
    """Run the model in eval mode, leaving it as it was, and write `inputs` and `outputs` as `export_batch` does."""
    target = as_path(folder)
    files = _plan(inputs, target / f"inputs{arguments.choice('suffix', suffix, ('.npy', '.npz'))}", per_sample, start)
    with observing(model):
        outputs = call_model(model, to_device(inputs, model_device(model)))
    return _write(files | _plan(outputs, target / f"outputs{suffix}", per_sample, start), overwrite)


def _plan(batch: Any, path: Path, per_sample: bool, start: int) -> dict[Path, Arrays]:
    if path.suffix not in (".npy", ".npz"):
        raise WorkbenchError(f"'{path}' must end in .npy or .npz.")
    tensors = list(named_tensors(batch))
    arrays = {name or "arr_0": _as_array(name, tensor) for name, tensor in tensors}
    if not arrays:
        raise WorkbenchError(f"This {type(batch).__name__} holds no tensors to write to '{path}'.")
    if len(arrays) < len(tensors):
        raise WorkbenchError(f"Two tensors would have the same name among {quoted(arrays)}. Rename a key.")
    if path.suffix == ".npy" and len(arrays) > 1:
        raise WorkbenchError(f"'{path}' can hold one array, but there are {quoted(arrays)}. Use .npz.")
    if not per_sample:
        return {path: arrays}
    size, first = batch_size(batch), arguments.whole_number("start", start)
    if uneven := [name for name, array in arrays.items() if array.ndim and len(array) != size]:
        raise WorkbenchError(f"The batch has {size} samples, but {quoted(uneven)} has another length. Write it whole.")
    return {
        path.with_stem(f"{path.stem}-{first + index:04d}"): {n: a[index] if a.ndim else a for n, a in arrays.items()}
        for index in range(size)
    }


def _as_array(name: str, tensor: Tensor) -> np.ndarray[Any, Any]:
    require_values(name or "the tensor", tensor)
    unknown_to_numpy = tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS
    return (tensor.float() if unknown_to_numpy else tensor).numpy(force=True).copy()  # the model may work in place


def _write(files: dict[Path, Arrays], overwrite: bool) -> list[Path]:
    """They are in one folder, and appear together."""
    for first in list(files)[:1]:
        with atomic_write(first, OverwriteRule("a NumPy file", _is_ours, overwrite)) as partial:
            for path, arrays in files.items():
                (_write_npy if path.suffix == ".npy" else _write_npz)(partial.with_name(path.name), arrays)
    return list(files)


def _write_npy(path: Path, arrays: Arrays) -> None:
    with path.open("wb+") as file:
        np.save(file, next(iter(arrays.values())))
        file.seek(0)
        header = file.read(_NPY_HEADER_BYTES).replace(_NPY_END, _MARKED_NPY_END, 1)
        file.seek(0)
        file.write(header)


def _write_npz(path: Path, arrays: Arrays) -> None:
    with zipfile.ZipFile(path, "w") as archive:  # np.savez would take a key named "file" for its own argument
        archive.comment = _NPZ_COMMENT
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        if path.suffix == ".npy":
            return _MARKED_NPY_END in file.read(_NPY_HEADER_BYTES)
        file.seek(max(0, path.stat().st_size - len(_NPZ_COMMENT)))
        return file.read() == _NPZ_COMMENT
