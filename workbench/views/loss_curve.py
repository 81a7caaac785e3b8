"""The loss of a distillation, drawn live under the cell that runs it. It is plain SVG, so a saved notebook keeps it."""

import html
import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from workbench.base.pacing import Pacer
from workbench.base.progress import is_reported
from workbench.model.running.context import ModelContext
from workbench.surgery.distilling.report import LatestRun, LossCurve

_WIDTH, _LEFT, _RIGHT, _TOP, _FLOOR = 520, 52, 505, 12, 142
_TRAINING, _HELD_OUT = "#2b87c4", "#d9730d"


@contextmanager
def drawn_in_cell(context: ModelContext) -> Iterator[None]:
    """Nothing is drawn outside a notebook, or for a click, whose panel does the drawing."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    viewers, picture = context.attachment(LatestRun).viewers, _CellPicture()
    if hasattr(shell, "kernel") and not is_reported():
        viewers.add(picture)
    try:
        yield
    finally:
        viewers.discard(picture)


class _CellPicture:
    def __init__(self) -> None:
        self._pacer = Pacer(0.02, at_least=0.5)
        self._output: Any = None

    def show_curve(self, curve: LossCurve) -> None:
        from IPython.display import display

        if self._pacer.is_due or not curve.is_running:
            start, data = time.perf_counter(), {"text/html": curve_html(curve), "text/plain": "The loss by step"}
            if self._output is None:
                self._output = display(data, raw=True, display_id=True)
            else:
                self._output.update(data, raw=True)
            self._pacer.spent(time.perf_counter() - start)


def caption(curve: LossCurve) -> str:
    values = list(curve.held_out.values())
    held = f"{values[0]:.3g} → {values[-1]:.3g}" if len(values) > 1 else f"{values[0]:.3g} at the start"
    return f"{curve.measure[0].upper()}{curve.measure[1:]} at step {len(curve.training):,}. Held out: {held}."


def curve_html(curve: LossCurve) -> str:
    """On a logarithmic scale."""
    lines = [list(zip(*curve.smoothed(), strict=True)), list(curve.held_out.items())]
    training, held_out = ([(step, math.log10(y)) for step, y in line if 0 < y < math.inf] for line in lines)
    levels, last = [level for _, level in training + held_out] or [0.0], max(len(curve.training), 1)
    low, high = min(levels) - 0.02, max(levels) + 0.02

    def at(step: float, level: float) -> tuple[float, float]:
        across, up = step / last, (level - low) / (high - low)
        return round(_LEFT + across * (_RIGHT - _LEFT), 1), round(_FLOOR - up * (_FLOOR - _TOP), 1)

    def text(x: float, y: float, content: str, anchor: str = "middle") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="currentColor">{content}</text>'

    parts = []
    for level in (low, (low + high) / 2, high):
        y = at(0, level)[1]
        parts += [f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="currentColor" opacity="0.2"/>']
        parts += [text(_LEFT - 6, y + 4, f"{10**level:.2g}", "end")]
    for points, color in ((training, _TRAINING), (held_out, _HELD_OUT)):
        path = " ".join("{},{}".format(*at(*point)) for point in points)
        parts += [f'<polyline points="{path}" fill="none" stroke="{color}" stroke-width="1.5"/>']
    parts += ['<circle cx="{}" cy="{}" r="3" fill="{}"/>'.format(*at(*point), _HELD_OUT) for point in held_out]
    key = f'<tspan fill="{_TRAINING}">━</tspan> training\u2003<tspan fill="{_HELD_OUT}">●</tspan> held out'
    parts += [text(_LEFT, _FLOOR + 16, "0"), text(_RIGHT, _FLOOR + 16, f"step {last:,}", "end")]
    parts += [text((_LEFT + _RIGHT) / 2, _FLOOR + 16, key)]
    about = html.escape(caption(curve))
    return (
        f'<div class="wb-loss-curve">{about}<br><svg viewBox="0 0 {_WIDTH} {_FLOOR + 22}" role="img" '
        f'aria-label="{about}" style="width:100%;max-width:{_WIDTH}px;font-size:11px">{"".join(parts)}</svg></div>'
    )
