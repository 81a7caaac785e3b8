"""The edits that change the rate plan: set_rates, group and ungroup."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, Self

from torch import nn

from workbench.base import arguments
from workbench.base.errors import WorkbenchError, did_you_mean, quoted
from workbench.base.formatting import counted
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.structure.rate_plan import Matcher, PickedGroup, RatePlan
from workbench.model.structure.targets import Target
from workbench.surgery.edit import Data, Edit
from workbench.surgery.rates.depths import find_depths
from workbench.surgery.rates.groups import build_groups, optimizer_groups
from workbench.surgery.report import Report
from workbench.tensors.chunks import element_count

_COMPUTED_NAME = re.compile(r"(.*\.)?layer_\d+_(no_)?decay|decay|(.*_)?no_decay")


@dataclasses.dataclass(frozen=True, eq=False)
class SetRates(Edit):
    """None keeps a setting as it is. The matcher "auto" goes back to the model's own depths."""

    kind = "set_rates"
    changes_rates = True
    positional = ()
    lr: float | None = None
    layer_decay: float | None = None
    weight_decay: float | None = None
    min_scale: float | None = None
    decay_biases: bool | None = None
    decay_norms: bool | None = None
    decay_listed: bool | None = None
    matcher: Matcher | str | None = None

    def resolve(self, context: ModelContext) -> Self:
        values = {name: getattr(context.rates, name) if value is None else value for name, value in vars(self).items()}
        for name in ("lr", "weight_decay"):
            values[name] = arguments.number(name, values[name])
        for name in ("layer_decay", "min_scale"):
            values[name] = arguments.share(name, values[name])
        if not values["layer_decay"]:
            raise WorkbenchError("layer_decay=0 would stop all but the head. Use 1 for no decay, or freeze the layers.")
        for name in ("decay_biases", "decay_norms", "decay_listed"):
            arguments.flag(name, values[name])
        values["matcher"] = _without_compiled(values["matcher"] or "auto")
        return dataclasses.replace(self, **values)

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        settings: dict[str, Any] = {**vars(self), "matcher": None if self.matcher == "auto" else self.matcher}
        plan, tree = dataclasses.replace(context.rates, **settings, chosen=True), context.tree()
        notes = []
        if plan.layer_decay != 1 or plan.matcher is not None:
            if not any(depth.top for depth in find_depths(tree, plan.matcher).values()):
                notes.append("Layer decay does nothing here: all parameters are at one depth. Give a matcher.")
            elif plan.layer_decay == 1:
                notes.append("The matcher has no effect until layer_decay is below 1.")
        if kept := [each.name for each in (*plan.picked, *plan.overrides) if each.lr is not None]:
            notes.append(f"The rates that were set by hand stay: {quoted(kept)}.")
        return _adopt(plan, context, journal, notes)

    @classmethod
    def code(cls, request: Data, result: Data) -> str:
        # A setting at its default matters only if this step put it back there.
        defaults = {**vars(RatePlan()), "matcher": "auto", "lr": None}
        shown = {k: v for k, v in request.items() if v != defaults.get(k) or k in result.get("settings_changed", ())}
        return super().code(shown, result)


