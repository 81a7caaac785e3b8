"""The optimizer that a user hands over, which a framework may have wrapped."""

from typing import Any

from torch.optim import Optimizer

from workbench.base.errors import WorkbenchError
from workbench.model.structure.tree import Tree


def unwrapped(optimizer: Any) -> Any:
    """The optimizer itself, also from inside the wrappers of Lightning and Accelerate, and timm's Lookahead."""
    for attribute in ("optimizer", "_base_optimizer"):
        if isinstance(optimizer, Optimizer) and isinstance(inner := getattr(optimizer, attribute, None), Optimizer):
            return unwrapped(inner)
    return optimizer


def checked_optimizer(optimizer: Any) -> Optimizer:
    if not isinstance(inner := unwrapped(optimizer), Optimizer):
        raise WorkbenchError(f"This needs a torch.optim.Optimizer, but got a {type(optimizer).__name__}.")
    return inner


def require_model_parameters(optimizer: Optimizer, tree: Tree) -> None:
    if not any(id(parameter) in tree.aliases for group in optimizer.param_groups for parameter in group["params"]):
        raise WorkbenchError("The optimizer holds none of this model's parameters. Was it built for a copy?")
