"""What a model predicts, as rows without padding."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from workbench.analysis.measure.padding import Padding
from workbench.base.errors import WorkbenchError
from workbench.model.running.example import output_tensors


class Predictions(NamedTuple):
    rows: Tensor
    are_scores: bool  # of classes or tokens, to which a softmax is applied


def predictions(model: nn.Module, output: Any, padding: Padding) -> list[Predictions]:
    """The outputs that are named as logits, or else the main one."""
    named = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
    logits = [each for name, each in named.items() if "logits" in str(name) and isinstance(each, Tensor)]
    tensors = [tensor for tensor in output_tensors(output) if tensor.is_floating_point() and tensor.numel()]
    main = logits or [tensor for tensor in tensors if tensor.ndim][:1] or tensors[:1]
    if not main:
        raise WorkbenchError(
            "The model's output holds no floating-point tensor to compare. Give forward=fn that returns one."
        )
    found = []
    for tensor in main:
        width = tensor.shape[-1] if tensor.ndim > 1 else 1
        classes = tensor.ndim == 2 and getattr(model, "num_classes", None) == width
        are_scores = width > 1 and (classes or (bool(logits) and tensor.ndim <= 3))
        rows = tensor.reshape(-1, width)
        real = padding.real_rows(tensor.shape[:-1], in_decoder=True) if tensor.ndim > 2 else None
        if real is not None and not real.all():
            rows = rows[real.to(rows.device)]
        found.append(Predictions(rows, are_scores))
    return found
