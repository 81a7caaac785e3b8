"""Histograms and zero counts of tensors, from counting the top 16 bits of each value as a float32.

Those bins are the same for every tensor and under 0.8% wide, so counts add up across layers and shards.
"""

import functools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workbench.tensors.checksum import checksums
from workbench.tensors.chunks import Slab, as_array, as_integers, count_true, has_values, map_slabs
from workbench.tensors.deferred import Deferred, Derived

_BINS = 1 << 16
_SIGN = 0x8000
_INFINITY = 0x7F80
_FEW = 4096  # below this many values, sorting beats clearing 65,536 counters


@dataclass(frozen=True, eq=False)
class Statistics:
    """`bins` and `counts` cover the finite values that are not zero. If `estimated`, counts come from a sample."""

    size: int
    zeros: int
    nans: int
    infinities: int
    bins: NDArray[np.uint16]
    counts: NDArray[np.int64]
    estimated: bool = False

    @staticmethod
    def total(parts: Iterable["Statistics"]) -> "Statistics":
        parts = list(parts)
        if len(parts) == 1:
            return parts[0]
        counts = np.zeros(_BINS, np.int64)
        for part in parts:
            counts[part.bins] += part.counts
        bins = np.flatnonzero(counts)
        size, zeros, nans, infinities = (
            sum(getattr(part, field) for part in parts) for field in ("size", "zeros", "nans", "infinities")
        )
        return Statistics(
            size, zeros, nans, infinities, bins.astype(np.uint16), counts[bins], any(p.estimated for p in parts)
        )

    @property
    def sparsity(self) -> float:
        return self.zeros / self.size if self.size else 0.0

    def count_below(self, magnitudes: NDArray[np.float64], sign: int = 0) -> NDArray[np.float64]:
        """About how many non-zero values are smaller in magnitude than each given one. `sign` of ±1 takes one side."""
        edges, running = self._cumulative(sign)
        return np.interp(magnitudes, edges, running)

    def magnitude_at(self, shares: NDArray[np.float64]) -> NDArray[np.float64]:
        """Approximate quantiles of the magnitudes, zeros included."""
        edges, running = self._cumulative(0)
        ranks = shares * self.size - self.zeros
        return np.where(ranks > 0, np.interp(ranks, running, edges), 0.0)

    def histogram(self, bins: int = 80, limit: float | None = None) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Counts of the non-zero values, and bin edges, on a range from -limit to limit. `bins` is even.

        The default range leaves out the largest 0.1%, which would otherwise squeeze the rest into a spike.
        """
        if limit is None:
            edges, running = self._cumulative(0)
            limit = float(edges[min(np.searchsorted(running, 0.999 * running[-1]), len(edges) - 1)]) or 1.0
        side = np.linspace(0.0, limit, bins // 2 + 1)
        negative, positive = (np.diff(self.count_below(side, sign)) for sign in (-1, 1))
        return np.concatenate([negative[::-1], positive]), np.concatenate([-side[:0:-1], side])

    def _cumulative(self, sign: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Knots of the cumulative count against magnitude, interpolated linearly within each bin."""
        chosen = np.ones(len(self.bins), bool) if sign == 0 else (self.bins >= _SIGN) == (sign < 0)
        bins, where = np.unique(self.bins[chosen] & (_SIGN - 1), return_inverse=True)
        if not len(bins):
            return np.zeros(1), np.zeros(1)
        counts = np.bincount(where, self.counts[chosen])
        starts = bins.astype(np.uint32) << 16
        edges = np.stack([starts, starts | 0xFFFF], 1).view(np.float32).astype(np.float64)
        running = np.cumsum(counts)
        return edges.ravel(), np.stack([running - counts, running], 1).ravel()


def statistics(tensors: Sequence[Tensor]) -> list[Statistics]:
    """The statistics of each tensor, computed where it is. One with no values to read counts as empty."""
    readable = [index for index, tensor in enumerate(tensors) if has_values(tensor)]
    parts: list[list[Statistics]] = [[] for _ in tensors]
    for slab, part in map_slabs(_of_slab, [tensors[index] for index in readable]):
        parts[readable[slab.number]].append(part)
    return [Statistics.total(each) for each in parts]


