"""Pruning that waits until the weights are read, one tensor at a time. It gives the bits that `Prune` gives."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.errors import WorkbenchError, quoted
from workbench.surgery import kinds
from workbench.surgery.journal import Journal
from workbench.surgery.pruning.choosing import choose
from workbench.surgery.pruning.methods import Weight
from workbench.surgery.pruning.patterns import Pattern
from workbench.surgery.report import counted
from workbench.surgery.tree import Slot
from workbench.tensors.bitmask import BitMask, pack, zero_marked
from workbench.tensors.chunks import Array, Slab
from workbench.tensors.cutoff import Cutoff, Taker, bracket, find_cutoff, keys_of, marks
from workbench.tensors.deferred import DEFERRED, Deferred, Derived, Values, chunks_of
from workbench.tensors.threshold import Keys

_BAND = 1 << 18  # elements of an N:M pattern that are handled at a time
_LARGEST_SAMPLE = 1 << 17
_SMALL_TENSOR = 1 << 25  # bytes
_GLOBAL_SAMPLE = 1 << 21


def prune_later(
    tensors: Mapping[str, Deferred], input_axes: Mapping[str, int], request: Mapping[str, Any]
) -> dict[str, Deferred]:
    """What the tensors become under a prune request that has been checked. Nothing is read yet."""
    pattern, method, amount = Pattern.parse(request["pattern"]), request["method"], request["amount"]
    together = request["scope"] == "global" and not (pattern and pattern.kept)
    if method != "magnitude":
        raise WorkbenchError(
            f"Only magnitude pruning works one tensor at a time, and method={method!r} needs the model in memory."
        )
    if together and pattern:
        raise WorkbenchError("Blocks cannot be ranked across tensors that are not in memory. Use scope='layer'.")
    for name, tensor in tensors.items():
        if not tensor.dtype.is_floating_point or tensor.dtype.itemsize < 2:
            raise WorkbenchError(f"'{name}' is {tensor.dtype}. Only floats of 16 bits or more can be pruned in a file.")
        if pattern and not pattern.fits(tensor.shape, input_axes[name]):
            raise WorkbenchError(f"The pattern '{pattern}' does not divide the shape of '{name}'.")
    if together:
        ranking = Ranking(tensors, amount)
        return {name: _Ranked(tensor, ranking, number) for number, (name, tensor) in enumerate(tensors.items())}
    if pattern and pattern.kept:
        return {name: _SomeOfEach(name, tensor, pattern, input_axes[name]) for name, tensor in tensors.items()}
    if pattern:
        return {name: _Blocks(name, each, amount, pattern, input_axes[name]) for name, each in tensors.items()}
    return {name: _Smallest(name, tensor, amount) for name, tensor in tensors.items()}


def plan_pruning(slots: list[Slot], request: Mapping[str, Any], journal: Journal) -> str:
    """Prune a model whose weights are still in their checkpoint. Returns the report's summary."""
    if loaded := [slot.name for slot in slots if not slot.tensor.is_meta]:
        raise WorkbenchError(f"The target has weights in memory ({quoted(loaded)}) and others not. Prune them apart.")
    axes = {slot.name: kinds.input_axis(slot.module) for slot in slots}
    pruned = prune_later({slot.name: DEFERRED[slot.tensor] for slot in slots}, axes, request)
    for slot in slots:
        journal.defer(slot.tensor, pruned[slot.name])
    size = sum(tensor.numel for tensor in pruned.values())
    return (
        f"Planned: {request['amount']:.1%} of the {size:,} weights in {counted(len(slots), 'tensor')} become zero as "
        "they are read. Shapes and speed stay the same."
    )


class Pruned(Derived):
    def _choose(self, values: Values) -> BitMask:
        raise NotImplementedError

    def read(self) -> Values:
        values = self.parent.read()
        mask = self._choose(values) if values.mask is None else self._choose(values) | values.mask
        zero_marked([values.tensor], [mask])
        return Values(values.tensor, mask)

    @property
    def has_mask(self) -> bool:
        return True


