"""Giving a group of a running optimizer the options, such as betas, that the rate plan has for it."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from workbench.base.errors import WorkbenchError
from workbench.model.structure.rate_plan import Options
from workbench.surgery.rates.options import checked_values, options_of

# What the plan last asked of the group. It is kept there, so that it is copied, saved and loaded with the values.
_ASKED = "workbench_options"
# Buffers that an optimizer makes only if the option is on at a parameter's first step, each beside another.
_BUFFERS = {
    "amsgrad": ("max_exp_avg_sq", "exp_avg_sq"),
    "centered": ("grad_avg", "square_avg"),
    "momentum": ("momentum_buffer", "square_avg"),
}


def follow_options(optimizer: Optimizer, group: dict[str, Any], options: Options) -> None:
    """Only a change of the plan touches an option, so that a schedule of the momentum, say, goes on."""
    defaults = getattr(optimizer, "defaults", {})
    asked, wanted = group.pop(_ASKED, {}), {name: value for name, value in options.items() if name in defaults}
    for name in {**asked, **wanted}:
        if asked.get(name) != wanted.get(name):
            group[name] = _like(defaults[name], wanted.get(name, defaults[name]))
    if wanted:
        group[_ASKED] = wanted
    add_buffers(optimizer, group)


def own_options(optimizer: Optimizer, group: dict[str, Any]) -> dict[str, Any]:
    """The options in which a group differs from the optimizer's defaults, unless a schedule moves them."""
    found: dict[str, Any] = {}
    for name, default in options_of([optimizer]).items():
        is_cycled = "max_momentum" in group and name in ("betas", "momentum")
        with suppress(WorkbenchError):  # such as a function, which a plan cannot hold
            if not is_cycled and (value := _plain(group.get(name, default))) != _plain(default):
                found |= checked_values({name: value})
    return found


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value.tolist() if isinstance(value, Tensor) else value


def add_buffers(optimizer: Optimizer, group: dict[str, Any]) -> None:
    """Those that an option needs which was switched on in mid-run."""
    for name, (buffer, beside) in _BUFFERS.items():
        for parameter in group["params"] if group.get(name) else ():
            state = optimizer.state.get(parameter, {})
            if beside in state and buffer not in state:
                state[buffer] = torch.zeros_like(state[beside])


def _like(default: Any, value: Any) -> Any:
    """An optimizer keeps a tensor so that its compiled step does not compile again."""
    if isinstance(default, tuple) and isinstance(value, tuple):
        return tuple(map(_like, default, value))
    return torch.full_like(default, float(value)) if isinstance(default, Tensor) else value
