"""Writing LoRA factors and whole tensors as a folder that peft loads."""

import dis
import functools
import inspect
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench.base.errors import WorkbenchError, quoted
from workbench.base.files import OverwriteRule, PathLike, as_path, atomic_folder
from workbench.checkpoints.adapter_config import CONFIG, ROOT, VERSION, WEIGHTS
from workbench.checkpoints.formats.paths import MODEL_FILES
from workbench.checkpoints.formats.safetensors_file import require_writable
from workbench.checkpoints.peft.updates import Update, stacks_transposed
from workbench.checkpoints.sharded.writer import KIND, metadata_of, write_safetensors
from workbench.checkpoints.stored import StoredTensor, in_memory
from workbench.model.structure import kinds
from workbench.model.structure.tree import Layer, Tree, class_forward, is_saved, is_within, join

_ON_THE_WRAPPER = {"weight", "bias", "in_features", "out_features"}


def peft_adapts(layer: Layer, key: str) -> bool:
    """Whether peft's LoRA on this layer is `weight + scale * B @ A`."""
    module: Any = layer.module
    attention = _attention_of(layer)
    if layer.parent is None or (attention is not None and attention.parent is None):
        return False  # peft puts a wrapper in the layer's place, and the root has none
    if attention is not None:
        return attention.module.in_proj_weight is not None and key in ("weight", "in_proj_weight")
    if not _attributes_read(class_forward(layer.parent.module), layer.key) <= _ON_THE_WRAPPER:
        return False
    if kinds.is_conv(module):  # peft makes the factors of the layer's own class
        is_stock = class_forward(module) in (nn.Conv1d.forward, nn.Conv2d.forward, nn.Conv3d.forward)
        return key == "weight" and is_stock and bool(module.groups == 1)
    if isinstance(module, nn.Embedding):
        is_stock = class_forward(module) is nn.Embedding.forward or hasattr(module, "embed_scale")
        return key == "weight" and is_stock and not module.max_norm
    ends_mamba = layer.key == "out_proj" and hasattr(layer.parent.module, "A_log")  # peft refuses that one
    return key == "weight" and kinds.is_linear(module) and not ends_mamba


@functools.cache
def _attributes_read(forward: Callable[..., Any], child: str) -> set[str]:
    """Those of a child that the parent's `forward` names, as in `self.conv1.stride`."""
    code = getattr(inspect.unwrap(forward), "__code__", None)
    steps = itertools.pairwise(dis.get_instructions(code) if code else ())
    return {b.argval for a, b in steps if a.opname == b.opname == "LOAD_ATTR" and a.argval == child}


def _attention_of(layer: Layer) -> Layer | None:
    return next(
        (each for each in (layer, layer.parent) if each and isinstance(each.module, nn.MultiheadAttention)), None
    )


def adapter_rule(folder: PathLike, overwrite: bool, sources: Collection[Path] = ()) -> OverwriteRule:
    """It has been checked once on return, so that a refusal comes before the work."""

    def is_ours(path: Path) -> bool:
        return (weights := path.with_name(WEIGHTS)).is_file() and metadata_of(weights).get(KIND) == "adapter"

    rule = OverwriteRule("an adapter", is_ours, overwrite, sources)
    for name in (WEIGHTS, CONFIG):
        rule.check(as_path(folder) / name)
    if models := [name for name in MODEL_FILES if (as_path(folder) / name).exists()]:
        raise WorkbenchError(
            f"'{folder}' holds a model, {quoted(models)}, and from_pretrained would then load the adapter with it. "
            "Give the adapter a folder of its own."
        )
    return rule


