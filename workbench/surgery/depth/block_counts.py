"""What remembers the number of blocks, or holds one entry for each: attributes, and the fields of configs."""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from workbench.integrations import configs
from workbench.integrations.configs import ConfigUpdate
from workbench.model.structure.size_attributes import is_settings, is_size
from workbench.model.structure.tree import Layer, Tree, is_within
from workbench.surgery.depth.containers import Thinning

_ABOUT_DEPTH = re.compile(r"layer|block|depth|first_k|_idxs$|_indices$|_indexes$", re.I)
_COUNTS_BLOCKS = re.compile(r"(layers?|blocks?|depth)$", re.I)
_PLAIN = (int, float, str, type(None))


def shortened(values: list[Any] | tuple[Any, ...], thinning: Thinning) -> list[Any]:
    return [value for position, value in enumerate(values) if position not in thinning.gone]


def counts(holder: object, thinning: Thinning) -> dict[str, int]:
    """Attributes such as `num_layers`."""
    return {
        name: value - len(thinning.gone)
        for name, value in vars(holder).items()
        if type(value) is int and value == thinning.length and _COUNTS_BLOCKS.search(name) and name[0] != "_"
    }


def lists_by_block(holder: object, thinning: Thinning, *, named: bool) -> list[str]:
    """Attributes with as many entries as there were blocks: those named after blocks, or the others."""
    return [
        name
        for name, value in vars(holder).items()
        if type(value) in (list, tuple) and len(value) == thinning.length and name[0] != "_"
        if bool(_ABOUT_DEPTH.search(name)) == named
    ]


def plain_config(thinning: Thinning) -> dict[str, dict[str, Any]]:
    """For a model whose `config` is any plain object."""
    owner = thinning.owner
    config = vars(owner.module).get("config")
    if not is_settings(config):
        return {}
    lists = {name: shortened(getattr(config, name), thinning) for name in lists_by_block(config, thinning, named=True)}
    return {owner.path: values} if (values := counts(config, thinning) | lists) else {}


def describe_depth(layer: Layer, thinnings: list[Thinning]) -> ConfigUpdate:
    """The config that comes nearest to a layer that has just lost blocks. The model's code reads it, so it always
    changes, even if it cannot describe the whole model."""
    choices: dict[str, list[Any]] = {}
    start, favoured = {}, []
    for name, value in configs.config_fields(layer.module.config):
        last = name.rpartition(".")[2]
        if fates := [fate for fate in _fates(last, value, thinnings) if fate != value]:
            choices[name] = [value, *fates]
            by_block = isinstance(value, list | tuple) and any(len(value) == each.length for each in thinnings)
            favoured += [name] if by_block and "layer" in last else []
            counted = any(value == each.length for each in thinnings) and _COUNTS_BLOCKS.search(last)
            start[name] = int(bool(counted) or name in favoured)
    values, obstacle = configs.search(layer, choices, start, lambda twin: _mismatch(layer, twin), favoured)
    update = ConfigUpdate({layer.path: values} if values else {}, obstacle=obstacle)
    try:
        twin = configs.rebuild(layer.module, values)
    except Exception:  # the search has put the cause in `obstacle`
        return update
    names = {name.rpartition(".")[2] for name in choices}
    for path, fields in configs.adopt(layer, twin, {}).values.items():  # some parts hold a copy of the config
        if about_depth := {name: value for name, value in fields.items() if name.rpartition(".")[2] in names}:
            update.values[path] = about_depth
    return update


def _fates(name: str, value: Any, thinnings: list[Thinning]) -> list[Any]:
    fates: list[Any] = []
    for thinning in thinnings:
        if isinstance(value, list | tuple) and len(value) == thinning.length:
            fates.append(type(value)(shortened(value, thinning)))
        if not _ABOUT_DEPTH.search(name) or not is_size(value):
            continue
        if isinstance(value, int):  # a count, or a boundary such as "the first two are dense"
            fates += [thinning.new_position(value)] if value <= thinning.length else []
        else:  # the depth of each stage, or the positions of special blocks
            fates.append(type(value)(_stage_depths(value, thinnings)))
            fates.append(type(value)(thinning.new_position(item) for item in value if item not in thinning.gone))
    return [fate for position, fate in enumerate(fates) if fate not in fates[:position]]


def _stage_depths(depths: list[int] | tuple[int, ...], thinnings: list[Thinning]) -> list[int]:
    found = list(depths)
    for thinning in thinnings:
        for part in thinning.container.path.split("."):
            if part.isdigit() and int(part) < len(found) and found[int(part)] == thinning.length:
                found[int(part)] -= len(thinning.gone)
    return found


def _mismatch(layer: Layer, twin: nn.Module) -> tuple[float, str]:
    """Tensors that differ, and blocks whose settings do. Rates that vary smoothly with depth are let pass."""
    ours, built = Tree(layer.module), Tree(twin)
    shapes, others = ({name: slot.tensor.shape for name, slot in tree.tensors.items()} for tree in (ours, built))
    wrong = [name for name in {**shapes, **others} if shapes.get(name) != others.get(name)]
    for path, theirs in built.layers.items():
        in_a_block = path in ours.layers and any(part.isdigit() for part in path.split("."))
        if in_a_block and _settings(ours.layers[path].module) != _settings(theirs.module):
            wrong.append(path)
    return len(wrong), f"none of its fields builds {wrong[0]!r} as it is now" if wrong else ""


def _settings(module: nn.Module) -> Mapping[str, Any]:
    return {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, _PLAIN) and not isinstance(value, float | bool) and name[0] != "_"
    }


def inside(layer: Layer, thinnings: list[Thinning]) -> list[Thinning]:
    return [thinning for thinning in thinnings if is_within(thinning.container.path, layer.path)]
