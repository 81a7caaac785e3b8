"""Decoupled weight decay for any optimizer."""

import weakref
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from workbench.base.errors import WorkbenchError
from workbench.base.torch_private import foreach_mul_
from workbench.model.structure import kinds
from workbench.training.optimizers import unwrapped

_decays: "weakref.WeakKeyDictionary[Optimizer, _Decay]" = weakref.WeakKeyDictionary()


class _Decay:
    """Shrinks the weights itself, and hides each group's `weight_decay` from the optimizer for the length of a step."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.spare_norms_of: nn.Module | None = None
        self._hidden: list[tuple[dict[str, Any], Any]] = []
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(lambda *_: self.restore_setting())

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return self._decay(optimizer)

        def decay_after_closure() -> Any:  # Lightning runs the forward and the backward pass in there
            loss = closure()
            self._decay(optimizer)
            return loss

        return (args[0],), {**kwargs, "closure": decay_after_closure}

    @torch.no_grad()
    def _decay(self, optimizer: Optimizer) -> None:
        self.restore_setting()
        layers = () if self.spare_norms_of is None else self.spare_norms_of.modules()
        spared = {id(p) for layer in layers if layer._parameters and kinds.is_norm(layer) for p in layer.parameters()}
        overflowed = bool(getattr(optimizer, "found_inf", False))  # a fused step is called even then
        for group in optimizer.param_groups:
            decay = group.get("weight_decay", 0.0)
            self._hidden.append((group, decay))
            group["weight_decay"] = 0.0
            stepping = [p for p in group["params"] if p.requires_grad and p.grad is not None and id(p) not in spared]
            if decay and stepping and not overflowed:
                foreach_mul_(stepping, 1 - float(group["lr"]) * decay)

    def restore_setting(self) -> None:
        for group, decay in self._hidden:
            group["weight_decay"] = group["weight_decay"] or decay
        self._hidden.clear()


def decouple_weight_decay(optimizer: Optimizer, *, spare_norms_of: nn.Module | None = None) -> None:
    """Make each step multiply the weights by `1 - lr * weight_decay`, as AdamW does, and add nothing to the gradient.

    Frozen parameters and those with no gradient are skipped. So are the norm layers of `spare_norms_of`, a model.
    """
    optimizer = unwrapped(optimizer)
    if not isinstance(optimizer, Optimizer) or isinstance(optimizer, torch.optim.LBFGS):
        raise WorkbenchError(f"Weight decay cannot be decoupled for a {type(optimizer).__name__}.")
    if spare_norms_of is not None and not isinstance(spare_norms_of, nn.Module):
        raise WorkbenchError(f"spare_norms_of must be the model, but it is {spare_norms_of!r}.")
    if optimizer not in _decays:
        _decays[optimizer] = _Decay(optimizer)
    _decays[optimizer].spare_norms_of = spare_norms_of


def restore_setting(optimizer: Optimizer) -> None:
    """Show the weight decay again, should a step have been interrupted."""
    if optimizer in _decays:
        _decays[optimizer].restore_setting()


def carry_over(old: Optimizer, new: Optimizer) -> None:
    if old in _decays:
        decouple_weight_decay(new, spare_norms_of=_decays[old].spare_norms_of)
