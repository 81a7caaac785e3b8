"""Parameter groups, from a plan and the live model."""

import collections
import dataclasses
import fnmatch
import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor

from workbench.base.errors import WorkbenchError
from workbench.model.structure import kinds
from workbench.model.structure.rate_plan import Override, PartRule, PickedGroup, RatePlan, Rule, decided_by
from workbench.model.structure.scopes import is_vector
from workbench.model.structure.tree import Slot, Tree, join
from workbench.surgery.rates.depths import Depth, depths_within, find_depths

PlanEntry = TypeVar("PlanEntry", PartRule, PickedGroup, Override)


@dataclasses.dataclass(eq=False)
class ParamGroup:
    name: str
    lr: float
    weight_decay: float
    options: dict[str, Any]  # the optimizer's other options
    family: str  # what it shares with its twin, which holds the parameters that are exempt from weight decay
    rule: Rule
    parts: tuple[PartRule, ...] = ()  # those that it lies in, the outermost first
    picked: PickedGroup | None = None
    overrides: tuple[Override, ...] = ()
    lender: str = ""  # the group of the user's own optimizer that it has its rate from
    is_exempt: bool = False
    tower: str = ""
    depth: int | None = None
    below_top: int = 0  # how many depths lie above it
    parameters: dict[str, Tensor] = dataclasses.field(default_factory=dict)

    @property
    def by_hand(self) -> bool:
        return bool(self.picked or self.overrides)

    @property
    def within(self) -> str | None:
        """The name of the hand-made group that it is, or is a piece of."""
        return self.picked.name if self.picked else None

    @property
    def typed(self) -> dict[str, Any]:
        """The options that were set by hand, and that no rule changes."""
        entries: list[PickedGroup | Override] = [*filter(None, [self.picked]), *self.overrides]
        return {key: value for entry in entries for key, value in entry.options.items()}

    @property
    def settings(self) -> dict[str, Any]:
        return {"lr": self.lr, "weight_decay": self.weight_decay, **self.options}

    def for_optimizer(self) -> dict[str, Any]:
        # No "lr_scale": timm's schedulers would apply the decay a second time.
        return {"params": [*self.parameters.values()], "name": self.name, **self.settings}


def build_groups(tree: Tree, plan: RatePlan) -> list[ParamGroup]:
    """Each trainable parameter in exactly one group."""
    groups = all_groups(tree, plan)
    for group in groups:
        group.parameters = {name: each for name, each in group.parameters.items() if each.requires_grad}
    return [group for group in groups if group.parameters]


def optimizer_groups(tree: Tree, plan: RatePlan) -> list[dict[str, Any]]:
    if not (groups := build_groups(tree, plan)):
        raise WorkbenchError("Nothing in the model is trainable, so there are no groups. Unfreeze something first.")
    return [group.for_optimizer() for group in groups]


def all_groups(tree: Tree, plan: RatePlan) -> list[ParamGroup]:
    """The groups as they would be with nothing frozen. Freezing so changes no name and no rate."""
    parts, picks, overrides = _holding(tree, plan.parts), _holding(tree, plan.picked), _holding(tree, plan.overrides)
    lent = _holding(tree, plan.lent)
    rules = {within: plan.rule_within(within) for within in {parts[name] for name in tree.parameters}}
    depths = {within: _depths(tree, rule, within) for within, rule in rules.items()}
    listed = _listed_as_exempt(tree)
    exempt = {name: _is_exempt(tree.tensors[name], rules[parts[name]], listed) for name in tree.parameters}
    has_decay = {held[-1] for name, held in picks.items() if held and not exempt[name]}

    found: dict[object, ParamGroup] = {}
    for name, parameter in tree.parameters.items():
        within = parts[name]
        if picks[name]:
            pick, rule = picks[name][-1], rules[within]
            spared = exempt[name] and "weight_decay" not in pick.options
            group = _by_hand(pick, rule, spared and rule.weight_decay > 0, pick in has_decay)
        else:
            group = _by_rule(rules[within], within, depths[within].get(name), exempt[name])
        _borrow(group, lent[name], within)
        group.overrides = tuple(each for each in overrides[name] if each.within == group.within)
        values = sorted((key, value) for key, value in (group.settings | group.typed).items() if value is not None)
        found.setdefault((group.picked or within, group.name, group.overrides, repr(values)), group).parameters[
            name
        ] = parameter

    for group in found.values():
        group.is_exempt = all(exempt[name] for name in group.parameters)
    groups = _in_order(list(found.values()), plan, depths.get((), {}))
    _name_apart(groups, plan)
    for group in groups:
        by_name = (each for each in plan.overrides if each.scope is None and each.name == group.name)
        group.overrides = (*by_name, *group.overrides)
        group.options = {key: value for key, value in (group.settings | group.typed).items() if value is not None}
        group.lr, group.weight_decay = group.options.pop("lr"), group.options.pop("weight_decay")
    return groups


def depth_rate(rule: Rule, layer_decay: float, below_top: int) -> float:
    return rule.lr * max(rule.min_scale, layer_decay**below_top)


