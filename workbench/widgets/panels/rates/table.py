"""The table of groups, which is linked to the tree both ways."""

import ast
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import traitlets

from workbench.base.errors import WorkbenchError
from workbench.base.formatting import counted, short_number
from workbench.model.structure.scopes import Scope
from workbench.surgery.rates.groups import ParamGroup
from workbench.surgery.rates.options import checked_values
from workbench.surgery.report import Report
from workbench.tensors.chunks import total_elements
from workbench.training.optimizer_follower import OptimizerFollower
from workbench.views.outline import rate_text
from workbench.widgets import blocks
from workbench.widgets.blocks import MOST_ROWS, Block
from workbench.widgets.panel import Panel, action


class GroupTable(Panel):
    """`group_name` and `group_lr` make a group of what is picked, and `into` is the group to move it into."""

    group_name = traitlets.Unicode("").tag(sync=True)
    group_lr = traitlets.Float(None, allow_none=True).tag(sync=True)
    into = traitlets.Unicode("").tag(sync=True)

    _scrolled_to: object = None  # the pick whose first row was last brought into view

    def _rows(self) -> dict[str, tuple[ParamGroup, OptimizerFollower | None]]:
        """By name. A group that several optimizers share has a row for each, such as "decay (Muon)"."""
        shares = self.live.editor.optimizers.shares(self.outline.groups)
        counts = Counter(group.name for group, _ in shares)
        return {
            group.name + f" ({holder.label if holder else 'no optimizer'})" * (counts[group.name] > 1): (group, holder)
            for group, holder in shares
        }

    def _draw_table(self) -> Block:
        groups, shares = self.outline.groups, list(self._rows().items())
        running = {
            id(parameter): float(group["lr"])
            for follower in self.live.editor.optimizers
            for group in follower.optimizer.param_groups
            for parameter in group["params"]
        }
        picked = set(map(id, self.selection.parameters.values())) if self.live.screen.selected_roots else set()
        rows: list[dict[str, Any]] = []
        for name, (group, holder) in shares[:MOST_ROWS]:
            ids = list(map(id, group.parameters.values()))
            now = dict.fromkeys(rate_text(running[each]) for each in ids if each in running)
            rows.append(
                {
                    "Group": _name_cell(name, self.outline.group_colors.get(group.name), not picked.isdisjoint(ids)),
                    "Params": size_text(group),
                    "Optimizer": holder.label if holder else "",
                    "Rate": _cell(name, group, "lr", "Rate"),
                    "Now": "" if list(now) == [rate_text(group.lr)] else ", ".join(now),
                    "Weight decay": _cell(name, group, "weight_decay", "Weight decay"),
                    "Options": _options_cell(name, group),
                    "": _reset_cell(group),
                }
            )
        headings = [heading for heading in (rows[0] if rows else ()) if any(row[heading] for row in rows)]
        label = counted(len(groups), "param group") + (f", the first {MOST_ROWS}" if len(shares) > MOST_ROWS else "")
        current = next((index for index, row in enumerate(rows) if row["Group"]["picked"]), None)
        if self._scrolled_to == (roots := self.live.screen.selected_roots):
            current = None  # an edit further down must not scroll back
        self._scrolled_to = roots
        return blocks.table(headings, ([row[each] for each in headings] for row in rows), label=label, current=current)

    def _draw_picked(self) -> Iterator[Block]:
        by_hand = [each.name for each in self.outline.context.rates.picked]
        names = [*dict.fromkeys([*by_hand, *(group.name for group in self.outline.groups)])][:MOST_ROWS]
        self.into = self.into if self.into in names else next(iter(names), "")
        state: dict[str, Any] = {"disabled": True, "hint": "Pick layers first"} if self.target is None else {}
        yield blocks.text("Pick layers to group them", "heading") if state else self.heading("a group of its own")
        yield blocks.row(
            blocks.entry("group_name", "Name", placeholder="optional"),
            blocks.number("group_lr", "Group rate", optional=True, placeholder="auto"),
            blocks.button("Make group", "make_group", **state),
        )
        yield blocks.row(blocks.choice("into", "Or move into", names), blocks.button("Move", "move", **state))

    def _group(self, name: str) -> ParamGroup:
        whole = next((group for group in self.outline.groups if group.name == name), None)
        if (found := whole or self._rows().get(name, (None, None))[0]) is None:
            raise WorkbenchError(f"The group {name!r} is gone, so nothing was done. Look, and try again.")
        return found

    def _set(self, name: str, values: Mapping[str, Any]) -> Report:
        """Only this row changes."""
        group = self._group(name)
        if group.name != name:
            return set_row(self, group.name, self._rows()[name][1], values)
        return self.wb.group(name=name, twin=False, **values)

    @action
    def edit_group(self, name: str, setting: str, value: Any) -> Report:
        return self._set(name, {setting: value})

    @action
    def edit_options(self, name: str, text: str) -> Report:
        old, new = self._group(name).options, checked_values(_parsed(text))
        return self._set(name, {key: new.get(key) for key in {**old, **new} if new.get(key) != old.get(key)})

    @action
    def pick_group(self, name: str) -> None:
        """A layer's weight and its bias lie in twin groups, so both together make whole layers."""
        group = self._group(name)
        family = [each for each in self.outline.groups if each.family == group.family]
        twins = family if sorted(each.is_exempt for each in family) == [False, True] else [group]
        self.wb.selection = Scope.of(self.outline.tree, [key for each in twins for key in each.parameters]).names

    @action
    def ungroup(self, name: str) -> Report:
        return self.wb.ungroup(name)

    @action
    def make_group(self) -> Report:
        name = self.group_name.strip() or None
        if any(each.name == name for each in self.outline.context.rates.picked):
            raise WorkbenchError(f"There is a group {name!r} already. Move the layers into it, or give another name.")
        report = self.wb.group(self.selection, name=name, lr=self.group_lr)
        self.group_name, self.into = "", self.outline.context.rates.picked[-1].name
        return report

    @action
    def move(self) -> Report:
        return self.wb.group(self.selection, into=self.into)


