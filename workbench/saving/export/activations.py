"""Stand-ins for the rounding of activations: one that marks it in a traced graph, and one for checking a file."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor

from workbench.base.interrupts import interrupt_safe
from workbench.model.state import grids
from workbench.saving.export.signature import ExportCall

CodeReader = Callable[[ExportCall], dict[int, Tensor]]  # a file's signed codes at each rounding of a run, by its number
DOMAIN, ROUNDING = "workbench", "RoundActivations"
HALF_RANGE = 127.5  # steps from zero to the largest magnitude
_NEAR_A_TIE = 0.05  # of a step


@contextmanager
def _replaced(rounding: Callable[[Tensor, Sequence[int]], Tensor]) -> Iterator[None]:
    with interrupt_safe():
        original = grids.round_activations
        try:
            grids.round_activations = rounding  # type: ignore[assignment]
            yield
        finally:
            grids.round_activations = original


def marked() -> AbstractContextManager[None]:
    """Inside, each rounding is traced as one numbered operator."""
    numbers = itertools.count()

    def marker(inputs: Tensor, axes: Sequence[int]) -> Tensor:
        settings = {"axes": list(axes), "number": next(numbers)}
        name = f"{DOMAIN}::{ROUNDING}"
        return torch.onnx.ops.symbolic(name, [inputs], settings, dtype=inputs.dtype, shape=inputs.shape, version=1)  # type: ignore[arg-type]

    return _replaced(marker)


def breaking_ties_as(codes: dict[int, Tensor]) -> AbstractContextManager[None]:
    """Inside, an activation that is halfway between two codes takes the one that the file took.

    The last bit of a float decides such a tie, and each layer amplifies a changed code until two correct runs differ
    by as much as rounding itself costs. A tolerance wide enough for that would let real faults through.
    """
    numbers, original = itertools.count(), grids.round_activations

    def rounding(inputs: Tensor, axes: Sequence[int]) -> Tensor:
        own, theirs = original(inputs, axes), codes.get(next(numbers))
        if theirs is None or theirs.numel() != inputs.numel() or not inputs.numel():
            return own
        step = inputs.abs().amax(tuple(axes), keepdim=True) / HALF_RANGE
        values = theirs.to(inputs).view(inputs.shape) * step
        return values.where((values - inputs).abs() <= (0.5 + _NEAR_A_TIE) * step, own)

    return _replaced(rounding)
