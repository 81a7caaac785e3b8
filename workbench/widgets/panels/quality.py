"""The Quality tab."""

from collections.abc import Iterator

import traitlets

from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.panels.metric import MetricPanel
from workbench.widgets.panels.sensitivity import SensitivityPanel
from workbench.widgets.panels.shrink import ShrinkPanel

_VIEWS = {"Metric": MetricPanel.draw, "Sensitivity": SensitivityPanel.draw, "Shrink": ShrinkPanel.draw}


class QualityPanel(MetricPanel, SensitivityPanel, ShrinkPanel):
    """The metric, sensitivity and shrink panels in one. `view` is "Metric", "Sensitivity" or "Shrink"."""

    title = "Quality"
    tab_group = "Look"
    position = 56
    view = traitlets.Enum(list(_VIEWS), "Metric").tag(sync=True)

    def draw(self) -> Iterator[Block | None]:
        # On the screen, the other two are tools of their own.
        is_tool = self.view == "Metric" and self.in_screen
        yield None if is_tool else blocks.tabs("view", _VIEWS)
        yield from _VIEWS[self.view](self)

    def _context(self) -> object:
        return super()._context(), self.view
