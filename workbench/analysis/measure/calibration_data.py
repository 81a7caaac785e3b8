"""The calibration data of a model, read once and checked."""

import inspect
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from workbench.analysis.measure.padding import Padding, find_padding
from workbench.base import arguments
from workbench.base.errors import WorkbenchError, describe_error
from workbench.base.formatting import counted
from workbench.base.interrupts import interrupt_safe
from workbench.base.torch_private import pytree
from workbench.model.running.context import ModelContext
from workbench.model.running.example import Example, output_tensors
from workbench.model.running.observing import keeping_random_state, observing
from workbench.model.running.skipped_products import for_shapes
from workbench.model.structure.tree import Tree, device_of
from workbench.tensors.ranks import from_all_ranks, world_size

MAX_SAMPLES = 2048
STATISTICS_BUDGET = 2 << 30
ACTIVATION_BUDGET = 8 << 30
Loss = Callable[[Any, Any], Tensor]
BatchOrigin = Literal["given", "generated"]


@dataclass(frozen=True, eq=False)
class Batch:
    number: int
    example: Example
    padding: Padding
    whole: Any  # as it was given, labels and all, for the loss
    origin: BatchOrigin = "given"

    @property
    def samples(self) -> int:
        return next((len(tensor) for tensor in output_tensors(self.example.inputs) if tensor.ndim), 1)

    @property
    def elements(self) -> int:
        return max(1, sum(tensor.numel() for tensor in output_tensors(self.example.inputs)))

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """An error of the model in this block is reported as a fault of this batch."""
        try:
            yield
        except WorkbenchError:
            raise
        except Exception as error:
            if self.origin != "given":
                raise WorkbenchError(
                    f"The model rejects a synthetic calibration batch ({describe_error(error)}). "
                    "Calibrate with augment=False."
                ) from error
            raise WorkbenchError(
                f"The model rejects calibration batch {self.number} ({describe_error(error)}). Each batch must have "
                "the form of the example inputs, or pass unpack=fn to take it apart."
            ) from error


@dataclass(frozen=True, eq=False)
class Calibration:
    batches: tuple[Batch, ...]
    loss: Loss | None = None
    statistics_budget: int = STATISTICS_BUDGET
    activation_budget: int = ACTIVATION_BUDGET
    across_ranks: bool = True
    augment: bool = True
    held_out: tuple[Batch, ...] = ()  # for drift alone

    @property
    def is_distributed(self) -> bool:
        return self.across_ranks and torch.distributed.is_available() and torch.distributed.is_initialized()

    @property
    def ranks(self) -> int:
        return world_size() if self.is_distributed else 1

    def averaged(self, value: float) -> float:
        """A figure on which all ranks have to agree, since they decide by it."""
        if not self.is_distributed:
            return value
        values = from_all_ranks(value)
        return float(sum(values)) / len(values)

    @property
    def has_loss(self) -> bool:
        """A model of transformers makes its own, from the labels."""
        return self.loss is not None or all(isinstance(b.whole, Mapping) and "labels" in b.whole for b in self.batches)

    def loss_of(self, model: nn.Module, batch: Batch) -> Any:
        device = device_of(model)
        whole = pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), batch.whole)
        return model(**whole).loss if self.loss is None else self.loss(model, whole)


class _KeptCalibration:
    calibration: Calibration | None = None


def calibration_of(context: ModelContext) -> Calibration | None:
    return context.attachment(_KeptCalibration).calibration


def set_calibration(context: ModelContext, calibration: Calibration | None) -> None:
    context.attachment(_KeptCalibration).calibration = calibration


def require_calibration(context: ModelContext, purpose: str) -> Calibration:
    if (calibration := calibration_of(context)) is None:
        raise WorkbenchError(
            f"{purpose} needs a few batches of data. Call wb.calibrate(batches) first, or pass batches= to a function "
            "of workbench.surgery."
        )
    refuse_shards(context.model)
    return calibration


def refuse_shards(model: nn.Module) -> None:
    if any(type(parameter).__name__ == "DTensor" for parameter in model.parameters()):
        raise WorkbenchError(
            "Calibration needs whole weights, and this model is sharded. Calibrate and edit it before fully_shard: "
            "each rank can still bring its own batches."
        )


@interrupt_safe()
def read_batches(
    context: ModelContext,
    batches: Iterable[Any],
    notes: list[str],
    *,
    unpack: Callable[[Any], Any] | None = None,
    mask: Callable[[Any], Tensor] | None = None,
    max_samples: int = MAX_SAMPLES,
) -> tuple[Batch, ...]:
    """Copies of the batches, up to `max_samples`. The model is run on one batch of each form."""
    max_samples = arguments.whole_number("max_samples", max_samples, low=1)
    kept, samples = [], 0
    with closing(each_batch(context, batches, unpack=unpack, mask=mask)) as source:
        for batch in source:
            if samples >= max_samples:
                notes.append(f"Stopped after {counted(samples, 'sample')}. Raise max_samples to use more.")
                break
            kept.append(batch)
            samples += batch.samples
    if not kept:
        raise WorkbenchError("There are no calibration batches. Give a list or a DataLoader with at least one.")
    if all(batch.padding.masks and not batch.padding.masks[0].any() for batch in kept):
        raise WorkbenchError("The calibration batches are all padding. A mask must be zero only at padding.")
    return tuple(kept)


