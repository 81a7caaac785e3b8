"""What `shrink` tells its user."""

import html
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from workbench.analysis.measure.metric import value_text
from workbench.base.formatting import percent
from workbench.model.running.context import ModelContext
from workbench.surgery.report import Report

if TYPE_CHECKING:
    import pandas as pd

BUDGETS = {"flops": "multiply-adds", "params": "parameters", "latency": "time"}


class Point(NamedTuple):
    """One repaired model. The first three are shares of the model before."""

    flops: float
    params: float
    latency: float
    seconds: float  # for one run on the example inputs
    value: float  # of the metric, or the drift


@dataclass
class Curve:
    metric: str
    budget: str  # "flops" or "params": the share by which a point is asked for
    model: Hashable  # the fingerprint of the model before
    points: list[Point] = field(default_factory=list)  # from the largest down; the first is the model before
    asked: dict[Point, float] = field(default_factory=dict)  # the share that gives each point again
    chosen: Point | None = None

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        frame = pd.DataFrame(self.points, columns=list(Point._fields))
        frame.attrs["metric"] = self.metric
        return frame.assign(chosen=[point is self.chosen for point in self.points])

    def rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [("multiply-adds", "parameters", "time", self.metric, "")]
        for point in self.points:
            shares = (percent(share) for share in point[:3])
            rows.append((*shares, value_text(self.metric, point.value), "chosen" if point is self.chosen else ""))
        return rows


class KeptCurve:
    """The latest curve of a model, even from a dry run or a budget that could not be met."""

    curve: Curve | None = None


def last_curve(context: ModelContext) -> Curve | None:
    return context.attachment(KeptCurve).curve


@dataclass(repr=False)
class ShrinkReport(Report):
    """`flops`, `params` and `latency` are the shares that remain. `metric` is its value before and after.

    `sizes` has each cut group's size before and after, and `blocks` the paths that the removed blocks had.
    """

    flops: float = 1.0
    params: float = 1.0
    latency: float = 1.0
    metric: tuple[float, float] = (0.0, 0.0)
    sizes: dict[str, tuple[int, int]] = field(default_factory=dict)
    blocks: list[str] = field(default_factory=list)
    _curve: Curve = field(default_factory=lambda: Curve("", "flops", None))

    @property
    def curve(self) -> "pd.DataFrame":
        """A row for each model that was built and measured: flops, params, latency, seconds, value and chosen."""
        return self._curve.to_frame()

    def __repr__(self) -> str:
        rows = self._curve.rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.rjust, row, widths)).rstrip() for row in rows]
        return "\n".join([super().__repr__(), *lines])

    def _repr_html_(self) -> str:
        def line(tag: str, row: tuple[str, ...]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in row)}</tr>"

        head, *body = self._curve.rows()
        table = f"<table>{line('th', head)}{''.join(line('td', row) for row in body)}</table>"
        return f"{super()._repr_html_().removesuffix('</div>')}{table}</div>"
