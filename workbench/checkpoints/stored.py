"""Tensors whose shape and dtype are known, and whose values are read when they are asked for."""

import math
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.base.errors import WorkbenchError
from workbench.checkpoints import limits
from workbench.checkpoints.datafile import Blob, reading
from workbench.checkpoints.limits import Damaged, OverLimit

Shape = tuple[int, ...]
CHUNK = 1 << 18  # elements


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def without_unit_kernel(shape: Shape) -> Shape:
    """A 1×1 conv's shape as that of the linear layer that it is."""
    return shape[:2] if all(size == 1 for size in shape[2:]) else shape


def checked_shape(sizes: object) -> Shape:
    if not isinstance(sizes, list | tuple) or len(sizes) > limits.DIMENSIONS:
        raise Damaged("it is corrupt (a tensor's shape is not a short list)")
    for size in sizes:
        if type(size) is not int or not 0 <= size < 2**62:
            raise Damaged("it is corrupt (a tensor's shape holds something that is not a size)")
    return tuple(sizes)


def plain(tensor: Tensor) -> Tensor:
    """The values of a sparse or quantized tensor as an ordinary one."""
    if tensor.is_quantized or type(tensor).dequantize is not Tensor.dequantize:  # as torchao's subclasses define it
        return tensor.dequantize()
    if tensor.layout == torch.strided:
        return tensor
    if tensor.numel() > max(limits.REPEATED_ELEMENTS, limits.SPARSE_GROWTH * tensor._nnz()):
        raise WorkbenchError(
            f"A sparse tensor of shape {list(tensor.shape)} is past the limit of {limits.REPEATED_ELEMENTS:,} elements "
            "for making it dense. Look it up by name to get it as it is, or leave it out with drop=."
        )
    return tensor.to_dense()


def raw_bytes(chunk: Tensor) -> np.ndarray:
    chunk = chunk.resolve_conj().resolve_neg()
    if chunk.stride() != (1,):
        chunk = chunk.clone(memory_format=torch.contiguous_format)
    return chunk.view(torch.uint8).numpy()


def as_numbers(chunk: Tensor, is_complex: bool) -> np.ndarray:
    if is_complex:
        return chunk.to(torch.complex128).resolve_conj().numpy()
    try:
        return chunk.to(torch.float64).resolve_neg().numpy()
    except RuntimeError:  # packed types, such as pairs of 4-bit floats, can only be compared as bytes
        return raw_bytes(chunk).astype(np.float64)


class Encoding(NamedTuple):
    """How a quantized weight is stored."""

    kind: str
    nbytes: int  # with its scales


class StoredTensor:
    """`storage` is equal for tensors that share memory, and `view` for those that are the very same values.

    `foreign` is what a GGUF or ONNX file says about a tensor whose name and layout are not PyTorch's.
    """

    __slots__ = ("_read", "dtype", "encoding", "foreign", "shape", "storage", "view")
    problem: str | None = None  # why its values cannot be had, if that is known without reading

    def __init__(self, shape: Shape, dtype: torch.dtype, read: Callable[[], Tensor]) -> None:
        self.shape, self.dtype, self._read = shape, dtype, read
        self.storage: Hashable = object()
        self.view: Hashable = self.storage
        self.encoding: Encoding | None = None
        self.foreign: object = None

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def stored_bytes(self) -> int:
        """Fewer than `nbytes`, for a quantized weight that is read as floats."""
        return self.encoding.nbytes if self.encoding else self.nbytes

    def read(self) -> Tensor:
        return self._read()

    def values(self) -> Tensor:
        """Like `read`, but always an ordinary tensor that holds numbers."""
        tensor = self.read()
        if tensor.is_meta:
            raise WorkbenchError("A tensor is on the meta device, so it has no values. Use real weights instead.")
        return plain(tensor)

    def chunks(self) -> Iterator[Tensor]:
        """The flattened values on the CPU, `CHUNK` at a time."""
        if self.numel or self.problem:
            yield from (chunk.cpu() for chunk in self.values().reshape(-1).split(CHUNK))

    def __repr__(self) -> str:
        return f"tensor({dtype_name(self.dtype)}, {list(self.shape)})"


Tensors = Mapping[str, StoredTensor]


