"""The sizes that a dynamic axis may have: what the exporter's guards allow, and what lookup tables have rows for."""

import bisect
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.tensors.dispatch import Intercept, Operator, family

_UNLIMITED = 2**20
_LONGEST_STRIDE = 512
_SAMPLED_STEPS = 16
_MOST_HOLES = 2


class AxisLimits(NamedTuple):
    """Every `step`-th size from `low` to `high`. `high` is None if no limit was found."""

    low: int = 1
    high: int | None = None
    step: int = 1

    def at_most(self, size: int) -> int:
        size = max(self.low, min(size, self.high or size))
        return size - (size - self.low) % self.step

    def following(self, lead: int, size: int, rate: Fraction) -> "AxisLimits":
        """Those of an axis that has `size` where this one has `lead`, and grows by `rate` for each step of it."""
        low, high = (end and math.ceil(size + rate * (end - lead)) for end in (self.low, self.high))
        return AxisLimits(low or 0, high, math.ceil(rate * self.step))

    def __str__(self) -> str:
        span = f"{self.low:,} or more" if self.high is None else f"{self.low:,} to {self.high:,}"
        return span if self.step == 1 else f"{span}, in steps of {self.step:,}"


def guarded(accepts: Callable[[int], bool], traced: int) -> tuple[AxisLimits, list[int]]:
    """The limits that the guards put around the traced size, and the odd sizes within them that they refuse.

    Such a hole is where the model takes a shortcut, as when its position embeddings need no interpolation.
    """
    for step in range(1, min(traced, _LONGEST_STRIDE) + 1):
        sizes = range((traced - 1) % step + 1, traced + _SAMPLED_STEPS * step, step)
        accepted = [size for size in sizes if accepts(size)] or [traced]
        holes = sorted(set(range(accepted[0], accepted[-1], step)) - set(accepted))
        # Around a hole most sizes are accepted. With too short a step, at most half are.
        if len(accepted) > 1 and len(holes) <= min(_MOST_HOLES, len(accepted) // 4):
            further = range(accepted[-1], _UNLIMITED, step)
            # Two refusals in a row are a limit, and one is a hole.
            end = bisect.bisect(further, False, key=lambda size: not accepts(size) and not accepts(size + step))
            return AxisLimits(accepted[0], None if end == len(further) else further[end - 1], step), holes
    return AxisLimits(traced, traced), []


class Lookups(Intercept):
    """Notes each table that a run indexes: its rows, and the highest that was asked for.

    It refuses an index that is out of range before a GPU sees it, which would end the process's use of that GPU.
    """

    def __init__(self) -> None:
        super().__init__(self._note)
        self.seen: list[tuple[int, int]] = []

    def _note(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        indexed: list[tuple[int, Tensor | None]] = []
        if (name := family(operator)) == "embedding":
            indexed = [(0, args[1])]
        elif name in ("index_select", "gather"):
            indexed = [(args[1], args[2])]
        elif name == "index" and all(each is None or each.dtype in (torch.int32, torch.int64) for each in args[1]):
            indexed = list(enumerate(args[1]))
        for dim, indices in indexed:
            if indices is not None and indices.numel() and args[0].ndim:
                rows, highest = args[0].shape[dim], int(indices.max())
                if highest >= rows:
                    raise IndexError(f"index {highest} is out of range for a table of {rows} rows")
                self.seen.append((rows, highest))
        return operator(*args, **kwargs)


def table_limits(runs: dict[int, list[tuple[int, int]]]) -> list[int]:
    """The sizes at which tables of a fixed length would run out, from the lookups of runs at two sizes.

    The exporter knows nothing of these limits, as they depend on values. Each is a forecast, for a run to confirm.
    """
    (small, before), (large, after) = sorted(runs.items())[-2:]
    return sorted(
        {
            large + (rows - 1 - highest) * (large - small) // (highest - earlier)
            for (same_rows, earlier), (rows, highest) in zip(before, after, strict=False)
            if rows == same_rows and highest > earlier
        }
    )
