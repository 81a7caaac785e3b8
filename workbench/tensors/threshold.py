"""The k smallest magnitudes of many tensors, exactly, with no sort and no concatenation.

A strided sample brackets the answer. One pass counts what lies outside the bracket and keeps what lies inside, and
the answer is selected among those few. A bracket of half-precision values spans so few keys that each is just counted.
Floats are compared as integers: without the sign bit, the order is the same.
"""

import bisect
import functools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.base.errors import WorkbenchError
from workbench.tensors.bitmask import BitMask, byte_range, pack
from workbench.tensors.chunks import Array, Slab, as_array, as_integers, count_true, map_slabs, require_values

_SAMPLE_SIZE = 1 << 17
_FEW_KEYS = 12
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


class _Tally(NamedTuple):
    """One slab's keys within a bracket."""

    under: dict[int, int]  # for some keys, those at both ends among them, how many are smaller
    inside: Array  # all keys in the gap that those leave

    def below(self, key: int) -> int:
        if key in self.under:
            return self.under[key]
        return self.under[min(self.under) + 1] + int(np.count_nonzero(self.inside < key))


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
        threshold, tallies = self._select(max(k, 1))
        bits = [torch.empty((t.numel() + 7) // 8, dtype=torch.uint8, device=t.device) for t in self._tensors]
        wanted, shares = k - sum(tally.below(threshold) for _, tally in tallies), {}
        for slab, tally in tallies:
            ties = tally.below(threshold + 1) - tally.below(threshold)
            shares[slab.number, slab.start] = min(wanted, ties), ties
            wanted -= min(wanted, ties)

        def mark(slab: Slab) -> None:
            share, ties = shares[slab.number, slab.start]
            takes_all = share == ties
            for offset, chunk in slab.chunks():
                keys = self._keys.of(chunk)
                marked = keys <= threshold if takes_all else keys < threshold
                if share and not takes_all:
                    tied = keys == threshold
                    if (count := int(count_true(tied))) > share:
                        tied &= tied.cumsum(0) <= share
                    marked |= tied
                    share -= min(count, share)
                bits[slab.number][byte_range(offset, len(keys))] = pack(marked)

        map_slabs(mark, self._tensors)
        masks = [BitMask(packed, tensor.shape) for packed, tensor in zip(bits, self._tensors, strict=True)]
        return masks, self._keys.value(threshold) if k else 0.0

    def _select(self, k: int) -> tuple[int, list[tuple[Slab, _Tally]]]:
        """The k-th smallest key, and tallies that cover it."""
        sample = self._sample()
        center = k * len(sample) // self.size
        margin = math.isqrt(len(sample)) + 1  # two standard deviations of a sample rank

        def up_to(key: int) -> int:
            return sum(tally.below(key + 1) for _, tally in tallies)

        while True:
            low = int(sample[center - margin]) if center >= margin else 0
            high = int(sample[center + margin]) if center + margin < len(sample) else self._keys.infinity
            tallies = map_slabs(functools.partial(self._tally, low, high), self._tensors)
            if up_to(low - 1) < k <= up_to(high):
                return low + bisect.bisect_left(range(low, high), k, key=up_to), tallies
            margin *= 4

    def _sample(self) -> Array:
        stride = max(self.size // _SAMPLE_SIZE, 31) | 1
        while any(stride % factor == 0 for factor in (3, 5, 7)):  # or it would fall on one position of every kernel
            stride += 2
        picked = [self._keys.of(tensor.detach().reshape(-1)[::stride].cpu().clone()) for tensor in self._tensors]
        return np.sort(np.concatenate(picked), kind="stable" if picked[0].itemsize == 2 else None)  # a radix sort

    def _tally(self, low: int, high: int, slab: Slab) -> _Tally:
        # The ends are only counted: half of a pruned tensor may sit on one.
        is_narrow = high - low < _FEW_KEYS
        under = dict.fromkeys(range(low, high + 2) if is_narrow else (low, low + 1, high, high + 1), 0)
        inside = []
        for _, chunk in slab.chunks():
            keys, before = self._keys.of(chunk), 0
            if keys.max() > self._keys.infinity:
                raise self._keys.nan_error(self._names[slab.number])
            if not is_narrow:
                within = keys >= low
                before = len(keys) - count_true(within)
                within &= keys <= high
                keys = keys.take(np.flatnonzero(within)) if chunk.is_cpu else keys[within]
                between = keys[(keys > low) & (keys < high)]
                inside.append(between if chunk.is_cpu else between.cpu().numpy())
            for key in under:
                under[key] += before + count_true(keys < key)
        return _Tally({key: int(count) for key, count in under.items()}, np.concatenate(inside) if inside else None)