class Unreadable(StoredTensor):
    """An entry that stands for a tensor, and whose values cannot be had. `problem` says why, and what to do."""

    __slots__ = ("problem",)

    def __init__(self, shape: Shape, dtype: torch.dtype, problem: str) -> None:
        super().__init__(shape, dtype, self.read)
        self.problem = problem

    def read(self) -> Tensor:
        raise refusal(None, self.problem)


def refusal(name: str | None, problem: str | None) -> WorkbenchError:
    return WorkbenchError(f"Cannot read {repr(name) if name else 'a tensor'}: {problem}.")


def in_memory(tensor: Tensor) -> StoredTensor:
    kind = type(tensor)
    if kind.__module__.startswith("torchao.") and kind.dequantize is Tensor.dequantize:
        return Unreadable(tuple(tensor.shape), tensor.dtype, f"it is a {kind.__name__}, which has no dequantize()")
    stored = StoredTensor(tuple(tensor.shape), tensor.dtype, tensor.detach)
    if kind.__module__.startswith("torchao.") and hasattr(tensor, "__tensor_flatten__"):
        size = sum(getattr(tensor, name).nbytes for name in tensor.__tensor_flatten__()[0])
        stored.encoding = Encoding(f"torchao {kind.__name__}", size)
    if type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and tensor.data_ptr():
        stored.storage = (tensor.device, tensor.untyped_storage().data_ptr())
        stored.view = (stored.storage, tensor.storage_offset(), stored.shape, tensor.stride(), tensor.dtype)
    return stored


class FileTensor(StoredTensor):
    """A strided view of a blob. `offset` counts bytes, and `strides` elements; None means row-major."""

    __slots__ = ("blob", "offset", "span", "strides")

    def __init__(
        self, blob: Blob, dtype: torch.dtype, shape: Shape, offset: int = 0, strides: Sequence[int] | None = None
    ) -> None:
        count = span = math.prod(shape)
        if strides is not None and count:
            span, expected, row_major = 1, 1, True
            for size, stride in zip(reversed(shape), reversed(strides), strict=True):
                span += (size - 1) * stride
                row_major &= size == 1 or stride == expected
                expected *= size
            strides = None if row_major else tuple(strides)
            if count > max(span, limits.REPEATED_ELEMENTS):
                raise OverLimit("a tensor that repeats its values", limits.REPEATED_ELEMENTS, "elements")
        if count and not 0 <= offset <= blob.size - span * dtype.itemsize:
            raise Damaged(f"it is corrupt (a tensor of shape {list(shape)} reaches outside its data)")
        self.shape, self.dtype, self.blob, self.offset, self.strides, self.span = (
            shape,
            dtype,
            blob,
            offset,
            strides,
            span,
        )
        self.storage, self.encoding, self.foreign = blob, None, None
        self.view = (blob, offset, shape, strides if count else None, dtype)

    def read(self) -> Tensor:
        with reading(self.blob.file.path):
            if not self.span:
                return torch.empty(self.shape, dtype=self.dtype, device="cpu")
            size = self.span * self.dtype.itemsize
            # NumPy asks for huge pages, and does not clear them first.
            [flat] = map(
                self._decode, self.blob.stream(self.offset, size, size, lambda count: np.empty(count, np.uint8))
            )
            if self.strides is None:
                return flat.view(self.shape)
            tensor = flat.as_strided(self.shape, self.strides)
            return tensor if self.span == self.numel else tensor.contiguous()

    def chunks(self) -> Iterator[Tensor]:
        if self.strides is not None:
            yield from super().chunks()
        elif self.span:
            yield from map(self._decode, self.blob.stream(self.offset, self.nbytes, CHUNK * self.dtype.itemsize))

    def gather(self, stretches: Iterable[range]) -> Tensor:
        """These elements of a row-major tensor, joined. They must be in rising order."""
        size = self.dtype.itemsize
        in_bytes = (range(self.offset + each.start * size, self.offset + each.stop * size) for each in stretches)
        with reading(self.blob.file.path):
            return self._decode(self.blob.gather(in_bytes))

    def _decode(self, data: bytearray) -> Tensor:
        raw = torch.frombuffer(data, dtype=torch.uint8)
        if self.blob.big_endian != (sys.byteorder == "big"):
            raw = raw.view(-1, self.dtype.itemsize // (2 if self.dtype.is_complex else 1)).flip(1).reshape(-1)
        return raw.view(self.dtype)
