"""Values that a tensor on the meta device will have, which are read and worked out only when they are asked for."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from workbench.tensors.bitmask import BitMask
from workbench.tensors.chunks import Slab, empty_tensor, require_values
from workbench.tensors.shards import local

SAMPLE_STRETCHES, STRETCH = 8, 4096
_BAND = 1 << 18  # elements that are handled at a time
DEFERRED: Any = WeakIdKeyDictionary()  # by meta tensor


class Values(NamedTuple):
    tensor: Tensor  # contiguous, on the CPU, and the reader's to overwrite
    mask: BitMask | None = None


class Deferred:
    """A way to get a tensor. It never changes: an edit makes a new one on top of it."""

    streams = False  # whether `chunks` does without the whole tensor

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.shape, self.dtype = shape, dtype
        self.numel = math.prod(shape)
        self.nbytes = self.numel * dtype.itemsize

    def read(self) -> Values:
        raise NotImplementedError

    def chunks(self) -> Iterator[Tensor]:
        """The flattened values, in pieces that must not be written to."""
        yield from chunks_of(self.read().tensor)

    def sample(self) -> Tensor:
        """A few stretches of values, which are quick to get and distributed about as the whole is."""
        raise NotImplementedError

    @property
    def has_mask(self) -> bool:
        return False


class Derived(Deferred):
    def __init__(self, parent: Deferred, shape: tuple[int, ...] | None = None) -> None:
        super().__init__(parent.shape if shape is None else shape, parent.dtype)
        self.parent = parent

    def sample(self) -> Tensor:
        return self.parent.sample()

    @property
    def has_mask(self) -> bool:
        return self.parent.has_mask


class Given(Deferred):
    """Values that are in memory already, such as those of a new layer."""

    def __init__(self, values: Tensor) -> None:
        super().__init__(tuple(values.shape), values.dtype)
        self._values = values.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)

    def read(self) -> Values:
        return Values(self._values.clone())

    def sample(self) -> Tensor:
        return sample_of(self._values)


class Kept(Derived):
    """Only these indices along these axes."""

    def __init__(self, parent: Deferred, kept: Mapping[int, Tensor]) -> None:
        super().__init__(parent, tuple(len(kept[a]) if a in kept else n for a, n in enumerate(parent.shape)))
        self._kept = dict(kept)

    def read(self) -> Values:
        tensor, mask = self.parent.read()
        tensor = self._cut(tensor)
        return Values(tensor, None if mask is None else BitMask.from_dense(self._cut(mask.dense())))

    def _cut(self, whole: Tensor) -> Tensor:
        """A band of rows at a time, so that cutting two axes needs no third copy. Bytes, so that any dtype works."""
        result = empty_tensor(self.shape, whole.dtype)
        raw = f"u{whole.itemsize}" if whole.itemsize <= 8 else f"V{whole.itemsize}"
        source, target = (tensor.view(torch.uint8).numpy().view(raw) for tensor in (whole, result))
        step = max(1, _BAND // max(1, math.prod(whole.shape[1:])))
        for start in range(0, len(target), step):
            rows = slice(start, start + step)
            band = source[self._kept[0].numpy()[rows]] if 0 in self._kept else source[rows]
            for axis, indices in self._kept.items():
                band = band.take(indices.numpy(), axis, mode="clip") if axis else band
            target[rows] = band
        return result


def chunks_of(tensor: Tensor) -> Iterator[Tensor]:
    return (chunk for _, chunk in Slab(0, tensor, 0, tensor.numel()).chunks(_BAND))


def stretch_starts(numel: int) -> list[int]:
    """Where the stretches of a sample begin. They are whole multiples of their length, so N:M tiles stay whole."""
    count = numel // STRETCH
    if count <= SAMPLE_STRETCHES:
        return list(range(0, numel, STRETCH))
    return [(2 * n + 1) * count // (2 * SAMPLE_STRETCHES) * STRETCH for n in range(SAMPLE_STRETCHES)]


def sample_of(tensor: Tensor) -> Tensor:
    flat = tensor.reshape(-1)
    return torch.cat([flat[:0], *(flat[start : start + STRETCH] for start in stretch_starts(len(flat)))])


def deferred_of(tensor: Tensor) -> Deferred | None:
    found: Deferred | None = DEFERRED.get(tensor) if tensor.is_meta else None
    return found if found is not None and found.shape == tensor.shape else None


def require_readable(name: str, tensor: Tensor) -> None:
    """For work that also takes deferred values and shards."""
    if deferred_of(tensor) is None:
        require_values(name, local(tensor))


def values_of(tensor: Tensor) -> Tensor:
    """The tensor itself, or the values that it stands for, read now."""
    return tensor if (deferred := deferred_of(tensor)) is None else deferred.read().tensor