def _without_smallest(sample: Tensor, amount: float) -> Tensor:
    smallest = np.argsort(sample.abs().float().numpy())[: round(amount * len(sample))]
    return sample.index_fill(0, torch.from_numpy(smallest), 0)


class _Smallest(Pruned):
    def __init__(self, name: str, parent: Deferred, amount: float) -> None:
        super().__init__(parent)
        self._name, self._amount, self._keys = name, amount, Keys([self.dtype])

    def _taker(self, values: Values) -> Taker:
        keys, wanted = self._keys, round(self._amount * self.numel)
        sample = values.tensor.view(-1)[:: max(self.numel // _LARGEST_SAMPLE, 256) | 1]
        guess = bracket([sample], [self.numel], wanted, keys, slack=1.5 / math.sqrt(len(sample)))
        return Taker(find_cutoff([self._name], lambda _: keys_of(*values, keys), wanted, keys, guess=guess), 0)

    def _choose(self, values: Values) -> BitMask:
        return marks(keys_of(*values, self._keys), self._taker(values).flags, self.shape)

    def chunks(self) -> Iterator[Tensor]:
        if self.parent.has_mask:
            return super().chunks()
        taker = self._taker(values := self.parent.read())
        return (taker.zeroed(chunk, self._keys.of(chunk)) for chunk in chunks_of(values.tensor))

    def sample(self) -> Tensor:
        return _without_smallest(self.parent.sample(), self._amount)


class Ranking:
    """One threshold for many tensors. It is found when the first of them is read, which reads them all."""

    def __init__(self, tensors: Mapping[str, Deferred], amount: float) -> None:
        self.names, self.tensors = list(tensors), list(tensors.values())
        self.keys = Keys([tensor.dtype for tensor in self.tensors])
        self._wanted = round(amount * sum(tensor.numel for tensor in self.tensors))
        self._cutoff: Cutoff | None = None

    @functools.cached_property
    def _samples(self) -> list[Tensor]:
        most = max(_GLOBAL_SAMPLE // len(self.tensors), 64)
        samples = (tensor.sample() for tensor in self.tensors)
        return [sample[:: -(-len(sample) // most) | 1].clone() for sample in samples]

    def _bracket(self, slack: float) -> tuple[int, int]:
        return bracket(self._samples, [tensor.numel for tensor in self.tensors], self._wanted, self.keys, slack)

    @functools.cached_property
    def estimate(self) -> float:
        return self.keys.value(self._bracket(0)[1]) if self._wanted else 0.0

    def cutoff(self, progress: Callable[[int], object] = lambda _: None) -> Cutoff:
        def read(number: int) -> Iterator[Array]:
            tensor = self.tensors[number]
            if tensor.has_mask:
                yield from keys_of(*tensor.read(), self.keys)
            else:
                yield from map(self.keys.of, tensor.chunks())
            progress(tensor.nbytes)

        if self._cutoff is None:
            # Each thread may hold a tensor and its cut.
            held = max(0 if tensor.streams else _largest_stage(tensor) for tensor in self.tensors)
            threads = min(torch.get_num_threads(), 4) if held < _SMALL_TENSOR else 1
            guess = self._bracket(0.005)
            self._cutoff = find_cutoff(self.names, read, self._wanted, self.keys, guess=guess, threads=threads)
        return self._cutoff


def _largest_stage(tensor: Deferred) -> int:
    return _largest_stage(tensor.parent) if isinstance(tensor, Derived) else tensor.nbytes


class _Ranked(Pruned):
    def __init__(self, parent: Deferred, ranking: Ranking, number: int) -> None:
        super().__init__(parent)
        self.ranking, self._number = ranking, number

    def read(self) -> Values:
        self.ranking.cutoff()  # before this tensor takes up memory
        return super().read()

    def _choose(self, values: Values) -> BitMask:
        return marks(keys_of(*values, self.ranking.keys), Taker(self.ranking.cutoff(), self._number).flags, self.shape)

    def chunks(self) -> Iterator[Tensor]:
        if self.parent.has_mask:
            return super().chunks()
        taker = Taker(self.ranking.cutoff(), self._number)
        return (taker.zeroed(chunk, self.ranking.keys.of(chunk)) for chunk in self.parent.chunks())

    def sample(self) -> Tensor:
        sample = self.parent.sample()
        return sample.masked_fill(sample.abs() <= self.ranking.estimate, 0)


def rankings_of(tensor: Deferred) -> list[Ranking]:
    """The global rankings that reading the tensor depends on, earliest first."""
    earlier = rankings_of(tensor.parent) if isinstance(tensor, Derived) else []
    return [*earlier, tensor.ranking] if isinstance(tensor, _Ranked) else earlier


class _Blocks(Pruned):
    def __init__(self, name: str, parent: Deferred, amount: float, pattern: Pattern, input_axis: int) -> None:
        super().__init__(parent)
        self._name, self._amount, self._pattern, self._input_axis = name, amount, pattern, input_axis

    def _choose(self, values: Values) -> BitMask:
        if values.mask is not None:
            zero_marked([values.tensor], [values.mask])
        weight = Weight(self._name, values.tensor, values.mask, self._input_axis)
        return choose([weight], [values.tensor], self._amount, self._pattern)[0][0]

    def sample(self) -> Tensor:
        sample = self.parent.sample()
        return sample.masked_fill(torch.arange(len(sample)) % 100 < 100 * self._amount, 0)


class _SomeOfEach(Pruned):
    """N:M. Tiles are ranked apart, so a band of whole tiles needs no other."""

    def __init__(self, name: str, parent: Deferred, pattern: Pattern, input_axis: int) -> None:
        super().__init__(parent)
        self._name, self._pattern = name, pattern
        self._stride = math.prod(self.shape[input_axis + 1 :])  # between the members of a tile

    def _lowest(self, band: Tensor, masked: Array | None, stride: int) -> Array:
        """Each member's rank is how many others go before it. For a few members, that beats sorting many times over."""
        keys, size = Keys([self.dtype]), self._pattern.inputs
        found = keys.of(band)
        if found.max() > keys.infinity:
            raise keys.nan_error(self._name)
        if masked is not None:
            found[masked] = -1
        tiles = found.reshape(-1, size, stride)
        members = [np.ascontiguousarray(tiles[:, place]) for place in range(size)]
        ranks = [np.full(members[0].shape, size - 1 - place, np.min_scalar_type(size)) for place in range(size)]
        for early, late in itertools.combinations(range(size), 2):
            goes_first = (members[early] <= members[late]).view(np.uint8)
            ranks[early] -= goes_first
            ranks[late] += goes_first
        flags = np.empty(tiles.shape, bool)
        for place, rank in enumerate(ranks):
            flags[:, place] = rank < size - (self._pattern.kept or 0)
        return flags.reshape(-1)

    def _choose(self, values: Values) -> BitMask:
        unit = math.lcm(8, self._pattern.inputs * self._stride)  # each band starts on a byte of the mask
        bands = Slab(0, values.tensor, 0, self.numel).chunks(unit * max(1, _BAND // unit))
        flags = (self._lowest(band, values.mask and values.mask.flags(at, band), self._stride) for at, band in bands)
        return BitMask(torch.cat(list(map(pack, flags))), self.shape)

    def sample(self) -> Tensor:
        sample = self.parent.sample().nan_to_num()
        sample = sample[: len(sample) - len(sample) % self._pattern.inputs]
        return sample.masked_fill(torch.from_numpy(self._lowest(sample, None, 1)), 0)


class Remasked(Derived):
    """After "adopt_masks", "release_masks" or "finalize". Masks decide which zeros, and so which −0.0, go first."""

    def __init__(self, parent: Deferred, edit: str) -> None:
        super().__init__(parent)
        self._edit = edit

    def read(self) -> Values:
        tensor, mask = self.parent.read()
        if self._edit == "finalize" and mask is not None:
            zero_marked([tensor], [mask])
        return Values(tensor, BitMask.from_dense(tensor == 0) if self.has_mask else None)

    @property
    def has_mask(self) -> bool:
        return self._edit == "adopt_masks"
