"""What the edits of the rate plan share: how they take up a new plan, report it and are written as code."""

import dataclasses
from typing import Any, ClassVar, Self

from workbench.base.formatting import counted
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.structure.rate_plan import SETTINGS, RatePlan
from workbench.model.structure.scopes import Scope
from workbench.model.structure.tree import Tree
from workbench.surgery.edit import Callables, Data, Edit
from workbench.surgery.rates.groups import all_groups, build_groups
from workbench.surgery.rates.options import check_names, checked_values
from workbench.surgery.report import Report
from workbench.tensors.chunks import element_count


@dataclasses.dataclass(frozen=True, eq=False)
class RateEdit(Edit):
    """An edit with a field `options`, which its method takes as keywords."""

    changes_rates = True
    first_fields: ClassVar[tuple[str, ...]]  # those that it had in the first release
    # A step of the first release replays as it ran: there, what was set for a group stayed with the group's name.
    by_name: ClassVar[bool] = False

    @classmethod
    def from_step(cls, request: Data, result: Data, callables: Callables) -> Self:
        edit = super().from_step(request, result, callables)
        if "groups" not in result:  # written by hand, so no method has checked it
            check_names(checked_values(request.get("options", {})))
        elif "options" not in request:
            return next(each for each in cls.__subclasses__() if each.by_name)(**vars(edit))
        return edit

    def request(self) -> Data:
        request = super().request()
        return {name: request[name] for name in self.first_fields} if self.by_name else request

    @classmethod
    def code(cls, request: Data, result: Data) -> str:
        fields = {name: value for name, value in request.items() if name != "options"}
        return super().code(fields | checked_values(request.get("options", {})), result)

    def plan_to_edit(self, context: ModelContext, tree: Tree) -> RatePlan:
        plan = context.rates if self.by_name else bound(context.rates, tree)
        return dataclasses.replace(plan, chosen=True)


def bound(plan: RatePlan, tree: Tree) -> RatePlan:
    """With the overrides that go by a group's name given to the parameters that are in it now."""
    if all(each.scope for each in plan.overrides):
        return plan
    overrides = [
        dataclasses.replace(each, scope=Scope.by_kind(tree, group.parameters), within=group.within)
        for group in all_groups(tree, plan)
        for each in group.overrides
        if each.scope is None
    ]
    return dataclasses.replace(plan, overrides=(*overrides, *(each for each in plan.overrides if each.scope)))


def adopt(plan: RatePlan, context: ModelContext, journal: Journal, notes: list[str]) -> Report:
    tree, old = context.tree(), context.rates
    before, after = ({g.name: (g.settings, list(g.parameters)) for g in build_groups(tree, p)} for p in (old, plan))
    journal.set_attribute(context, "rates", plan)
    result: dict[str, Any] = {
        "groups": {name: settings for name, (settings, _) in after.items()},
        "settings_changed": [name for name in SETTINGS if getattr(plan, name) != getattr(old, name)],
    }
    if not after:
        return Report("The rates are set, but nothing is trainable yet, so there are no groups.", [], notes, result)
    rates = [settings["lr"] for settings, _ in after.values()]
    span = f"{min(rates):.3g}" + (f" to {max(rates):.3g}" if max(rates) > min(rates) else "")
    size = sum(element_count(tree.parameters[name]) for _, names in after.values() for name in names)
    state = f"{counted(len(after), 'group')} for {counted(size, 'trainable parameter')}, with lr {span}."
    changed = [name for name in {**after, **before} if before.get(name) != after.get(name)]
    return Report(
        state if changed or not old.chosen else f"Nothing changed: there are already {state}", changed, notes, result
    )
