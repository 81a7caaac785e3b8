"""Initializing a layer again: as PyTorch does, and where that has no rule, as the model's own library does."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from workbench.analysis.channels.computed_weights import lengths_of
from workbench.base.errors import WorkbenchError, quoted
from workbench.integrations import configs
from workbench.integrations.configs.building import Architecture, build, changed_config
from workbench.model.structure import kinds
from workbench.model.structure.tree import Layer, Tree, join
from workbench.model.structure.weights import Weights

_MAX_FROM_LIBRARY = 1 << 18  # values of one tensor. The library initializes every tensor of that shape.


class LibraryValues:
    """Fresh values for what PyTorch has no rule for, such as Mamba's `A_log`, or Gemma's norms, which start at 0."""

    def __init__(self) -> None:
        self._built: dict[Any, Architecture] = {}

    def of(self, layer: Layer) -> dict[str, Tensor]:
        """By their names within the layer. Empty if no config builds it."""
        slots = [
            slot
            for slot in layer.parameters()
            if _own_reset(slot.module) is None and slot.tensor.numel() <= _MAX_FROM_LIBRARY and not slot.tensor.is_meta
            if not isinstance(slot.module, parametrize.ParametrizationList)
        ]
        shapes = frozenset(tuple(slot.tensor.shape) for slot in slots)
        for owner in configs.owners([layer]) if slots else ():
            with suppress(Exception):  # the config may no longer build a model
                if (key := (owner.path, shapes)) not in self._built:
                    config = changed_config(owner.module, {})
                    self._built[key] = Architecture(build(owner.module, config, buffers=True, shapes=shapes))
                names = {id(slot.tensor): name for name, slot in Architecture(owner.module).tensors.items()}
                fresh = {slot: self._built[key].tensors.get(names.get(id(slot.tensor), "")) for slot in slots}
                return {
                    slot.name[len(layer.path) + 1 :]: new.tensor
                    for slot, new in fresh.items()
                    if new is not None and new.tensor.shape == slot.tensor.shape and not new.tensor.is_meta
                }
        return {}


@torch.no_grad()
def initialize(module: nn.Module, known: Mapping[str, Tensor]) -> None:
    """In place, on the CPU in float32. `known` has values for parameters, by name."""
    if not any(True for _ in module.parameters()):
        raise WorkbenchError("it has no weights.")
    on_meta = any(parameter.is_meta for parameter in module.parameters())
    dtypes = [(tensor, tensor.dtype) for tensor in (*module.parameters(), *module.buffers())]
    for tensor, _ in dtypes:
        if tensor.is_floating_point() and not on_meta:
            tensor.data = tensor.data.to("cpu", torch.float32)
    computing = (each for each in module.modules() if parametrize.is_parametrized(each) and _own_reset(each))
    behind = {steps for each in computing for steps in each.get_submodule("parametrizations").children()}
    layers = [(path, each) for path, each in module.named_modules() if each not in behind][::-1]
    if unknown := [name for path, each in layers for name in _reset(path, each, known)]:
        raise WorkbenchError(f"there is no reset_parameters() for {quoted(unknown)}. Use a factory for this layer.")
    for tensor, dtype in dtypes:
        tensor.data = tensor.data.to(dtype)


def _own_reset(module: nn.Module) -> Any:
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def _reset(path: str, module: nn.Module, known: Mapping[str, Tensor]) -> list[str]:
    """Initialize a module's own parameters, and return the names of any for which no rule is known."""
    if (reset := _own_reset(module)) is not None:
        is_plain = not module._forward_pre_hooks and not parametrize.is_parametrized(module)
        reset() if is_plain else _reset_computed(module, reset)
        return []
    unknown = []
    for key, parameter in module.named_parameters(recurse=False):
        if join(path, key) in known:
            parameter.copy_(known[join(path, key)])
        elif key == "bias":
            nn.init.zeros_(parameter)
        elif kinds.is_norm(module) and key == "weight":
            nn.init.ones_(parameter)
        elif parameter.ndim >= 2:
            nn.init.normal_(parameter, std=0.02)
        else:
            unknown.append(join(path, key))
    return unknown


def _reset_computed(module: Any, reset: Any) -> None:
    """`reset` draws into `weight`. Where that is computed, the draw has to reach the tensors behind it."""
    weights = Weights(Tree(module))
    hooked = {
        key: slot
        for slot in weights.tree.root.tensors
        if slot.is_parameter and (key := weights.owner(slot)[1]) != slot.key and not slot.key.endswith("_g")
    }
    vars(module).update({key: slot.tensor.detach() for key, slot in hooked.items()})  # the same memory
    steps = getattr(module, "parametrizations", {}) if parametrize.is_parametrized(module) else {}
    with parametrize.cached():
        reset()
        drawn = {key: getattr(module, key).clone() for key in steps}
    for key, values in drawn.items():
        if all(hasattr(step, "right_inverse") for step in steps[key]):
            setattr(module, key, values)
        elif steps[key].original.shape == values.shape:
            steps[key].original.copy_(values)
    for key, slot in hooked.items():
        vars(module)[key] = slot.tensor.detach().clone()
        if (gain := weights.gain_of(slot)) is not None:
            gain.tensor.copy_(lengths_of(slot.tensor, gain.tensor))
    for slot in weights.tree.tensors.values():
        if weights.owner(slot)[0] is weights.tree.root and (vectors := weights.singular_vectors_of(slot)):
            left, _, right = torch.linalg.svd(slot.tensor.movedim(vectors[2], 0).flatten(1), full_matrices=False)
            vectors[0].tensor.copy_(left[:, 0])
            vectors[1].tensor.copy_(right[0])
