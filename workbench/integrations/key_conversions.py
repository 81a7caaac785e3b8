"""transformers' own conversion between the layout of its files and that of its modules.

Its files keep the names and shapes of the hub, such as one tensor for each expert, while its modules fuse and rename
them. Everything here is planned on meta tensors, and reads no values.
"""

import copy
import importlib.util
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from workbench.base.errors import describe_error
from workbench.model.structure.tree import Layer, Tree, class_names, join

StateDict = Mapping[str, Tensor]


class Conversion(NamedTuple):
    """Tensors that are joined, split or rearranged together."""

    inputs: list[str]
    outputs: StateDict  # on the meta device
    run: Callable[[list[Tensor]], StateDict]  # takes the values of `inputs`


@dataclass
class ConversionPlan:
    """Names that it does not mention stay as they are."""

    renames: dict[str, str] = field(default_factory=dict)
    conversions: list[Conversion] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # why a tensor could not be converted


def transformers_models(tree: Tree) -> list[Layer]:
    """The outermost ones."""
    found, pending = [], [tree.root]
    while pending:
        layer = pending.pop()
        if "transformers.modeling_utils.PreTrainedModel" in class_names(type(layer.module)):  # type: ignore[arg-type]
            found.append(layer)
        else:
            pending += reversed(layer.children)
    return found


def never_saved(tree: Tree) -> set[str]:
    """Tensors that `save_pretrained` leaves out since the model computes them, such as sinusoidal positions."""
    return {
        join(layer.path, name)
        for layer in transformers_models(tree)
        for name in getattr(layer.module, "_keys_to_ignore_on_save", None) or ()
    }


def _converting_models(tree: Tree) -> list[Layer]:
    layers = transformers_models(tree)
    # Before version 5, files had the layout of the modules.
    return layers if layers and importlib.util.find_spec("transformers.conversion_mapping") else []


def plan_to_modules(
    tree: Tree, saved: StateDict, shapes: Mapping[str, tuple[int, ...]], gguf_architecture: str | None = None
) -> ConversionPlan:
    """What `from_pretrained` would do with `saved`, for a model whose state dict has these `shapes`.

    A transformers model within a larger one also takes names that lack its path. They come out without it too.
    """
    plan, left = ConversionPlan(), dict(saved)
    for layer in _converting_models(tree):
        path = join(layer.path, "")
        own = {name.removeprefix(path): shape for name, shape in shapes.items() if name.startswith(path)}
        has_path = any(name.startswith(path) for name in saved)
        candidates = left if has_path else {name: tensor for name, tensor in left.items() if name not in shapes}
        # A training module may have saved every name under one more prefix, which stays on it here.
        starts = {f"{name.partition('.')[0]}." for name in candidates}
        for prefix in (path if has_path else "", *(starts if len(starts) == 1 else ())):
            if _plan_for(layer.module, candidates, prefix, own, plan, gguf_architecture):
                break
        taken = {*plan.renames, *(name for conversion in plan.conversions for name in conversion.inputs)}
        left = {name: tensor for name, tensor in left.items() if name not in taken}
    return plan


def _plan_for(
    model: Any,
    saved: StateDict,
    prefix: str,
    shapes: dict[str, tuple[int, ...]],
    plan: ConversionPlan,
    gguf: str | None,
) -> bool:
    """Add to the plan what converts the names under `prefix`. False if none of them is the model's."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    tensors = {name.removeprefix(prefix): tensor for name, tensor in saved.items() if name.startswith(prefix)}
    foreign = {key for key, tensor in tensors.items() if shapes.get(key) != tensor.shape}
    if not foreign:
        return bool(tensors)
    transforms = (gguf and _gguf_transforms(model, gguf)) or get_model_conversion_mapping(model)
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    renamings = [each for each in transforms if not isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    groups: dict[str, dict[str, str | None]] = defaultdict(dict)  # by target: each key, and the pattern that took it
    for key in sorted(tensors, key=dot_natural_key):  # the order of experts, and some renamings, depend on this
        target, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, shapes)
        if target not in shapes and key in shapes:
            target, pattern = key, None
        if target in shapes:
            groups[target][key] = pattern
    if not any(key in foreign and (key != target or group[key]) for target, group in groups.items() for key in group):
        return bool(groups)  # a state dict of the modules, which must not be converted a second time
    for target, group in groups.items():
        keys, patterns = list(group), list(group.values())
        if None in patterns:
            if len(keys) == 1 and keys[0] != target:
                plan.renames[prefix + keys[0]] = prefix + target
            continue
        run = partial(_convert, model, by_pattern[patterns[0]], prefix, target, group)
        inputs = [prefix + key for key in keys]
        try:
            plan.conversions.append(Conversion(inputs, run([tensors[key] for key in keys]), run))
        except Exception as error:
            plan.failures |= dict.fromkeys(inputs, f"transformers cannot convert it ({describe_error(error)})")
    return True


def _gguf_transforms(model: Any, architecture: str) -> list[Any]:
    """transformers has these for its newest GGUF architectures. `gguf_layouts` serves the others."""
    try:
        from transformers.integrations.gguf.utils import get_gguf_conversion_mapping

        return list(get_gguf_conversion_mapping(architecture, model.config))
    except (ImportError, ValueError, AttributeError):  # an older version, another architecture or another model
        return []


def _convert(
    model: Any, template: Any, prefix: str, target: str, patterns: Mapping[str, str | None], values: list[Tensor]
) -> StateDict:
    converter = copy.deepcopy(template)
    for (key, pattern), tensor in zip(patterns.items(), values, strict=True):
        converter.add_tensor(target, key, pattern, tensor)
    values.clear()  # the library frees each input as soon as it can
    made = converter.convert(target, model=model, config=model.config)
    return {prefix + name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}


def plan_to_files(tree: Tree, tensors: StateDict) -> ConversionPlan:
    """What `save_pretrained` would do with a model's `tensors`.

    Nothing, unless `from_pretrained` would bring every name and shape back: it also reads the modules' layout.
    """
    if tree.root not in _converting_models(tree):
        return ConversionPlan()
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    written = _revert(tree.root.module, list(tensors), list(tensors.values()))
    back, plan = plan_to_modules(tree, written, shapes), ConversionPlan()
    plan.renames = {new: old for old, new in back.renames.items()}
    returned = {back.renames.get(name, name): tensor for name, tensor in written.items()}
    for inputs, outputs, _ in back.conversions:
        run = partial(_revert, tree.root.module, list(outputs))
        plan.conversions.append(Conversion(list(outputs), {name: written[name] for name in inputs}, run))
        for name in inputs:
            del returned[name]
        returned |= outputs
    return plan if {name: tuple(tensor.shape) for name, tensor in returned.items()} == shapes else ConversionPlan()


def _revert(model: Any, names: list[str], values: list[Tensor]) -> StateDict:
    from transformers.core_model_loading import revert_weight_conversion

    reverted: StateDict = revert_weight_conversion(model, dict(zip(names, values, strict=True)))
    return reverted
