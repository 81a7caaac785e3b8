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
    """Those three panels in one tab. `view` is "Metric", "Sensitivity" or "Shrink"."""

    title = "Quality"
    position = 56
    view = traitlets.Enum(list(_VIEWS), "Metric").tag(sync=True)

    def draw(self) -> Iterator[Block | None]:
        yield blocks.tabs("view", _VIEWS)
        yield from _VIEWS[self.view](self)

    def _context(self) -> object:
        return super()._context(), self.view
