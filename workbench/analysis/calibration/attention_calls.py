"""Recognises the product of attention probabilities and values, and repeats it for other values."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_FUSED = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, Tensor.bmm)


@dataclass
class AttentionCall:
    """Axes: batch, heads, queries, sources (keys), channels. The first two may be one, until `by_head`."""

    values_bhsc: Tensor
    result_bhqc: Tensor
    probabilities_bhqs: Tensor | None = None
    fused: dict[str, Any] | None = None  # the other arguments of PyTorch's kernel, which hides the probabilities

    def by_head(self, width: int) -> "AttentionCall | None":
        """Splits the heads from the batch, if they share an axis. Side by side, the heads are this wide."""
        if self.values_bhsc.ndim == 4:
            return self
        heads, rest = divmod(width, self.values_bhsc.shape[-1])
        if self.probabilities_bhqs is None or rest or not heads or len(self.values_bhsc) % heads:
            return None
        tensors = self.values_bhsc, self.result_bhqc, self.probabilities_bhqs.expand(len(self.values_bhsc), -1, -1)
        values, result, probabilities = (torch.unflatten(each, 0, (-1, heads)) for each in tensors)
        return AttentionCall(values, result, probabilities)

    def of(self, head: int, values_bsc: Tensor) -> Tensor:
        """What this head would make of these values, of any width."""

        def own(argument: Any) -> Any:
            if not isinstance(argument, Tensor):
                return argument
            if argument.ndim > 2:
                argument = argument.select(-3, head if argument.shape[-3] > 1 else 0)
            return argument.to(values_bsc) if argument.is_floating_point() else argument

        if self.fused is None:
            return torch.matmul(own(self.probabilities_bhqs), values_bsc)
        return F.scaled_dot_product_attention(
            value=values_bsc, **{name: own(each) for name, each in self.fused.items()}
        )


def recognise_attention(function: Any, args: Any, kwargs: Any, result: Any) -> AttentionCall | None:
    """None also where heads share their values, since those cannot be fitted one by one."""
    found = None
    if function is F.scaled_dot_product_attention:
        fused = dict(zip(_FUSED, args, strict=False)) | kwargs
        fused.pop("enable_gqa", None)
        found = AttentionCall(fused.pop("value"), result, fused=fused)
    elif function in _PRODUCTS and len(args) == 2 and isinstance(args[1], Tensor):
        found = AttentionCall(args[1], result, args[0])
    elif function is torch.einsum and len(args) == 3 and isinstance(args[0], str):
        found = _in_einsum(args[0], [args[1], args[2], result])
    if found is None or result.is_nested or result.ndim not in (3, 4):
        return None
    return found if found.values_bhsc.shape[:-2] == found.result_bhqc.shape[:-2] else None


def _in_einsum(equation: str, tensors: list[Tensor]) -> AttentionCall | None:
    """If it is a product of matrices. The values are the operand that gives the result its last axis."""
    terms = re.split(",|->", equation.replace(" ", "").replace("...", "0123"[: max(0, tensors[2].ndim - 2)]))
    if [len(set(term)) for term in terms] != [each.ndim for each in tensors] or len(set(map(len, terms))) > 1:
        return None
    (probabilities, probabilities_axes), (values, values_axes) = sorted(
        zip(tensors[:2], terms, strict=False), key=lambda pair: terms[2][-1:] in pair[1]
    )
    lead = [axis for axis in terms[2] if axis in probabilities_axes and axis in values_axes]
    queries, sources, channels = (
        [axis for axis in one if axis in other and axis not in lead]
        for one, other in ((probabilities_axes, terms[2]), (probabilities_axes, values_axes), (values_axes, terms[2]))
    )
    if not len(queries) == len(sources) == len(channels) == len(terms[2]) - len(lead) - 1 == 1:
        return None
    return AttentionCall(
        values.permute([values_axes.index(axis) for axis in lead + sources + channels]),
        tensors[2].permute([terms[2].index(axis) for axis in lead + queries + channels]),
        probabilities.permute([probabilities_axes.index(axis) for axis in lead + queries + sources]),
    )


class AttentionRecorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.last: AttentionCall | None = None

    def __torch_function__(self, func: Any, types: Collection[type], args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.last = recognise_attention(func, args, kwargs or {}, result) or self.last
        return result


def as_rows(tensor_bsc: Tensor, sequence_first: bool) -> Tensor:
    return (tensor_bsc.transpose(0, 1) if sequence_first else tensor_bsc).flatten(0, 1)


def by_sample(rows: Tensor, samples: int, sequence_first: bool) -> Tensor:
    """The inverse of `as_rows`."""
    sizes = (-1, samples) if sequence_first else (samples, -1)
    return torch.unflatten(rows, 0, sizes).transpose(0, int(sequence_first))


def order_of(heads_bhsc: Tensor, rows: Tensor, tolerance: float = 0) -> bool | None:
    """Whether the rows are these heads side by side with the sequence first. None if they are something else."""
    if rows.numel() != heads_bhsc.numel() or rows.shape[-1] != heads_bhsc.shape[1] * heads_bhsc.shape[3]:
        return None
    rows, joined_bsc = rows.flatten(0, -2).float(), heads_bhsc.transpose(1, 2).flatten(2).float()
    gaps = [float((as_rows(joined_bsc, first) - rows).norm()) for first in (False, True)]
    return gaps[1] < gaps[0] if min(gaps) <= tolerance * float(rows.norm()) else None
