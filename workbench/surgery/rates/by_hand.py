"""group and ungroup: groups that are picked by hand, and values that are typed for one group."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Sequence
from typing import Any, Self

from workbench.base import arguments
from workbench.base.errors import WorkbenchError, did_you_mean, quoted
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.structure.rate_plan import Options, Override, PickedGroup, RatePlan
from workbench.model.structure.scopes import Scope
from workbench.model.structure.targets import Target
from workbench.model.structure.tree import Tree
from workbench.surgery.edit import Data, Edit
from workbench.surgery.rates.adopting import RateEdit, adopt
from workbench.surgery.rates.groups import ParamGroup, all_groups
from workbench.surgery.rates.options import checked_values
from workbench.surgery.report import Report

RULE = "rule:"  # before a part's name, for `ungroup`, where a group has the same name
_COMPUTED_NAME = re.compile(r"(.*\.)?layer_\d+_(no_)?decay|decay|(.*_)?no_decay")


@dataclasses.dataclass(frozen=True, eq=False)
class PickGroup(RateEdit):
    kind = "group"
    first_fields = ("target", "name", "lr", "weight_decay")
    target: Target | None = None
    name: str | None = None
    lr: float | None = None
    weight_decay: float | None = None
    into: str | None = None
    twin: bool = True
    options: Options = dataclasses.field(default_factory=dict)

    def resolve(self, context: ModelContext) -> Self:
        for name in (self.name, self.into):
            if name is not None and (not isinstance(name, str) or not name.strip()):
                raise WorkbenchError(f"A group's name must be text, but it is {name!r}.")
        if self.target is None and (self.name is None or self.into is not None):
            raise WorkbenchError("Give a target to make a group, or the name of a group to change its rates.")
        resolved = dataclasses.replace(
            self,
            target=None if self.target is None else context.spec(self.target),
            name=self.name or (None if self.into else _new_name(context.rates)),
            lr=None if self.lr is None else arguments.number("lr", self.lr),
            weight_decay=None if self.weight_decay is None else arguments.number("weight_decay", self.weight_decay),
            twin=arguments.flag("twin", self.twin) or not self._reaches_twin(context),
            options=checked_values(self.options),
        )
        if self.into is not None and (self.name is not None or resolved._values()):
            raise WorkbenchError(f"What moves into {self.into!r} takes that group's name and options. Give no others.")
        return resolved

    def _reaches_twin(self, context: ModelContext) -> bool:
        """If not, `twin` makes no difference, and generated code leaves it out."""
        groups = all_groups(context.tree(), context.rates)
        pieces = sum(group.picked is not None and group.within == self.name for group in groups)
        return pieces > 1 and (self.lr is not None or bool(self.options))

    def _values(self) -> dict[str, Any]:
        return {k: v for k in ("lr", "weight_decay") if (v := getattr(self, k)) is not None} | dict(self.options)

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        tree = context.tree()
        plan = self.plan_to_edit(context, tree)
        if self.target is None:
            return adopt(self._with_values(tree, plan, str(self.name)), context, journal, [])
        selection = context.select(self.target)
        if not selection.parameters:
            raise WorkbenchError(f"There are no parameters to group in {quoted(selection.roots)}.")
        notes, scope = [], Scope(tuple(selection.roots))
        if frozen := [name for name, parameter in selection.parameters.items() if not parameter.requires_grad]:
            notes.append(f"Frozen, and in the group only once unfrozen: {quoted(frozen)}.")
        if self.into is not None:
            return adopt(_moved_into(tree, plan, scope, self.into, notes), context, journal, notes)
        assert self.name is not None
        if _COMPUTED_NAME.fullmatch(self.name):
            raise WorkbenchError(f"{self.name!r} has the form of a computed group's name. Choose another.")
        plan, members = _without(plan, self.name), scope.members(tree)
        if typed := [g.name for g in all_groups(tree, plan) if g.typed and not members.isdisjoint(g.parameters)]:
            notes.append(f"It wins over what was set by hand for {quoted(typed)}, which ungroup brings back.")
        picked = (*plan.picked, PickedGroup(self.name, scope, self._values()))
        return adopt(dataclasses.replace(plan, picked=picked), context, journal, notes)

    def _with_values(self, tree: Tree, plan: RatePlan, name: str) -> RatePlan:
        values, groups = self._values(), all_groups(tree, plan)
        pick = next((each for each in plan.picked if each.name == name), None)
        if pick is None:
            return _overridden(tree, plan, _named(name, groups), values)
        pieces = [group for group in groups if group.picked is pick]
        own = next((group for group in pieces if group.name == name), None)
        if own is None or (len(pieces) == 1 and not own.overrides):
            return _with_pick(plan, pick, options={**pick.options, **values})
        shared = {key: value for key, value in values.items() if self.twin and key != "weight_decay"}
        typed = {key for each in own.overrides for key in each.options}
        plan = _overridden(tree, plan, own, {k: v for k, v in values.items() if k in typed or k not in shared})
        return _with_pick(plan, pick, options={**pick.options, **shared})

    @classmethod
    def code(cls, request: Data, result: Data) -> str:
        return super().code({**request, "target": "*"} if request.get("target") == "" else request, result)


class _PickGroupByName(PickGroup):
    by_name = True

    def _with_values(self, tree: Tree, plan: RatePlan, name: str) -> RatePlan:
        if pick := next((each for each in plan.picked if each.name == name), None):
            return _with_pick(plan, pick, options={**pick.options, **self._values()})
        _named(name, all_groups(tree, plan))
        return dataclasses.replace(plan, overrides=(*plan.overrides, Override(name, None, self._values())))


@dataclasses.dataclass(frozen=True, eq=False)
class Ungroup(Edit):
    kind = "ungroup"
    changes_rates = True
    positional = ("name",)
    name: str

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        tree, plan = context.tree(), context.rates
        edited = {group.name: group for group in all_groups(tree, plan) if group.overrides}
        by_name = [each.name for each in plan.picked] + [each.name for each in plan.overrides if each.scope is None]
        parts = {prefix + each.name: each for prefix in ("", RULE) for each in plan.parts}
        if self.name in by_name:
            plan = _without(plan, self.name)
        elif isinstance(self.name, str) and self.name in edited:
            plan = _cleared(tree, plan, edited[self.name].overrides, edited[self.name].parameters)
        elif isinstance(self.name, str) and self.name in parts:
            plan = dataclasses.replace(plan, parts=tuple(each for each in plan.parts if each is not parts[self.name]))
        else:
            known = dict.fromkeys([*by_name, *edited, *(each.name for each in plan.parts)])
            offer = f"Those are {quoted(known)}." if known else "There are none."
            raise WorkbenchError(f"{self.name!r} is not a group that was set by hand, nor a part's rule. {offer}")
        return adopt(plan, context, journal, [])


def _new_name(plan: RatePlan) -> str:
    taken = {each.name for each in plan.picked}
    return next(f"group_{n}" for n in itertools.count(1) if f"group_{n}" not in taken)


def _named(name: str, groups: Sequence[ParamGroup]) -> ParamGroup:
    known = {group.name: group for group in groups}
    if name not in known:
        raise WorkbenchError(f"No group is named {name!r}.{did_you_mean(name, known)} Give a target to make one.")
    if not known[name].picked and not any(each.requires_grad for each in known[name].parameters.values()):
        raise WorkbenchError(f"The group {name!r} is empty, since all its parameters are frozen. Unfreeze some first.")
    return known[name]


def _with_pick(plan: RatePlan, pick: PickedGroup, **changes: Any) -> RatePlan:
    picked = (dataclasses.replace(each, **changes) if each.name == pick.name else each for each in plan.picked)
    return dataclasses.replace(plan, picked=tuple(picked))


def _without(plan: RatePlan, name: str) -> RatePlan:
    def goes(each: Override) -> bool:
        return each.within == name or (each.scope is None and each.name in (name, f"{name}_no_decay"))

    return dataclasses.replace(
        plan,
        picked=tuple(each for each in plan.picked if each.name != name),
        overrides=tuple(itertools.filterfalse(goes, plan.overrides)),
    )


def _cleared(tree: Tree, plan: RatePlan, overrides: Collection[Override], members: Collection[str]) -> RatePlan:
    """The plan in which these overrides no longer hold for these parameters."""
    kept = []
    for each in plan.overrides:
        if each not in overrides or each.scope is None:
            kept.append(each)
        elif (scope := each.scope.without(tree, members)).names or scope.vectors:
            kept.append(dataclasses.replace(each, scope=scope))
    return dataclasses.replace(plan, overrides=tuple(kept))


def _overridden(tree: Tree, plan: RatePlan, group: ParamGroup, values: Options) -> RatePlan:
    """The plan in which the parameters of this group have these values, and all others stay as they are."""
    if not values:
        return plan
    options = {key: value for each in group.overrides for key, value in each.options.items()} | dict(values)
    scope = Scope.by_kind(tree, group.parameters)
    plan = _cleared(tree, plan, group.overrides, group.parameters)
    override = Override(group.name, scope, options, group.within)
    return dataclasses.replace(plan, overrides=(*plan.overrides, override))


def _moved_into(tree: Tree, plan: RatePlan, scope: Scope, name: str, notes: list[str]) -> RatePlan:
    groups, members = all_groups(tree, plan), scope.members(tree)
    pick = next((each for each in plan.picked if each.name == name), None) or _named(name, groups).picked
    if pick is None:  # a rule gives these layers their rate by depth, so they and the newcomers have to leave it
        host = _named(name, groups)
        options: dict[str, Any] = {
            key: None for group in groups if not members.isdisjoint(group.parameters) for key in group.options
        }
        options |= host.settings if host.is_exempt else {"lr": host.lr, **host.options, **host.typed}
        pick = PickedGroup(_new_name(plan), scope.adding(tree, set(host.parameters) - members), options)
        notes.append(f"{name!r} is now the hand-made group {pick.name!r}, whose rate no longer follows the rule.")
        return _joined(tree, dataclasses.replace(plan, picked=(*plan.picked, pick)), host, members, host.is_exempt)

    pieces = [group for group in groups if group.picked is pick]
    members -= {each for group in pieces for each in group.parameters}
    later = plan.picked[plan.picked.index(pick) + 1 :]
    plan = _with_pick(plan, pick, scope=Scope(tuple(dict.fromkeys(pick.scope.names + scope.names))))
    for each in later:
        plan = _with_pick(plan, each, scope=each.scope.without(tree, members))
    plan = _cleared(tree, plan, [each for each in plan.overrides if each.within == pick.name], members)
    # New weights join the named row, and new biases and norms its twin.
    named = next((group for group in pieces if group.name == name), None)
    for is_exempt in (False, True):
        like = [group for group in pieces if group.is_exempt == is_exempt]
        if named is not None:
            like.sort(key=lambda group: (group is not named, group.lr != named.lr))
        if like and (named is not None or len(like) == 1):
            plan = _joined(tree, plan, like[0], members, is_exempt)
    return plan


def _joined(tree: Tree, plan: RatePlan, host: ParamGroup, members: set[str], is_exempt: bool) -> RatePlan:
    """The plan in which the newcomers of one sort have the host's values, whatever part they lie in."""
    groups = all_groups(tree, plan)
    new = {name for group in groups if group.is_exempt == is_exempt for name in group.parameters} & members
    joined = {name: tree.parameters[name] for name in (*host.parameters, *new)}
    rows = [group for group in groups if not joined.keys().isdisjoint(group.parameters)]
    if len(rows) < 2:
        return plan
    keys = dict.fromkeys(key for group in (host, *rows) for key in group.settings)
    values = {key: host.settings.get(key) for key in keys}
    differing = {key: value for key, value in values.items() if any(row.settings.get(key) != value for row in rows)}
    row = next(group for group in rows if not host.parameters.keys().isdisjoint(group.parameters))
    return _overridden(tree, plan, dataclasses.replace(row, parameters=joined), differing)
