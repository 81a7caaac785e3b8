"""Where the time of a run goes."""

import dataclasses
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping
from time import perf_counter
from typing import Any

import torch

from workbench.analysis.measure.call_watching import CallKey, CallWatcher
from workbench.analysis.measure.flow import FlowCall, flow_of
from workbench.model.running.context import ModelContext
from workbench.model.running.observing import observing, unfused_attention
from workbench.model.structure.tree import Tree

_RUNS = (3, 50)  # at least and at most
_SECONDS = 0.5


@dataclasses.dataclass(frozen=True)
class Profile:
    flow: FlowCall
    seconds: dict[FlowCall, float]  # of each call, without the calls within it; NaN on the meta device


def profile(context: ModelContext, tree: Tree, runs: int | None = None) -> Profile:
    """Each call's median over the runs. Tracing the flow, which comes first, picks kernels and fills caches."""
    example = context.require_example("A profile")
    flow = flow_of(context, tree, again=True)
    devices = {slot.tensor.device for slot in tree.tensors.values()}
    if any(device.type == "meta" for device in devices):
        return Profile(flow, dict.fromkeys(flow.walk(), math.nan))
    known = {(call.parent, call.key): call for call in flow.walk()}
    samples: list[dict[FlowCall, float]] = []
    start = perf_counter()
    while len(samples) < (runs or _RUNS[0]) or (
        runs is None and len(samples) < _RUNS[1] and perf_counter() - start < _SECONDS
    ):
        timer = _Timer(tree, flow, known, [device for device in devices if device.type != "cpu"])
        with observing(tree.model), unfused_attention():
            timer.run(example)
        samples.append(timer.seconds)
    return Profile(flow, {call: statistics.median(each[call] for each in samples) for call in flow.walk()})


def by_layer(tree: Tree, values: Mapping[FlowCall, float]) -> dict[str, float]:
    """Each layer's sum over the calls at and under it. Layers come in the order of the calls, after their parents."""
    totals: dict[str, float] = {}
    for call, value in values.items():
        if layer := tree.layers.get(call.key.path):
            for each in (*reversed(layer.ancestors()), layer):
                totals[each.path] = totals.get(each.path, 0) + value
    return totals


class _Timer(CallWatcher):
    """The clock stands still while this works. The model's own time counts from its first call to its last."""

    def __init__(
        self,
        tree: Tree,
        flow: FlowCall,
        known: dict[tuple[FlowCall | None, CallKey], FlowCall],
        accelerators: list[torch.device],
    ) -> None:
        super().__init__(tree)
        self.seconds: dict[FlowCall, float] = defaultdict(float)
        self._known, self._accelerators = known, accelerators
        self._running: list[FlowCall | None] = [flow]  # None for what is only a part of the call around it
        self._since: float | None = None

    def entered(self, key: CallKey, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        caller = self._running[-1]
        call = self._known.get((caller, key)) if caller else None
        if call:
            self._charge(caller)
        self._running.append(call)

    def left(self, args: tuple[Any, ...], output: Any) -> Any:
        if call := self._running.pop():
            self._charge(call)
        return output

    def _charge(self, call: FlowCall | None) -> None:
        for device in self._accelerators:
            torch.accelerator.synchronize(device)
        if call and self._since is not None:
            self.seconds[call] += perf_counter() - self._since
        self._since = perf_counter()
