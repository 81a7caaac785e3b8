"""Keeping a normalization layer on its running statistics, whatever `model.train()` is told."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from workbench.model.state.constraints import Constraint, ModuleKey
from workbench.model.structure.tree import Tree


class StayInEval:
    """Stands in for `train` on one module. Pickled models name this class, so it must stay as it is."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.asked_to_train = module.training

    def __call__(self, mode: bool = True) -> nn.Module:
        type(self.module).train(self.module, mode)  # a fused norm's dropout still follows the mode
        self.asked_to_train = mode
        self.module.training = False
        return self.module


def is_held(module: nn.Module) -> bool:
    return isinstance(module.__dict__.get("train"), StayInEval)


def asked_mode(module: nn.Module) -> bool:
    """The mode that the module would be in if it were not held."""
    return bool(module.__dict__["train"].asked_to_train) if is_held(module) else module.training


class FrozenStatistics(Constraint[bool]):
    name = "statistics"
    noun = "statistics freeze"
    when_stripped = "In training mode, the running statistics of {owners} move again."

    def owners(self, tree: Tree) -> dict[str, nn.Module]:
        return {path: layer.module for path, layer in tree.layers.items()}

    def places(self, tree: Tree, owner: nn.Module) -> list[ModuleKey]:
        return [(owner, "")]

    def on(self, module: nn.Module) -> dict[str, bool]:
        return {"": True} if is_held(module) else {}

    def put(self, module: nn.Module, values: Mapping[str, bool]) -> None:
        if is_held(module) and not values:
            module.training = module.__dict__.pop("train").asked_to_train
        elif values and not is_held(module):
            module.__dict__["train"] = StayInEval(module)
            module.training = False

    def encode(self, value: bool) -> Tensor:
        return torch.ones(1, dtype=torch.bool, device="cpu")

    def decode(self, stored: Tensor, owner: nn.Module) -> bool:
        return True


FROZEN_STATISTICS = FrozenStatistics()
