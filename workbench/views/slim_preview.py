"""What `slim` would leave at each position of a slider, worked out from a trace without cutting anything."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from workbench.analysis.channels import choosing
from workbench.analysis.channels.analysis import Analysis, Removal
from workbench.analysis.channels.grouping import CoupledGroup
from workbench.analysis.channels.scores import Scores

STEP = 0.05
AMOUNTS = [round(position * STEP, 2) for position in range(20)]
_MOST_BARS = 128


@dataclass
class SliderStop:
    removal: Removal
    parameters: int
    multiply_adds: int


def preview(
    analysis: Analysis, scores: Mapping[CoupledGroup, Scores], *, together: bool, multiple_of: int
) -> list[SliderStop]:
    """One entry for each of `AMOUNTS`."""
    positions = []
    for amount in AMOUNTS:
        wanted = choosing.shares_of_one_ranking(scores, amount) if together else {g: g.size * amount for g in scores}
        removal = {group: choosing.lowest(group, scores[group], wanted[group], multiple_of) for group in scores}
        positions.append(SliderStop(removal, *analysis.totals(analysis.gone(removal))))
    return positions


def ranked_bars(scores: Scores, removed: NDArray[np.intp] | None = None) -> Scores:
    """The scores from lowest to highest, neighbours averaged if there are many. With `removed`, only their part."""
    order = np.argsort(scores, kind="stable")
    values = scores[order] if removed is None else np.where(np.isin(order, removed), scores[order], 0)
    starts = np.linspace(0, len(values), min(len(values), _MOST_BARS) + 1).astype(np.intp)
    heights = np.add.reduceat(values, starts[:-1]) / np.diff(starts)
    return (heights / (scores.max() or 1)).round(3)
