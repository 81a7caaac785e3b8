"""Magnitude pruning of one tensor as it is read, against its own threshold or one for many."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from workbench.tensors.bitmask import BitMask, zero_marked
from workbench.tensors.chunks import Array
from workbench.tensors.cutoff import Cutoff, CutoffApplier, bracket, find_cutoff, keys_of, marks
from workbench.tensors.deferred import Deferred, Derived, Values, chunks_of
from workbench.tensors.threshold import Keys

_LARGEST_SAMPLE = 1 << 17
_SMALL_TENSOR = 1 << 25  # bytes
_GLOBAL_SAMPLE = 1 << 21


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


class Smallest(Pruned):
    def __init__(self, name: str, parent: Deferred, amount: float) -> None:
        super().__init__(parent)
        self._name, self._amount, self._keys = name, amount, Keys([self.dtype])

    def _taker(self, values: Values) -> CutoffApplier:
        keys, wanted = self._keys, round(self._amount * self.numel)
        sample = values.tensor.view(-1)[:: max(self.numel // _LARGEST_SAMPLE, 256) | 1]
        guess = bracket([sample], [self.numel], wanted, keys, slack=1.5 / math.sqrt(len(sample)))
        return CutoffApplier(find_cutoff([self._name], lambda _: keys_of(*values, keys), wanted, keys, guess=guess), 0)

    def _choose(self, values: Values) -> BitMask:
        return marks(keys_of(*values, self._keys), self._taker(values).flags, self.shape)

    def chunks(self) -> Iterator[Tensor]:
        if self.parent.has_mask:
            return super().chunks()
        taker = self._taker(values := self.parent.read())
        return (taker.zeroed(chunk, self._keys.of(chunk)) for chunk in chunks_of(values.tensor))

    def sample(self) -> Tensor:
        return _without_smallest(self.parent.sample(), self._amount)


class GlobalRanking:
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
            held = max(tensor.read_bytes if tensor.has_mask else tensor.held_bytes for tensor in self.tensors)
            threads = min(torch.get_num_threads(), 4) if held < _SMALL_TENSOR else 1
            guess = self._bracket(0.005)
            self._cutoff = find_cutoff(self.names, read, self._wanted, self.keys, guess=guess, threads=threads)
        return self._cutoff


class Ranked(Pruned):
    def __init__(self, parent: Deferred, ranking: GlobalRanking, number: int) -> None:
        super().__init__(parent)
        self.ranking, self._number = ranking, number

    def read(self) -> Values:
        self.ranking.cutoff()  # before this tensor takes up memory
        return super().read()

    def _choose(self, values: Values) -> BitMask:
        return marks(
            keys_of(*values, self.ranking.keys), CutoffApplier(self.ranking.cutoff(), self._number).flags, self.shape
        )

    def chunks(self) -> Iterator[Tensor]:
        if self.parent.has_mask:
            return super().chunks()
        taker = CutoffApplier(self.ranking.cutoff(), self._number)
        return (taker.zeroed(chunk, self.ranking.keys.of(chunk)) for chunk in self.parent.chunks())

    @property
    def held_bytes(self) -> int:
        return self.read_bytes if self.parent.has_mask else self.parent.held_bytes

    def sample(self) -> Tensor:
        sample = self.parent.sample()
        return sample.masked_fill(sample.abs() <= self.ranking.estimate, 0)


def rankings_of(tensor: Deferred) -> list[GlobalRanking]:
    """The global rankings that reading the tensor depends on, earliest first."""
    earlier = rankings_of(tensor.parent) if isinstance(tensor, Derived) else []
    return [*earlier, tensor.ranking] if isinstance(tensor, Ranked) else earlier
