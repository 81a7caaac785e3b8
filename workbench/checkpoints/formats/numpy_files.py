"""NumPy's .npz archives and .npy arrays."""

import io
import math
import tokenize
import warnings
from typing import Any

import numpy as np
import torch

from workbench.checkpoints.datafile import Blob
from workbench.checkpoints.limits import Damaged
from workbench.checkpoints.placeholder import Placeholder
from workbench.checkpoints.stored import FileTensor, checked_shape

_HEADER_BYTES = 10_012  # NumPy's own limit, and the magic string
_TEXT_BYTES = 1_000_000


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype | None:
    if dtype.kind == "V" and dtype.itemsize == 2 and not dtype.names:  # how NumPy stores JAX's bfloat16
        return torch.bfloat16
    found = vars(torch).get(dtype.name) if dtype.kind in "biufc" else None
    return found if isinstance(found, torch.dtype) else None


def read_array(blob: Blob) -> Any:
    """A stored tensor; or text; or, for an array of objects, which only unpickling could read, a placeholder."""
    start = blob.read(0, min(blob.size, 12))
    width = 2 if start[6:7] == b"\x01" else 4
    length = 8 + width + int.from_bytes(start[8 : 8 + width], "little")
    if length > blob.size:
        raise Damaged("it is truncated, like half a download: an array's header ends early")
    header = io.BytesIO(blob.read(0, min(length, _HEADER_BYTES)))
    np.lib.format.read_magic(header)
    parse = np.lib.format.read_array_header_1_0 if width == 2 else np.lib.format.read_array_header_2_0
    try:
        with warnings.catch_warnings(action="ignore"):  # about headers that Python 2 wrote
            sizes, column_major, dtype = parse(header)
    except (SyntaxError, tokenize.TokenError):
        raise Damaged("it is corrupt (an array's header is not valid)") from None
    shape, found = checked_shape(sizes), torch_dtype(dtype)
    size = math.prod(shape) * dtype.itemsize
    if not dtype.hasobject and length + size > blob.size:
        raise Damaged("it is truncated, like half a download: an array's data ends early")
    if found is not None:
        blob.big_endian = dtype.str[0] == ">"
        strides = [math.prod(shape[:axis]) for axis in range(len(shape))] if column_major else None
        return FileTensor(blob, found, shape, length, strides)
    if dtype.kind in "SU" and 0 < size <= _TEXT_BYTES:
        texts = np.frombuffer(blob.read(length, size), dtype)
        return texts.reshape(shape, order="F" if column_major else "C").tolist()
    return Placeholder("numpy.ndarray", (shape, str(dtype)))


def read_npz(members: dict[str, Blob]) -> dict[str, Any]:
    return {name.removesuffix(".npy"): read_array(blob) for name, blob in members.items() if name.endswith(".npy")}
