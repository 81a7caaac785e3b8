"""set_rates: the rule for the whole model, or for one part."""

import dataclasses
import itertools
import re
from collections.abc import Mapping
from typing import Any, Self

from torch import nn

from workbench.base import arguments
from workbench.base.errors import WorkbenchError, quoted
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.structure.rate_plan import SETTINGS, Matcher, Options, PartRule, RatePlan
from workbench.model.structure.scopes import Scope
from workbench.model.structure.selection import Selection
from workbench.model.structure.targets import Target
from workbench.model.structure.tree import Tree
from workbench.surgery.edit import Data
from workbench.surgery.rates.adopting import RateEdit, adopt
from workbench.surgery.rates.depths import depths_within, find_depths
from workbench.surgery.rates.groups import build_groups, optimizer_groups
from workbench.surgery.rates.options import check_names, checked_values
from workbench.surgery.report import Report


@dataclasses.dataclass(frozen=True, eq=False)
class SetRates(RateEdit):
    """None keeps a setting as it is. The matcher "auto" goes back to the model's own depths."""

    kind = "set_rates"
    positional = ()
    first_fields = SETTINGS
    lr: float | None = None
    layer_decay: float | None = None
    weight_decay: float | None = None
    min_scale: float | None = None
    decay_biases: bool | None = None
    decay_norms: bool | None = None
    decay_listed: bool | None = None
    matcher: Matcher | str | None = None
    target: Target | None = None
    options: Options = dataclasses.field(default_factory=dict)

    def resolve(self, context: ModelContext) -> Self:
        values = {name: getattr(self, name) for name in SETTINGS if getattr(self, name) is not None}
        target = None if self.target is None or context.select(self.target).roots == [""] else context.spec(self.target)
        if target is None:  # a recipe has the whole rule, except where that would replace what an optimizer lent
            kept = {key for each in context.rates.with_rule(values, {}).lent for key in each.options}
            is_open = kept.isdisjoint(("lr", "weight_decay"))
            values = {name: getattr(context.rates, name) for name in SETTINGS if is_open} | values
        elif not values and not checked_values(self.options):
            raise WorkbenchError("Say what to set for this part, such as lr= or layer_decay=.")
        checked: dict[str, Any] = {name: _checked(name, value) for name, value in values.items()}
        return dataclasses.replace(self, **checked, target=target, options=checked_values(self.options))

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        settings: dict[str, Any] = {name: getattr(self, name) for name in SETTINGS if getattr(self, name) is not None}
        if settings.get("matcher") == "auto":
            settings["matcher"] = None
        tree = context.tree()
        plan = self.plan_to_edit(context, tree)
        if self.target is None:
            plan = plan.with_rule(settings, self.options)
            return adopt(plan, context, journal, _notes(tree, plan, None))
        plan, part = with_part(tree, plan, context.select(self.target), settings, self.options)
        return adopt(plan, context, journal, _notes(tree, plan, part))

    @classmethod
    def code(cls, request: Data, result: Data) -> str:
        if request.get("target") is not None:
            return super().code(request, result)
        # A setting at its default matters only if this step put it back there.
        defaults = {**vars(RatePlan()), "matcher": "auto", "lr": None}
        shown = {k: v for k, v in request.items() if v != defaults.get(k) or k in result.get("settings_changed", ())}
        return super().code(shown, result)


class _SetRatesByName(SetRates):
    by_name = True


def with_part(
    tree: Tree, plan: RatePlan, selection: Selection, settings: Mapping[str, Any], options: Options
) -> tuple[RatePlan, PartRule]:
    """The plan with these settings for the selected layers, and their rule."""
    scope, parts = Scope(tuple(selection.roots)), list(plan.parts)
    if not (members := scope.members(tree)):
        raise WorkbenchError(f"There are no parameters in {quoted(selection.roots)}, so a rule would hold for none.")
    held = [each.scope.members(tree) for each in parts]
    if members in held:
        part = parts.pop(place := held.index(members))
        part = dataclasses.replace(part, settings={**part.settings, **settings}, options={**part.options, **options})
    else:  # the rules of parts inside it still win
        place = next((index for index, each in enumerate(held) if each and each < members), len(parts))
        part = PartRule(_part_name(selection, plan), scope, settings, options, selection._spec)
    return dataclasses.replace(plan, parts=(*parts[:place], part, *parts[place:])), part


def _part_name(selection: Selection, plan: RatePlan) -> str:
    spec, roots, taken = selection._spec, selection.roots, {each.name for each in plan.parts}
    is_kind = isinstance(spec, str) and spec.startswith("kind:")
    name = spec.removeprefix("kind:") if is_kind else "+".join(roots) if len(roots) < 3 else "part"
    return next(n for n in itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2))) if n not in taken)


def _notes(tree: Tree, plan: RatePlan, part: PartRule | None) -> list[str]:
    rule, notes = plan.rule_within([part] if part else []), []
    members = part.scope.members(tree) if part else set(tree.parameters)
    if (rule.layer_decay != 1 or rule.matcher is not None) and not (part and "layer_decay" not in part.settings):
        depths = depths_within(tree, members, rule.matcher) if part else find_depths(tree, rule.matcher)
        if not any(depth.top for depth in depths.values()):
            notes.append("Layer decay does nothing here: all parameters are at one depth. Give a matcher.")
        elif rule.layer_decay == 1:
            notes.append("The matcher has no effect until layer_decay is below 1.")
    groups = [group for group in build_groups(tree, plan) if not members.isdisjoint(group.parameters)]
    if part and not groups:
        notes.append(f"All of {part.name!r} is frozen. Its rule holds once it is unfrozen.")
    if kept := [group.name for group in groups if "lr" in group.typed]:
        notes.append(f"The rates that were set by hand stay: {quoted(kept)}.")
    if inner := dict.fromkeys(g.parts[-1].name for g in groups if g.parts and g.parts[-1] is not part):
        notes.append(f"What the rules for {quoted(inner)} set stays.")
    return notes


def _checked(name: str, value: Any) -> Any:
    if name == "matcher":
        return _without_compiled(value or "auto")
    if name.startswith("decay_"):
        return arguments.flag(name, value)
    number = (arguments.number if name in ("lr", "weight_decay") else arguments.share)(name, value)
    if name == "layer_decay" and not number:
        raise WorkbenchError("layer_decay=0 would stop all but the head. Use 1 for no decay, or freeze the layers.")
    return number


def _without_compiled(matcher: Any) -> Any:
    """The matcher with its compiled patterns as text, which a recipe can hold."""
    if isinstance(matcher, re.Pattern):
        return matcher.pattern
    if isinstance(matcher, Mapping):
        return {key: _without_compiled(value) for key, value in matcher.items()}
    return [_without_compiled(part) for part in matcher] if isinstance(matcher, list | tuple) else matcher


def param_groups(
    model: nn.Module,
    lr: float = 1e-3,
    *,
    layer_decay: float = 1.0,
    weight_decay: float = 0.0,
    min_scale: float = 0.0,
    decay_biases: bool = False,
    decay_norms: bool = False,
    decay_listed: bool = False,
    matcher: Matcher | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """Groups for any PyTorch optimizer, each with its real `lr`. See `Workbench.set_rates` for the options."""
    check_names(options)
    context = ModelContext(model)
    settings = lr, layer_decay, weight_decay, min_scale, decay_biases, decay_norms, decay_listed, matcher
    SetRates(*settings, options=options).resolve(context).apply(context, Journal(model))
    return optimizer_groups(context.tree(), context.rates)
