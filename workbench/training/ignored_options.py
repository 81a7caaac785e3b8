"""Refusing an optimizer whose `lr` or `weight_decay` loses to a default of ours.

A group's own values win in PyTorch, so `AdamW(wb.param_groups(), lr=1e-5)` would train at 1e-3. Nothing announces a new
optimizer, so each is checked at its first step.
"""

import dataclasses
import functools
import inspect
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from workbench.base.errors import WorkbenchError
from workbench.model.structure.rate_plan import RatePlan, Rule
from workbench.model.structure.tree import Tree
from workbench.surgery.rates.groups import all_groups
from workbench.training.schedulers import base_rate

_DEFAULTS = {"lr": Rule.lr, "weight_decay": Rule.weight_decay}
_defaulted: dict[tuple[Any, int], dict[str, float]] = {}  # by group: the values that come from `_DEFAULTS`
_checked: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


def note_defaults(groups: Sequence[Mapping[str, Any]], tree: Tree, plan: RatePlan) -> None:
    """For groups that are being handed out. A value comes from a default if it would follow another one."""
    moved: dict[str, Any] = {key: value + 1 for key, value in _DEFAULTS.items() if getattr(plan, key) == value}
    others = all_groups(tree, dataclasses.replace(plan, **moved)) if moved else []
    other_of = {id(each): other for other in others for each in other.parameters.values()}
    for group in groups:
        other = other_of.get(id(group["params"][0]))
        _defaulted[_identity(group)] = {key: group[key] for key in moved if getattr(other, key) != group[key]}
    _install_hook()


def _identity(group: Mapping[str, Any]) -> tuple[Any, int]:
    """It keeps no parameter alive."""
    return str(group.get("name")), id(group["params"][0])


@functools.cache
def _install_hook() -> None:
    register_optimizer_step_pre_hook(_check)


def _check(optimizer: Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling() or optimizer in _checked:
        return
    for group in (each for each in optimizer.param_groups if each["params"]):
        for key, value in _defaulted.get(_identity(group), {}).items():
            given, own = optimizer.defaults.get(key), inspect.signature(type(optimizer)).parameters.get(key)
            if own is None or given is None or float(given) in (own.default, _DEFAULTS[key]):
                continue
            if value == (base_rate(group) if key == "lr" else group[key]) and value != float(given):
                raise WorkbenchError(
                    f"{type(optimizer).__name__} was given {key}={float(given):g}, which has no effect: param_groups() "
                    f"carry their own, and {group['name']!r} has {value:g}. No step was taken. Call "
                    f"wb.set_rates({key}={float(given):g}), and then build the optimizer."
                )
    _checked.add(optimizer)
