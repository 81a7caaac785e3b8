"""The safetensors format: an 8-byte length, a JSON header, and the tensors' bytes.

The library maps the whole file to read it and needs every tensor in memory to write it, so neither streams.
"""

import json
import math
import sys
from collections.abc import Mapping
from typing import Any

import torch

from workbench.base.errors import WorkbenchError
from workbench.checkpoints import limits
from workbench.checkpoints.datafile import Blob, DataFile
from workbench.checkpoints.limits import Damaged, OverLimit
from workbench.checkpoints.placeholder import preview
from workbench.checkpoints.stored import FileTensor, StoredTensor, checked_shape, dtype_name, raw_bytes

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,  # the header counts single values, and PyTorch pairs
    "C64": torch.complex64,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in DTYPES.items()}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise Damaged("it is corrupt (its header gives one name twice)")
    return fields


def read_safetensors(file: DataFile) -> tuple[dict[str, StoredTensor], dict[str, Any]]:
    """The tensors, in the header's order, and the file's metadata."""
    with file.open() as stream:
        length = int.from_bytes(stream.read(8), "little")
        if length > limits.JSON_BYTES:
            raise OverLimit(f"its header of {length:,} bytes", limits.JSON_BYTES, "bytes")
        file.require(8, length)
        header = json.loads(stream.read(length), object_pairs_hook=_without_repeats)
    metadata = header.pop("__metadata__", None) or {}
    tensors: dict[str, StoredTensor] = {}
    ranges = []
    for name, entry in header.items():
        if entry["dtype"] not in DTYPES:
            raise Damaged(f"{preview(name)} has the dtype {preview(entry['dtype'])}, which PyTorch does not have")
        dtype, shape = DTYPES[entry["dtype"]], checked_shape(entry["shape"])
        if entry["dtype"] == "F4":
            shape = (*shape[:-1], shape[-1] // 2)
        begin, end = checked_shape(entry["data_offsets"])
        if end - begin != math.prod(shape) * dtype.itemsize:
            raise Damaged(f"it is corrupt (the shape of {preview(name)} does not match its number of bytes)")
        tensors[name] = FileTensor(Blob(file, end - begin, 8 + length + begin), dtype, shape)
        ranges.append((begin, end))
    position = 0
    for begin, end in sorted(ranges):
        if begin != position:
            raise Damaged("it is corrupt (its tensors overlap or leave gaps)")
        position = end
    file.require(8 + length, position)
    if 8 + length + position != file.size:
        raise Damaged("it is corrupt (it has bytes after its last tensor)")
    return tensors, dict(metadata)


def require_writable(tensors: Mapping[str, StoredTensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype not in _CODES or name == "__metadata__":
            raise WorkbenchError(
                f"safetensors cannot hold {name!r}, of dtype {dtype_name(tensor.dtype)}. Cast, rename or drop it."
            )


def header_and_offsets(
    tensors: Mapping[str, StoredTensor], metadata: Mapping[str, str]
) -> tuple[bytes, dict[str, int]]:
    """The start of the file, and where in the file each tensor begins, in that order."""
    require_writable(tensors)
    header: dict[str, Any] = {"__metadata__": dict(metadata), **dict.fromkeys(tensors)}
    starts, position = {}, 0
    for name in sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize):  # keeps every tensor aligned
        tensor = tensors[name]
        code = _CODES[tensor.dtype]
        shape = (*tensor.shape[:-1], tensor.shape[-1] * 2) if code == "F4" else tensor.shape
        header[name] = {"dtype": code, "shape": shape, "data_offsets": (position, position + tensor.nbytes)}
        starts[name] = position
        position += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, {name: 8 + len(text) + start for name, start in starts.items()}


def little_endian(chunk: torch.Tensor) -> memoryview:
    raw = raw_bytes(chunk)
    if sys.byteorder == "big":
        raw = raw.reshape(-1, chunk.real.itemsize)[:, ::-1].copy()
    return raw.data
