"""Which outputs of the student and the teacher are compared, and by which loss."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from workbench.analysis.measure.outputs import Predictions, predictions
from workbench.analysis.measure.padding import Padding
from workbench.base.errors import WorkbenchError
from workbench.tensors.batches import named_tensors
from workbench.tensors.casting import arithmetic_dtype, widened

Outputs = dict[int | str, Predictions]  # the main ones by position, and the others by name

_INTERNAL = ("hidden_state", "attention", "past_key", "cache", "logits", "loss")
_CHUNK = 1 << 19  # values, few enough to stay in a CPU's cache


def outputs_of(model: nn.Module, output: Any, padding: Padding, logits: bool | None) -> Outputs:
    """The predictions, and whatever else the model returns for use, such as boxes. Training would let that drift."""
    if isinstance(output, list) and output and all(isinstance(each, Mapping) and "boxes" in each for each in output):
        raise WorkbenchError(
            "The model returns detections that were already picked and sorted, so those of two models do not pair. "
            "Give the workbench a forward=fn that returns the backbone's features or the head's raw outputs."
        )
    main = predictions(model, output, padding)
    found: Outputs = {n: each if logits is None else each._replace(are_scores=logits) for n, each in enumerate(main)}
    others = [(key, each) for key, each in named_tensors(output) if each.is_floating_point() and each.ndim]
    named = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
    has_logits = any("logits" in str(name) and isinstance(each, Tensor) for name, each in named.items())
    for key, tensor in [pair for pair in others if pair[1].numel()][0 if has_logits else 1 :]:
        if not any(word in key for word in _INTERNAL):
            found[key] = predictions(model, tensor, padding)[0]._replace(are_scores=False)
    return found


def output_loss(ours: Outputs, theirs: Outputs, teacher: str, temperature: float) -> Tensor:
    """The sum over outputs of the KL divergence for logits, and of the squared relative error for the rest."""
    shapes = [[list(each.rows.shape) for key, each in side.items() if isinstance(key, int)] for side in (ours, theirs)]
    if shapes[0] != shapes[1]:
        raise WorkbenchError(
            f"The outputs do not pair: as rows and columns, the model gives {', '.join(map(str, shapes[0]))} and "
            f"{teacher} gives {', '.join(map(str, shapes[1]))}. Distill before you change the head or the output's "
            "width, or pass a teacher= with the same outputs."
        )
    terms = []
    for key, (rows, are_scores) in ours.items():
        if key in theirs and theirs[key].rows.shape == rows.shape and len(rows):
            target = theirs[key].rows.to(rows.device)
            is_kl = are_scores or theirs[key].are_scores
            terms.append(kl_divergence(rows, target, temperature) if is_kl else _squared_relative_error(rows, target))
    if not terms:
        raise WorkbenchError("A batch is all padding. Leave it out: a mask must be zero only at padding.")
    return torch.stack([term.to(terms[0]) for term in terms]).sum()


def _squared_relative_error(rows: Tensor, target: Tensor) -> Tensor:
    target = widened(target)
    size = target.square().sum()
    return (widened(rows) - target).square().sum() / size.where(size > 0, target.numel())


def kl_divergence(logits: Tensor, target: Tensor, temperature: float = 1.0) -> Tensor:
    """KL(teacher ‖ student) for each row, averaged, and times the temperature squared."""
    loss: Tensor = _KLDivergence.apply(logits, target, temperature)
    return loss


class _KLDivergence(torch.autograd.Function):
    """The gradient is made along with the loss. Autograd would keep several tensors of a language model's logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, temperature: float) -> Tensor:
        exact = arithmetic_dtype(logits.dtype)
        gradient = torch.empty_like(logits) if ctx.needs_input_grad[0] else None
        total = logits.new_zeros((), dtype=exact)
        step = max(1, _CHUNK * (1 if logits.is_cpu else 64) // logits.shape[1])
        for start in range(0, len(logits), step):
            parts = (each[start : start + step].to(exact) for each in (logits, target))
            ours, theirs = ((part if temperature == 1 else part / temperature).log_softmax(1) for part in parts)
            wanted = theirs.exp()
            total += theirs.sub_(ours).masked_fill_(wanted == 0, 0).mul_(wanted).sum()  # a logit may be -inf
            if gradient is not None:
                gradient[start : start + step] = ours.exp_().sub_(wanted)
        ctx.gradient, ctx.factor = gradient, temperature / len(logits)
        return total * temperature**2 / len(logits)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        gradient, ctx.gradient = ctx.gradient, None
        return gradient.mul_(upstream * ctx.factor), None, None