@dataclasses.dataclass(frozen=True, eq=False)
class PickGroup(Edit):
    kind = "group"
    changes_rates = True
    target: Target | None = None
    name: str | None = None
    lr: float | None = None
    weight_decay: float | None = None

    def resolve(self, context: ModelContext) -> Self:
        taken = {each.name for each in context.rates.picked}
        name = next(f"group_{n}" for n in range(1, len(taken) + 2) if f"group_{n}" not in taken)
        if self.name is not None and (not isinstance(self.name, str) or not self.name.strip()):
            raise WorkbenchError(f"A group's name must be text, but it is {self.name!r}.")
        if self.target is None and self.name is None:
            raise WorkbenchError("Give a target to make a group, or the name of a group to change its rates.")
        return dataclasses.replace(
            self,
            target=None if self.target is None else context.spec(self.target),
            name=self.name or name,
            lr=None if self.lr is None else arguments.number("lr", self.lr),
            weight_decay=None if self.weight_decay is None else arguments.number("weight_decay", self.weight_decay),
        )

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        assert self.name is not None
        if self.target is None:
            return _adopt(self._with_new_rates(self.name, context), context, journal, [])
        if _COMPUTED_NAME.fullmatch(self.name):
            raise WorkbenchError(f"{self.name!r} has the form of a computed group's name. Choose another.")
        selection = context.select(self.target)
        if not selection.parameters:
            raise WorkbenchError(f"There are no parameters to group in {quoted(selection.roots)}.")
        notes = []
        if frozen := [name for name, parameter in selection.parameters.items() if not parameter.requires_grad]:
            notes.append(f"Frozen, and in the group only once unfrozen: {quoted(frozen)}.")
        plan = _without(context.rates, self.name)
        picked = (*plan.picked, PickedGroup(self.name, tuple(selection.roots), self.lr, self.weight_decay))
        return _adopt(dataclasses.replace(plan, picked=picked, chosen=True), context, journal, notes)

    def _with_new_rates(self, name: str, context: ModelContext) -> RatePlan:
        plan = dataclasses.replace(context.rates, chosen=True)
        rates: dict[str, Any] = {k: v for k in ("lr", "weight_decay") if (v := getattr(self, k)) is not None}
        if any(each.name == name for each in plan.picked):
            picked = tuple(dataclasses.replace(each, **rates) if each.name == name else each for each in plan.picked)
            return dataclasses.replace(plan, picked=picked)
        known = [group.name for group in build_groups(context.tree(), plan)]
        if name not in known:
            raise WorkbenchError(f"No group is named {name!r}.{did_you_mean(name, known)} Give a target to make one.")
        earlier = next((each for each in plan.overrides if each.name == name), PickedGroup(name, (), None, None))
        others = tuple(each for each in plan.overrides if each.name != name)
        return dataclasses.replace(plan, overrides=(*others, dataclasses.replace(earlier, **rates)))

    @classmethod
    def code(cls, request: Data, result: Data) -> str:
        return super().code({**request, "target": "*"} if request.get("target") == "" else request, result)


@dataclasses.dataclass(frozen=True, eq=False)
class Ungroup(Edit):
    kind = "ungroup"
    changes_rates = True
    positional = ("name",)
    name: str

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        known = [each.name for each in (*context.rates.picked, *context.rates.overrides)]
        if self.name not in known:
            offer = f"Those are {quoted(known)}." if known else "There are none."
            raise WorkbenchError(f"{self.name!r} is not a group that was set by hand. {offer}")
        return _adopt(_without(context.rates, self.name), context, journal, [])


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
) -> list[dict[str, Any]]:
    """Groups for any PyTorch optimizer, each with its real `lr`. See `Workbench.set_rates` for the options."""
    context = ModelContext(model)
    edit = SetRates(lr, layer_decay, weight_decay, min_scale, decay_biases, decay_norms, decay_listed, matcher)
    edit.resolve(context).apply(context, Journal(model))
    return optimizer_groups(context.tree(), context.rates)


def _without(plan: RatePlan, name: str) -> RatePlan:
    return dataclasses.replace(
        plan,
        picked=tuple(each for each in plan.picked if each.name != name),
        overrides=tuple(each for each in plan.overrides if each.name not in (name, f"{name}_no_decay")),
    )


def _without_compiled(matcher: Any) -> Any:
    """The matcher with its compiled patterns as text, which a recipe can hold."""
    if isinstance(matcher, re.Pattern):
        return matcher.pattern
    if isinstance(matcher, Mapping):
        return {key: _without_compiled(value) for key, value in matcher.items()}
    return [_without_compiled(part) for part in matcher] if isinstance(matcher, list | tuple) else matcher


def _adopt(plan: RatePlan, context: ModelContext, journal: Journal, notes: list[str]) -> Report:
    tree, old = context.tree(), context.rates
    before, after = (
        {g.name: (g.lr, g.weight_decay, list(g.parameters)) for g in build_groups(tree, p)} for p in (old, plan)
    )
    journal.set_attribute(context, "rates", plan)
    result = {
        "groups": {name: {"lr": lr, "weight_decay": decay} for name, (lr, decay, _) in after.items()},
        "settings_changed": [name for name in vars(SetRates()) if getattr(plan, name) != getattr(old, name)],
    }
    if not after:
        return Report("The rates are set, but nothing is trainable yet, so there are no groups.", [], notes, result)
    rates = [lr for lr, _, _ in after.values()]
    span = f"{min(rates):.3g}" + (f" to {max(rates):.3g}" if max(rates) > min(rates) else "")
    size = sum(element_count(tree.parameters[name]) for _, _, names in after.values() for name in names)
    state = f"{counted(len(after), 'group')} for {counted(size, 'trainable parameter')}, with lr {span}."
    changed = [name for name in {**after, **before} if before.get(name) != after.get(name)]
    return Report(
        state if changed or not old.chosen else f"Nothing changed: there are already {state}", changed, notes, result
    )
