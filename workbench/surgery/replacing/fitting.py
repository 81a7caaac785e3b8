"""Making a new layer at home in the place of an old one."""

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from workbench import arguments
from workbench.errors import WorkbenchError
from workbench.surgery import held_norms
from workbench.surgery.journal import Journal
from workbench.surgery.tree import Layer, Tree


@contextmanager
def seeded(seed: int, path: str) -> Iterator[None]:
    """Layers made in this block draw in float32 on the CPU, from a seed of their own, and disturb no other draw."""
    dtype = torch.get_default_dtype()
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(arguments.seed_for(seed, path))
        torch.set_default_dtype(torch.float32)
        try:
            yield
        finally:
            torch.set_default_dtype(dtype)


def put_in_place(layer: Layer, new: nn.Module, tree: Tree, journal: Journal) -> None:
    """Give `new` the dtype, device and mode of the layer that it replaces, and put it there."""
    if layer.parent is None or layer.holder is None:
        raise WorkbenchError("The model itself cannot be replaced in place. Name a layer inside it.")
    above: Layer | None = layer.parent
    while above is not None:
        if any(module is above.module for module in new.modules()):
            raise WorkbenchError(f"The replacement for '{layer.path}' contains its own parent.")
        above = above.parent
    like = nearest_float(layer)
    for module in new.modules():
        if id(module) in tree.places:
            continue
        mode = held_norms.asked_mode(layer.module)
        if held_norms.is_held(module):
            vars(module)["train"].asked_to_train = mode
        else:
            module.training = mode
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if like is not None and id(tensor) not in tree.aliases and not nn.parameter.is_lazy(tensor):
                _move(tensor, like, layer.path)
    if id(new) not in tree.places:
        _inherit_placement(layer.module, new)
    journal.set_child(layer.holder, layer.key, new)


def _inherit_placement(old: nn.Module, new: nn.Module) -> None:
    """In a model that accelerate has spread over devices, a hook on the layer brings its inputs to its device."""
    hook, hooks = vars(old).get("_hf_hook"), sys.modules.get("accelerate.hooks")
    if hooks and isinstance(hook, hooks.AlignDevicesHook) and not hook.offload and "_hf_hook" not in vars(new):
        hooks.add_hook_to_module(new, copy.copy(hook))


def _move(tensor: Tensor, like: Tensor, path: str) -> None:
    if tensor.is_meta and not like.is_meta:
        raise WorkbenchError(f"The replacement for '{path}' is on the meta device and has no values.")
    moved = tensor.detach().to(like.device, like.dtype if tensor.is_floating_point() else tensor.dtype)
    if like.is_meta and not tensor.is_meta:
        torch.utils.swap_tensors(
            tensor, nn.Parameter(moved, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else moved
        )
    else:
        tensor.data = moved


def nearest_float(layer: Layer) -> Tensor | None:
    """A floating-point tensor of the layer, or else of its closest relative, to take a dtype and device from."""
    near: Layer | None = layer
    while near is not None:
        for each in near.walk():
            for slot in each.tensors:
                if slot.tensor.is_floating_point() and (slot.is_parameter or near is layer):
                    return slot.tensor
        near = near.parent
    return None
