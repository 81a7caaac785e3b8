"""Values that a tensor on the meta device will have, which are read and computed lazily."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from workbench.tensors.bitmask import BitMask
from workbench.tensors.chunks import Array, Slab, empty_tensor, require_values
from workbench.tensors.shards import local

_STRETCHES, _STRETCH = 64, 512  # of a sample: many and short, since each row has a scale of its own
LARGEST_UNIT = 1 << 20  # elements that must be seen together, for work that still counts as done by chunks
_BAND = 1 << 18  # elements that are handled at a time
DEFERRED: Any = WeakIdKeyDictionary()  # by meta tensor


class Values(NamedTuple):
    tensor: Tensor  # contiguous, on the CPU, and the reader's to overwrite
    mask: BitMask | None = None


class Deferred:
    """A way to get a tensor. It never changes: an edit makes a new one on top of it."""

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
        """A few contiguous runs of values, as a cheap sample of the whole."""
        raise NotImplementedError

    @property
    def has_mask(self) -> bool:
        return False

    @property
    def read_bytes(self) -> int:
        """The size of the largest tensor that `read` goes through."""
        return self.nbytes

    @property
    def held_bytes(self) -> int:
        """The same for `chunks`: zero if it does without a whole tensor."""
        return self.read_bytes


class Derived(Deferred):
    def __init__(self, parent: Deferred, shape: tuple[int, ...] | None = None) -> None:
        super().__init__(parent.shape if shape is None else shape, parent.dtype)
        self.parent = parent

    def sample(self) -> Tensor:
        return self.parent.sample()

    @property
    def has_mask(self) -> bool:
        return self.parent.has_mask

    @property
    def read_bytes(self) -> int:
        return self.parent.read_bytes


class Given(Deferred):
    """Values that are in memory already, such as those of a new layer."""

    def __init__(self, values: Tensor) -> None:
        super().__init__(tuple(values.shape), values.dtype)
        self._values = values.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)

    def read(self) -> Values:
        return Values(self._values.clone())

    def sample(self) -> Tensor:
        return sample_of(self._values)


class IndexSelected(Derived):
    """Only these indices along these axes."""

    def __init__(self, parent: Deferred, kept: Mapping[int, Tensor]) -> None:
        super().__init__(parent, tuple(len(kept[a]) if a in kept else n for a, n in enumerate(parent.shape)))
        self.kept = kept
        self._kept = {axis: indices.numpy() for axis, indices in kept.items()}
        self._rows = self._kept.pop(0, np.arange(parent.shape[0]))
        self._streams = self.numel > 0 and math.prod(parent.shape[1:]) <= LARGEST_UNIT
        self._streams &= bool((np.diff(self._rows) > 0).all())

    def read(self) -> Values:
        tensor, mask = self.parent.read()
        tensor = self._cut(tensor)
        return Values(tensor, None if mask is None else BitMask.from_dense(self._cut(mask.dense())))

    def chunks(self) -> Iterator[Tensor]:
        if not self._streams:
            yield from super().chunks()
            return
        first, row_shape = 0, self.parent.shape[1:]
        for band in in_multiples(self.parent.chunks(), math.prod(row_shape)):
            source = _as_words(band).reshape(-1, *row_shape)
            start, stop = np.searchsorted(self._rows, [first, first + len(source)])
            if start < stop:
                kept = self._cut_band(source, self._rows[start:stop] - first)
                yield torch.from_numpy(kept.reshape(-1).view(np.uint8)).view(self.dtype)
            first += len(source)

    @property
    def held_bytes(self) -> int:
        return self.parent.held_bytes if self._streams else self.read_bytes

    def _cut(self, whole: Tensor) -> Tensor:
        """A band of rows at a time, so that cutting two axes needs no third copy."""
        result = empty_tensor(self.shape, whole.dtype)
        source, target = _as_words(whole), _as_words(result)
        step = max(1, _BAND // max(1, math.prod(whole.shape[1:])))
        for start in range(0, len(target), step):
            target[start : start + step] = self._cut_band(source, self._rows[start : start + step])
        return result

    def _cut_band(self, source: Array, rows: Array) -> Array:
        band = source[rows]
        for axis, indices in self._kept.items():
            band = band.take(indices, axis, mode="clip")
        return band


def _as_words(tensor: Tensor) -> Array:
    """The same memory in NumPy, whether or not it knows the dtype."""
    return tensor.view(torch.uint8).numpy().view(f"{'u' if tensor.itemsize <= 8 else 'V'}{tensor.itemsize}")


def chunks_of(tensor: Tensor) -> Iterator[Tensor]:
    return (chunk for _, chunk in Slab(0, tensor, 0, tensor.numel()).chunks(_BAND))


def in_multiples(chunks: Iterable[Tensor], unit: int) -> Iterator[Tensor]:
    """The same values, in contiguous chunks whose lengths are multiples of the unit, as their total is."""
    waiting, count = [], 0
    for chunk in chunks:
        waiting.append(chunk.contiguous())
        count += len(chunk)
        if count >= unit:
            # NumPy, since PyTorch would start a team of threads within each of ours.
            joined = waiting[0] if len(waiting) == 1 else _joined(waiting)
            count %= unit
            yield joined[: len(joined) - count]
            waiting = [joined[len(joined) - count :]] if count else []


def _joined(chunks: list[Tensor]) -> Tensor:
    return torch.from_numpy(np.concatenate([chunk.view(torch.uint8).numpy() for chunk in chunks])).view(chunks[0].dtype)


def sample_stretches(numel: int) -> list[range]:
    """They begin at whole multiples of their length, so N:M tiles stay whole."""
    count = numel // _STRETCH
    if count <= _STRETCHES:
        return [range(numel)]
    starts = ((2 * n + 1) * count // (2 * _STRETCHES) * _STRETCH for n in range(_STRETCHES))
    return [range(start, start + _STRETCH) for start in starts]


def sample_of(tensor: Tensor) -> Tensor:
    flat = tensor.reshape(-1)
    return torch.cat([flat[each.start : each.stop] for each in sample_stretches(len(flat))])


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
