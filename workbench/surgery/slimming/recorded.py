"""Lets a recipe's step cut the units that it did, though the example inputs that ranked them are not at hand."""

import math

import numpy as np

from workbench.analysis.channels.analysis import Analysis, Removal
from workbench.analysis.channels.grouping import CoupledGroup
from workbench.analysis.channels.scores import magnitudes
from workbench.surgery.cut import Cut
from workbench.surgery.edit import Data


def total_norm(analysis: Analysis, groups: list[CoupledGroup]) -> float:
    """It tells one set of weights from another, whatever device adds it up."""
    return float(sum(each.sum() for each in magnitudes(analysis, groups).values()))


def recorded_removal(result: Data, analysis: Analysis, groups: list[CoupledGroup]) -> Removal | None:
    """None if the step was recorded on other weights, which need a ranking of their own."""
    if not math.isclose(result["ranking"]["norm"], total_norm(analysis, groups), rel_tol=1e-6):
        return None
    kept, removal = Cut.from_data(result).kept, {}
    for group in groups:
        axis = group.members[0]
        units = analysis.units_along(axis)
        gone = np.setdiff1d(units, units[kept.get(axis.tensor, {}).get(axis.dim, slice(None))])
        removal[group] = np.flatnonzero(np.isin(group.units, gone))
    return removal
