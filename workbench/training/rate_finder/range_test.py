"""Training for a few steps at a growing rate, and then putting everything back."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from workbench.base import arguments
from workbench.base.errors import WorkbenchError, quoted
from workbench.base.interrupts import interrupt_safe
from workbench.base.progress import progress
from workbench.model.journal.wrapping import is_sharded_model
from workbench.model.running.context import ModelContext
from workbench.model.running.observing import observing
from workbench.model.running.training_mode import KeepsWritten
from workbench.model.state import held_norms
from workbench.model.structure.tree import device_of, unwrap
from workbench.surgery.rates.groups import optimizer_groups
from workbench.tensors.batches import to_device
from workbench.tensors.chunks import require_values
from workbench.tensors.ranks import average_over_ranks
from workbench.tensors.shards import local, reshard
from workbench.training.attached_optimizers import AttachedOptimizers
from workbench.training.controls import OptimizerControls
from workbench.training.rate_finder.curve import FIRST_STEPS, has_diverged

Loss = Callable[[Any, Any], Tensor]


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
    if not callable(loss):
        raise WorkbenchError(f"loss must be a function, as in loss(model, batch), but it is {loss!r}.")
    if isinstance(batches, Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise WorkbenchError(f"batches must be a list or a DataLoader, but it is a {type(batches).__name__}.")
    rates = np.geomspace(start, end, steps).tolist()
    _check_trainable(context)
    with interrupt_safe(), _training(context.model), ExitStack() as undo:
        optimizers = _fresh_optimizers(context, attached)
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        if not (base := attached.base_rate(context)):
            raise WorkbenchError("The base rate is 0, so the groups have no ratios to keep. Set a rate first.")
        ratios = [float(group["lr"]) / base for group in groups]
        written = KeepsWritten(context.model)
        undo.enter_context(_keeping([each for group in groups for each in group["params"]], context.model, batches))
        undo.callback(written.restore)
        advance = undo.enter_context(progress("Finding the rate", steps, unit="step"))
        losses: list[float] = []
        for rate, batch in zip(rates, _cycled(batches), strict=False):
            for group, ratio in zip(groups, ratios, strict=True):
                group["lr"] = rate * ratio
            with written:
                value = _checked(loss(context.model, to_device(batch, device_of(context.model) or "cpu")))
            losses.append(_as_number(value, context.model))
            if diverged := has_diverged(losses):
                break
            value.backward()  # type: ignore[no-untyped-call]
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            advance()
    if diverged and len(losses) <= FIRST_STEPS:
        raise WorkbenchError(_early_failure(losses, rates))
    name = " and ".join(type(optimizer).__name__ for optimizer in optimizers)
    kept = len(losses) - (not math.isfinite(losses[-1]))
    return rates[:kept], losses[:kept], diverged, name


def _check_trainable(context: ModelContext) -> None:
    trainable = {name: each for name, each in context.tree().parameters.items() if each.requires_grad}
    if not trainable:
        raise WorkbenchError("Nothing in the model is trainable, so there is no rate to find. Unfreeze something.")
    for name, parameter in trainable.items():
        require_values(name, local(parameter))
    if halves := [name for name, parameter in trainable.items() if parameter.dtype == torch.float16]:
        raise WorkbenchError(
            f"Steps on float16 weights underflow, as they would on {quoted(halves)}. Find the rate in float32 or "
            "bfloat16, before MixedPrecision. The loss function may use torch.autocast."
        )


def _fresh_optimizers(context: ModelContext, attached: AttachedOptimizers) -> list[Optimizer]:
    """Twins of the attached ones, with their base rates and no state, hooks or scheduler. Or else AdamW."""
    if not attached:
        return [torch.optim.AdamW(optimizer_groups(context.tree(), context.rates))]
    twins = []
    for follower in attached:
        if isinstance(follower.optimizer, torch.optim.LBFGS):
            raise WorkbenchError("L-BFGS searches for its own step, so a range test says nothing about it.")
        members = ([each for each in g["params"] if each.requires_grad] for g in follower.optimizer.param_groups)
        if groups := [{"params": each} for each in members if each]:
            twins.append(OptimizerControls(follower.optimizer).rebuild(groups))
    if not twins:
        raise WorkbenchError("No attached optimizer has a trainable parameter. See wb.check().")
    return twins


@contextmanager
def _training(model: nn.Module) -> Iterator[None]:
    """The modes of a training run: those that the model has if it is training, or else what `train()` gives."""
    modes = {module: module.training for module in model.modules()}
    with torch.inference_mode(False), observing(model, training=True, gradients=True):
        for module, mode in modes.items():
            module.training = mode
            if held_norms.is_held(module):  # its own stand-in would remember the call
                vars(module)["train"] = held_norms.StayInEval(module)
        if not modes[unwrap(model)]:
            model.train()
        yield


@contextmanager
def _keeping(parameters: Sequence[Tensor], model: nn.Module, batches: object) -> Iterator[None]:
    """Put back what `observing` does not: trained values, and a loader's own generator. Copies wait on the CPU."""
    with ExitStack() as undo:
        for owner in (batches, getattr(batches, "sampler", None)):
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                undo.callback(generator.set_state, generator.get_state())
        for parameter in parameters:  # with any from outside the model, such as the loss's own
            values = local(parameter.detach())
            undo.callback(values.copy_, values.to("cpu", copy=True))
            undo.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        undo.callback(reshard, model)
        yield


def _cycled(batches: Iterable[Any]) -> Iterator[Any]:
    """A loader shuffles anew for each pass. An iterator has only one, so its batches are kept."""
    source = itertools.cycle(batches) if isinstance(batches, Iterator) else batches
    while True:
        is_empty = True
        for batch in source:
            is_empty = False
            yield batch
        if is_empty:
            raise WorkbenchError("batches is empty, or cannot be gone through again. Give a list or a DataLoader.")


def _checked(value: object) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        got = f"one of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise WorkbenchError(f"loss(model, batch) must return a tensor with one number, but it returned {got}.")
    if not value.requires_grad and bool(value.isfinite()):
        raise WorkbenchError("The loss has no gradient. It must come from the model, with no detach() or no_grad().")
    return value


def _as_number(value: Tensor, model: nn.Module) -> float:
    """The same on every rank that trains along, so that all stop at the same step."""
    is_shared = is_sharded_model(model) or any(isinstance(each, DistributedDataParallel) for each in model.modules())
    return float(average_over_ranks(value) if is_shared else value.detach())


def _early_failure(losses: Sequence[float], rates: Sequence[float]) -> str:
    value = "NaN" if math.isnan(losses[-1]) else "infinite"
    if len(losses) == 1:
        return (
            f"The loss is {value} on the first batch, before any step, so no rate is to blame. Check the batch and "
            "the loss function. wb.check() finds NaN in the weights."
        )
    return (
        f"The loss is {value} on batch {len(losses)}, at a rate of only {rates[len(losses) - 1]:.2g}. Check that "
        "batch and the gradients of the one before, or give a lower start."
    )
