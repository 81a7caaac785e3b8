"""Reading and writing configs: transformers' objects, diffusers' frozen dicts, and plain objects.

A field has a dotted name, such as "text_config.vocab_size" or "generation_config.alignment_heads".
"""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from workbench.integrations.configs.backbones import OUT_INDICES, stage_fields
from workbench.model.journal import Journal
from workbench.model.structure.reading_code import names_in_code
from workbench.model.structure.size_attributes import is_settings
from workbench.model.structure.tree import Layer, Tree

ConfigValues = dict[str, dict[str, Any]]  # by the path of a module that holds a config, and then by field
GENERATION = "generation_config"
PER_LAYER = "per_layer_config"  # transformers' overrides by layer index. Here it is a list with an entry per layer.

_DIFFUSERS = "_internal_dict"
_OVERRIDES = "_heterogeneity_spec"
_IMPLEMENTATIONS = ("_attn_implementation_internal", "_experts_implementation_internal")
_MAX_NESTING = 4


def is_diffusers(module: nn.Module) -> bool:
    return _DIFFUSERS in vars(module) and hasattr(type(module), "register_to_config")


def is_transformers(config: object) -> bool:
    return is_settings(config) and hasattr(type(config), "from_dict") and hasattr(type(config), "to_diff_dict")


def config_of(module: nn.Module) -> Any:
    """The config that the module itself holds, of any kind, or None."""
    config = vars(module).get(_DIFFUSERS if is_diffusers(module) else "config")
    return config if is_settings(config) else None


def _is_configured(module: nn.Module) -> bool:
    return hasattr(type(module), "from_pretrained") and (is_diffusers(module) or is_transformers(config_of(module)))


def configured(tree: Tree) -> list[Layer]:
    """The outermost layers that their library saves and rebuilds through a config."""
    found, pending = [], [tree.root]
    while pending:
        layer = pending.pop()
        if _is_configured(layer.module):
            found.append(layer)
        else:
            pending += reversed(layer.children)
    return found


def owners(layers: Iterable[Layer]) -> list[Layer]:
    """Those of the configured layers that hold any of these."""
    chains = ([each for each in (layer, *layer.ancestors()) if _is_configured(each.module)] for layer in layers)
    return list({chain[-1]: None for chain in chains if chain})


