"""Running the model that a config builds on the edited model's weights."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from workbench.base.torch_private import pytree
from workbench.integrations.configs.building import Architecture
from workbench.model.running.context import ModelContext
from workbench.model.running.nested import tensors_in
from workbench.model.running.observing import observing
from workbench.model.running.quick_products import quick_products
from workbench.model.running.runnable import RunnableModel
from workbench.model.state.lora_layer import adapters_of
from workbench.model.structure.tree import is_saved
from workbench.tensors.comparing import relative_error

_SAME = 1e-6  # the same operators on the same weights


def can_compare(ours: Architecture) -> bool:
    """Not with weights that are absent, offloaded, sharded or packed."""
    return all(
        type(slot.tensor) in (Tensor, nn.Parameter) and not slot.tensor.is_meta for slot in ours.tensors.values()
    )


def gives_same_output(context: ModelContext, ours: Architecture, built: Architecture) -> bool:
    """Whether the whole model's output stays when `built`, given our weights, runs in the place of `ours`."""
    twin = built.layers[""].module.eval()
    for name, slot in built.tensors.items():
        if slot.is_parameter:
            slot.module._parameters[slot.key] = ours.tensors[name].tensor  # type: ignore[assignment]
        elif is_saved(slot):
            slot.module._buffers[slot.key] = ours.tensors[name].tensor.detach().clone()
        elif name in ours.tensors:  # loading computes these afresh
            slot.module._buffers[slot.key] = slot.tensor.to(ours.tensors[name].tensor)
    _send_inputs_along(twin)
    for path, wrapper in ours.adapted.items():
        twin.set_submodule(path, wrapper)
    runnable = RunnableModel.of(context, context.tree(), "")
    with quick_products(context.model), observing(runnable.instance({})):  # the twin rounds no inputs either
        _take_off_lora(ours)
        expected = tensors_in(runnable.run(), objects=True)
    with quick_products(context.model), observing(runnable.instance({})):
        # Hooks on the model itself stay: they belong to whoever calls it, as mixed precision's do.
        vars(ours.layers[""].module).update({key: each for key, each in vars(twin).items() if "_hooks" not in key})
        actual = tensors_in(runnable.run(), objects=True)
    pairs = zip(actual, expected, strict=True)
    return all(relative_error(left, right) <= _SAME for left, right in pairs)


def _take_off_lora(ours: Architecture) -> None:
    """For the time of `observing`. The twin has none, and a merged update would round differently."""
    for layer in ours.layers.values():
        for name in adapters_of(layer.module):
            del layer.module._modules[name]


def _send_inputs_along(model: nn.Module) -> None:
    """A model that is spread over devices has hooks that move each part's inputs. Its rebuilt twin needs them too."""

    def move(device: torch.device, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), (args, kwargs))

    def devices_of(module: nn.Module) -> set[torch.device]:
        return {tensor.device for tensor in (*module.parameters(), *module.buffers())}

    for part in model.children() if len(devices_of(model)) > 1 else ():
        if len(devices := devices_of(part)) != 1:
            _send_inputs_along(part)
            continue
        for module in part.modules():  # a list of blocks is never called itself
            module.register_forward_pre_hook(functools.partial(move, next(iter(devices))), with_kwargs=True)
