"""Sampling a training run from inside the optimizer's step."""

import functools
import time
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

from torch import nn
from torch.optim import Optimizer

from workbench.base import arguments
from workbench.base.errors import WorkbenchError
from workbench.base.formatting import counted
from workbench.base.pacing import Pacer
from workbench.model.journal.wrapping import is_sharded_model
from workbench.model.state.parameter_constraints import register_final_step_hook
from workbench.model.state.step_hooks import uncompiled
from workbench.model.structure.tree import Tree, distinct
from workbench.model.structure.weights import Weights
from workbench.tensors.chunks import has_values
from workbench.tensors.sparsity import count_zeros
from workbench.training.controls import group_names
from workbench.training.gradient_norms import checked_order, combined
from workbench.training.optimizers import (
    checked_optimizer,
    optimizer_labels,
    require_disjoint,
    require_model_parameters,
)
from workbench.training.precision import outside_master_step
from workbench.training.updates import LayerStep, LayerUpdate, StepMeter, summarize

TIME_SHARE = 0.006  # of a run's time, for samples
MAX_SAMPLES = 2000
EVERY_ON_SHARDS = 100  # a sample sums over the ranks, and by their own clocks they would pick different steps
_JUDGED = 5  # the latest samples, from which a layer's status comes

_measuring: "weakref.WeakSet[Watcher]" = weakref.WeakSet()


@dataclass(frozen=True)
class Sample:
    """The run at one optimizer step, counted from 1: what that step started from, its rates, and what it moved."""

    step: int
    sparsity: float
    rates: dict[str, float]
    gradient_norm: float
    layer_norms: dict[str, float]
    update_ratios: dict[str, float] = field(default_factory=dict)


class Steered(NamedTuple):
    """A change that was made on the screen in mid-run: the first step that had it, and its code."""

    step: int
    code: str


class Audience(Protocol):
    """What a watcher asks of the screen."""

    next_look: float  # until this time, `before_step` would have nothing to do

    def before_step(self) -> None: ...
    def tell_listeners(self) -> None: ...
    async def steer(self, watcher: "Watcher") -> None: ...


@dataclass
class _Reading:
    """A sample in the making."""

    meter: StepMeter
    sparsity: float = 0.0
    seconds: float = 0.0
    rates: dict[str, float] = field(default_factory=dict)
    stepping: Optimizer | None = None
    has_gradients: bool = False

    @contextmanager
    def timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - started