def _holding(tree: Tree, entries: Sequence[PlanEntry]) -> dict[str, tuple[PlanEntry, ...]]:
    """The entries that each parameter belongs to."""
    held: dict[str, tuple[PlanEntry, ...]] = collections.defaultdict(tuple)
    for entry in entries:
        for name in entry.scope.members(tree) if entry.scope else ():
            held[name] += (entry,)
    return held


def _depths(tree: Tree, rule: Rule, parts: Sequence[PartRule]) -> dict[str, Depth]:
    if rule.layer_decay == 1:
        return {}
    part = next((each for each in reversed(parts) if each.has_own_depths), None)
    return depths_within(tree, part.scope.members(tree), rule.matcher) if part else find_depths(tree, rule.matcher)


def _by_rule(rule: Rule, parts: tuple[PartRule, ...], depth: Depth | None, exempt: bool) -> ParamGroup:
    suffix, weight_decay = ("no_decay", 0.0) if exempt else ("decay", rule.weight_decay)
    part = parts[-1].name if parts else ""
    group = ParamGroup(join(part, suffix), rule.lr, weight_decay, dict(rule.options), part, rule, parts, tower=part)
    if depth is not None:
        group.tower = join(part, depth.tower) if depth.tower else part
        group.depth, group.below_top = depth.depth, depth.top - depth.depth
        group.family = join(group.tower, f"layer_{depth.depth}")
        group.name, group.lr = f"{group.family}_{suffix}", depth_rate(rule, rule.layer_decay, group.below_top)
    return group


def _borrow(group: ParamGroup, lent: Sequence[Override], parts: Sequence[PartRule]) -> None:
    decided = {key for part in parts for key in (*decided_by(part.settings), *part.options)}
    for each in lent:
        values = {key: value for key, value in each.options.items() if key not in decided}
        group.lender = each.name if "lr" in values else ""
        group.options = group.settings | values
        group.lr, group.weight_decay = group.options.pop("lr"), group.options.pop("weight_decay")


def _by_hand(pick: PickedGroup, rule: Rule, exempt: bool, has_twin: bool) -> ParamGroup:
    name = f"{pick.name}_no_decay" if exempt and has_twin else pick.name
    weight_decay = 0.0 if exempt else rule.weight_decay
    return ParamGroup(name, rule.lr, weight_decay, dict(rule.options), pick.name, rule, picked=pick)


def _in_order(groups: list[ParamGroup], plan: RatePlan, depths: dict[str, Depth]) -> list[ParamGroup]:
    """Rules and towers in the order of the model, and then the picked groups."""
    rules = list(dict.fromkeys(group.parts for group in groups if not group.picked))
    towers = list(dict.fromkeys([*(depth.tower for depth in depths.values()), *(group.tower for group in groups)]))

    def place(group: ParamGroup) -> tuple[int, ...]:
        if group.picked:
            return len(rules) + plan.picked.index(group.picked), group.is_exempt
        is_head = group.tower.rpartition(".")[2] == "head"
        return rules.index(group.parts), is_head, towers.index(group.tower), group.depth or 0, group.is_exempt

    return sorted(groups, key=place)


def _name_apart(groups: list[ParamGroup], plan: RatePlan) -> None:
    """Where values that were set by hand split a group, each piece keeps the name under which it was edited.

    Editing a group renames none: the one that was edited last has the first claim to its name.
    """
    pieces = collections.Counter(group.name for group in groups)
    wanted = {group: group.name for group in groups}
    for group in (each for each in groups if pieces[each.name] > 1):
        if group.overrides:
            wanted[group] = group.overrides[-1].name
        elif group.picked and group.is_exempt:
            wanted[group] = f"{group.family}_no_decay"
        elif group.lender and not group.picked:
            wanted[group] = join(group.lender, group.name)
    age = {each: number for number, each in enumerate(reversed(plan.overrides))}
    taken: dict[str, ParamGroup] = {}
    for group in sorted(groups, key=lambda g: (wanted[g] != g.name, age[g.overrides[-1]] if g.overrides else len(age))):
        taken.setdefault(wanted[group], group)
    for group in groups:
        numbered = (f"{wanted[group]}_{number}" for number in itertools.count(2))
        group.name = next(n for n in itertools.chain([wanted[group]], numbered) if taken.setdefault(n, group) is group)


def _listed_as_exempt(tree: Tree) -> list[str]:
    """Patterns from `no_weight_decay()` of the model, and of any backbone inside it."""
    patterns = []
    for path, layer in tree.layers.items():
        if hasattr(type(layer.module), "no_weight_decay") or "no_weight_decay" in vars(layer.module):
            patterns += [join(path, str(name)) for name in layer.module.no_weight_decay()]  # type: ignore[operator]
    return patterns


def _is_exempt(slot: Slot, rule: Rule, listed: list[str]) -> bool:
    if not rule.decay_listed and any(fnmatch.fnmatchcase(slot.name, pattern) for pattern in listed):
        return True
    if kinds.is_norm(slot.module):
        return not rule.decay_norms
    return is_vector(slot) and not rule.decay_biases
