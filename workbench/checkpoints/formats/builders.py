"""Our own stand-ins for the functions that a pickle may name: tensors, NumPy values and plain containers.

A builder checks its arguments, allocates no more than the file holds, and returns NotImplemented to get a placeholder.
"""

import re
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import torch

from workbench.checkpoints import limits
from workbench.checkpoints.datafile import Blob, reading
from workbench.checkpoints.formats.subclasses import with_state
from workbench.checkpoints.limits import Damaged, OverLimit
from workbench.checkpoints.placeholder import Placeholder
from workbench.checkpoints.stored import FileTensor, StoredTensor, checked_shape

CONSTANTS: dict[str, object] = {
    f"torch.{name}": value
    for name, value in vars(torch).items()
    if type(value) in (torch.dtype, torch.qscheme, torch.layout)
}
_QUANTIZED_AS = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}
STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "UntypedStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexDoubleStorage": torch.complex128,
    "ComplexFloatStorage": torch.complex64,
    "QInt8Storage": torch.qint8,
    "QUInt8Storage": torch.quint8,
    "QInt32Storage": torch.qint32,
    "QUInt4x2Storage": torch.quint4x2,
    "QUInt2x4Storage": torch.quint2x4,
}


@dataclass(repr=False, eq=False)
class Storage:
    blob: Blob
    dtype: torch.dtype
    first: int = 0  # in elements; only very old files have views of a storage

    def __repr__(self) -> str:
        return f"<storage of {self.blob.size:,} bytes>"


def checked_key(key: Any) -> Any:
    """Refuse a key whose hash would overflow the stack or take forever."""
    pending, seen = [key], 0
    while pending:
        item = pending.pop()
        if isinstance(item, tuple | frozenset):
            seen += len(item) + 1
            if seen > limits.NESTING * 2:
                raise OverLimit("a dict key", limits.NESTING * 2, "parts")
            pending += item
    return key


def tensor_in(
    storage: Any, offset: Any, shape: Any, strides: Any, dtype: Any = None, flags: Any = None
) -> StoredTensor:
    if type(storage) is not Storage or type(offset) is not int:
        raise Damaged("it is corrupt (a tensor has no storage)")
    dtype = storage.dtype if dtype is None else dtype
    if type(dtype) is not torch.dtype or str(dtype).startswith("torch.q"):
        raise Damaged("it is corrupt (a tensor has no usable dtype)")
    start = (storage.first + offset) * dtype.itemsize
    stored = FileTensor(storage.blob, dtype, checked_shape(shape), start, checked_shape(strides))
    if not flags:
        return stored
    conjugate, sign = bool(flags.get("conj")), -1 if flags.get("neg") else 1
    return _derived(
        stored, stored.shape, dtype, lambda: (stored.read().conj_physical() if conjugate else stored.read()) * sign
    )


def _tensor_v2(*arguments: Any) -> StoredTensor:
    storage, offset, shape, strides = arguments[:4]
    return tensor_in(storage, offset, shape, strides, None, *arguments[6:7])


def _derived(part: StoredTensor, shape: Any, dtype: torch.dtype, make: Callable[[], torch.Tensor]) -> StoredTensor:
    def read() -> torch.Tensor:
        with reading(part.blob.file.path if isinstance(part, FileTensor) else "the checkpoint"):
            return make()

    return StoredTensor(checked_shape(shape), dtype, read)


def _quantized(storage: Any, offset: Any, shape: Any, strides: Any, scheme: Any, *_: Any) -> Any:
    if storage.dtype not in _QUANTIZED_AS:
        return NotImplemented
    integers = tensor_in(storage, offset, shape, strides, _QUANTIZED_AS[storage.dtype])

    def make() -> torch.Tensor:
        if scheme[0] == torch.per_tensor_affine:
            return torch._make_per_tensor_quantized_tensor(integers.read(), float(scheme[1]), int(scheme[2]))
        scales, zeros = (
            part.read() if isinstance(part, StoredTensor) else torch.tensor([+number for number in part], device="cpu")
            for part in scheme[1:3]
        )
        axis = range(len(integers.shape))[scheme[3]]
        if not scales.shape == zeros.shape == (integers.shape[axis],):
            raise Damaged("it is corrupt (a quantized tensor has the wrong number of scales)")
        return torch._make_per_channel_quantized_tensor(integers.read(), scales, zeros, axis)

    return _derived(integers, shape, storage.dtype, make)