def write_adapter(
    folder: PathLike,
    rule: OverwriteRule,
    updates: Mapping[str, Update],
    whole: Mapping[str, StoredTensor],
    tree: Tree | None,
    *,
    trained: Collection[str] = (),
    dropout: float = 0.0,
    base: str | None = None,
) -> int:
    """`updates` are by the path of the layer, or the name of a stack of experts. `trained` are among `whole`.

    Without a `tree`, the factors are recorded as being in the layout of the weights. Returns the size in bytes.
    """
    stacks = {name: updates[name] for name in (tree.tensors if tree else ()) if name in updates}  # in the model's order
    updates = {path: update for path, update in updates.items() if path not in stacks}
    layers = [tree.layers[path] for path in updates] if tree else []
    for attention in dict.fromkeys(filter(None, map(_attention_of, layers))):
        _complete_attention(attention, updates)
    tensors, wrappers = dict[str, StoredTensor](), Counter(list(updates))
    for slot in [tree.tensors[name] for name in reversed(stacks)] if tree else ():
        name = slot.name
        factors = (stacks[name].transposed() if stacks_transposed(slot.module) else stacks[name]).stacked()
        wrapper = slot.path + ".base_layer" * wrappers[slot.path]
        tensors |= {f"{wrapper}.lora_{letter}.weight": each for letter, each in zip("AB", factors, strict=True)}
        wrappers[slot.path] += 1
    for path, update in updates.items():
        names = ("lora_embedding_A", "lora_embedding_B") if update.is_embedding else ("lora_A.weight", "lora_B.weight")
        tensors |= {join(_wrapped(path, wrappers), name): each for name, each in zip(names, update[:2], strict=True)}
    tensors |= {_wrapped(name, wrappers): tensor for name, tensor in whole.items()}
    tensors = {ROOT + name: tensor for name, tensor in tensors.items()}
    require_writable(tensors)
    targets = {path: update for path, update in updates.items() if _wrapped(path, wrappers) == path}
    config = _strengths(targets | stacks) | {"lora_dropout": dropout, "base_model_name_or_path": base}
    config |= {"target_parameters": list(stacks)} if stacks else {}
    config |= _about_model(tree, targets, whole, trained) if tree else {"target_modules": _exactly(targets)}
    with atomic_folder(folder, rule) as staging:
        layout = {} if tree else {"workbench_layout": "as stored"}
        write_safetensors(staging / WEIGHTS, tensors, {KIND: "adapter", **layout})
        (staging / CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")
        return (staging / WEIGHTS).stat().st_size


def _wrapped(name: str, wrappers: Counter[str]) -> str:
    """peft keeps an adapted layer under `base_layer`."""
    parts = name.split(".")
    inside = (wrappers[".".join(parts[: end + 1])] for end in range(len(parts) - 1))
    return "".join(f"{part}.{'base_layer.' * wraps}" for part, wraps in zip(parts, inside, strict=False)) + parts[-1]


def _complete_attention(layer: Layer, updates: dict[str, Update]) -> None:
    """peft adapts both projections, at one rank and scale. What is missing is filled with zeros."""
    attention: Any = layer.module
    weights = {layer.path: attention.in_proj_weight, join(layer.path, "out_proj"): attention.out_proj.weight}
    present = [updates[path] for path in weights if path in updates]
    rank, scale = max(each.rank for each in present), present[0].scale or 1.0
    for path, weight in weights.items():
        a = torch.zeros(rank, weight.shape[1], dtype=present[0].a.dtype, device="cpu")
        b = a.new_zeros(weight.shape[0], rank)
        if (own := updates.get(path)) is not None:
            a[: own.rank], b[:, : own.rank] = own.a.values(), own.b.values() * (own.scale / scale)
        updates[path] = Update(in_memory(a), in_memory(b), scale)


def _strengths(updates: Mapping[str, Update]) -> dict[str, Any]:
    config: dict[str, Any] = {"peft_type": "LORA", "peft_version": VERSION, "inference_mode": True}
    alphas = {path: float(f"{update.scale * update.rank:.15g}") for path, update in updates.items()}
    for field, patterns, values in (
        ("r", "rank_pattern", {path: update.rank for path, update in updates.items()}),
        ("lora_alpha", "alpha_pattern", {path: int(x) if x.is_integer() else x for path, x in alphas.items()}),
    ):
        config[field] = Counter(values.values()).most_common(1)[0][0]
        config[patterns] = {f"^{re.escape(path)}": value for path, value in values.items() if value != config[field]}
    return config


def _exactly(paths: Collection[str]) -> str:
    return "|".join(map(re.escape, paths))


def _about_model(
    tree: Tree, targets: Collection[str], whole: Collection[str], trained: Collection[str]
) -> dict[str, Any]:
    # peft takes a name in a list for every layer whose path ends in it.
    endings = {path[dot.end() :] for path in tree.layers for dot in re.finditer(r"\.", path)}
    saved: list[str] = []
    for path, layer in tree.layers.items():
        own = [slot for slot in layer.tensors if is_saved(slot)]
        is_alone = not layer.children and path not in endings and not any(is_within(path, each) for each in targets)
        is_whole = all(slot.name in whole and len(tree.aliases[id(slot.tensor)]) == 1 for slot in own)
        is_called = not isinstance(layer.module, nn.ParameterList | nn.ParameterDict) and not _attention_of(layer)
        if is_alone and is_whole and is_called and any(slot.name in trained for slot in own):
            saved.append(path)
    biases = {name for name, slot in tree.tensors.items() if slot.is_parameter and slot.key == "bias"}
    own_biases = {name for name in biases if name.removesuffix(".bias") in targets}
    kind = type(tree.root.module)
    is_causal = kind.__name__.endswith(("ForCausalLM", "LMHeadModel"))
    return {
        "target_modules": list(targets) if endings.isdisjoint(targets) else _exactly(targets),
        "modules_to_save": saved or None,
        "bias": next(
            (how for how, of in (("all", biases), ("lora_only", own_biases)) if of and of <= {*trained}), "none"
        ),
        "fan_in_fan_out": any(kinds.is_transposed_linear(tree.layers[path].module) for path in targets),
        "task_type": "CAUSAL_LM" if is_causal else None,
        "auto_mapping": None if is_causal else {"base_model_class": kind.__name__, "parent_library": kind.__module__},
    }
