"""The Rates tool. Each part is a base class with its own traits, actions and a `_draw_` method."""

from collections.abc import Iterator

from workbench.widgets.blocks import Block
from workbench.widgets.panels.rates.rule import RuleForm


class RatesPanel(RuleForm):
    """The options of `wb.set_rates` as traits, and the param groups as a table and a plot that can be edited."""

    title = "Rates"
    tab_group = "Train"
    position = 60
    steers = True

    def draw(self) -> Iterator[Block]:
        yield from self._draw_rule()