def _sparse(layout: Any, parts: Any) -> StoredTensor:
    count = 2 if layout == torch.sparse_coo else 3
    values, shape = parts[count - 1], checked_shape(parts[count])

    def make() -> torch.Tensor:
        tensors = [part.read() for part in parts[:count]]
        if layout == torch.sparse_coo:
            return torch.sparse_coo_tensor(tensors[0], tensors[1], shape, check_invariants=True, device="cpu")
        return torch.sparse_compressed_tensor(
            tensors[0], tensors[1], tensors[2], shape, layout=layout, check_invariants=True
        )

    return _derived(_stored(values), shape, values.dtype, make)


def _stored(value: Any) -> StoredTensor:
    if not isinstance(value, StoredTensor):
        raise Damaged("it is corrupt (a tensor has no values)")
    return value


def _meta(dtype: Any, shape: Any, *_: Any) -> Any:
    if type(dtype) is not torch.dtype:
        return NotImplemented
    sizes = checked_shape(shape)
    return StoredTensor(sizes, dtype, lambda: torch.empty(sizes, dtype=dtype, device="meta"))


def _numpy_dtype(described: Any) -> np.dtype[Any] | None:
    """Numbers and fixed-width text only: an array of objects holds pointers."""
    if type(described) is not Placeholder or described.type_name != "numpy.dtype" or not described._arguments:
        return None
    code = described._arguments[0]
    if not isinstance(code, str) or not re.fullmatch(r"[biufcSU][1-9]\d{0,5}", code):
        return None
    return np.dtype((">" if described._state[1] == ">" else "<") + code)


def _array(data: Any, described: Any, shape: Any, order: Any = "C", *_: Any) -> Any:
    dtype = _numpy_dtype(described)
    if dtype is None:
        return NotImplemented
    raw = data.encode("latin-1") if isinstance(data, str) else data  # Python 2 wrote bytes as text
    flat = np.frombuffer(raw, dtype).astype(dtype.newbyteorder("="), copy=False)
    return flat.reshape(checked_shape(shape), order="F" if order == "F" else "C")


def _scalar(described: Any, data: Any = b"") -> Any:
    array = _array(data, described, ()) if data else NotImplemented
    return array if array is NotImplemented else array[()]


def _mapping(kind: type[dict[Any, Any]]) -> Callable[..., Any]:
    def build(items: Any = ()) -> Any:
        made = kind()
        for key, value in items.items() if isinstance(items, dict) else items:
            made[checked_key(key)] = value
        return made

    return build


def _only(kinds: tuple[type, ...], make: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments: make(*arguments) if all(type(one) in kinds for one in arguments) else NotImplemented


def _first(value: Any, *_: Any) -> Any:
    return value


BUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": tensor_in,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": lambda *a: tensor_in(*a[:4], *a[6:8]),
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": lambda *a: with_state(a[0], a[-1]),
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first,
    "torch._utils._rebuild_device_tensor_from_numpy": _first,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_meta_tensor_no_storage": _meta,
    "torch.nn.parameter.Parameter": lambda *a: a[0] if a else NotImplemented,
    "torch.serialization._get_layout": _only((str,), lambda name: CONSTANTS.get(name, NotImplemented)),
    "torch.Size": lambda sizes: tuple(sizes),
    "torch.jit._pickle.restore_type_tag": _first,
    **{f"torch.jit._pickle.build_{kind}list": _first for kind in ("int", "double", "bool", "tensor")},
    "numpy._core.multiarray.scalar": _scalar,
    "numpy._core.numeric._frombuffer": _array,
    "_codecs.encode": _only(
        (str,), lambda text, codec: text.encode("latin-1") if codec == "latin1" else NotImplemented
    ),
    "builtins.bytes": _only((bytes,), bytes),
    "builtins.bytearray": _only((bytes,), bytearray),
    "builtins.complex": _only((float, int), complex),
    "builtins.set": lambda *items: set(map(checked_key, chain(*items[:1]))),
    "builtins.frozenset": lambda *items: frozenset(map(checked_key, chain(*items[:1]))),
    "collections.OrderedDict": _mapping(OrderedDict),
    "collections.Counter": _mapping(Counter),
    "collections.defaultdict": lambda *_: {},
    "collections.deque": deque,
    **{
        f"{module}.{pure}{system}Path": _only((str,), kind)
        for module in ("pathlib", "pathlib._local")
        for pure in ("", "Pure")
        for system, kind in (("Posix", PurePosixPath), ("Windows", PureWindowsPath))
    },
}

# For objects that are made empty and then given their state.
FINISHERS: dict[str, Callable[[Placeholder, Any], Any]] = {
    "numpy._core.multiarray._reconstruct": lambda _, state: _array(
        state[-1], state[-3], state[-4], "F" if state[-2] else "C"
    ),
}