class Watcher:
    """What `Workbench.watch` returns. `samples` holds the run so far, thinned out once it passes 2,000.

    `steered` lists the changes that clicks made in mid-run. It watches until `stop()`, or the end of its `with` block.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        p: float = 2.0,
        every: int | None = None,
        audience: Audience | None = None,
    ) -> None:
        optimizers = list(dict.fromkeys(map(checked_optimizer, optimizers)))
        if not optimizers:
            raise WorkbenchError("watch needs an optimizer. Pass one, or attach one first.")
        self.p = checked_order(p)
        every = EVERY_ON_SHARDS if every is None and is_sharded_model(model) else every
        self._every = None if every is None else arguments.whole_number("every", every, low=1)
        tree = Tree(model)
        for optimizer in optimizers:
            if any(group["params"] for group in optimizer.param_groups):  # freezing empties an attached one
                require_model_parameters(optimizer, tree)
        require_disjoint(optimizers, tree)
        self.samples: list[Sample] = []
        self.steered: list[Steered] = []
        self.steps = 0
        self._model, self._audience = weakref.ref(model), audience
        self._optimizers = [weakref.ref(each) for each in optimizers]
        self._pacer = Pacer(TIME_SHARE)
        self._stepped: set[int] = set()  # the optimizers that have had their turn in this step, until all have
        self._reading: _Reading | None = None
        self._latest: deque[tuple[int, dict[str, LayerStep]]] = deque(maxlen=_JUDGED)
        self._summary: dict[str, LayerUpdate] | None = None
        _install_final_hook()
        self._hooks = [each.register_step_pre_hook(uncompiled(self._before)) for each in optimizers]
        for hook in self._hooks:  # first, since another hook may decay the weights
            hooks: Any = hook.hooks_dict_ref()
            hooks.move_to_end(hook.id, last=False)

    @property
    def is_running(self) -> bool:
        return bool(self._hooks)

    @property
    def optimizers(self) -> list[Optimizer]:
        return [optimizer for each in self._optimizers if (optimizer := each()) is not None]

    @property
    def layers(self) -> dict[str, LayerUpdate]:
        """Each layer that trains, by path, over the last five samples. `wb.layer_updates()` is this as a table."""
        if self._summary is None:
            self._summary = summarize(self._latest, self.p)
        return self._summary

    def forget_layers(self) -> None:
        """Judge the layers by later samples only."""
        self._latest.clear()
        self._summary = None

    async def steer(self) -> None:
        """Await this in the loop, between steps. Rates that were typed, freezing and Pause then take effect."""
        if self._audience is not None:
            await self._audience.steer(self)

    def stop(self) -> None:
        """Take the hooks off the optimizer. The samples stay."""
        if self._hooks:
            while self._hooks:
                self._hooks.pop().remove()
            self._finish_sample()
            if self._audience is not None:
                self._audience.tell_listeners()

    def _before(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        """A step evicts this code from the CPU's caches, so each call that it can do without saves microseconds."""
        if not self._stepped or id(optimizer) in self._stepped:
            self._begin_step(optimizer)
        if len(self._optimizers) > 1:
            self._stepped.add(id(optimizer))
            if len(self._stepped) == len(self._optimizers):
                self._stepped.clear()
        if (reading := self._reading) is None:
            return
        with reading.timed():
            reading.meter.before(optimizer)
            reading.stepping = optimizer
            # A closure has yet to make the gradients, and a fused step to unscale them. Otherwise now is the safer
            # moment, since some optimizers overwrite them.
            closure = args[1] if len(args) > 1 else kwargs.get("closure")
            reading.has_gradients = closure is None and getattr(optimizer, "grad_scale", None) is None
            if reading.has_gradients:
                reading.meter.read_gradients()

    def _begin_step(self, optimizer: Optimizer) -> None:
        if self._reading is not None:  # an optimizer sat the last step out
            self._finish_sample()
        self._stepped.clear()
        now = time.perf_counter()
        if self._audience is not None and now >= self._audience.next_look:
            outside_master_step(optimizer, self._audience.before_step)  # before the step, the masks are sure to hold
        self.steps += 1
        is_due = now >= self._pacer.due if self._every is None else (self.steps - 1) % self._every == 0
        is_steered = bool(self.steered) and self.steered[-1].step == self.steps
        if (is_due or is_steered) and self.is_running and (model := self._model()) is not None:
            self._reading = _Reading(StepMeter(model, self.optimizers, self.p))
            with self._reading.timed():
                self._reading.sparsity = _sparsity(model)
            _measuring.add(self)

    def _after(self, optimizer: Optimizer) -> None:
        if (reading := self._reading) is None or reading.stepping is not optimizer:
            return
        if getattr(optimizer, "found_inf", False):  # a fused step is called even when the loss scaler skips it
            return self._finish_sample()
        with reading.timed():
            if not reading.has_gradients:
                reading.meter.read_gradients()
            reading.meter.after()
            reading.rates |= rates_by_group(self.optimizers, only=optimizer)
            reading.stepping = None
        if not self._stepped:
            self._finish_sample(optimizer)

    def _finish_sample(self, within: Optimizer | None = None) -> None:
        reading, self._reading = self._reading, None
        _measuring.discard(self)
        if reading is None or reading.stepping is not None:  # that step failed
            return
        with reading.timed():
            layers = reading.meter.layers()
            norms = {path: each.gradient_norm for path, each in layers.items() if each.gradient_norm is not None}
            ratios = {path: each.update_ratio for path, each in layers.items() if each.update_norm is not None}
            if len(self.samples) >= MAX_SAMPLES:
                self._thin_out()
            total = combined(list(norms.values()), self.p)
            self.samples.append(Sample(self.steps, reading.sparsity, reading.rates, total, norms, ratios))
            self._latest.append((self.steps, layers))
            self._summary = None
            if self._audience is not None and within is not None:
                outside_master_step(within, self._audience.tell_listeners)
        self._pacer.spent(reading.seconds)

    def _thin_out(self) -> None:
        """Keep at most half, spread evenly over the steps, so that the start of a long run does not fade away."""
        stretches = {each.step * (MAX_SAMPLES // 2) // self.steps: each for each in reversed(self.samples)}
        self.samples[:] = reversed(stretches.values())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        steps = counted(self.steps, "step")
        return f"Watching: {steps} so far" if self.is_running else f"Watched {steps}"


def rates_by_group(optimizers: Sequence[Optimizer], only: Optimizer | None = None) -> dict[str, float]:
    """With several optimizers, a group's name starts with its optimizer's."""
    return {
        f"{label}: {name}" if len(optimizers) > 1 else name: float(group["lr"])
        for label, optimizer in zip(optimizer_labels(optimizers), optimizers, strict=True)
        if only in (None, optimizer)
        for name, group in zip(group_names(optimizer), optimizer.param_groups, strict=True)
        if group["params"] and group.get("lr") is not None
    }


@functools.cache
def _install_final_hook() -> None:
    """An optimizer's own hooks run before the masks are applied, and would count moves that are then taken back."""
    register_final_step_hook(lambda optimizer, *_: _step_ended(optimizer) if _measuring else None)


@uncompiled
def _step_ended(optimizer: Optimizer) -> None:
    for watcher in list(_measuring):
        watcher._after(optimizer)


def _sparsity(model: nn.Module) -> float:
    tree = Tree(model)
    known = Weights(tree)
    slots = (slot for slot in tree.tensors.values() if known[slot].is_prunable and has_values(slot.tensor))
    weights = list(distinct(slots).values())
    return sum(count_zeros(weights)) / max(sum(weight.numel() for weight in weights), 1)
