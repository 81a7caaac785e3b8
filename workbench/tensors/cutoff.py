"""The k smallest magnitudes of tensors that are never all in one place: in files, or sharded over processes.

Each pass counts, for each tensor, what lies below a bracket and in a histogram inside it, and the bracket narrows to
one bin until that is one value. Only counts are kept, and counts add up. The result is that of `Magnitudes.smallest`.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.tensors.bitmask import BitMask, byte_range, pack
from workbench.tensors.chunks import Array, Slab, as_integers, count_true, map_in_threads
from workbench.tensors.threshold import Keys

_MASKED = -1  # the key of a masked weight, which goes before other zeros
_WIDENING = 16  # after a bracket has missed
_FEW_KEYS = 10
_MOST_BINS = 1 << 16
_MOST_COUNTERS = 1 << 22


class Cutoff(NamedTuple):
    """All keys below `key` are taken. Of the `ties` that each tensor has at it, its first `taken` are too."""

    key: int
    ties: list[int]
    taken: list[int]


def keys_of(tensor: Tensor, mask: BitMask | None, keys: Keys) -> Iterator[Array]:
    """The tensor's keys, a chunk at a time."""
    for offset, chunk in Slab(0, tensor, 0, tensor.numel()).chunks():
        found = keys.of(chunk)
        if mask is not None:
            found[mask.flags(offset, chunk)] = _MASKED
        yield found


def bracket(samples: Sequence[Tensor], sizes: Sequence[int], k: int, keys: Keys, slack: float) -> tuple[int, int]:
    """Keys that probably lie `slack` of all the ranks to each side of the k-th, from a sample of each tensor."""
    sampled = np.concatenate([keys.of(sample.cpu().contiguous()) for sample in samples])
    weights = np.concatenate([np.full(len(s), size / max(len(s), 1)) for s, size in zip(samples, sizes, strict=True)])
    order, total = np.argsort(sampled, kind="stable"), sum(sizes)
    low, high = np.searchsorted(weights[order].cumsum(), [k - slack * total, k + slack * total])
    ends = [
        min(int(sampled[order[place]]), keys.infinity) if place < len(order) else keys.infinity for place in (low, high)
    ]
    return ends[0] if low and ends[0] else _MASKED, ends[1]


def find_cutoff(
    names: Sequence[str],
    read: Callable[[int], Iterable[Array]],
    k: int,
    keys: Keys,
    *,
    guess: tuple[int, int] | None = None,
    threads: int = 1,
    add_up: Callable[[Tensor], Tensor] = lambda counts: counts,
) -> Cutoff:
    """`read(n)` gives the n-th tensor's keys lazily, once for each pass. `add_up` all-reduces the counts."""
    low, high = guess or (_MASKED, keys.infinity)
    most_bins = min(max(_MOST_COUNTERS // len(names), 16), _MOST_BINS)
    while True:
        shift = ((high - low) // most_bins).bit_length()
        count = functools.partial(_count, low=low, high=high, shift=shift, keys=keys)
        counts = add_up(torch.stack(map_in_threads(count, list(map(read, range(len(names)))), threads))).numpy()
        for number in np.flatnonzero(counts[:, 0]).tolist():
            raise keys.nan_error(names[number])
        running = counts[:, 1:].sum(0).cumsum()  # below the bracket, then up to the end of each bin
        place = int(np.searchsorted(running, max(k, 1)))
        if place == 0:
            low, high = max(low - _WIDENING * (high + 1 - low), _MASKED), low - 1
        elif place == len(running):
            low, high = high + 1, min(high + _WIDENING * (high + 1 - low), keys.infinity)
        elif shift:
            low, high = low + ((place - 1) << shift), min(low + (place << shift) - 1, high)
        else:
            ties = counts[:, 1 + place]
            taken = np.clip(k - running[place - 1] - (ties.cumsum() - ties), 0, ties)
            return Cutoff(low + place - 1, ties.tolist(), taken.tolist())


def _count(chunks: Iterable[Array], low: int, high: int, shift: int, keys: Keys) -> Tensor:
    """Whether there is NaN, how many keys are below `low`, and how many are in each bin from there to `high`."""
    counts = np.zeros(3 + ((high - low) >> shift), np.int64)
    for found in chunks:
        counts[0] += bool(found.max() > keys.infinity)
        if high - low < _FEW_KEYS:  # as with 16-bit floats. A comparison for each beats gathering.
            counts[1:] += np.diff([0, *(int(count_true(found < key)) for key in range(low, high + 2))])
            continue
        within = found >= low
        counts[1] += len(found) - int(count_true(within))
        within &= found <= high
        if isinstance(found, np.ndarray):
            np.add.at(counts[2:], (found.take(np.flatnonzero(within)) - low) >> shift, 1)
        else:
            counts[2:] += torch.bincount((found[within] - low) >> shift, minlength=len(counts) - 2).cpu().numpy()
    return torch.from_numpy(counts)


def marks(chunks: Iterable[Array], test: Callable[[Array], Array], shape: Sequence[int]) -> BitMask:
    """The positions whose keys pass the test."""
    bits, offset = torch.empty((math.prod(shape) + 7) // 8, dtype=torch.uint8, device="cpu"), 0
    for found in chunks:
        bits[byte_range(offset, len(found))] = pack(test(found))
        offset += len(found)
    return BitMask(bits, shape)


class CutoffApplier:
    """Applies a cutoff to one tensor. It must be given the keys in order, and overwrites them."""

    def __init__(self, cutoff: Cutoff, number: int) -> None:
        self.key, self.ties, self.wanted = cutoff.key, cutoff.ties[number], cutoff.taken[number]

    def _limit(self, found: Array) -> int:
        """Exactly the keys below it are taken, once the wanted ties in a chunk that has too many have been lowered."""
        if self.wanted in (0, self.ties):
            return self.key + bool(self.wanted)
        ties = found == self.key
        count, wanted = int(count_true(ties)), self.wanted
        self.ties, self.wanted = self.ties - count, max(wanted - count, 0)
        if count <= wanted:
            return self.key + 1
        found[np.flatnonzero(ties)[:wanted]] -= 1
        return self.key

    def flags(self, found: Array) -> Array:
        return found < self._limit(found)

    def zeroed(self, chunk: Tensor, found: Array) -> Tensor:
        """A copy of the chunk with zeros at what is taken. Integer arithmetic has no branch and no cast."""
        np.subtract(self._limit(found) - 1, found, out=found)
        found >>= 8 * found.itemsize - 1  # all ones where the weight stays
        words = as_integers(chunk).numpy()
        found = found.astype(words.dtype, copy=False)
        found &= words
        return torch.from_numpy(found).view(chunk.dtype)
