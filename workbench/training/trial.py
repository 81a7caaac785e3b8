"""Training for a few steps, and then putting everything back."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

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
from workbench.training.controls import OptimizerControls
from workbench.training.watching import Watcher

Loss = Callable[[Any, Any], Tensor]


@dataclass(frozen=True)
class TrialTraining:
    """`losses` runs the model on one batch after another, for ever."""

    model: nn.Module
    optimizers: list[Optimizer]
    losses: Iterator[Tensor]

    def step(self, loss: Tensor) -> None:
        loss.backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        self.model.zero_grad()

    def number(self, loss: Tensor) -> float:
        """The same on every rank that trains along, so that all stop at the same step."""
        is_wrapped = any(isinstance(each, DistributedDataParallel) for each in self.model.modules())
        return float(average_over_ranks(loss) if is_wrapped or is_sharded_model(self.model) else loss.detach())


@contextmanager
def trial_training(
    context: ModelContext, like: Sequence[Optimizer], batches: Any, loss: Loss | None, *, keep_state: bool = False
) -> Iterator[TrialTraining]:
    """Train inside this, with twins of some optimizers. Weights, statistics, gradients and random state come back."""
    if not callable(loss):
        raise WorkbenchError(f"loss must be a function, as in loss(model, batch), but it is {loss!r}.")
    if getattr(loss, "__module__", None) in ("torch.nn.functional", "torch.nn.modules.loss"):
        raise WorkbenchError(
            "loss gets the model and a batch, not outputs and labels. For pairs of inputs and labels, pass "
            "loss=lambda model, batch: criterion(model(batch[0]), batch[1])."
        )
    if isinstance(batches, Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise WorkbenchError(f"batches must be a list or a DataLoader, but it is a {type(batches).__name__}.")
    _check_trainable(context)
    model = context.model

    def losses() -> Iterator[Tensor]:
        for batch in _cycled(batches):
            with written:
                value = _checked(loss(model, to_device(batch, device_of(model) or "cpu")))
            yield value

    with interrupt_safe(), _training(model), ExitStack() as undo:
        optimizers, written = _twins(context, like, keep_state), KeepsWritten(model)
        stepped = [each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]]
        undo.enter_context(_keeping(stepped, model, batches))
        undo.callback(written.restore)
        yield TrialTraining(model, optimizers, losses())


def watch_trial(
    context: ModelContext, like: Sequence[Optimizer], batches: Any, loss: Loss | None, steps: int
) -> Watcher:
    """A sample of each of a few steps, which carry on from the optimizers' state."""
    steps = arguments.whole_number("steps", steps, low=2)
    with (
        trial_training(context, like, batches, loss, keep_state=True) as trial,
        Watcher(context.model, trial.optimizers, every=1) as watcher,
        progress("Trying steps", steps, unit="step") as advance,
    ):
        for value in itertools.islice(trial.losses, steps):
            if not math.isfinite(number := trial.number(value)):
                if not watcher.steps:
                    raise WorkbenchError(first_loss_failure(number))
                if any(each.status == "exploding" for each in watcher.layers.values()):
                    break  # one more step would spread NaN to every layer, and hide where it began
            trial.step(value)
            advance()
    return watcher


def first_loss_failure(loss: float) -> str:
    return (
        f"The loss is {'NaN' if math.isnan(loss) else 'infinite'} on the first batch, before any step, so no rate is "
        "to blame. Check the batch and the loss function. wb.check() finds NaN in the weights."
    )


def _check_trainable(context: ModelContext) -> None:
    trainable = {name: each for name, each in context.tree().parameters.items() if each.requires_grad}
    if not trainable:
        raise WorkbenchError("Nothing in the model is trainable, so there is no step to try. Unfreeze something.")
    for name, parameter in trainable.items():
        require_values(name, local(parameter))
    if halves := [name for name, parameter in trainable.items() if parameter.dtype == torch.float16]:
        raise WorkbenchError(
            f"Steps on float16 weights underflow, as they would on {quoted(halves)}. Try them in float32 or "
            "bfloat16, before MixedPrecision. The loss function may use torch.autocast."
        )


def _twins(context: ModelContext, like: Sequence[Optimizer], keep_state: bool) -> list[Optimizer]:
    """They have the base rates, and no hooks or scheduler. With none to be like, AdamW on the param groups."""
    if not like:
        return [torch.optim.AdamW(optimizer_groups(context.tree(), context.rates))]
    twins = []
    for optimizer in like:
        if isinstance(optimizer, torch.optim.LBFGS):
            raise WorkbenchError("L-BFGS searches for its own step, so trial steps say nothing about it.")
        members = ([each for each in group["params"] if each.requires_grad] for group in optimizer.param_groups)
        if groups := [{"params": each} for each in members if each]:
            twins.append(OptimizerControls(optimizer).rebuild(groups, keep_state=keep_state))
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
        how = " Add up a detector's losses, as in sum(model(*batch).values())." * (type(value) is dict)
        raise WorkbenchError(f"loss(model, batch) must return a tensor with one number, but it returned {got}.{how}")
    if not value.requires_grad and bool(value.isfinite()):
        raise WorkbenchError("The loss has no gradient. It must come from the model, with no detach() or no_grad().")
    return value
