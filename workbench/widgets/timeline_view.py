"""The display of a run: a heat map of layer against step, which `static/blocks/timeline.js` draws."""

import base64
import html
from collections.abc import Callable, Iterator
from typing import Any

import traitlets

from workbench.base.errors import WorkbenchError
from workbench.checkpoints.compare import Comparison
from workbench.checkpoints.rules import matching
from workbench.surgery.python_code import call
from workbench.training.timeline.history import RunHistory
from workbench.views import timeline, timeline_map
from workbench.views.listing import printable
from workbench.widgets import assets, blocks
from workbench.widgets.blocks import MOST_ROWS, Block
from workbench.widgets.browsing import Headline
from workbench.widgets.diff_view import DiffView
from workbench.widgets.output import output_bundle
from workbench.widgets.panel import Panel, action
from workbench.widgets.screen import Frame

_SAVED_ROWS = 12


class _MapPanel(Panel):
    measure = traitlets.Unicode().tag(sync=True)
    metric = traitlets.Unicode().tag(sync=True)
    layers = traitlets.Unicode().tag(sync=True)

    _css = assets.styles("screen.css", "panel.css", "timeline.css")

    def __init__(self, run: RunHistory, show_diff: Callable[[Comparison, str], None]) -> None:
        self._run, self._show_diff, self._code = run, show_diff, ""
        self._maps: dict[tuple[str, str], timeline_map.HeatMap] = {}
        metric = next(iter(timeline.metric_names(run)), "")
        super().__init__(measure=timeline_map.heat_map(run, None, None).measure, metric=metric)

    def _map(self, measure: str, text: str) -> timeline_map.HeatMap:
        """By what a drawing showed, since a click on it may come after the form has moved on."""
        if (measure, text) not in self._maps:
            target = text
            if text and not matching(text, self._run.layers, "", required=False):
                target = f"*{text}*"
                if not matching(target, self._run.layers, "", required=False):
                    raise WorkbenchError(f"No layer matches {text!r}.")
            self._maps = {(measure, text): timeline_map.heat_map(self._run, measure, target or None)}
        return self._maps[measure, text]

    def draw(self) -> Iterator[Block | None]:
        run, metrics = self._run, timeline.metric_names(self._run)
        yield blocks.row(
            blocks.choice("measure", "Show", timeline.titles(run)),
            blocks.choice("metric", "Metric", metrics[:MOST_ROWS]) if metrics else None,
            blocks.entry("layers", "Layers", placeholder="all, or text, a glob or re:"),
        )
        view = self.measure, self.layers.strip()
        cells = self._map(*view)
        pooled, (down, across) = cells.pooled, cells.stride
        x, y = timeline.curve(run, self.metric) if self.metric in metrics else ((), ())
        yield {
            "type": "timeline",
            "view": view,
            "label": timeline.titles(run)[cells.measure],
            "axis": run.axis,
            "steps": [f"{step:,}" for step in run.steps[::across]],
            "rows": len(pooled),
            "codes": base64.b64encode(pooled.tobytes()).decode(),
            "palette": timeline_map.palette(),
            "shades": [2, 2 + timeline_map.SHADES],
            "bands": cells.bands(),
            "scale": cells.scale,
            "ring": cells.first_nonfinite,
            "marks": cells.marks,
            "pooling": f"each cell is the highest of {down}×{across}" if down * across > 1 else "",
            "curve": [[(at + 0.5) / across, value] for at, value in zip(x, y, strict=True)],
        }
        yield blocks.code(self._code) if self._code else None

    def answer(self, question: dict[str, Any]) -> tuple[Any, list[bytes]]:
        run = self._run
        layer, column = self._map(*question["view"]).shown_at(*question["cell"])
        step, curve = run.steps[column], run._curves.get(self.metric, {})
        score = f" · {printable(self.metric)} {curve[step]:.4g}" if step in curve else ""
        return [f"{printable(layer)} at {run.axis} {step:,}", timeline.cell_text(run, layer, column) + score], []

    @action
    def open_diff(self, view: list[str], row: int, column: int) -> None:
        """The diff that ends at this checkpoint. For the first, it is the one that starts there."""
        run = self._run
        if len(run.steps) < 2:
            raise WorkbenchError("There is only one checkpoint, so there is nothing to compare it with.")
        layer, column = self._map(*view).shown_at(row, column)
        column = max(column, 1)
        self._show_diff(run._compare(run.steps[column]), layer)
        paths: list[Any] = [str(path) for path in run.paths[column - 1 : column + 1]]
        if run._key is not None:
            paths = [call("workbench.open_checkpoint", [path], {"key": run._key}) for path in paths]
        self._code = call("workbench.diff", paths, {"ema": True} if run._ema else {})


class TimelineView(Frame):
    """What a timeline shows as the last line of a cell. `diff` is the `DiffView` that a click has opened, or None."""

    def __init__(self, run: RunHistory) -> None:
        self.comm = None  # so that a refusal leaves something that can be closed
        if not isinstance(run, RunHistory):
            raise WorkbenchError(f"TimelineView takes what workbench.timeline returns, but got a {type(run).__name__}.")
        self.diff: DiffView | None = None
        self.panel, self.header = _MapPanel(run, self._show_diff), Headline()
        self.header.show(timeline.headline(run), timeline.notes(run))
        self._upper = Frame("wb-screen", self.header, self.panel)
        super().__init__("wb-run", self._upper)

    def _show_diff(self, difference: Comparison, layer: str) -> None:
        earlier, self.diff = self.diff, DiffView(difference)
        self.diff.panel.pick_layer(layer)
        self.children = [self._upper, self.diff]
        if earlier is not None:
            earlier.close()


def timeline_bundle(run: RunHistory) -> dict[str, Any]:
    from workbench.views.timeline_plot import plot_timeline  # which loads matplotlib

    view, listing = TimelineView(run), timeline.listing(run, _SAVED_ROWS)
    picture = base64.b64encode(plot_timeline(run, None, None, None, None)._repr_png_()).decode()  # type: ignore[attr-defined]
    about = html.escape(f"A heat map of layer against {run.axis}")
    page = f'{listing.html()}<img alt="{about}" src="data:image/png;base64,{picture}">'
    return output_bundle(run, view, listing.text(), page)
