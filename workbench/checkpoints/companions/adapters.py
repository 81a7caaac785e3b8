"""LoRA factors, as peft, this package, loralib, diffusers and kohya's scripts name them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from workbench.base.errors import WorkbenchError
from workbench.checkpoints.adapter_config import CONFIG, ROOT, AdapterConfig
from workbench.checkpoints.companions.group import Group, Origin, present
from workbench.checkpoints.stored import StoredTensor, Tensors
from workbench.model.state.grid import Grid
from workbench.model.state.lora_layer import lora_of
from workbench.model.structure.wrappers import without_wrappers
from workbench.tensors.casting import arithmetic_dtype

LORA = "LoRA"
_FACTOR = re.compile(
    r"(?P<layer>.*\.|)lora[._](?:(?P<embedding>embedding_)?(?P<factor>A|B|down|up)|magnitude_vector)"
    r"(?:\.(?!weight$|bias$)(?P<adapter>[^.]+))?(?:\.weight|\.bias)?"
)
_TRAINED_COPY = re.compile(r"(.*\.)modules_to_save\.[^.]+\.(.+)")
_ONLY_AN_UPDATE = (
    "it is only a LoRA adapter's update, without the weight that it adds to. Load the adapter into a model that has "
    "the same LoRA layers, or with peft.PeftModel.from_pretrained(model, folder)"
)
_NOT_MERGED = (
    "it has a LoRA adapter that cannot be merged here, since {}. Merge it before saving, use a model that has the same "
    "adapter, or leave the adapter out with drop='*lora*'"
)


class _Update(NamedTuple):
    """The weight gains `scale * B @ A`."""

    scale: float
    transposed: bool
    sparse: bool = False  # it passes over the weight's zeros
    grid: Grid | None = None  # the sum is rounded to it


def find_adapters(tensors: Tensors, origin: Origin) -> Iterator[Group]:
    layers: dict[str, list[re.Match[str]]] = defaultdict(list)
    for name in tensors:
        if "lora" in name and (found := _FACTOR.fullmatch(name)):
            layers[found["layer"]].append(found)
        elif "modules_to_save" in name and (found := _TRAINED_COPY.fullmatch(name)):
            yield from _trained_copy(found, tensors)
    live = _live_layers(origin.model) if layers and origin.model is not None else {}
    for layer, factors in layers.items():
        if len(factors) > 1:
            yield _lora(layer, sorted(factors, key=lambda factor: factor["factor"] or "z"), tensors, origin, live)


def _trained_copy(found: re.Match[str], tensors: Tensors) -> Iterator[Group]:
    """peft trains a copy of a head, and keeps the original beside it."""
    parts = present(tensors, found[0], f"{found[1]}original_module.{found[2]}")
    if len(parts) == 2:
        yield Group("peft copy", found[1] + found[2], parts, lambda trained, _: trained)


def _live_layers(model: nn.Module) -> dict[str, nn.Module]:
    modules = {f"{path}." if path else "": module for path, module in model.named_modules(remove_duplicate=False)}
    names = without_wrappers(model.state_dict())
    paths = {short[: found.end("layer")]: name for name, short in names.items() if (found := _FACTOR.fullmatch(short))}
    return {layer: modules[found["layer"]] for layer, name in paths.items() if (found := _FACTOR.fullmatch(name))}


def _lora(layer: str, factors: list[re.Match[str]], tensors: Tensors, origin: Origin, live: dict[str, Any]) -> Group:
    base = present(tensors, f"{layer}base_layer.weight") or present(tensors, f"{layer}weight")
    adapter = present(tensors, *(factor[0] for factor in factors), f"{layer}alpha")
    first = factors[0]
    is_plain = [factor["factor"] for factor in factors] in (["A", "B"], ["down", "up"])
    update = None
    if is_plain and layer in live:
        update = _live_update(live[layer], first)
    elif is_plain:
        update = _saved_update(layer, first, adapter, origin.config(CONFIG))
    decode: Callable[..., Tensor] | str
    if not base:
        decode = _ONLY_AN_UPDATE
    elif not is_plain:
        decode = _NOT_MERGED.format("it is more than one pair of factors")
    elif update is None:
        decode = _NOT_MERGED.format("the checkpoint does not record its alpha")
    else:
        decode = partial(_merged, update)
    group = Group(LORA, f"{layer}weight", base | adapter, decode)
    group.optional, group.settings, group.view = list(adapter) if base else [], update, (group.view, update)
    if first["adapter"] is None:  # peft leaves the adapter's name out of its files
        named = {name: re.sub(r"(lora_\w+)(\.weight|\.bias|)$", r"\1.default\2", name) for name in group.parts}
        group.spellings = [{old: new + ".weight" * old.endswith("magnitude_vector") for old, new in named.items()}]
    return group


def _live_update(layer: Any, factor: re.Match[str]) -> _Update | None:
    if (own := lora_of(layer)) is not None:
        return _Update(own.scale, own.transposed, own.sparse, own.grid)
    name, scales = factor["adapter"], getattr(layer, "scaling", None)
    if not isinstance(scales, dict) or name not in scales or name in getattr(layer, "lora_variant", ()):
        return None
    adds = name in layer.active_adapters and not layer.merged and not layer.disable_adapters
    return _Update(scales[name] * adds, bool(factor["embedding"] or getattr(layer, "fan_in_fan_out", False)))


def _saved_update(layer: str, factor: re.Match[str], adapter: Tensors, config: dict[str, Any]) -> _Update | None:
    shape = adapter[factor[0]].shape
    if not shape or not shape[0]:
        return None
    alpha: StoredTensor | None = adapter.get(f"{layer}alpha")
    if alpha is not None and alpha.numel == 1:
        return _Update(float(alpha.values()) / shape[0], False)
    if "lora_alpha" not in config:
        return None
    try:
        known = AdapterConfig(config, CONFIG)
        scale = known.scale(layer.removeprefix(ROOT).removesuffix("."), shape[0])
    except WorkbenchError:  # a variant, whose update is more than the product
        return None
    return _Update(scale, bool(factor["embedding"] or known.fan_in_fan_out))


def _merged(update: _Update, weight: Tensor, a: Tensor, b: Tensor, *_: Tensor) -> Tensor:
    exact = arithmetic_dtype(weight.dtype)
    change = b.flatten(1).to(exact) @ a.flatten(1).to(exact) * update.scale
    change = (change.T if update.transposed else change).reshape(weight.shape)
    change = change * (weight != 0) if update.sparse else change
    return weight.to(exact) + change if update.grid is None else update.grid.moved(weight, change).to(exact)
