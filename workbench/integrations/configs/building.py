"""Building a model from its config, without weights, and listing how the edited model differs from it."""

import logging
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from workbench.integrations.configs.fields import config_of, copy_implementations, is_diffusers, nested, with_values
from workbench.model.running.observing import keeping_random_state
from workbench.model.state.lora_layer import LoRA
from workbench.model.structure.tree import Layer, Slot, Tree, class_names, is_saved, join
from workbench.tensors.chunks import shape_of

_PEFT_WRAPPERS = frozenset({"BaseTunerLayer", "AuxiliaryTrainingWrapper"})
_PEFT_WRAPPED = ("base_layer", "original_module", "token_adapter")
_STOCHASTIC_DEPTH = re.compile(r"DropPath|StochasticDepth|^Identity$")  # the rate, and so the class, varies with depth


@contextmanager
def quietly() -> Iterator[None]:
    level = logging.root.manager.disable
    try:
        logging.disable(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def changed_config(model: nn.Module, values: Mapping[str, Any]) -> Any:
    with quietly():
        return with_values(config_of(model), values)


def reloaded_config(model: nn.Module, values: Mapping[str, Any]) -> Any:
    """The changed config as it would come back from disk. Loading validates it, and may overrule a field."""
    config = changed_config(model, values)
    if is_diffusers(model):
        return config
    with quietly():
        loaded = type(config).from_dict(config.to_diff_dict())
    originals = dict(nested(config))
    for prefix, each in nested(loaded):
        copy_implementations(originals.get(prefix, config), each)
    return loaded


def build(
    model: nn.Module, config: Any, *, buffers: bool = False, shapes: Collection[tuple[int, ...]] = (), kind: Any = None
) -> nn.Module:
    """A model of the same class, or of `kind`, with its parameters on the meta device.

    `buffers` computes the buffers, and then the parameters of these `shapes` are initialized too.
    """

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
        stays = parameter is None or parameter.is_meta or tuple(parameter.shape) in shapes
        return None if parameter is None or stays else nn.Parameter(parameter.to("meta"), False)

    kind = kind or type(model)
    with (
        nn.modules.module.register_module_parameter_registration_hook(to_meta),
        quietly(),
        keeping_random_state(model),
        torch.device("cpu" if buffers else "meta"),
    ):
        built: nn.Module = kind.from_config(dict(config)) if is_diffusers(model) else kind(config)
    return built


class Architecture:
    """A model's layers and tensors under the names that its library gives them, which leaves out adapters."""

    def __init__(self, model: nn.Module) -> None:
        self.layers: dict[str, Layer] = {}
        self.adapted: dict[str, nn.Module] = {}  # peft's wrappers
        self._add("", Tree(model).root)
        self.tensors: dict[str, Slot] = {
            join(path, slot.key): slot for path, layer in self.layers.items() for slot in layer.tensors
        }
        self.shapes = {name: shape_of(slot.tensor) for name, slot in self.tensors.items() if is_saved(slot)}

    def _add(self, path: str, layer: Layer) -> None:
        while _PEFT_WRAPPERS & class_names(type(layer.module)):  # type: ignore[arg-type]
            if (inner := next((child for child in layer.children if child.name in _PEFT_WRAPPED), None)) is None:
                break
            self.adapted.setdefault(path, layer.module)
            layer = inner
        self.layers[path] = layer
        for child in layer.children:
            if not isinstance(child.module, LoRA):  # save_pretrained merges it
                self._add(join(path, child.name), child)

    def resized(self, built: "Architecture") -> list[str]:
        return [name for name, shape in self.shapes.items() if built.shapes.get(name, shape) != shape]

    def differences(self, built: "Architecture") -> list[str]:
        """The layers, tensors and attributes of blocks that only one of the two has, or that are not alike."""
        names = []
        for path in {**self.layers, **built.layers}:
            if path not in self.layers or path not in built.layers:
                names.append(path)
                continue
            ours, theirs = self.layers[path].module, built.layers[path].module
            if not same_kind(ours, theirs):
                names.append(path)
            elif any(part.isdecimal() for part in path.split(".")):
                # Short inputs would not show a wrong sliding window, nor a run without a cache a wrong layer_idx.
                own = plain_settings(ours)
                names += [
                    join(path, name) for name, value in plain_settings(theirs).items() if own.get(name, value) != value
                ]
        shapes = {**self.shapes, **built.shapes}
        return [name for name in shapes if self.shapes.get(name, "") != built.shapes.get(name, "")] + names


def same_kind(ours: nn.Module, theirs: nn.Module) -> bool:
    if type(theirs).__name__ in class_names(type(ours)):  # type: ignore[arg-type]  # a parametrized layer is a subclass
        return True
    return all(_STOCHASTIC_DEPTH.search(type(each).__name__) for each in (ours, theirs))


def plain_settings(module: nn.Module) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(module).items()
        if type(value) in (int, str, type(None)) and name[0] != "_" and "cache" not in name
    }
