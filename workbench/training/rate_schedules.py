"""Learning-rate schedules that scale every group's base rate by one factor, and so keep the ratios between groups."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from workbench.base import arguments
from workbench.base.errors import WorkbenchError
from workbench.training.controls import group_names, read_setting, write_setting
from workbench.training.optimizers import checked_optimizer


class RateSchedule(LRScheduler):
    """A PyTorch scheduler, to be stepped after each optimizer step. Past `steps` it stays where it ended."""

    steps: int

    def factor(self, step: int) -> float:
        """What each group's base rate is multiplied by at a step."""
        raise NotImplementedError

    def momentum_at(self, step: int) -> float | None:
        """The momentum at a step, or None if the schedule leaves it alone."""
        return None

    def _base_rates(self) -> list[float]:
        # From the groups, not from a list of our own, so that a group added in mid-run is scheduled too.
        return [float(group.setdefault("initial_lr", float(group["lr"]))) for group in self.optimizer.param_groups]

    def get_lr(self) -> list[float | Tensor]:
        """Each group's rate at the present step. This also sets the momentum, as PyTorch's own cycles do."""
        if (momentum := self.momentum_at(self.last_epoch)) is not None:
            for group in self.optimizer.param_groups:
                write_setting(self.optimizer, group, "momentum", momentum)
        return [rate * self.factor(self.last_epoch) for rate in self._base_rates()]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go to the saved step, and give the optimizer the rates of that step."""
        if set(state_dict) != set(self.state_dict()):
            raise WorkbenchError(f"This is not the state of a {type(self).__name__}. Build the schedule as before.")
        super().load_state_dict(state_dict)
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            write_setting(self.optimizer, group, "lr", float(rate))

    def preview(self) -> dict[str, dict[str, list[float]]]:
        """Curves over the whole schedule, by quantity and by group. Nothing is stepped."""
        factors = [self.factor(step) for step in range(self.steps + 1)]
        rates = zip(group_names(self.optimizer), self._base_rates(), strict=True)
        curves = {"learning rate": {name: [rate * factor for factor in factors] for name, rate in rates}}
        if self.momentum_at(0) is not None:
            curves["momentum"] = {"momentum": [self.momentum_at(step) or 0.0 for step in range(self.steps + 1)]}
        return curves


class WarmupCosine(RateSchedule):
    """Linear warmup for `warmup` steps to each group's base rate, then cosine decay until step `steps`.

    `start` and `floor` are fractions of each base rate, so no group is ever lifted to the rate of another.
    """

    def __init__(
        self, optimizer: Optimizer, steps: int, *, warmup: int = 0, start: float = 0.0, floor: float = 0.0
    ) -> None:
        self.steps = arguments.whole_number("steps", steps, low=1)
        self.warmup = arguments.whole_number("warmup", warmup)
        self.start, self.floor = arguments.share("start", start), arguments.share("floor", floor)
        if self.warmup >= self.steps:
            raise WorkbenchError(f"warmup is {warmup}, but it must be less than steps, {steps}, which includes it.")
        super().__init__(checked_optimizer(optimizer))

    def factor(self, step: int) -> float:
        if step < self.warmup:
            return self.start + (1 - self.start) * step / self.warmup
        return _along_cosine(1, self.floor, (step - self.warmup) / (self.steps - self.warmup))


class OneCycle(RateSchedule):
    """Cosine warmup to each group's base rate over the fraction `rise` of the steps, then cosine annealing.

    `start` and `floor` are fractions of each base rate. `momentum` is its value at the peak and at the two ends,
    or None to leave it alone. The defaults are those of PyTorch's `OneCycleLR`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        steps: int,
        *,
        rise: float = 0.3,
        start: float = 0.04,
        floor: float = 4e-6,
        momentum: Sequence[float] | None = (0.85, 0.95),
    ) -> None:
        optimizer = checked_optimizer(optimizer)
        self.steps = arguments.whole_number("steps", steps, low=1)
        self.rise = arguments.share("rise", rise)
        self.start, self.floor = arguments.share("start", start), arguments.share("floor", floor)
        if momentum is not None and (not isinstance(momentum, list | tuple) or len(momentum) != 2):
            raise WorkbenchError(f"momentum must be a pair such as (0.85, 0.95), or None, but it is {momentum!r}.")
        self.momentum = momentum and [arguments.number("momentum", each, high=0.9999) for each in momentum]
        if momentum and any(read_setting(group, "momentum") is None for group in optimizer.param_groups):
            raise WorkbenchError(f"{type(optimizer).__name__} has no momentum to cycle. Use momentum=None.")
        super().__init__(optimizer)

    def factor(self, step: int) -> float:
        return self._cycle(step, self.start, 1, self.floor)

    def momentum_at(self, step: int) -> float | None:
        return self._cycle(step, self.momentum[1], self.momentum[0], self.momentum[1]) if self.momentum else None

    def _cycle(self, step: int, first: float, peak: float, last: float) -> float:
        top, end = max(self.rise * self.steps - 1, 0), self.steps - 1
        if step <= top:
            return _along_cosine(first, peak, step / top) if top else peak
        return _along_cosine(peak, last, (step - top) / (end - top) if end > top else 1)


def _along_cosine(first: float, last: float, progress: float) -> float:
    return last + (first - last) * (1 + math.cos(math.pi * min(progress, 1))) / 2