def _of_slab(slab: Slab) -> Statistics:
    size = slab.stop - slab.start
    if size < _FEW and slab.tensor.is_cpu:
        values = _as_float32(next(slab.chunks())[1]).numpy()
        bins, counts = np.unique(values.view(np.uint32) >> 16, return_counts=True)
        zeros = size - int(np.count_nonzero(values))
    else:
        every, zeros = 0, 0
        for _, chunk in slab.chunks(cpu_size=1 << 20):
            floats = chunk.contiguous() if chunk.dtype == torch.bfloat16 and chunk.is_cpu else _as_float32(chunk)
            found = torch.bincount(_top_bits(floats), minlength=_BINS)
            every += found  # type: ignore[assignment]
            if floats.dtype == torch.bfloat16:  # each has a bin of its own
                zeros += int(found[0] + found[_SIGN])
            elif not floats.is_cpu or found[0] or found[_SIGN]:  # a zero would be in one of these two bins
                zeros += count_true(as_array(floats) == 0)
        dense = torch.as_tensor(every, device="cpu").cpu().numpy()
        bins = np.flatnonzero(dense)
        counts = dense[bins]
    magnitude = bins & (_SIGN - 1)
    not_finite = int(counts[magnitude >= _INFINITY].sum())
    nans = sum(int(_as_float32(chunk).isnan().sum()) for _, chunk in slab.chunks()) if not_finite else 0
    kept = (magnitude > 0) & (magnitude < _INFINITY)
    return Statistics(size, int(zeros), nans, not_finite - nans, bins[kept].astype(np.uint16), counts[kept])


def _top_bits(floats: Tensor) -> Tensor:
    if floats.dtype == torch.bfloat16:
        return torch.from_numpy(as_integers(floats).numpy().view(np.uint16).astype(np.int32))
    if floats.is_cpu:  # PyTorch cannot shift unsigned integers, and would need a second pass
        return torch.from_numpy((floats.numpy().view(np.uint32) >> 16).view(np.int32))
    return (floats.view(torch.int32) >> 16) & 0xFFFF


def _as_float32(chunk: Tensor) -> Tensor:
    values = chunk.abs() if chunk.is_complex() else chunk
    if values.dtype == torch.float64:  # rounding must not turn a number into zero or infinity
        limits = torch.finfo(torch.float32)
        clamped = values.abs().clamp(limits.tiny, limits.max).copysign(values)
        values = torch.where(values.isfinite() & (values != 0), clamped, values)
    return values.float().contiguous()


class StatisticsCache:
    """Remembers statistics by a checksum of the contents, so it notices every change and keeps no tensor alive."""

    def __init__(self, capacity: int = 1 << 26) -> None:
        self._known: OrderedDict[Hashable, Statistics] = OrderedDict()
        self._room = capacity
        self._lock = threading.Lock()

    def __call__(self, tensors: Sequence[Tensor]) -> list[Statistics]:
        keys = checksums(tensors)
        with self._lock:
            new = {key: tensor for key, tensor in zip(keys, tensors, strict=True) if key not in self._known}
            for key, computed in zip(new, statistics(list(new.values())), strict=True):
                self._known[key] = computed
                self._room -= _bytes(computed)
            for key in keys:
                self._known.move_to_end(key)
            found = [self._known[key] for key in keys]
            while self._room < 0:
                self._room += _bytes(self._known.popitem(last=False)[1])
        return found


_of_deferred: "weakref.WeakKeyDictionary[Deferred, Statistics]" = weakref.WeakKeyDictionary()


def deferred_statistics(values: Deferred, *, exact: bool) -> Statistics:
    """Of all the values, or else scaled up from a sample of them. Either is worked out once."""
    known = _of_deferred.get(values)
    if known is None or (exact and known.estimated):
        [known] = statistics([values.read().tensor if exact else values.sample()])
        if known.size != values.numel or (not exact and isinstance(values, Derived)):
            scale = values.numel / known.size
            zeros, nans, infinities = (round(count * scale) for count in (known.zeros, known.nans, known.infinities))
            counts = (known.counts * scale).round().astype(np.int64)
            known = Statistics(values.numel, zeros, nans, infinities, known.bins, counts, estimated=True)
        _of_deferred[values] = known
    return known


@functools.cache
def shared_cache() -> StatisticsCache:
    return StatisticsCache()


def _bytes(item: Statistics) -> int:
    return 600 + item.bins.nbytes + item.counts.nbytes
