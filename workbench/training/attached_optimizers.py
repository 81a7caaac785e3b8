"""The optimizers that follow a model, each with its scheduler and its own parameters."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from workbench.base.errors import WorkbenchError
from workbench.model.journal.changes import Change
from workbench.model.running.context import ModelContext
from workbench.model.structure.rate_plan import Override, PartRule, RatePlan
from workbench.model.structure.scopes import Scope
from workbench.model.structure.targets import HIDDEN_MATRIX
from workbench.model.structure.tree import Tree
from workbench.surgery.rates.groups import ParamGroup, all_groups
from workbench.training.controls import group_names
from workbench.training.group_options import follow_options, own_options
from workbench.training.optimizer_follower import OptimizerFollower
from workbench.training.optimizers import as_list, optimizer_labels, require_disjoint, unwrapped
from workbench.training.ownership import Ownership
from workbench.training.schedulers import base_rate


class AttachedOptimizers:
    """Iterate it for an `OptimizerFollower` of each. It is false when none is attached."""

    def __init__(self, followers: Sequence[OptimizerFollower] = ()) -> None:
        self._followers = tuple(followers)
        is_split = len(followers) > 1 or any(each.targets for each in followers)
        self._ownership = Ownership(self._followers) if is_split else None
        self._schedulers: dict[OptimizerFollower, Any] = {}

    def __iter__(self) -> Iterator[OptimizerFollower]:
        return iter(self._followers)

    def __len__(self) -> int:
        return len(self._followers)

    def replaced_by(self, optimizers: Any, schedulers: Any, context: ModelContext) -> "AttachedOptimizers":
        """What is attached after `attach`. Nothing changes until its `adopt`, so this may refuse."""
        # Accelerate wraps both.
        schedulers = [getattr(each, "scheduler", each) for each in as_list(schedulers) if each is not None]
        scheduled = [unwrapped(getattr(each, "optimizer", each)) for each in schedulers]
        known = {id(each.optimizer): each for each in self}
        if optimizers is not None:
            given = [unwrapped(each) for each in as_list(optimizers)]
            if not given:
                raise WorkbenchError("The list of optimizers is empty. To stop following, use detach().")
        elif all(id(each) in known for each in scheduled):
            given = [each.optimizer for each in self]
        else:
            given = scheduled
        followers = [known.get(id(each)) or OptimizerFollower(each, context) for each in given]
        if not set(map(id, scheduled)) <= set(map(id, given)):
            raise WorkbenchError("The scheduler belongs to another optimizer. Build it on the one that you attach.")
        if len(set(map(id, scheduled))) < len(scheduled):
            raise WorkbenchError("Two schedulers are for one optimizer. Join them in a ChainedScheduler.")
        require_disjoint(given, context.tree())
        result = self if set(followers) == set(self) else AttachedOptimizers(followers)
        result._schedulers = {
            followers[given.index(optimizer)]: each for optimizer, each in zip(scheduled, schedulers, strict=True)
        }
        return result

    def adopt(self) -> None:
        for follower, label in zip(self, optimizer_labels([each.optimizer for each in self]), strict=True):
            follower.scheduler, follower.label = self._schedulers.pop(follower, follower.scheduler), label

    def follow(self, context: ModelContext, changes: Sequence[Change]) -> None:
        if self._ownership is not None:
            self._ownership.update(context, context.tree())
        for follower in self:
            follower.follow(context, changes, None if self._ownership is None else self._ownership.of)

    def base_rate(self, context: ModelContext) -> float:
        """What the rule's `lr` comes to in the optimizers. The group whose rate is nearest to it tells."""
        lr = context.rates.lr
        pairs = [pair for follower in self for pair in follower.asked_and_base_rates() if lr and all(pair)]
        asked, base = min(pairs, key=lambda pair: (abs(math.log(pair[0] / lr)), pair[1]), default=(1, 1))
        return lr * (base / asked)

    def own_plan(self, context: ModelContext) -> RatePlan:
        """A plan that starts from the optimizers' own settings. The one that has the head gives the general rule.

        Each other one gets a rule for its part, or the first `set_rates` would give Muon and AdamW the same rate.
        Where the workbench has rates already, they hold, and the optimizers add only their groups' other options.
        """
        if any(each.follows_plan(context) for each in self):
            return self._with_own_options(context.rates, context.tree())
        tree, holders = context.tree(), self.holders()
        main = next((holders[id(each)] for each in reversed(tree.parameters.values()) if id(each) in holders), None)
        plan = dataclasses.replace(context.rates, parts=(), lent=())
        for follower in self:
            settings: dict[str, Any] = dict(zip(("lr", "weight_decay"), follower.own_settings(), strict=True))
            if follower is (main or self._followers[0]):
                plan = dataclasses.replace(plan, **settings)
            elif self._ownership is not None:
                self._ownership.update(context, tree)
                names = [name for name, each in tree.parameters.items() if self._ownership.of(each) is follower]
                spec = HIDDEN_MATRIX if self._ownership.is_for_hidden(follower) else None
                part = PartRule(follower.label.lower().replace(" ", "_"), Scope.of(tree, names), settings, {}, spec)
                plan = dataclasses.replace(plan, parts=(*plan.parts, part))
        return self.lending(plan, tree)

    def _with_own_options(self, plan: RatePlan, tree: Tree) -> RatePlan:
        """Or they would stay with a group's position, while other parameters move into it."""
        names, lent = {group.name for group in all_groups(tree, plan)}, list(plan.lent)
        for optimizer in (each.optimizer for each in self):
            for group in optimizer.param_groups:
                held = [tree.first_name(each) for each in group["params"] if id(each) in tree.aliases]
                if held and group.get("name") not in names and (options := own_options(optimizer, group)):
                    follow_options(optimizer, group, options)
                    options = {key: value for key, value in options.items() if key not in plan.options}
                    lent.append(Override("", Scope.by_kind(tree, held), options))
        return dataclasses.replace(plan, lent=tuple(lent))

    def lending(self, plan: RatePlan, tree: Tree) -> RatePlan:
        """With the values in which the optimizers differ from the rules, so an edit changes only what it names."""
        plan = dataclasses.replace(plan, lent=())
        ruled = {id(each): group.settings for group in all_groups(tree, plan) for each in group.parameters.values()}
        lent: dict[str, tuple[str, dict[str, Any], list[str]]] = {}
        for follower in self:
            for name, group in zip(group_names(follower.optimizer), follower.optimizer.param_groups, strict=True):
                own = {"lr": base_rate(group), "weight_decay": float(group.get("weight_decay", 0))}
                own |= own_options(follower.optimizer, group)
                for each in (each for each in group["params"] if id(each) in ruled):
                    if values := {key: value for key, value in own.items() if value != ruled[id(each)].get(key)}:
                        lent.setdefault(repr(values), (name, values, []))[2].append(tree.first_name(each))
        entries = (Override(n.replace(" ", "_"), Scope.by_kind(tree, held), v) for n, v, held in lent.values())
        return dataclasses.replace(plan, lent=tuple(entries))

    def holders(self) -> dict[int, OptimizerFollower]:
        """The optimizer that steps each parameter, by the parameter's id."""
        return {id(parameter): follower for follower in self for parameter in follower.parameters()}

    def shares(self, groups: Sequence[ParamGroup]) -> list[tuple[ParamGroup, OptimizerFollower | None]]:
        """Each group with its optimizer. One that is spread over several comes once for each, with those parameters."""
        holders, shares = self.holders(), []
        for group in groups:
            held: dict[OptimizerFollower | None, dict[str, Tensor]] = {}
            for name, parameter in group.parameters.items():
                held.setdefault(holders.get(id(parameter)), {})[name] = parameter
            shares += [(dataclasses.replace(group, parameters=each), holder) for holder, each in held.items()]
        return shares
