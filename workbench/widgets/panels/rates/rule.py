"""The form of a rule, and its groups."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import traitlets

from workbench.base.formatting import counted, short_number
from workbench.model.structure.rate_plan import RatePlan
from workbench.surgery.rates.groups import ParamGroup, build_groups, depth_rate
from workbench.surgery.report import Report
from workbench.tensors.chunks import element_count
from workbench.views.outline import rate_text
from workbench.widgets import blocks
from workbench.widgets.blocks import MOST_ROWS, Block
from workbench.widgets.panel import Panel, action

_SETTINGS = ("lr", "layer_decay", "weight_decay", "min_scale", "decay_biases", "decay_norms", "decay_listed")
_DECAYS = np.arange(5, 101) / 100


class RuleForm(Panel):
    """The options of `wb.set_rates` as traits, and the param groups as a table whose rates can be edited.

    `group_name` and `group_lr` make a group of what is picked.
    """

    previewed = ("layer_decay", "group_name", "group_lr")
    lr = traitlets.Float(1e-3).tag(sync=True)
    layer_decay = traitlets.Float(1.0).tag(sync=True)
    weight_decay = traitlets.Float(0.0).tag(sync=True)
    min_scale = traitlets.Float(0.0).tag(sync=True)
    decay_biases = traitlets.Bool(False).tag(sync=True)
    decay_norms = traitlets.Bool(False).tag(sync=True)
    decay_listed = traitlets.Bool(False).tag(sync=True)
    group_name = traitlets.Unicode("").tag(sync=True)
    group_lr = traitlets.Float(None, allow_none=True).tag(sync=True)

    _plan = RatePlan()  # the one that the form last took its values from

    def _draw_rule(self) -> Iterator[Block]:
        plan = self.outline.context.rates
        for name in _SETTINGS:
            if getattr(plan, name) != getattr(self._plan, name):
                setattr(self, name, getattr(plan, name))
        self._plan = plan
        yield blocks.row(blocks.number("lr", "Rate"), blocks.number("weight_decay", "Weight decay"))
        yield blocks.row(
            blocks.slider("layer_decay", "Layer decay", _DECAYS[0], 1, percent=False),
            blocks.button("Apply", "apply", primary=True),
        )
        yield from self._groups(plan)
        yield blocks.details(
            "More options",
            blocks.number("min_scale", "Lowest share of the rate"),
            blocks.checkbox("decay_biases", "Weight decay on biases"),
            blocks.checkbox("decay_norms", "Weight decay on norms"),
            blocks.checkbox("decay_listed", "Weight decay on what no_weight_decay() lists"),
        )
        yield self.heading("a group of its own")
        yield blocks.row(
            blocks.entry("group_name", "Name", placeholder="head"),
            blocks.number("group_lr", "Group rate", optional=True, placeholder=rate_text(plan.lr)),
            blocks.button("Make group", "make_group", disabled=self.selection.roots == [""], hint="Pick layers first"),
        )

    def _groups(self, plan: RatePlan) -> Iterator[Block]:
        """The groups as they are, or, once the form differs from them, as they would be."""
        wanted = dataclasses.replace(plan, **{name: getattr(self, name) for name in _SETTINGS})
        decays = sorted({*_DECAYS.tolist(), plan.layer_decay})
        as_applied = [dataclasses.replace(wanted, layer_decay=decay) == plan for decay in decays]

        def follow(value: Callable[[float], Any]) -> Any:
            return blocks.following("layer_decay", decays, map(value, decays))

        groups = self.outline.groups
        yield blocks.stack(
            _chart(groups, lambda members: [group.lr for group in members]),
            self._table(groups),
            hidden=blocks.following("layer_decay", decays, [not same for same in as_applied]),
        )
        future = build_groups(self.outline.tree, dataclasses.replace(wanted, layer_decay=0.5))
        fixed = {group.name for group in future if "lr" in group.typed}

        def rate(group: ParamGroup, decay: float) -> float:
            return (
                group.lr
                if group.depth is None or group.name in fixed
                else depth_rate(group.rule, decay, group.below_top)
            )

        rows = [
            [group.name, _size(group), follow(lambda d, g=group: rate_text(rate(g, d))), f"{group.weight_decay:g}"]  # type: ignore[misc]
            for group in future[:MOST_ROWS]
        ]
        yield blocks.stack(
            _chart(future, lambda members: follow(lambda decay: [rate(group, decay) for group in members])),
            blocks.table(["Group", "Params", "Rate", "Weight decay"], rows, label="Preview, until you apply it"),
            hidden=blocks.following("layer_decay", decays, as_applied),
        )

    def _table(self, groups: Sequence[ParamGroup]) -> Block:
        follower, plan = self.live.editor.optimizer, self.outline.context.rates
        now = {g.get("name"): float(g["lr"]) for g in follower.optimizer.param_groups} if follower else {}
        by_hand = {group.name for group in groups if group.overrides} | {each.name for each in plan.picked}
        rows = [
            [
                group.name,
                _size(group),
                blocks.editable(group.lr, f"Rate of {group.name}", "edit_group", group.name, "lr"),
                *([rate_text(now[group.name]) if group.name in now else ""] if now else []),
                blocks.editable(
                    group.weight_decay, f"Weight decay of {group.name}", "edit_group", group.name, "weight_decay"
                ),
                blocks.button("Reset", "ungroup", group.name, hint="Back to the rule") if group.name in by_hand else "",
            ]
            for group in groups[:MOST_ROWS]
        ]
        label = counted(len(groups), "param group") + (f", the first {MOST_ROWS}" if len(groups) > MOST_ROWS else "")
        return blocks.table(["Group", "Params", "Rate", *["Now"] * bool(now), "Weight decay", ""], rows, label=label)

    @action
    def apply(self) -> Report:
        return self.wb.set_rates(**{name: getattr(self, name) for name in _SETTINGS})

    @action
    def edit_group(self, name: str, setting: str, value: Any) -> Report:
        return self.wb.group(name=name, **{setting: value})

    @action
    def ungroup(self, name: str) -> Report:
        return self.wb.ungroup(name)

    @action
    def make_group(self) -> Report:
        return self.wb.group(self.selection, name=self.group_name.strip() or None, lr=self.group_lr)


def _size(group: ParamGroup) -> str:
    return short_number(sum(map(element_count, group.parameters.values())))


def _chart(groups: Sequence[ParamGroup], rates: Callable[[list[ParamGroup]], Any]) -> Block | None:
    """A line for each tower, and a level for each group that was picked by hand."""
    towers: dict[str, dict[int, ParamGroup]] = {}
    for group in groups:
        if group.depth is not None:
            towers.setdefault(group.tower, {}).setdefault(group.depth, group)
    if not towers:
        return None
    depths = [depth for members in towers.values() for depth in members]
    lines = []
    for tower, by_depth in towers.items():
        members = list(by_depth.values())[:: len(by_depth) // MOST_ROWS + 1]
        lines.append(blocks.series(tower or "by depth", [group.depth or 0 for group in members], rates(members)))
    for group in groups:
        if group.depth is None and not group.name.endswith("_no_decay"):
            lines.append(blocks.series(group.name, [min(depths), max(depths)], [group.lr] * 2, dashed=True))
    return blocks.lines(lines, x_label="depth", y_label="Learning rate", log=True)
