"""Masks that keep pruned weights at zero.

A module's masks sit in a plain attribute, so its state dict and its forward pass are untouched. One global hook zeroes
the masked weights again after the step of any optimizer. Masking gradients alone would not do: earlier momentum, and
optimizers such as Muon, move weights whose gradient is zero.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from workbench.model.state.step_hooks import uncompiled
from workbench.model.structure.tree import Tree
from workbench.tensors.bitmask import BitMask, zero_marked
from workbench.tensors.chunks import has_values
from workbench.tensors.shards import local, refuse_flattened_step

ATTRIBUTE = "_workbench_masks"
_holders: "weakref.WeakSet[MaskHolder]" = weakref.WeakSet()


class MaskHolder:
    """The masks of one module's own parameters. A copied or unpickled holder starts working by itself.

    Pickled models name this class, so its module and its fields must stay as they are.
    """

    def __init__(self, module: nn.Module, masks: dict[str, BitMask]) -> None:
        # The module's dict of parameters, not the module: a cycle would delay freeing the model.
        self.parameters = module._parameters
        self.masks = masks
        self._register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._register()

    def _register(self) -> None:
        _install_hooks()
        _holders.add(self)

    def retire(self, retired: bool) -> None:
        """History keeps holders that are no longer on their module. Those must not zero anything."""
        (_holders.discard if retired else _holders.add)(self)
        for mask in self.masks.values():
            mask.leave_device()


def own_masks(module: nn.Module) -> dict[str, BitMask]:
    holder: MaskHolder | None = module.__dict__.get(ATTRIBUTE)
    return dict(holder.masks) if holder else {}


def mask_of(tree: Tree, tensor: Tensor) -> BitMask | None:
    for slot in tree.aliases.get(id(tensor), []):
        holder = slot.module.__dict__.get(ATTRIBUTE)
        mask: BitMask | None = holder.masks.get(slot.key) if holder else None
        if mask is not None and mask.shape == tensor.shape:
            return mask
    return None


def masks_by_name(tree: Tree) -> dict[str, BitMask]:
    return {name: mask for name, tensor in tree.parameters.items() if (mask := mask_of(tree, tensor)) is not None}


@functools.cache
def _install_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _masked_in(optimizer: torch.optim.Optimizer) -> tuple[list[Tensor], list[BitMask]]:
    refuse_flattened_step(optimizer, ((holder.parameters, key) for holder in list(_holders) for key in holder.masks))
    stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    tensors: list[Tensor] = []
    masks = []
    for holder in list(_holders):
        for key, mask in holder.masks.items():
            parameter = holder.parameters.get(key)
            if parameter is None or id(parameter) not in stepped:
                continue
            if parameter.shape == mask.shape and has_values(local(parameter)):
                stepped.remove(id(parameter))
                tensors.append(parameter)
                masks.append(mask)
    return tensors, masks


@uncompiled
def _zero_masked(optimizer: torch.optim.Optimizer) -> None:
    zero_marked(*_masked_in(optimizer))


def _after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if _holders:
        _zero_masked(optimizer)


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    """L-BFGS evaluates the model many times within a step, so it must never see a gradient at a masked weight."""
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if closure is None or not isinstance(optimizer, torch.optim.LBFGS):
        return None
    tensors, masks = _masked_in(optimizer)

    def masked_closure() -> Any:
        zero_marked(tensors, masks)
        loss = closure()
        with_gradient = [(t.grad, mask) for t, mask in zip(tensors, masks, strict=True) if t.grad is not None]
        zero_marked([grad for grad, _ in with_gradient], [mask for _, mask in with_gradient])
        return loss

    return ((args[0],), {**kwargs, "closure": masked_closure}) if tensors else None
