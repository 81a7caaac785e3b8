"""Sampling a training run from inside the optimizer's step."""

import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from torch import nn
from torch.optim import Optimizer

from workbench.base import arguments
from workbench.base.formatting import counted
from workbench.model.journal.wrapping import is_sharded_model
from workbench.model.state.step_hooks import uncompiled
from workbench.model.structure.tree import Tree, distinct
from workbench.model.structure.weights import Weights
from workbench.tensors.chunks import has_values
from workbench.tensors.sparsity import count_zeros
from workbench.training.controls import group_names
from workbench.training.gradient_norms import checked_order, combined, layer_gradient_norms
from workbench.training.optimizers import checked_optimizer, require_model_parameters
from workbench.training.precision import outside_master_step

TIME_SHARE = 0.01  # of a run's time, for samples. As much again goes to redrawing the rest of the screen.
MAX_SAMPLES = 2000
EVERY_ON_SHARDS = 100  # a sample sums over the ranks, and by their own clocks they would pick different steps


@dataclass(frozen=True)
class Sample:
    """The run at one optimizer step, counted from 1: what that step started from and the rates that it used."""

    step: int
    sparsity: float
    rates: dict[str, float]
    gradient_norm: float
    layer_norms: dict[str, float]


class Watcher:
    """What `Workbench.watch` returns. `samples` holds the run so far, thinned out once it passes 2,000.

    It watches until `stop()`, or until the end of its `with` block.
    """

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, p: float, every: int | None, audience: "Watching"
    ) -> None:
        optimizer = checked_optimizer(optimizer)
        self.p = checked_order(p)
        every = EVERY_ON_SHARDS if every is None and is_sharded_model(model) else every
        self._every = None if every is None else arguments.whole_number("every", every, low=1)
        require_model_parameters(optimizer, Tree(model))
        self.samples: list[Sample] = []
        self.steps = 0
        self._model, self._audience = weakref.ref(model), audience
        self._due = 0.0
        self._waiting: tuple[float, float] | None = None  # the sparsity before this step, and the time that it took
        self._hooks = [
            optimizer.register_step_pre_hook(uncompiled(self._before)),
            optimizer.register_step_post_hook(uncompiled(self._after)),
        ]

    @property
    def is_running(self) -> bool:
        return bool(self._hooks)

    def stop(self) -> None:
        """Take the hooks off the optimizer. The samples stay."""
        if self._hooks:
            while self._hooks:
                self._hooks.pop().remove()
            self._audience.tell_listeners()

    def _before(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        outside_master_step(optimizer, self._audience.before_step)  # before the step, the masks are sure to hold
        self.steps, self._waiting = self.steps + 1, None
        started, model = time.perf_counter(), self._model()
        if model is None or (started < self._due if self._every is None else (self.steps - 1) % self._every):
            return
        self._waiting = _sparsity(model), time.perf_counter() - started
        # A closure has yet to make the gradients, and a fused step to unscale them. Otherwise now is the safer moment,
        # since some optimizers overwrite them.
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None and getattr(optimizer, "grad_scale", None) is None:
            self._after(optimizer)

    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        if self._waiting is None or (model := self._model()) is None:
            return
        (sparsity, spent), self._waiting, started = self._waiting, None, time.perf_counter()
        groups = zip(group_names(optimizer), optimizer.param_groups, strict=True)
        rates = {name: float(group["lr"]) for name, group in groups if group["params"] and group["lr"] is not None}
        norms = layer_gradient_norms(model, self.p)
        if len(self.samples) >= MAX_SAMPLES:
            self._thin_out()
        self.samples.append(Sample(self.steps, sparsity, rates, combined(list(norms.values()), self.p), norms))
        outside_master_step(optimizer, self._audience.tell_listeners)
        now = time.perf_counter()
        self._due = now + (spent + now - started) / TIME_SHARE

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


def _sparsity(model: nn.Module) -> float:
    tree = Tree(model)
    known = Weights(tree)
    slots = (slot for slot in tree.tensors.values() if known[slot].is_prunable and has_values(slot.tensor))
    weights = list(distinct(slots).values())
    return sum(count_zeros(weights)) / max(sum(weight.numel() for weight in weights), 1)


class Watching:
    """A workbench's latest watcher, and the listeners to tell of each sample."""

    def __init__(self, poll: Callable[[], None], refresh: Callable[[], None]) -> None:
        self.watcher: Watcher | None = None
        self.listeners: list[Callable[[], None]] = []
        # Weak, since the optimizer's hooks must not keep a workbench alive.
        self._poll, self._refresh = weakref.WeakMethod(poll), weakref.WeakMethod(refresh)
        self._next_refresh = 0.0

    def start(self, model: nn.Module, optimizer: Optimizer, p: float, every: int | None) -> Watcher:
        previous, self.watcher = self.watcher, Watcher(model, optimizer, p, every, self)
        self._next_refresh = 0.0
        if previous is not None:
            previous.stop()
        self.tell_listeners()
        return self.watcher

    def headline(self) -> str:
        if self.watcher is None or not self.watcher.is_running or not self.watcher.samples:
            return ""
        return f"step {self.watcher.steps:,}"

    def close(self) -> None:
        self.listeners.clear()
        if self.watcher is not None:
            self.watcher.stop()

    def tell_listeners(self) -> None:
        for listener in list(self.listeners):
            listener()

    def before_step(self) -> None:
        """Poll at every step, and refresh as often as time allows."""
        poll, refresh = self._poll(), self._refresh()
        if poll is None or refresh is None:
            return
        poll()
        if (started := time.perf_counter()) >= self._next_refresh:
            refresh()
            now = time.perf_counter()
            self._next_refresh = now + (now - started) / TIME_SHARE
