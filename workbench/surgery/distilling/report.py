"""The loss curve of a run, and what `distill` tells its user."""

import math
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from workbench.surgery.report import Report

if TYPE_CHECKING:
    import pandas as pd


@dataclass(eq=False)
class LossCurve:
    """`training[n]` is the loss of the outputs on the batch of step n + 1. `held_out` is by the steps taken."""

    measure: str
    training: list[float] = field(default_factory=list)
    held_out: dict[int, float] = field(default_factory=dict)
    is_running: bool = True
    kept: int | None = None  # the step whose weights the model got

    def smoothed(self, points: int = 100) -> tuple[list[int], list[float]]:
        """The training loss as the means of at most so many stretches, each at its last step."""
        size = max(1, math.ceil(len(self.training) / points))
        stretches = {n: self.training[n : n + size] for n in range(0, len(self.training), size)}
        return [n + len(each) for n, each in stretches.items()], [sum(each) / len(each) for each in stretches.values()]


class CurveViewer(Protocol):
    def show_curve(self, curve: LossCurve) -> None: ...


class LatestRun:
    """A model's latest curve. The viewers are told after each step, and at the end."""

    def __init__(self) -> None:
        self.curve: LossCurve | None = None
        self.viewers: weakref.WeakSet[CurveViewer] = weakref.WeakSet()

    def show(self, curve: LossCurve) -> None:
        self.curve = curve
        for viewer in list(self.viewers):
            viewer.show_curve(curve)


@dataclass(repr=False)
class DistillReport(Report):
    """`loss` is that on the held-out batches, before and after. `steps` were taken, at a peak base rate of `lr`.

    `pairs` has the teacher's block for each block whose hidden states were matched.
    """

    loss: tuple[float, float] = (0.0, 0.0)
    steps: int = 0
    lr: float = 0.0
    pairs: dict[str, str] = field(default_factory=dict)
    _curve: LossCurve = field(default_factory=lambda: LossCurve(""))

    @property
    def curve(self) -> "pd.DataFrame":
        """By step, the loss of the outputs on that step's batch (`training`), and on the held-out ones (`held_out`)."""
        import pandas as pd

        columns = {"training": dict(enumerate(self._curve.training, 1)), "held_out": self._curve.held_out}
        return pd.DataFrame(columns, dtype=float).sort_index().rename_axis("step")
