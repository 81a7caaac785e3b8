"""The Rates tool. Each part is a base class with its own traits, actions and a `_draw_` method."""

from collections.abc import Iterator

import traitlets

from workbench.widgets import assets, blocks
from workbench.widgets.blocks import Block
from workbench.widgets.panels.rates.finder import RateFinder
from workbench.widgets.panels.rates.plot import RatePlot
from workbench.widgets.panels.rates.rule import RuleForm


class RatesPanel(RuleForm, RatePlot, RateFinder):
    """The options of `wb.set_rates` as traits, and the param groups as a table and a plot that can be edited."""

    title = "Rates"
    tab_group = "Train"
    position = 60
    steers = True
    previewed = ("layer_decay", "group_name", "group_lr")
    show_code = traitlets.Bool(False).tag(sync=True)

    _css = assets.styles("screen.css", "panel.css", "rates.css")

    def draw(self) -> Iterator[Block]:
        yield from self._draw_rule()
        yield from self._with_preview(self._draw_plot(), self._draw_table())
        yield from self._draw_finder()
        yield self._draw_more_options()
        yield from self._draw_picked()
        yield blocks.checkbox("show_code", "Show as code, which runs without this package")
        if self.show_code:
            yield blocks.code(self.wb.groups_code())