def each_batch(
    context: ModelContext,
    batches: Any,
    *,
    unpack: Callable[[Any], Any] | None = None,
    mask: Callable[[Any], Tensor] | None = None,
    order: Sequence[int] | None = None,
    tried: bool = True,
) -> Generator[Batch, None, None]:
    """Checked copies, one at a time, of all or of those at the indices in `order`. Close it to restore the RNG."""
    for name, function in (("unpack", unpack), ("mask", mask)):
        if function is not None and not callable(function):
            raise WorkbenchError(f"{name} must be a function of a batch, but it is {function!r}.")
    refuse_shards(context.model)
    tree, forms = context.tree(), set[str]() if tried else None
    with closing(_each(batches, context, order)) as source:
        for number, given in source:
            whole = _copied(given)
            unpacked = _copied(_called("unpack", unpack, given, number)) if unpack else None
            inputs = unpacked if unpack else _inputs_of(whole, context.example, tree)
            real = _called("mask", mask, given, number) if mask else None
            if mask and not (isinstance(real, Tensor) and real.ndim == 2):
                raise WorkbenchError("mask must return a tensor of shape (batch, length) that is zero at padding.")
            example = Example(inputs, context.example.forward if context.example else None)
            batch = Batch(number, example, find_padding(tree, inputs, real), whole)
            _check(batch, tree, forms)
            yield batch


def _each(batches: Any, context: ModelContext, order: Sequence[int] | None) -> Generator[tuple[int, Any], None, None]:
    if isinstance(batches, Tensor | Mapping | str | bytes) or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    ):
        how = "tensor.split(32)" if isinstance(batches, Tensor) else "[batch]"
        raise WorkbenchError(
            f"batches must be a list or a DataLoader, but it is a {type(batches).__name__}. For example, pass {how}."
        )
    try:
        with keeping_random_state(context.model):  # a DataLoader draws a seed
            yield from enumerate(batches) if order is None else ((number, batches[number]) for number in order)
    except Exception as error:
        raise WorkbenchError(f"Reading the calibration batches failed ({describe_error(error)}).") from error


def _called(name: str, function: Callable[[Any], Any], batch: Any, number: int) -> Any:
    try:
        return function(batch)
    except Exception as error:
        raise WorkbenchError(f"{name} fails on calibration batch {number} ({describe_error(error)}).") from error


def _copied(value: Any) -> Any:
    """A loader may write the next batch into the same memory."""
    plain = dict(value) if isinstance(value, Mapping) else value
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), plain)


def _inputs_of(batch: Any, example: Example | None, tree: Tree) -> Any:
    """A DataLoader turns tuples into lists, and puts labels after the inputs."""
    like = example.inputs if example else None
    if isinstance(batch, list | tuple) and not isinstance(like, list):
        if isinstance(like, Tensor) and batch:
            return batch[0]
        return tuple(batch[: len(like) if isinstance(like, tuple) else _most_arguments(tree.root.module)])
    if isinstance(batch, dict) and isinstance(like, Mapping) and "labels" not in like:
        return {name: value for name, value in batch.items() if name not in ("label", "labels")}
    return batch


def _most_arguments(model: nn.Module) -> int | None:
    """How many arguments `forward` takes, if its signature tells."""
    try:
        parameters = inspect.signature(model.forward).parameters.values()
    except (TypeError, ValueError):
        return None
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return None
    return sum(each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)


def _check(batch: Batch, tree: Tree, forms: set[str] | None) -> None:
    tensors = output_tensors(batch.example.inputs)
    if tensors and not any(tensor.numel() for tensor in tensors):
        raise WorkbenchError(f"Calibration batch {batch.number} is empty. Leave it out.")
    if any(tensor.is_meta for tensor in (*tensors, *tree.parameters.values())):
        raise WorkbenchError("Calibration runs the model on real values, and tensors on the meta device have none.")
    if any(tensor.is_floating_point() and bool(tensor.isnan().any()) for tensor in tensors):
        raise WorkbenchError(f"Calibration batch {batch.number} holds NaN. Leave it out, or fill the gaps.")
    if forms is None:
        return
    # Token ids vary in length from batch to batch, and running each length would be a pass over all the data.
    form = pytree.tree_map_only(
        Tensor, lambda t: (t.dtype, tuple(t.shape[1:]) if t.is_floating_point() else t.ndim), batch.example.inputs
    )

    def run() -> None:
        with observing(tree.model), batch.blamed():
            batch.example.call(tree.root.module)

    if (key := repr(form) if tensors else type(form).__name__) not in forms:
        forms.add(key)
        for_shapes(tree.model, run, batch.example)


def calibrated_context(
    model: nn.Module, inputs: Any, batches: Iterable[Any] | None, loss: Loss | None = None
) -> ModelContext:
    """For the plain functions of `workbench.surgery`, which take their data with each call."""
    context = ModelContext(model, inputs)
    if batches is not None:
        set_calibration(context, Calibration(read_batches(context, batches, []), loss))
    return context
