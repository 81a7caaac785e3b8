"""Keeping a normalisation layer on its running statistics, whatever `model.train()` is told."""

from torch import nn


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


def toggle_hold(module: nn.Module) -> None:
    if is_held(module):
        module.training = module.__dict__.pop("train").asked_to_train
    else:
        module.__dict__["train"] = StayInEval(module)
        module.training = False
