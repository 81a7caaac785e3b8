"""N:M and block pruning of one tensor as it is read, a band at a time."""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from workbench.analysis.solvers.patterns import Pattern
from workbench.base.errors import WorkbenchError
from workbench.model.structure.weights import Axes
from workbench.surgery.pruning.deferred.thresholds import Pruned
from workbench.tensors.bitmask import BitMask, pack, zero_marked
from workbench.tensors.chunks import Array, Slab, as_integers
from workbench.tensors.deferred import LARGEST_UNIT, Deferred, Values, in_multiples
from workbench.tensors.threshold import Keys

_BAND = 1 << 18  # elements
_BYTES_PER_BLOCK = 56  # of scores, their order and running counts
_SPARE_BYTES = 400 * 10**6


class _Zeros:
    """Where each band is zero, worked out afresh on each pass."""

    def __init__(self, bands: Sequence[Tensor]) -> None:
        self._bands = bands

    def __iter__(self) -> Iterator[Tensor]:
        return (band == 0 for band in self._bands)


class Blocks(Pruned):
    def __init__(self, name: str, parent: Deferred, amount: float, pattern: Pattern, axes: Axes) -> None:
        super().__init__(parent)
        self._name, self._amount, self._pattern, self._axes = name, amount, pattern, axes
        needed = 2 * self.numel + _BYTES_PER_BLOCK * self.numel // (pattern.outputs * pattern.inputs)
        if needed > 2 * self.nbytes + _SPARE_BYTES:
            raise WorkbenchError(f"'{name}' has too many {pattern} blocks to rank as a stream. Use larger blocks.")

    def _choose(self, values: Values) -> BitMask:
        if values.mask is not None:
            zero_marked([values.tensor], [values.mask])
        axis, size = self._axes.outputs, self._pattern.outputs
        bands = values.tensor.split(size * max(1, _BAND * self.shape[axis] // (self.numel * size)), axis)
        if any(band.isnan().any() for band in bands):
            raise Keys.nan_error(self._name)
        axes, wanted = [self._axes] * len(bands), round(self._amount * self.numel)
        marked = self._pattern.lowest_blocks(map(torch.abs, bands), _Zeros(bands), axes, wanted)
        return BitMask.from_dense(torch.cat(marked, axis))

    def sample(self) -> Tensor:
        sample = self.parent.sample()
        return sample.masked_fill(torch.arange(len(sample), device="cpu") % 100 < 100 * self._amount, 0)


@functools.lru_cache(maxsize=8)
def _later_members(count: int, size: int, stride: int) -> Array:
    """For each element, how many of its tile come after it."""
    return np.tile(np.arange(size, dtype=np.min_scalar_type(size))[::-1].repeat(stride), count // (size * stride))


class NMPruned(Pruned):
    """N:M. Tiles are ranked apart, so a band of whole tiles needs no other."""

    def __init__(self, name: str, parent: Deferred, pattern: Pattern, axes: Axes) -> None:
        super().__init__(parent)
        self._name, self._pattern = name, pattern
        self._stride = math.prod(self.shape[axes.inputs + 1 :])  # between the members of a tile

    def _lowest(self, band: Tensor, masked: Array | None, stride: int) -> Array:
        """Each member's rank is how many others go before it. For a few members, that beats sorting many times over."""
        keys, size = Keys([self.dtype]), self._pattern.inputs
        found = keys.of(band)
        if found.max() > keys.infinity:
            raise keys.nan_error(self._name)
        if masked is not None:
            found[masked] = -1
        later = _later_members(len(found), size, stride)
        ranks = later.copy()
        for apart in range(1, size):
            gap = apart * stride
            goes_first = found[:-gap] <= found[gap:]
            goes_first &= later[:-gap] >= apart
            ranks[:-gap] -= goes_first.view(np.uint8)
            ranks[gap:] += goes_first.view(np.uint8)
        return ranks < size - (self._pattern.kept or 0)

    def chunks(self) -> Iterator[Tensor]:
        if self.held_bytes == self.read_bytes:
            yield from super().chunks()
            return
        for band in in_multiples(self.parent.chunks(), self._pattern.inputs * self._stride):
            stays = ~self._lowest(band, None, self._stride)
            yield torch.from_numpy(as_integers(band).numpy() * stays).view(self.dtype)

    @property
    def held_bytes(self) -> int:
        is_narrow = self._pattern.inputs * self._stride <= LARGEST_UNIT
        return self.parent.held_bytes if is_narrow and not self.parent.has_mask else self.read_bytes

    def _choose(self, values: Values) -> BitMask:
        unit = math.lcm(8, self._pattern.inputs * self._stride)  # each band starts on a byte of the mask
        bands = Slab(0, values.tensor, 0, self.numel).chunks(unit * max(1, _BAND // unit))
        flags = (self._lowest(band, values.mask and values.mask.flags(at, band), self._stride) for at, band in bands)
        return BitMask(torch.cat(list(map(pack, flags))), self.shape)

    def sample(self) -> Tensor:
        sample = self.parent.sample().nan_to_num()
        sample = sample[: len(sample) - len(sample) % self._pattern.inputs]
        return sample.masked_fill(torch.from_numpy(self._lowest(sample, None, 1)), 0)
