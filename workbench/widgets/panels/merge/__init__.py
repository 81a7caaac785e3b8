"""The Merge tool: a form, and three views of what merging its sources would do."""

from collections.abc import Iterator

import traitlets

from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.panels.merge.layers import LayersView
from workbench.widgets.panels.merge.trials import TrialViews

_VIEWS = ("Sources", "Layers", "Curve", "Soup")


class MergePanel(LayersView, TrialViews):
    """Calls `wb.merge` on `sources`, which are addresses or "wb.model". `view` is the tab that is open."""

    title = "Merge"
    tab_group = "Files"
    position = 72
    previewed = ("typed",)
    view = traitlets.Enum(_VIEWS, "Sources").tag(sync=True)

    def draw(self) -> Iterator[Block | None]:
        yield blocks.tabs("view", _VIEWS)
        yield from getattr(self, f"_draw_{self.view.lower()}" if self.sources else "_draw_sources")()

    def retire(self, reason: str) -> None:
        super().retire(reason)
        self._applied, self._merged = None, ()
