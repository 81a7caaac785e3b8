"""The optimizer that a user hands over, which a framework may have wrapped."""

import gc
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from workbench.base.errors import WorkbenchError, quoted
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


def as_list(given: Any) -> list[Any]:
    """Wherever an optimizer or a scheduler is taken, so is a list of them."""
    return list(given) if isinstance(given, list | tuple) else [given]


def optimizer_labels(optimizers: Sequence[Optimizer]) -> list[str]:
    """Each one's class, numbered if several share it."""
    names = [type(each).__name__ for each in optimizers]
    return [name if names.count(name) == 1 else f"{name} {names[: n + 1].count(name)}" for n, name in enumerate(names)]


def parameter_ids(optimizers: Sequence[Optimizer]) -> set[int]:
    return {id(each) for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]}


def live_optimizers(tree: Tree) -> list[Optimizer]:
    """Those in this process that hold a parameter of the model. It takes a pass over all objects."""
    found = {id(unwrapped(each)): unwrapped(each) for each in gc.get_objects() if issubclass(type(each), Optimizer)}
    built = (each for each in found.values() if "param_groups" in vars(each))
    return [each for each in built if not parameter_ids([each]).isdisjoint(tree.aliases)]


def require_disjoint(optimizers: Sequence[Optimizer], tree: Tree) -> None:
    holders: dict[int, int] = {}
    for index, optimizer in enumerate(optimizers):
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if shared := [each for each in parameters if holders.setdefault(id(each), index) != index]:
            other = holders[id(shared[0])]
            names = [tree.first_name(each) if id(each) in tree.aliases else "(not in the model)" for each in shared]
            raise WorkbenchError(
                f"Two optimizers would both step {quoted(names)}: {type(optimizers[other]).__name__} and "
                f"{type(optimizer).__name__}. Build one from wb.param_groups(target), and the other from "
                "wb.param_groups(exclude=target)."
            )
