"""Taylor and Fisher scores: how much the loss would change, to first or second order, if a weight were zero."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from workbench.analysis.measure.calibration_data import Batch, Calibration
from workbench.base.errors import WorkbenchError, describe_error, quoted
from workbench.base.interrupts import interrupt_safe
from workbench.base.progress import progress
from workbench.model.running.observing import observing
from workbench.model.running.quick_products import quick_products
from workbench.model.running.snapshot import Snapshot
from workbench.model.structure.tree import Slot
from workbench.surgery.pruning.methods import FromGradients, Weight
from workbench.tensors.casting import arithmetic_dtype

_COPIES = 3  # of each weight: its gradient, the product and the sum


def gradient_scores(
    model: nn.Module,
    slots: Sequence[Slot],
    weights: Sequence[Weight],
    method: FromGradients,
    calibration: Calibration,
    notes: list[str],
    *,
    at_once: bool,
) -> Iterator[Tensor]:
    """In the order of `weights`. Unless all are wanted at once, each pass takes as many as fit the budget."""
    tensors = {slot.name: slot.tensor for slot in slots}
    passes: list[list[Weight]] = [[]]
    size = 0
    for weight in weights:
        size += (own := _COPIES * weight.values.numel() * arithmetic_dtype(weight.values.dtype).itemsize)
        if passes[-1] and size > calibration.statistics_budget and not at_once:
            passes.append([])
            size = own
        passes[-1].append(weight)
    for chosen in passes:
        sums = _sums(model, [tensors[weight.name] for weight in chosen], method.power, calibration)
        if unreached := [weight.name for weight, total in zip(chosen, sums, strict=True) if not total.any()]:
            notes.append(f"The loss gives no gradient to {quoted(unreached)}, so magnitudes were used there.")
        for weight, total in zip(chosen, sums, strict=True):
            if not bool(total.isfinite().all()):
                raise WorkbenchError(f"The loss gives {weight.name!r} a gradient with NaN or infinity. Check the data.")
            # Magnitudes break the ties among weights that have no gradient.
            ties = (weight.values.abs().to(total) * 1e-30).clamp_min_(torch.finfo(total.dtype).tiny)
            yield total.abs_().add_(ties).masked_fill_(weight.values == 0, 0)


@interrupt_safe()
@torch.inference_mode(False)
def _sums(model: nn.Module, tensors: list[Tensor], power: int, calibration: Calibration) -> list[Tensor]:
    snapshot = Snapshot(model)
    stand_ins = [snapshot.values(tensor).requires_grad_() for tensor in tensors]
    sums = [torch.zeros_like(tensor, dtype=arithmetic_dtype(tensor.dtype)) for tensor in tensors]
    with quick_products(model, shared=False), progress("Gradients", len(calibration.batches)) as step:
        for batch in calibration.batches:
            # cuDNN's recurrent layers have no backward pass in eval mode.
            with observing(snapshot.instance(), gradients=True), torch.backends.cudnn.flags(enabled=False):
                gradients = torch.autograd.grad(_loss(snapshot.root, batch, calibration), stand_ins, allow_unused=True)
            for total, tensor, gradient in zip(sums, tensors, gradients, strict=True):
                if gradient is not None:
                    total += (gradient.to_dense().to(total) * tensor.detach()) ** power
            step()
    if calibration.is_distributed:
        for total in sums:
            torch.distributed.all_reduce(total)
    return sums


def _loss(model: nn.Module, batch: Batch, calibration: Calibration) -> Tensor:
    if not calibration.has_loss:
        raise WorkbenchError(
            "Taylor and Fisher scores need a loss. Use wb.calibrate(batches, loss=lambda model, batch: ...)."
        )
    try:
        loss = calibration.loss_of(model, batch)
    except Exception as error:
        raise WorkbenchError(
            f"The loss fails on calibration batch {batch.number} ({describe_error(error)})."
        ) from error
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
        raise WorkbenchError("loss must return a tensor with one value that depends on the weights. Leave out .item().")
    return loss
