"""What the figures and the panels of quality share."""

import math

from workbench.analysis.measure.metric import DRIFTS
from workbench.surgery.sensitivity.scan import Scan

_SLIGHT_DRIFT = 0.01  # the darkest shade stands for no less, so that rounding errors stay pale


def chart_scale(metric: str) -> tuple[str, float]:
    """The label of a chart's axis, and what to multiply values by."""
    return (f"{metric}, %", 100) if metric in DRIFTS else (metric, 1)


def strengths(scan: Scan) -> list[list[float]]:
    """From 0 to 1, how far each cell is from the baseline. A square root keeps an outlier from washing out the rest."""
    gaps = [
        [abs(scan.values.get((row, amount), math.nan) - scan.baseline) for amount in scan.amounts] for row in scan.rows
    ]
    widest = max((gap for row in gaps for gap in row if math.isfinite(gap)), default=0) or 1
    widest = max(widest, _SLIGHT_DRIFT) if scan.metric in DRIFTS else widest
    return [[gap if math.isnan(gap) else min(gap / widest, 1) ** 0.5 for gap in row] for row in gaps]
