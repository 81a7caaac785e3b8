"""Sees the step of an attention that averages the values, and repeats it for other values."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_FUSED = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)


@dataclass
class Mixing:
    """Axes: batch, heads, queries, sources, channels."""

    values_bhsc: Tensor
    result_bhqc: Tensor
    shares_bhqs: Tensor | None = None
    fused: dict[str, Any] | None = None  # the other arguments of PyTorch's kernel, which never gives the shares

    def of(self, head: int, values_bsc: Tensor) -> Tensor:
        """What this head would make of these values, of any width."""

        def own(argument: Any) -> Any:
            if not isinstance(argument, Tensor):
                return argument
            if argument.ndim > 2:
                argument = argument.select(-3, head if argument.shape[-3] > 1 else 0)
            return argument.to(values_bsc) if argument.is_floating_point() else argument

        if self.fused is None:
            return torch.matmul(own(self.shares_bhqs), values_bsc)
        return F.scaled_dot_product_attention(
            value=values_bsc, **{name: own(each) for name, each in self.fused.items()}
        )


def recognise_mixing(function: Any, args: Any, kwargs: Any, result: Any) -> Mixing | None:
    """None also where heads share their values, since those cannot be fitted one by one."""
    if function is F.scaled_dot_product_attention:
        fused = dict(zip(_FUSED, args, strict=False)) | kwargs
        fused.pop("enable_gqa", None)
        found = Mixing(fused.pop("value"), result, fused=fused)
    elif function in _PRODUCTS and len(args) == 2 and isinstance(args[1], Tensor):
        found = Mixing(args[1], result, args[0])
    else:
        return None
    is_by_head = result.ndim == found.values_bhsc.ndim == 4 and not result.is_nested
    return found if is_by_head and result.shape[:2] == found.values_bhsc.shape[:2] else None


class Listening(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.last: Mixing | None = None

    def __torch_function__(self, func: Any, types: Collection[type], args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.last = recognise_mixing(func, args, kwargs or {}, result) or self.last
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
