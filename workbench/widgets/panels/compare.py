"""The Compare tool."""

import math
from collections.abc import Hashable, Iterator

import traitlets
from IPython.core.getipython import get_ipython
from torch import nn

from workbench.analysis.measure.metric import fingerprint
from workbench.base.errors import WorkbenchError
from workbench.editing.comparing.divergence import Divergence, LayerError, error_text, find_divergence
from workbench.editing.editor import Editor
from workbench.facade.base import Facade
from workbench.model.running.context import ModelContext
from workbench.model.structure.tree import is_within, unwrap
from workbench.widgets import assets, blocks
from workbench.widgets.blocks import MOST_ROWS, Block
from workbench.widgets.measured import Measured
from workbench.widgets.needs import needs
from workbench.widgets.panel import Panel, action


class ComparePanel(Panel):
    """The chart of `wb.compare`. `other` is the name of a variable of the notebook, or empty for the unedited model."""

    title = "Compare"
    tab_group = "Look"
    position = 15
    other = traitlets.Unicode("").tag(sync=True)

    _css = assets.styles("screen.css", "panel.css", "looking.css")
    _found: Measured[Divergence] | None = None
    _seen: tuple[Hashable, Hashable] | None = None  # which other model, and its fingerprint

    def draw(self) -> Iterator[Block | None]:
        yield blocks.text("Find the first layer where two models differ", "heading")
        missing = needs(self, "Comparing", inputs=True)
        choices = {"": "the unedited model"} | {name: name for name in (*self._models(), self.other) if name}
        yield blocks.row(
            blocks.choice("other", "Against", choices),
            blocks.button("Compare", "compare", primary=True, disabled=bool(missing)),
        )
        yield missing
        if self._found is None:
            about = "Both run on the example inputs."
            yield blocks.text(f"{about} Any other model or workbench that has a variable is in the list.", "muted")
            return
        found, is_current = self._found.value, not self._found.problem
        yield self._found.warning()
        yield blocks.text(found.sentences[0], "heading" if is_current else "muted")
        yield blocks.text(" ".join(found.sentences[1:]), "" if is_current else "muted")
        yield blocks.row(
            *(
                blocks.button(f"Pick the first {what}", "pick_layer", path, disabled=not is_current)
                for what, path in (("difference", found.first_difference), ("NaN", found.first_nan))
                if path and path in self.outline.tree.layers
            )
        )
        roots = self.live.screen.selected_roots if is_current else []
        yield _chart(found.rows, roots, is_current)
        rows = [row for row in found.rows if any(is_within(row.layer, root) for root in roots)]
        rows = rows if roots else [row for row in found.rows if row.differs or row.nans or row.note]
        if rows:
            label = "The picked layers" if roots else "Layers that differ, or have a note"
            label += f": the first {MOST_ROWS} of {len(rows):,}" * (len(rows) > MOST_ROWS)
            yield blocks.table(["Layer", "Error", ""], map(_line, rows[:MOST_ROWS]), label=label, left=3)

    def show_busy(self, busy: bool) -> None:
        super().show_busy(busy)
        if not busy:  # the cell may have made another model, or changed one
            self._seen = None
            self.redraw()

    def _models(self) -> dict[str, nn.Module | Editor]:
        """The notebook's variables that hold another model, or an open workbench on one."""
        shell, found = get_ipython(), dict[str, nn.Module | Editor]()
        own = {id(layer.module) for layer in self.outline.tree.layers.values()}
        for name, value in list(shell.user_ns.items()) if shell else ():
            if name.startswith("_") or not issubclass(type(value), nn.Module | Facade):
                continue
            side = value._editor if isinstance(value, Facade) else value
            if isinstance(side, Editor) and side.is_closed:
                continue
            if id(model := unwrap(_context_of(side).model)) not in own and any(True for _ in model.parameters()):
                found[name] = side
        return found

    def _other_state(self) -> Hashable:
        """Reading all its weights is too slow for each drawing, and only a cell or an edit changes them."""
        if (side := self._models().get(self.other)) is None:
            return None
        key = id(side), side.revision if isinstance(side, Editor) else 0
        if self._seen is None or self._seen[0] != key:
            self._seen = key, fingerprint(_context_of(side))
        return self._seen[1]

    @action
    def compare(self) -> None:
        side, self._seen = self._models().get(self.other), None
        if self.other and side is None:
            raise WorkbenchError(f"The notebook has no model named {self.other!r}. Choose another.")
        found = find_divergence(self.live.editor, side)
        self._found = Measured(self, found, "Compare", form=("other",), pick=False, also=self._other_state)

    @action
    def pick_layer(self, path: str) -> None:
        if self._found is not None and self._found.problem:  # the path may now be another layer's
            raise WorkbenchError(self._found.problem)
        self.wb.selection = [path] if path else None


def _context_of(side: nn.Module | Editor) -> ModelContext:
    return side.context if isinstance(side, Editor) else ModelContext(side)


def _chart(rows: list[LayerError], roots: list[str], is_current: bool) -> Block:
    kinds = ["nan" if row.nans or row.error == math.inf else "differs" if row.differs else "agrees" for row in rows]
    return {
        "type": "layer_errors",
        "label": "Error of each layer's output, in the order of the run, on a log scale",
        "paths": [row.layer for row in rows],
        "errors": [row.error for row in rows],
        "kinds": kinds,
        "texts": [" · ".join(filter(None, _line(row))) for row in rows],
        "picked": [number for number, row in enumerate(rows) if any(is_within(row.layer, root) for root in roots)],
        "action": "pick_layer" if is_current else None,
    }


def _line(row: LayerError) -> list[str]:
    notes = [f"against {row.other}"] * (row.other not in (None, "", row.layer))
    notes += [f"{row.nans:,} NaN"] * bool(row.nans) + [row.note] * bool(row.note)
    return [row.layer or "the output", error_text(row.error), "; ".join(notes)]
