"""Keeping an optimizer in step with a model under surgery."""

import math
import weakref
from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from workbench.base.errors import WorkbenchError
from workbench.model.journal.changes import Change
from workbench.model.running.context import ModelContext
from workbench.model.structure.rate_plan import Options
from workbench.model.structure.tree import Slot, Tree
from workbench.surgery.rates.groups import build_groups
from workbench.surgery.rates.shares import TARGET_KEY
from workbench.surgery.rates.stored import rates_as_text, rates_from_text
from workbench.training import saved_groups, schedulers
from workbench.training.group_options import follow_options, own_options
from workbench.training.optimizer_probe import Admission
from workbench.training.optimizer_state import StateKeeper
from workbench.training.optimizers import require_model_parameters

OwnerLookup = Callable[[Tensor], object]


class _PlannedGroup(NamedTuple):
    name: str | None
    lr: float
    weight_decay: float
    parameters: list[Tensor]
    options: Options = MappingProxyType({})


class OptimizerFollower:
    """Puts each trainable parameter that the optimizer can take in one group, and keeps its state.

    Groups are never removed or reordered, because schedulers go by position. Until the user sets rates on the
    workbench, an optimizer that was not built from `param_groups()` keeps its own grouping.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, context: ModelContext) -> None:
        if not isinstance(getattr(optimizer, "param_groups", None), list):
            raise WorkbenchError(f"attach needs a torch.optim.Optimizer, but got a {type(optimizer).__name__}.")
        self.optimizer, self.label = optimizer, type(optimizer).__name__
        self.scheduler: Any = None
        tree, groups = context.tree(), optimizer.param_groups
        require_model_parameters(optimizer, tree)
        if any(group.get("lr") is None for group in groups):
            raise WorkbenchError(
                f"This {type(optimizer).__name__} has no learning rate. To attach it, build it with one."
            )

        index_of = {id(parameter): index for index, group in enumerate(groups) for parameter in group["params"]}
        planned = {group.name: group for group in build_groups(tree, context.rates)}
        self._ours = any(group.get("name") in planned for group in groups)
        # What the groups were made for, if they were made for a part of the model.
        self.targets: list[str] = list(dict.fromkeys(group[TARGET_KEY] for group in groups if TARGET_KEY in group))
        self._own = [
            (group.get("name"), schedulers.base_rate(group), group.get("weight_decay", 0.0)) for group in groups
        ]
        self._own_options = [own_options(optimizer, group) for group in groups]
        self._first_scale = self._scale = context.rates.scale
        # Under an earlier plan, the same names stood for other parameters and rates.
        current = all(
            index_of.get(id(parameter)) in (None, index)
            for index, (name, _, _) in enumerate(self._own)
            if name in planned
            for parameter in planned[name].parameters.values()
        )
        self._set = [  # the rates last asked of each group: only a change of those touches it
            (planned[name].lr, planned[name].weight_decay) if current and name in planned else (lr, decay)
            for name, lr, decay in self._own
        ]
        # Each parameter's group in the optimizer's own grouping, or None if the user left it out.
        self._home: Any = WeakIdKeyDictionary()
        self._home_by_name: dict[str, int | None] = {}
        for name, parameter in tree.parameters.items():
            if id(parameter) in index_of or parameter.requires_grad:
                self._home[parameter] = self._home_by_name[name] = index_of.get(id(parameter))
        self._names: Any = WeakIdKeyDictionary({parameter: name for name, parameter in tree.parameters.items()})
        self._state = StateKeeper(optimizer)
        members = [tree.tensors[name] for name, parameter in tree.parameters.items() if id(parameter) in index_of]
        self._admission = Admission(optimizer, members)
        self._context = weakref.ref(context)
        if isinstance(optimizer, torch.optim.Optimizer):
            self._hook_into_saving(optimizer)

    def _hook_into_saving(self, optimizer: torch.optim.Optimizer) -> None:
        """The hooks last as long as this follower, and do not keep it alive."""
        me = weakref.proxy(self)
        for handle in (
            optimizer.register_state_dict_post_hook(lambda _, state: me._describe_groups(state)),
            optimizer.register_load_state_dict_pre_hook(lambda _, state: me._fit_groups(state)),
        ):
            weakref.finalize(self, handle.remove)

    def _describe_groups(self, state: dict[str, Any]) -> None:
        if (context := self._context()) is not None:
            names = saved_groups.names_by_group(self.optimizer, context.tree())
            asked = [[float(lr), float(decay)] for lr, decay in self._set]
            state[saved_groups.KEY] = {"version": saved_groups.VERSION, "names": names, "asked": asked}
            # A rate that was typed during the run is nowhere in the script that resumes it.
            if context.rates.chosen or context.rates.scale != 1:
                state[saved_groups.KEY]["plan"] = rates_as_text(context.rates, context.tree())

    def _fit_groups(self, state: dict[str, Any]) -> None:
        context, saved = self._context(), state.get(saved_groups.KEY)
        if context is None or not isinstance(saved, dict) or saved.get("version") != saved_groups.VERSION:
            return
        if [len(names) for names in saved["names"]] != [len(group["params"]) for group in state["param_groups"]]:
            return  # the state was edited after it was saved
        if saved_groups.regroup(self.optimizer, self.scheduler, context.tree(), saved["names"]):
            self._set = [(lr, decay) for lr, decay in saved["asked"]]
            self._state.forget_resting()
            if "plan" in saved:
                context.rates = rates_from_text(saved["plan"], context.rates, context.tree())
                self._scale = context.rates.scale

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def admits(self, slot: Slot) -> bool:
        return self._admission.takes(slot)

    def own_settings(self) -> tuple[float, float]:
        """The highest rate and weight decay that the optimizer came with."""
        return max(lr for _, lr, _ in self._own), max(float(decay) for _, _, decay in self._own)

    def asked_and_base_rates(self) -> list[tuple[float, float]]:
        """Of each group that has parameters. They differ where a scheduler or the user's code has set another."""
        pairs = zip(self._set, self.optimizer.param_groups, strict=False)
        return [(asked, schedulers.base_rate(group)) for (asked, _), group in pairs if group["params"]]

    def follows_plan(self, context: ModelContext) -> bool:
        return (self._ours or context.rates.chosen) and not isinstance(self.optimizer, torch.optim.LBFGS)

    def follow(self, context: ModelContext, changes: Sequence[Change], owner: OwnerLookup | None = None) -> None:
        """`owner` gives each parameter's follower, if this optimizer is for a part of the model."""
        self._state.follow_values(changes)
        tree, groups = context.tree(), self.optimizer.param_groups
        self._set += [  # groups that the user has added by hand
            (schedulers.base_rate(group), group.get("weight_decay", 0.0)) for group in groups[len(self._set) :]
        ]
        own = self._own_grouping(tree, owner)
        if self.follows_plan(context):
            planned = (
                _PlannedGroup(g.name, g.lr, g.weight_decay, self._members(tree, g.parameters, owner), g.options)
                for g in build_groups(tree, context.rates)
            )
            wanted = self._assign([each for each in planned if each.parameters])
        else:
            factor = context.rates.scale / self._first_scale
            wanted = {index: each._replace(lr=each.lr * factor) for index, each in enumerate(own)}
        is_scaled, outside = context.rates.scale != self._scale, {}
        for index, (lr, decay) in enumerate(self._set if is_scaled else ()):
            if any(map(self._is_foreign, groups[index]["params"])):  # no rule covers such a group
                outside[index] = _PlannedGroup(
                    groups[index].get("name"), lr * context.rates.scale / self._scale, decay, []
                )
        self._set_rates(outside | wanted, keep_ratios=is_scaled)
        self._scale = context.rates.scale

        before = self.parameters()
        labels = self._labels(tree)
        for index, group in enumerate(groups):
            foreign = [parameter for parameter in group["params"] if self._is_foreign(parameter)]
            members = (wanted[index].parameters if index in wanted else []) + foreign
            if set(map(id, members)) != set(map(id, group["params"])):
                group["params"][:] = members
            if "param_names" in group:
                group["param_names"] = [labels[id(parameter)] for parameter in group["params"]]
        self._state.follow_members(before, changes)
        for index, each in wanted.items():
            follow_options(self.optimizer, groups[index], each.options)

    def _labels(self, tree: Tree) -> dict[int, str]:
        """For `param_names`. One that ends in its parameter's name keeps its prefix, and follows a renaming."""
        labels: dict[int, Any] = {}
        for group in self.optimizer.param_groups:
            labels |= dict(zip(map(id, group["params"]), group.get("param_names", ()), strict=False))
        for name, parameter in tree.parameters.items():
            old, label = self._names.get(parameter, name), labels.get(id(parameter))
            if label is None or label.endswith(old):
                labels[id(parameter)] = (label or "").removesuffix(old) + name
            self._names[parameter] = name
        return labels

    def _members(self, tree: Tree, parameters: dict[str, Tensor], owner: OwnerLookup | None) -> list[Tensor]:
        """What the user left out of an optimizer of their own stays out: another may be stepping it."""
        takes_all = self._ours and owner is None
        return [
            parameter
            for name, parameter in parameters.items()
            if (takes_all or self._home[parameter] is not None) and self.admits(tree.tensors[name])
        ]

    def _is_foreign(self, parameter: Tensor) -> bool:
        """A parameter that was never in the model, such as a loss's own. It stays where it is."""
        return parameter not in self._home

    def _own_grouping(self, tree: Tree, owner: OwnerLookup | None) -> list[_PlannedGroup]:
        wanted = [_PlannedGroup(*own, [], options) for own, options in zip(self._own, self._own_options, strict=True)]
        latest: dict[bool, int] = {}  # by whether it is a matrix: optimizers often keep vectors in a group of their own
        left_out = {p.ndim > 1 for p in tree.parameters.values() if p in self._home and self._home[p] is None}
        for parameter in reversed(tree.parameters.values()):
            if (home := self._home.get(parameter)) is not None:
                latest[parameter.ndim > 1] = home
        for name, parameter in tree.parameters.items():
            if owner is not None and owner(parameter) is not self:
                self._home[parameter] = None
            elif owner is not None and self._home.get(parameter) is None:
                like = self._home_by_name.get(name)
                self._home[parameter] = latest.get(parameter.ndim > 1, 0) if like is None else like
            elif parameter not in self._home:
                nearest = latest.get(parameter.ndim > 1, None if (parameter.ndim > 1) in left_out else 0)
                like = self._home_by_name.get(name, nearest)
                self._home[parameter] = like if self._admission.takes(tree.tensors[name]) else None
                self._home_by_name.setdefault(name, self._home[parameter])
            if (home := self._home[parameter]) is not None:
                latest[parameter.ndim > 1] = self._home_by_name[name] = home
                if parameter.requires_grad:
                    wanted[home].parameters.append(parameter)
        return wanted

    def _assign(self, wanted: list[_PlannedGroup]) -> dict[int, _PlannedGroup]:
        """A position for each wanted group: its namesake's, one that it empties, or a new one at the end."""
        groups = self.optimizer.param_groups
        by_name = {group.get("name"): index for index, group in enumerate(groups)}
        placed = {by_name[each.name]: each for each in wanted if each.name in by_name}
        spare = [
            index
            for index, group in enumerate(groups)
            if index not in placed
            and not any(map(self._is_foreign, group["params"]))
            and (any(parameter.requires_grad for parameter in group["params"]) or "name" not in group)
        ]
        spare += range(len(groups), len(groups) + len(wanted))
        return placed | dict(zip(spare, (each for each in wanted if each.name not in by_name), strict=False))

    def _common_offset(self, stale: list[int]) -> float:
        """The factor by which all other groups are off their asked rates, as under CyclicLR. New layers take it too."""
        groups = [
            (at, each) for at, each in enumerate(self.optimizer.param_groups) if at not in stale and each["params"]
        ]
        factors = [schedulers.base_rate(each) / self._set[at][0] for at, each in groups if self._set[at][0]]
        return (factors[0] or 1) if factors and math.isclose(min(factors), max(factors)) else 1

    def _set_rates(self, wanted: dict[int, _PlannedGroup], *, keep_ratios: bool) -> None:
        """With `keep_ratios`, a group that runs at another rate than was asked of it stays off by the same factor."""
        groups = self.optimizer.param_groups
        stale = [index for index in sorted(wanted) if index >= len(groups) or wanted[index].lr != self._set[index][0]]
        running = schedulers.schedulers_of(self.optimizer, self.scheduler) if stale else []
        stepped, common = set(map(id, self.parameters())), self._common_offset(stale)
        for index in stale:
            if index >= len(groups):
                schedulers.append_group(self.optimizer, running, like=index - 1)
                self._set.append(self._set[index - 1])
            # ReduceLROnPlateau keeps no base rate, so its progress shows only against the rate that we set.
            by_plateau = running and "initial_lr" not in groups[index]
            old = self._set[index][0] if by_plateau else schedulers.base_rate(groups[index])
            offset = old / self._set[index][0] if keep_ratios and self._set[index][0] else 1
            if not keep_ratios and not by_plateau and stepped.isdisjoint(map(id, wanted[index].parameters)):
                offset = common
            schedulers.set_base_rate(self.optimizer, running, index, old, wanted[index].lr * offset)
            self._set[index] = (wanted[index].lr, self._set[index][1])  # the next new group starts from this one
        for index, group in enumerate(groups):
            if index not in wanted:
                continue
            name, lr, weight_decay, *_ = wanted[index]
            if weight_decay != self._set[index][1] or name != group.get("name"):
                group["weight_decay"] = weight_decay
            self._set[index] = (lr, weight_decay)
            group.update({"name": name}) if name is not None else group.pop("name", None)
