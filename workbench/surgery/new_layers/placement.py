"""Giving a new layer the dtype, device and mode of the one that it replaces or joins."""

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from workbench.base import arguments
from workbench.base.errors import WorkbenchError
from workbench.model.journal import Journal
from workbench.model.state import held_norms
from workbench.model.structure.tree import Layer, Tree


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
    if not {id(above.module) for above in layer.ancestors()}.isdisjoint(map(id, new.modules())):
        raise WorkbenchError(f"The replacement for '{layer.path}' contains its own parent.")
    match_placement(new, layer, tree)
    if id(new) not in tree.places:
        _inherit_placement(layer.module, new)
    leave_fused_path(layer, journal, new)
    journal.set_child(layer.holder, layer.key, new)


def match_placement(new: nn.Module, beside: Layer, tree: Tree) -> nn.Module:
    """Give what is new in a module the dtype, device and mode of a layer."""
    like, mode = nearest_float(beside), held_norms.asked_mode(beside.module)
    for module in new.modules():
        if id(module) in tree.places:
            continue
        if held_norms.is_held(module):
            vars(module)["train"].asked_to_train = mode
        else:
            module.training = mode
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if like is not None and id(tensor) not in tree.aliases and not nn.parameter.is_lazy(tensor):
                _move(tensor, like, beside.path)
    return new


def leave_fused_path(layer: Layer, journal: Journal, replacement: nn.Module | None = None) -> None:
    """In eval mode PyTorch's encoder layers may run as one operator, which would pass over a changed sublayer."""
    if type(layer.module) is nn.Dropout and type(replacement) in (nn.Dropout, nn.Identity):
        return
    for above in layer.ancestors():
        if isinstance(above.module, nn.TransformerEncoderLayer):
            journal.set_attribute(above.module, "activation_relu_or_gelu", 0)
    leave_nested_tensors(layer, journal)


def leave_nested_tensors(layer: Layer, journal: Journal) -> None:
    """PyTorch's encoder packs a padded batch into a form that only its unchanged layers take."""
    for above in layer.ancestors():
        if isinstance(above.module, nn.TransformerEncoder) and above.module.use_nested_tensor:
            journal.set_attribute(above.module, "use_nested_tensor", False)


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
