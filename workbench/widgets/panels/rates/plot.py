"""The plot of rates, whose points can be dragged."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from workbench.base.errors import WorkbenchError
from workbench.surgery.rates.groups import ParamGroup
from workbench.surgery.report import Report
from workbench.widgets.blocks import MOST_ROWS, Block
from workbench.widgets.panel import action
from workbench.widgets.panels.rates.table import GroupTable


class RatePlot(GroupTable):
    def _draw_plot(self) -> Block | None:
        plot = rate_plot(self.outline.groups, self.outline.group_colors, lambda groups: [each.lr for each in groups])
        return plot and plot | {"label": "Learning rate. Drag a point; with Shift, its whole rule.", "action": "drag"}

    @action
    def drag(self, names: list[str], lr: float, whole_rule: bool) -> Report:
        """A point stands for a group and its twin. The top of a rule moves its rate, and a lower point its decay."""
        group = self._group(names[0])
        if whole_rule and not group.picked:
            return self._bend_rule(group, lr)
        pieces = [each for each in self.outline.groups if each.picked is group.picked]
        if group.picked and len(names) == len(pieces) and not any(each.overrides for each in pieces):
            return self.wb.group(name=group.picked.name, lr=lr)
        with self.wb.transaction():
            return [self._set(name, {"lr": lr}) for name in names][-1]

    def _bend_rule(self, group: ParamGroup, lr: float) -> Report:
        if "lr" in group.typed:
            raise WorkbenchError(f"The rate of {group.name!r} was set by hand, so no rule moves it. Reset it first.")
        part = next((each for each in reversed(group.parts) if each.has_own_depths), None)
        target = self.outline.context.resolver(self.outline.tree).lenient(part.scope.names) if part else None
        if not group.below_top or not group.rule.lr:
            return self.wb.set_rates(lr, target=target)
        decay = min(1.0, round((lr / group.rule.lr) ** (1 / group.below_top), 3))
        return self.wb.set_rates(layer_decay=max(decay, 0.001), target=target)


def rate_plot(
    groups: Sequence[ParamGroup], colors: Mapping[str, int], rates: Callable[[list[ParamGroup]], Any]
) -> Block | None:
    """A point for each depth and each other group, in the order of the table. A line joins the depths of a tower."""
    alike: dict[tuple[str, float], list[ParamGroup]] = {}
    for group in groups:
        alike.setdefault((group.family, group.lr), []).append(group)
    shown = list(alike.values())[:: len(alike) // MOST_ROWS + 1]
    rest = "all" if len({group.family for group in groups}) == 1 else "the rest"
    points = [
        {
            "groups": [group.name for group in members],
            "line": first.family or rest if first.depth is None else first.tower or "depth",
            "depth": first.depth,
            "color": colors.get(first.name),
            "typed": "lr" in first.typed,
        }
        for members in shown
        for first in members[:1]
    ]
    values = rates([members[0] for members in shown])
    block = {"type": "rate_plot", "points": points, "rates": values, "label": "Learning rate", "action": None}
    return block if points else None
