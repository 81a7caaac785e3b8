"""Rewrites a product with a whole stack of experts as one `F.linear` for each, which calibration can then watch."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_BATCHED = (torch.bmm, torch.matmul, Tensor.bmm, Tensor.matmul, Tensor.__matmul__)


def one_expert_at_a_time(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], is_stack: Callable[[object], bool]
) -> Callable[[], Tensor] | None:
    """None if the call is no such product."""
    if function is torch.einsum:
        operands = args[1] if len(args) == 2 and isinstance(args[1], list | tuple) else args[1:]
        terms, arrow, result = str(args[0]).replace(" ", "").partition("->")
        if arrow and len(operands) == 2 and "." not in terms and is_stack(operands[0]) != is_stack(operands[1]):
            step = 1 if is_stack(operands[1]) else -1
            (ours, theirs), (inputs, stack) = terms.split(",")[::step], operands[::step]
            return _einsum(ours, theirs, result, inputs, stack)
    elif function in _BATCHED and len(args) == 2 and is_stack(args[1]) and not kwargs:
        if args[0].ndim == 2 or (args[0].ndim == 3 and len(args[0]) == len(args[1])):
            return _einsum("eti"[-args[0].ndim :], "eio", "eto", *args)
    elif getattr(function, "__name__", "").endswith("grouped_mm") and len(args) > 1 and is_stack(args[1]):
        given = dict(zip(("offs", "bias", "out_dtype"), args[2:], strict=False)) | dict(kwargs)
        if {name for name, value in given.items() if value is not None} == {"offs"} and args[0].ndim == 2:
            return partial(_grouped, args[0], args[1], given["offs"])
    return None


def _einsum(ours: str, theirs: str, result: str, inputs: Tensor, stack: Tensor) -> Callable[[], Tensor] | None:
    expert, matrix = theirs[0], theirs[1:]
    summed = [letter for letter in matrix if letter in ours]
    if len(summed) != 1 or summed[0] in result:
        return None
    rows, outputs = ours.replace(expert, "").replace(summed[0], ""), matrix.replace(summed[0], "")

    def compute() -> Tensor:
        features = inputs.movedim(ours.index(summed[0]), -1)
        axis = ours.replace(summed[0], "").find(expert)
        parts = [
            F.linear(
                features if axis < 0 else features.select(axis, number), weight.T if matrix[1] == outputs else weight
            )
            for number, weight in enumerate(stack.unbind())
        ]
        return torch.einsum(f"{expert}{rows}{outputs}->{result}", torch.stack(parts))

    return compute


def _grouped(inputs: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    *parts, unrouted = inputs.tensor_split(ends.tolist())
    outputs = [F.linear(part, weight.T) for part, weight in zip(parts, stack.unbind(), strict=True)]
    return torch.cat([*outputs, inputs.new_zeros(len(unrouted), stack.shape[2])])
