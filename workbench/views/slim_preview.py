"""What `slim` would leave at each position of a slider, worked out from a trace without cutting anything."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.analysis.channels.analysis import Analysis, Removal
from workbench.analysis.channels.grouping import CoupledGroup
from workbench.analysis.channels.scores import Scores
from workbench.surgery.slimming.choice import units_to_remove

STEP = 0.05
AMOUNTS = [round(position * STEP, 2) for position in range(20)]
_MOST_BARS = 128


@dataclass
class SliderStop:
    amount: float
    removal: Removal
    parameters: int
    multiply_adds: int


def preview(
    analysis: Analysis, scores: Mapping[CoupledGroup, Scores], amounts: Iterable[float], **options: Any
) -> list[SliderStop]:
    """One entry for each amount. The options are those of `units_to_remove`."""
    removals = {amount: units_to_remove(scores, amount, **options) for amount in amounts}
    return [SliderStop(amount, each, *analysis.totals(analysis.gone(each))) for amount, each in removals.items()]


def ranked_bars(scores: Scores, removed: NDArray[np.intp] | None = None) -> Scores:
    """The scores from lowest to highest, neighbors averaged if there are many. With `removed`, only their part."""
    order = np.argsort(scores, kind="stable")
    values = scores[order] if removed is None else np.where(np.isin(order, removed), scores[order], 0)
    starts = np.linspace(0, len(values), min(len(values), _MOST_BARS) + 1).astype(np.intp)
    heights = np.add.reduceat(values, starts[:-1]) / np.diff(starts)
    return (heights / (scores.max() or 1)).round(3)
