"""Training for a few steps at a growing rate."""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from workbench.base import arguments
from workbench.base.errors import WorkbenchError
from workbench.base.progress import progress
from workbench.model.running.context import ModelContext
from workbench.training.attached_optimizers import AttachedOptimizers
from workbench.training.rate_finder.curve import FIRST_STEPS, has_diverged
from workbench.training.trial import Loss, first_loss_failure, trial_training


def range_test(
    context: ModelContext,
    attached: AttachedOptimizers,
    batches: Iterable[Any],
    loss: Loss,
    start: float,
    end: float,
    steps: int,
) -> tuple[list[float], list[float], bool, str]:
    """The fields of a `RateCurve`."""
    start, end = arguments.number("start", start), arguments.number("end", end)
    steps = arguments.whole_number("steps", steps, low=2 * FIRST_STEPS)
    if not 0 < start < end:
        raise WorkbenchError(f"The rates must rise from above 0, but start is {start:g} and end is {end:g}.")
    rates = np.geomspace(start, end, steps).tolist()
    with trial_training(context, [each.optimizer for each in attached], batches, loss) as trial, ExitStack() as stack:
        optimizers = trial.optimizers
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        if not (base := attached.base_rate(context)):
            raise WorkbenchError("The base rate is 0, so the groups have no ratios to keep. Set a rate first.")
        ratios = [float(group["lr"]) / base for group in groups]
        advance = stack.enter_context(progress("Finding the rate", steps, unit="step"))
        losses: list[float] = []
        for rate, value in zip(rates, trial.losses, strict=False):
            for group, ratio in zip(groups, ratios, strict=True):
                group["lr"] = rate * ratio
            losses.append(trial.number(value))
            if diverged := has_diverged(losses):
                break
            trial.step(value)
            advance()
    if diverged and len(losses) <= FIRST_STEPS:
        raise WorkbenchError(_early_failure(losses, rates))
    name = " and ".join(type(optimizer).__name__ for optimizer in optimizers)
    kept = len(losses) - (not math.isfinite(losses[-1]))
    return rates[:kept], losses[:kept], diverged, name


def _early_failure(losses: Sequence[float], rates: Sequence[float]) -> str:
    value = "NaN" if math.isnan(losses[-1]) else "infinite"
    if len(losses) == 1:
        return first_loss_failure(losses[0])
    return (
        f"The loss is {value} on batch {len(losses)}, at a rate of only {rates[len(losses) - 1]:.2g}. Check that "
        "batch and the gradients of the one before, or give a lower start."
    )
