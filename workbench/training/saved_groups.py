"""Making an optimizer's groups fit a saved state, whatever was frozen when each of the two was built.

PyTorch pairs saved state with parameters by position. After an unfreezing, the positions in a restarted run differ.
"""

from typing import Any

import torch
from torch import Tensor

from workbench.model.structure.tree import Tree
from workbench.training import schedulers
from workbench.training.optimizers import as_list

KEY = "workbench_groups"  # in the optimizer's state dict, where PyTorch ignores it
VERSION = 1
Names = list[list[str | None]]


def names_by_group(optimizers: Any, tree: Tree) -> Names:
    """Of one optimizer, or of several in turn. None stands for a parameter from outside the model."""
    names = {id(parameter): name for name, parameter in tree.parameters.items()}
    groups = (group for each in as_list(optimizers) for group in getattr(each, "param_groups", ()))
    return [[names.get(id(parameter)) for parameter in group["params"]] for group in groups]


def regroup(optimizer: torch.optim.Optimizer, scheduler: Any, tree: Tree, saved: Names) -> bool:
    """Give the optimizer the saved groups. False, with nothing changed, if they are not of this model."""
    groups = optimizer.param_groups
    foreign: list[Tensor] = [p for group in groups for p in group["params"] if id(p) not in tree.aliases]
    names = [name for members in saved for name in members]
    if names.count(None) != len(foreign) or any(name is not None and name not in tree.parameters for name in names):
        return False
    running = schedulers.schedulers_of(optimizer, scheduler) if len(saved) != len(groups) else []
    while len(groups) < len(saved):
        schedulers.append_group(optimizer, running, like=len(groups) - 1)
    schedulers.keep_groups(optimizer, running, len(saved))
    for group, members in zip(groups, saved, strict=True):
        group["params"][:] = [foreign.pop(0) if name is None else tree.parameters[name] for name in members]
    return True
