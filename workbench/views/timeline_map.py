"""The cells of the heat map of a run, which its widget and its figure both draw."""

import math
import os
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.base.errors import WorkbenchError, quoted
from workbench.checkpoints.rules import Patterns, as_patterns, matching
from workbench.training.timeline.history import RunHistory
from workbench.views.listing import printable
from workbench.views.name_tree import sections_of
from workbench.views.timeline import titles, value_text

MOST_CELLS = 300, 400  # down and across; with more, a cell shows the highest code of several
NAMED_ROWS = 40
SHADES = 64
# ColorBrewer's YlGnBu, which keeps its order in gray and has none of the colors of the marks.
_RAMP = ("#ffffd9", "#edf8b1", "#c7e9b4", "#7fcdbb", "#41b6c4", "#1d91c0", "#225ea8", "#253494", "#081d58")
_UNMOVED, _LOWEST = 1, 2  # code 0 is an empty cell
_UNREADABLE, _FROM_ZERO, _RESHAPED, _NONFINITE = range(_LOWEST + SHADES, _LOWEST + SHADES + 4)
_MARKS = {
    _UNMOVED: ("unchanged", "#b4b4b4"),
    _UNREADABLE: ("unreadable", "#6e6e6e"),
    _FROM_ZERO: ("from zero", "#E69F00"),
    _RESHAPED: ("reshaped", "#CC79A7"),
    _NONFINITE: ("NaN or Inf", "#D55E00"),
}


class Band(NamedTuple):
    """A label beside the rows from `start` up to `stop`, and the path that they share."""

    start: float
    stop: float
    label: str
    path: str


@dataclass
class HeatMap:
    """`codes` index `palette()`. `pooled` has a cell for each `stride` of them, down and across."""

    measure: str
    layers: list[str]
    codes: NDArray[np.uint8]
    scale: list[str]  # the values at the bottom, the middle and the top of the shades

    @property
    def stride(self) -> list[int]:
        return [math.ceil(size / most) for size, most in zip(self.codes.shape, MOST_CELLS, strict=True)]

    @property
    def pooled(self) -> NDArray[np.uint8]:
        codes = self.codes
        for axis, stride in enumerate(self.stride):
            codes = np.maximum.reduceat(codes, np.arange(0, codes.shape[axis], stride), axis)
        return codes

    def shown_at(self, row: int, column: int) -> tuple[str, int]:
        """The layer and the checkpoint that a pooled cell has its color from."""
        down, across = self.stride
        block = self.codes[row * down : (row + 1) * down, column * across : (column + 1) * across]
        below, right = divmod(int(block.argmax()), block.shape[1])
        return self.layers[row * down + below], column * across + right

    @property
    def first_nonfinite(self) -> tuple[int, int] | None:
        """The pooled cell to ring, since one cell among thousands is easy to miss."""
        columns, rows = np.nonzero(self.pooled.T == _NONFINITE)
        return (int(rows[0]), int(columns[0])) if len(rows) else None

    @property
    def marks(self) -> list[tuple[str, str]]:
        return [mark for code, mark in _MARKS.items() if (self.codes == code).any()]

    def bands(self) -> list[Band]:
        """Each layer if there is room, or else each part of the model. The path that all share is left out."""
        layers = self.layers
        paths = layers if len(layers) <= NAMED_ROWS else [".".join(section) for section in sections_of(layers)]
        shared = os.path.commonprefix(paths).rpartition(".")[0]  # noqa: RUF071
        if any(path.removeprefix(f"{shared}.")[:1].isdigit() for path in paths):  # a number alone says too little
            shared = shared.rpartition(".")[0]
        starts = [row for row, path in enumerate(paths) if not row or path != paths[row - 1]]
        return [
            Band(start / self.stride[0], stop / self.stride[0], printable(label), paths[start])
            for start, stop in zip(starts, [*starts[1:], len(paths)], strict=True)
            for label in [paths[start].removeprefix(f"{shared}.")]
        ]


def palette() -> list[str]:
    stops = np.array([list(bytes.fromhex(color[1:])) for color in _RAMP])
    at = np.linspace(0, len(stops) - 1, SHADES)
    shades = np.array([np.interp(at, range(len(stops)), channel) for channel in stops.T]).T.round().astype(np.uint8)
    unmoved, *marks = (color for _, color in _MARKS.values())
    return ["#00000000", unmoved, *(f"#{shade.tobytes().hex()}" for shade in shades), *marks]


def heat_map(run: RunHistory, measure: str | None, target: Patterns | None) -> HeatMap:
    measure = measure or ("speed" if len(run.steps) > 1 else "norm")
    if measure not in titles(run):
        raise WorkbenchError(f"measure must be {quoted(titles(run), 9, 'or')}, but it is {measure!r}.")
    wanted = {name for pattern in as_patterns(target) for name in matching(pattern, run.layers, str(run.folder))}
    if not (rows := [row for row, layer in enumerate(run.layers) if layer in wanted or not wanted]):
        raise WorkbenchError(f"The checkpoints of '{run.folder}' hold no floating-point weights.")
    values, status = run._measure_of(measure)[rows], run._field("status")[rows]
    with np.errstate(all="ignore"):
        scaled = values if measure == "zeros" else np.log(values)
        known = scaled[np.isfinite(scaled)]
        # One layer that explodes must not flatten the shades of all the others.
        low, high = np.quantile(known, [0.01, 0.99], method="nearest") if known.size else (0.0, 0.0)
        if measure == "zeros":
            low, high = 0.0, known.max(initial=0.0) or 1.0
        shares = np.nan_to_num((scaled - low) / (high - low), nan=0.5).clip(0, 1)
    codes = np.where(np.isnan(values), 0, _LOWEST + (shares * (SHADES - 1)).round()).astype(np.uint8)
    if measure in ("speed", "change"):
        codes[values == 0], codes[np.isinf(values)], codes[status == "reshaped"] = _UNMOVED, _FROM_ZERO, _RESHAPED
    codes[status == "unreadable"] = _UNREADABLE
    codes[run._measure_of("nonfinite")[rows] > 0] = _NONFINITE
    ends = np.linspace(low, high, 3) if measure == "zeros" else np.exp(np.linspace(low, high, 3))
    scale = [value_text(measure, end) for end in ends] if known.size else []
    if scale:
        scale[0], scale[2] = "≤ " * bool(known.min() < low) + scale[0], "≥ " * bool(known.max() > high) + scale[2]
    return HeatMap(measure, [run.layers[row] for row in rows], codes, scale)
