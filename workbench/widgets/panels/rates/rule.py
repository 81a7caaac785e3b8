"""The form of a rule, for the whole model or a part, with a preview of its groups."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import traitlets

from workbench.base.errors import WorkbenchError
from workbench.base.formatting import figure
from workbench.model.structure.rate_plan import SETTINGS, PartRule, RatePlan, Rule
from workbench.model.structure.selection import Selection
from workbench.surgery.rates.by_hand import RULE
from workbench.surgery.rates.groups import ParamGroup, build_groups, depth_rate
from workbench.surgery.rates.rules import with_part
from workbench.surgery.report import Report
from workbench.widgets import blocks
from workbench.widgets.blocks import MOST_ROWS, Block
from workbench.widgets.panel import Panel, action
from workbench.widgets.panels.rates.plot import rate_plot
from workbench.widgets.panels.rates.table import size_text

_FIELDS = tuple(name for name in SETTINGS if name != "matcher")
_DECAYS = np.arange(5, 101) / 100
_SLIDING = 0.5005  # a layer decay that marks the groups which follow the slider
_PICKED = "picked"


class RuleForm(Panel):
    """The options of `wb.set_rates` as traits. `part` is "" for the whole model, "picked", or "rule:" and a name."""

    part = traitlets.Unicode("").tag(sync=True)
    lr = traitlets.Float(1e-3).tag(sync=True)
    layer_decay = traitlets.Float(1.0).tag(sync=True)
    weight_decay = traitlets.Float(0.0).tag(sync=True)
    min_scale = traitlets.Float(0.0).tag(sync=True)
    decay_biases = traitlets.Bool(False).tag(sync=True)
    decay_norms = traitlets.Bool(False).tag(sync=True)
    decay_listed = traitlets.Bool(False).tag(sync=True)

    _form_of: tuple[str, Rule] = "", Rule()  # the part and the rule that the form last took its values from

    def _draw_rule(self) -> Iterator[Block]:
        parts = {"": "the whole model", _PICKED: "the picked layers"}
        parts |= {RULE + each.name: each.name for each in self.outline.context.rates.parts}
        self.part = self.part if self.part in parts else ""
        is_missing = self.part == _PICKED and self.target is None
        if not is_missing:
            self._take_values()
        part = self._part_rule()
        yield blocks.text("Learning rates and weight decay", "heading")
        yield blocks.row(
            blocks.choice("part", "Rule for", parts),
            blocks.button("Remove rule", "remove_rule", part.name) if part else None,
            blocks.text("Pick layers in the tree.", "muted") if is_missing else None,
        )
        yield blocks.row(blocks.number("lr", "Rate"), blocks.number("weight_decay", "Weight decay"))
        yield blocks.row(
            blocks.slider("layer_decay", "Layer decay", _DECAYS[0], 1, percent=False),
            blocks.button("Apply", "apply", primary=True, disabled=is_missing),
        )

    def _draw_more_options(self) -> Block:
        return blocks.details(
            "More options",
            blocks.number("min_scale", "Lowest share of the rate"),
            blocks.checkbox("decay_biases", "Weight decay on biases"),
            blocks.checkbox("decay_norms", "Weight decay on norms"),
            blocks.checkbox("decay_listed", "Weight decay on what no_weight_decay() lists"),
        )

    def _part_layers(self) -> Selection | None:
        """None for the whole model."""
        if self.part == _PICKED:
            return None if self.selection.roots == [""] else self.selection
        part = next((each for each in self.outline.context.rates.parts if RULE + each.name == self.part), None)
        return self.outline.context.resolver(self.outline.tree).lenient(part.scope.names) if part else None

    def _parts_around(self) -> dict[PartRule, bool]:
        """The rules that hold for all of the form's layers, and for each whether it holds for no others."""
        tree, layers = self.outline.tree, self._part_layers()
        own = set(map(tree.first_name, layers.parameters.values())) if layers else set()
        held = {each: each.scope.members(tree) for each in self.outline.context.rates.parts if own}
        return {each: own == members for each, members in held.items() if own <= members}

    def _part_rule(self) -> PartRule | None:
        named = (each for each in self.outline.context.rates.parts if RULE + each.name == self.part)
        return next(named, None) or next((each for each, is_own in self._parts_around().items() if is_own), None)

    def _take_values(self) -> None:
        """What was entered stays, unless the rule itself has changed since."""
        (part, old), new = self._form_of, self.outline.context.rates.rule_within(list(self._parts_around()))
        for name in _FIELDS:
            is_entered = getattr(self, name) != getattr(old, name)
            if getattr(new, name) != getattr(old, name) and not (is_entered and part != self.part):
                setattr(self, name, getattr(new, name))
        self._form_of = self.part, new

    def _entered(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _FIELDS if getattr(self, name) != getattr(self._form_of[1], name)}

    def _with_preview(self, *present: Block | None) -> Iterator[Block]:
        """The groups as they are, or, once the form differs from them, as they would be."""
        applied = self._form_of[1].layer_decay
        decays = sorted({*_DECAYS.tolist(), applied})
        as_applied = [decay == applied and self._entered().keys() <= {"layer_decay"} for decay in decays]

        def follow(value: Callable[[float], Any]) -> Any:
            return blocks.following("layer_decay", decays, map(value, decays))

        def rate(group: ParamGroup, decay: float) -> float:
            slides = group.rule.layer_decay == _SLIDING and "lr" not in group.typed
            return depth_rate(group.rule, decay, group.below_top) if slides else group.lr

        yield blocks.stack(*present, hidden=blocks.following("layer_decay", decays, [not same for same in as_applied]))

        def preview(settings: dict[str, Any], shown: list[bool]) -> Block:
            future = build_groups(self.outline.tree, self._plan_with(settings))
            rows = [
                [g.name, size_text(g), follow(lambda decay, g=g: figure(rate(g, decay))), figure(g.weight_decay)]  # type: ignore[misc]
                for g in future[:MOST_ROWS]
            ]
            return blocks.stack(
                rate_plot(future, {}, lambda groups: follow(lambda decay: [rate(group, decay) for group in groups])),
                blocks.table(["Group", "Params", "Rate", "Weight decay"], rows, label="Preview, until you apply it"),
                hidden=blocks.following("layer_decay", decays, [not each for each in shown]),
            )

        # What an optimizer lent stays unless the slider moves, so that one position has other groups.
        others = {name: value for name, value in self._entered().items() if name != "layer_decay"}
        at_rest = [decay == applied and bool(others and self.outline.context.rates.lent) for decay in decays]
        yield preview(
            others | {"layer_decay": _SLIDING}, [not (a or b) for a, b in zip(as_applied, at_rest, strict=True)]
        )
        if any(at_rest):
            yield preview(others, at_rest)

    def _plan_with(self, settings: dict[str, Any]) -> RatePlan:
        plan, layers = self.outline.context.rates, self._part_layers()
        if layers is None:
            return plan.with_rule(settings, {})
        return with_part(self.outline.tree, plan, layers, settings, {})[0] if layers.parameters else plan

    @action
    def apply(self) -> Report:
        layers = self._part_layers()
        if layers is None and self.part and (self.part != _PICKED or self.target is None):
            raise WorkbenchError("Pick the layers that the rule is for, or choose the whole model.")
        settings = self._entered() or ({} if layers is None else {"lr": self.lr})
        return self.wb.set_rates(**settings, target=layers)

    @action
    def remove_rule(self, name: str) -> Report:
        return self.wb.ungroup(RULE + name)
