"""Pruning that waits until the weights are read, one tensor at a time. It gives the bits that `Prune` gives."""

import functools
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
from workbench.tensors.bitmask import BitMask, byte_range, zero_marked
from workbench.tensors.chunks import Array
from workbench.tensors.cutoff import Cutoff, Taker, bracket, find_cutoff, keys_of, marks
from workbench.tensors.deferred import DEFERRED, Deferred, Derived, Values
from workbench.tensors.threshold import Keys

_BAND = 1 << 20  # elements of an N:M pattern that are handled at a time
_STRIDED_SAMPLE = 1 << 13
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
    if pattern:
        return {name: _Patterned(name, each, amount, pattern, input_axes[name]) for name, each in tensors.items()}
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
        self._name, self._amount = name, amount

    def _choose(self, values: Values) -> BitMask:
        keys, wanted = Keys([self.dtype]), round(self._amount * self.numel)
        sample = values.tensor.view(-1)[:: self.numel // _STRIDED_SAMPLE | 1]
        guess = bracket([sample], [self.numel], wanted, keys, slack=2 / math.sqrt(len(sample)))
        cutoff = find_cutoff([self._name], lambda _: keys_of(*values, keys), wanted, keys, guess=guess)
        return marks(keys_of(*values, keys), Taker(cutoff, 0), self.shape)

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
            self._cutoff = find_cutoff(self.names, read, self._wanted, self.keys, guess=self._bracket(0.01))
        return self._cutoff


class _Ranked(Pruned):
    def __init__(self, parent: Deferred, ranking: Ranking, number: int) -> None:
        super().__init__(parent)
        self.ranking, self._number = ranking, number

    def read(self) -> Values:
        self.ranking.cutoff()  # before this tensor takes up memory
        return super().read()

    def _choose(self, values: Values) -> BitMask:
        return marks(keys_of(*values, self.ranking.keys), Taker(self.ranking.cutoff(), self._number), self.shape)

    def sample(self) -> Tensor:
        sample = self.parent.sample()
        return sample.masked_fill(sample.abs() <= self.ranking.estimate, 0)


def rankings_of(tensor: Deferred) -> list[Ranking]:
    """The global rankings that reading the tensor depends on, earliest first."""
    earlier = rankings_of(tensor.parent) if isinstance(tensor, Derived) else []
    return [*earlier, tensor.ranking] if isinstance(tensor, _Ranked) else earlier


class _Patterned(Pruned):
    def __init__(self, name: str, parent: Deferred, amount: float, pattern: Pattern, input_axis: int) -> None:
        super().__init__(parent)
        self._name, self._amount, self._pattern, self._input_axis = name, amount, pattern, input_axis

    def _choose(self, values: Values) -> BitMask:
        if values.mask is not None:
            zero_marked([values.tensor], [values.mask])
        if self._pattern.kept is None:
            return self._choose_in(*values)
        # Tiles are ranked apart, so bands of whole tiles are too. Each band starts on a byte of the mask.
        row, unit = self.numel // self.shape[0], 8 * self._pattern.inputs
        bits = []
        for number, band in enumerate(values.tensor.split(rows := unit * max(1, _BAND // (row * unit)))):
            place = byte_range(number * rows * row, band.numel())
            old = None if values.mask is None else BitMask(values.mask.bits[place], band.shape)
            bits.append(self._choose_in(band, old).bits)
        return BitMask(torch.cat(bits), self.shape)

    def _choose_in(self, tensor: Tensor, mask: BitMask | None) -> BitMask:
        weight = Weight(self._name, tensor, mask, self._input_axis)
        return choose([weight], [tensor], self._amount, self._pattern)[0][0]

    def sample(self) -> Tensor:
        sample, tile = self.parent.sample(), self._pattern.inputs
        if self._pattern.kept is None or len(sample) % tile:
            return sample.masked_fill(torch.arange(len(sample)) % 100 < 100 * self._amount, 0)
        return sample.masked_fill(self._pattern.lowest_of_each(sample.abs()[None], 1)[0], 0)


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
