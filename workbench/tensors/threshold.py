"""The k smallest magnitudes of many tensors, exactly, with no sort and no concatenation.

A strided sample brackets the answer. One pass counts what lies outside the bracket and keeps what lies inside, and
the answer is selected among those few. Floats are compared as integers: without the sign bit, the order is the same.
"""

import functools
import math
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from workbench.base.errors import WorkbenchError
from workbench.tensors.bitmask import BitMask, byte_range, pack
from workbench.tensors.chunks import Array, Slab, as_array, as_integers, count_true, map_slabs, require_values

_SAMPLE_SIZE = 1 << 18
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Keys:
    """Magnitudes as integers that sort in the same order, in a dtype that holds all the given ones."""

    def __init__(self, dtypes: Iterable[torch.dtype]) -> None:
        floats = {dtype if dtype in _FLOATS else torch.float64 for dtype in dtypes}
        self._dtype = functools.reduce(torch.promote_types, floats or {torch.float32})
        infinity = as_integers(torch.tensor([math.inf], dtype=self._dtype, device="cpu"))
        self._key_dtype, self.infinity = infinity.dtype, int(infinity)  # NaN lies above it
        self._without_sign = torch.iinfo(infinity.dtype).max

    def of(self, chunk: Tensor) -> Array:
        return as_array(as_integers(chunk.to(self._dtype))) & self._without_sign

    def value(self, key: int) -> float:
        return float(torch.tensor([max(key, 0)], dtype=self._key_dtype, device="cpu").view(self._dtype))

    @staticmethod
    def nan_error(name: str) -> WorkbenchError:
        return WorkbenchError(
            f"'{name}' holds NaN, so its weights cannot be ranked. "
            "Reload it from a good checkpoint, or leave it out of the target."
        )


class Magnitudes:
    """The absolute values of some named tensors, as one sequence."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            require_values(name, tensor)
            if tensor.is_complex():
                raise WorkbenchError(f"'{name}' is complex. Only real tensors can be ranked by magnitude.")
        self._names = list(tensors)
        self._tensors = list(tensors.values())
        self.size = sum(tensor.numel() for tensor in self._tensors)
        self._keys = Keys(tensor.dtype for tensor in self._tensors)

    def kth(self, k: int) -> float:
        """The k-th smallest magnitude, counting from 1."""
        return self._keys.value(self._select(k)[0])

    def smallest(self, k: int) -> tuple[list[BitMask], float]:
        """Masks that mark exactly k elements, and the largest magnitude among them. Earlier ties are taken first."""
        threshold, below = self._select(max(k, 1))
        bits = [torch.empty((t.numel() + 7) // 8, dtype=torch.uint8, device=t.device) for t in self._tensors]

        def mark_below(slab: Slab) -> int:
            ties = 0
            for offset, chunk in slab.chunks():
                keys = self._keys.of(chunk)
                bits[slab.number][byte_range(offset, len(chunk))] = pack(keys < threshold)
                ties += count_true(keys == threshold)
            return int(ties)

        wanted = k - below
        for slab, ties in map_slabs(mark_below, self._tensors):
            if ties and wanted:
                wanted -= self._mark_ties(slab, bits[slab.number], threshold, wanted)
        masks = [BitMask(packed, tensor.shape) for packed, tensor in zip(bits, self._tensors, strict=True)]
        return masks, self._keys.value(threshold) if k else 0.0

    def _mark_ties(self, slab: Slab, bits: Tensor, threshold: int, wanted: int) -> int:
        taken = 0
        for offset, chunk in slab.chunks():
            ties = self._keys.of(chunk) == threshold
            count = int(count_true(ties))
            if count > wanted - taken:
                count = wanted - taken
                ties &= ties.cumsum(0) <= count
            bits[byte_range(offset, len(chunk))] |= pack(ties)
            taken += count
            if taken == wanted:
                break
        return taken

    def _select(self, k: int) -> tuple[int, int]:
        """The k-th smallest key, and how many keys are smaller."""
        sample = self._sample()
        centre = k * len(sample) // self.size
        margin = 2 * math.isqrt(len(sample)) + 1  # four standard deviations of a sample rank
        while True:
            low = int(sample[centre - margin]) if centre >= margin else 0
            high = int(sample[centre + margin]) if centre + margin < len(sample) else self._keys.infinity
            under_low, up_to_low, inside, up_to_high = self._count(low, high)
            if under_low < k <= up_to_low:
                return low, under_low
            if up_to_low < k <= up_to_low + len(inside):
                rank = k - up_to_low - 1
                inside.partition(rank)
                return int(inside[rank]), up_to_low + int(np.count_nonzero(inside < inside[rank]))
            if under_low < k <= up_to_high:
                return high, up_to_low + len(inside)
            margin *= 8

    def _sample(self) -> Array:
        stride = max(self.size // _SAMPLE_SIZE, 31) | 1
        while any(stride % factor == 0 for factor in (3, 5, 7)):  # or it would fall on one position of every kernel
            stride += 2
        picked = [self._keys.of(tensor.detach().reshape(-1)[::stride].cpu().clone()) for tensor in self._tensors]
        return np.sort(np.concatenate(picked))

    def _count(self, low: int, high: int) -> tuple[int, int, Array, int]:
        """How many keys are under `low` and up to it, the keys strictly between, and how many are up to `high`."""

        def count(slab: Slab) -> tuple[int, int, Array, int]:
            under_low = at_low = in_bracket = 0
            inside = []
            for _, chunk in slab.chunks():
                keys = self._keys.of(chunk)
                if keys.max() > self._keys.infinity:
                    raise self._keys.nan_error(self._names[slab.number])
                within = keys >= low
                under_low += len(keys) - int(count_true(within))
                within &= keys <= high
                near = keys.take(np.flatnonzero(within)) if chunk.is_cpu else keys[within]
                # The ends are only counted: half of a pruned tensor may sit on one.
                in_bracket += len(near)
                at_low += int(count_true(near == low))
                near = near[(near > low) & (near < high)]
                inside.append(near if chunk.is_cpu else near.cpu().numpy())
            return under_low, under_low + at_low, np.concatenate(inside), under_low + in_bracket

        under, up_to_low, inside, up_to_high = zip(*(part for _, part in map_slabs(count, self._tensors)), strict=True)
        return sum(under), sum(up_to_low), np.concatenate(inside), sum(up_to_high)