def nested(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The config and its sub-configs, each with the prefix of its fields."""
    yield prefix, config
    for name, value in vars(config).items():
        if is_transformers(value) and prefix.count(".") < _MAX_NESTING:
            yield from nested(value, f"{prefix}{name}.")


def fields(config: Any) -> dict[str, Any]:
    """Every public field. One that differs by layer is only in `per_layer_config`."""
    found = {}
    for prefix, each in nested(config):
        overrides = vars(each).get(_OVERRIDES)
        by_layer = overrides.per_layer_attributes if overrides else ()
        for name, value in vars(each).items():  # diffusers' dict repeats its items as attributes
            if name[0] != "_" and name not in by_layer and not is_transformers(value):
                found[prefix + name] = value
        if overrides:
            layers = range(each.num_hidden_layers)
            found[prefix + PER_LAYER] = [overrides.per_layer_overrides.get(index, {}) for index in layers]
    return found


def holder_of(module: nn.Module, name: str) -> tuple[Any, str]:
    """The object that has this field, or None, and the field's name there."""
    *route, last = name.split(".")
    holder = module if route[:1] == [GENERATION] else config_of(module)
    for part in route:
        holder = vars(holder).get(part) if holder is not None else None
        holder = holder if is_settings(holder) else None
    return holder, last


def set_values(values_by_path: Mapping[str, Mapping[str, Any]], tree: Tree, journal: Journal) -> None:
    for path, values in values_by_path.items():
        set_fields(tree.layer(path).module, values, journal)


def set_fields(module: nn.Module, values: Mapping[str, Any], journal: Journal) -> None:
    """Change the config itself, which other modules may share. One that is frozen is replaced."""
    if not values:
        return
    config = config_of(module)
    if is_diffusers(module):
        journal.set_attribute(module, _DIFFUSERS, with_values(config, values))
    elif getattr(getattr(config, "__dataclass_params__", None), "frozen", False):
        changed = copy.copy(config)
        vars(changed).update({name: _like(getattr(config, name, None), value) for name, value in values.items()})
        journal.set_attribute(module, "config", changed)
    else:
        _assign(values, functools.partial(holder_of, module), journal.set_attribute)
        if any(name.endswith(OUT_INDICES) for name in values):
            _follow_stages(module, journal)


def _follow_stages(model: nn.Module, journal: Journal) -> None:
    """A backbone keeps the names of its stages, and the width of each, beside its config."""
    for module in model.modules():
        own, names = vars(module), getattr(config_of(module), "stage_names", None)
        if names and own.get("stage_names", names) != names:
            journal.set_attribute(module, "stage_names", names)
            if isinstance(widths := own.get("num_features"), list):
                journal.set_attribute(module, "num_features", widths[:1] * len(names))


def with_values(config: Any, values: Mapping[str, Any]) -> Any:
    """A changed copy."""
    if isinstance(config, Mapping):
        changed = {**config, **{name: _like(config.get(name), value) for name, value in values.items()}}
        if defaults := config.get("_use_default_values"):  # from_config passes over the fields listed there
            changed["_use_default_values"] = [name for name in defaults if name not in values]
        return type(config)(changed)  # type: ignore[call-arg]
    config = copy.deepcopy(config)

    def find(name: str) -> tuple[Any, str]:
        *route, last = name.split(".")
        return functools.reduce(getattr, route, config), last

    _assign(values, find, setattr)
    return config


def _like(present: Any, value: Any) -> Any:
    return tuple(value) if isinstance(present, tuple) else value


def _assign(
    values: Mapping[str, Any], find: Callable[[str], tuple[Any, str]], put: Callable[[Any, str, Any], None]
) -> None:
    for name in sorted(values, key=lambda name: name.endswith((PER_LAYER, OUT_INDICES))):  # these need the new depth
        (holder, last), value = find(name), values[name]
        if last == PER_LAYER:
            scratch = copy.copy(holder)
            scratch.per_layer_config = dict(enumerate(value))
            put(holder, _OVERRIDES, vars(scratch)[_OVERRIDES])
        elif last == OUT_INDICES and f"_{OUT_INDICES}" in vars(holder):
            for key, items in stage_fields(holder.num_hidden_layers, value).items():
                put(holder, key if key == "stage_names" else f"_{key}", items)
        elif last == "num_labels" and is_transformers(holder):  # a property, through which undo would lose the names
            if (holder.num_labels == 1) != (value == 1):  # the first loss fixes regression or classification
                put(holder, "problem_type", None)
            put(holder, "id2label", labels := default_labels(value))
            put(holder, "label2id", {label: index for index, label in labels.items()})
        elif (present := getattr(holder, last, None)) != _like(present, value):
            put(holder, last, _like(present, value))


def default_labels(count: int) -> dict[int, str]:
    return {index: f"LABEL_{index}" for index in range(count)}


def copy_implementations(source: Any, target: Any) -> None:
    """The choice of attention kernel is not saved, and decides what kind of mask each block is given."""
    vars(target).update({name: vars(source)[name] for name in _IMPLEMENTATIONS if name in vars(source)})


def has_eager_attention(config: Any) -> bool:
    return bool(vars(config).get(_IMPLEMENTATIONS[0]) == "eager")


def shared_configs(module: nn.Module) -> dict[int, Any]:
    """A memo for `deepcopy`, so that the copy shares the module's configs as its siblings do."""
    return {id(vars(each)["config"]): vars(each)["config"] for each in module.modules() if "config" in vars(each)}


def config_for(new: nn.Module, place: Layer) -> dict[int, Any]:
    """A memo for `deepcopy`, with what should stand for each config that a block from another model holds.

    That is this model's config of the same class, unless the two differ in a field that the block reads as it runs.
    """
    near = (config_of(each.module) for each in (*place.walk(), *place.ancestors()))
    hosts = [each for config in near if is_transformers(config) for _, each in nested(config)]
    memo = shared_configs(new)
    for key, config in memo.items():
        host = next((each for each in hosts if type(each) is type(config)), None)
        if host is None or any(config is each for each in hosts):
            continue
        read = {name for each in new.modules() if config_of(each) is config for name in names_in_code(each)}
        read |= {config.attribute_map[name] for name in read & config.attribute_map.keys()}
        ours, theirs = fields(host), fields(config)
        # A per-layer list is read at the block's new index, so it has to be this model's.
        own = {n: theirs[n] for n in read & theirs.keys() if theirs[n] != ours.get(n) and type(theirs[n]) is not list}
        if own:
            memo[key] = copy.copy(config)
            copy_implementations(host, memo[key])
        else:
            memo[key] = host
    return memo