def size_text(group: ParamGroup) -> str:
    return short_number(total_elements(group.parameters.values()))


def _name_cell(name: str, color: int | None, picked: bool) -> Block:
    return {"type": "group_name", "name": name, "color": color, "picked": picked, "action": ["pick_group", name]}


def _cell(name: str, group: ParamGroup, setting: str, title: str) -> Block:
    return blocks.editable(group.settings[setting], f"{title} of {name}", "edit_group", name, setting)


def _options_cell(name: str, group: ParamGroup) -> Block:
    text = ", ".join(f"{key}={value!r}" for key, value in group.options.items())
    label = f"Options of {name}"
    return {"type": "group_options", "text": text, "label": label, "action": ["edit_options", name]}


def _reset_cell(group: ParamGroup) -> Block | str:
    if group.picked and group.picked.name == group.name:
        return blocks.button("Ungroup", "ungroup", group.name, hint="Ungroup: put its layers back under the rule")
    typed = ", ".join(dict.fromkeys(key for each in group.overrides for key in each.options))
    return (
        blocks.button("Reset", "ungroup", group.name, hint=f"Reset: take back what was typed: {typed}") if typed else ""
    )


def _parsed(text: str) -> dict[str, Any]:
    """Keywords with literal values. Nothing is run."""
    with suppress(SyntaxError, ValueError, TypeError, RecursionError):
        match ast.parse(f"f({text})", mode="eval").body:
            case ast.Call(ast.Name(), [], keywords) if all(each.arg for each in keywords):
                return {str(each.arg): ast.literal_eval(each.value) for each in keywords}
    raise WorkbenchError(f"Write options as in Python, such as betas=(0.9, 0.95), eps=1e-6. This is {text!r}.")


def set_row(panel: Panel, name: str, holder: OptimizerFollower | None, values: Mapping[str, Any]) -> Report:
    """One optimizer's part of a shared group gets a rule, which also serves new layers, or else a group of its own."""
    shares = panel.live.editor.optimizers.shares([group for group in panel.outline.groups if group.name == name])
    if len(shares) < 2 or (group := next((each for each, own in shares if own is holder), None)) is None:
        return panel.wb.group(name=name, twin=False, **values)
    is_all = holder is not None and len(holder.parameters()) == len(group.parameters) and len(holder.targets) == 1
    if holder and is_all and not (group.by_hand or group.is_exempt) and group.depth is None:
        return panel.wb.set_rates(target=json.loads(holder.targets[0]), **values)
    names = Scope.of(panel.outline.tree, group.parameters).names
    name = f"{group.name}_{holder.label.lower().replace(' ', '_') if holder else 'rest'}"
    return panel.wb.group(names, name=name, **group.settings | dict(values))
