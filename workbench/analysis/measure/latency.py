"""How fast a model runs beside its earlier self."""

import statistics
from time import perf_counter
from typing import NamedTuple

import torch

from workbench.model.running.example import Example
from workbench.model.running.instance import Instance
from workbench.model.running.observing import observing
from workbench.model.running.snapshot import Snapshot

_PAIRS = (5, 200)  # at least and at most
_SECONDS = 0.5


class Timing(NamedTuple):
    before: float  # seconds
    after: float

    @property
    def share(self) -> float:
        return self.after / self.before


def time_beside(before: Snapshot, after: Snapshot, example: Example) -> Timing:
    """The two take turns, so that a busy machine slows both alike. The ratio is the median over the pairs."""
    devices = {tensor.device for tensor in before.owners.values() if tensor.device.type != "cpu"}

    def clock() -> float:
        for device in devices:
            torch.accelerator.synchronize(device)
        return perf_counter()

    def seconds(instance: Instance) -> float:
        with observing(instance):
            start = clock()
            example.call(instance.root)
            return clock() - start

    old, new = before.instance(), after.instance()
    pairs: list[tuple[float, float]] = []
    seconds(old), seconds(new)  # the first run picks kernels and fills caches
    while len(pairs) < _PAIRS[0] or (len(pairs) < _PAIRS[1] and sum(map(sum, pairs)) < _SECONDS):
        pairs.append((seconds(old), seconds(new)))
    usual = statistics.median(first for first, _ in pairs)
    return Timing(usual, usual * statistics.median(second / first for first, second in pairs))
