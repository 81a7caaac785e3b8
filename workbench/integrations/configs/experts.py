"""Following the number of experts."""

from collections.abc import Collection

from workbench.integrations.configs.building import Architecture
from workbench.integrations.configs.fields import config_of, fields, nested
from workbench.integrations.configs.search import ConfigUpdate, adopt, search
from workbench.model.structure.experts import counts_experts
from workbench.model.structure.size_attributes import is_size
from workbench.model.structure.tree import Layer


def plan_expert_count(layer: Layer, counts: Collection[int]) -> ConfigUpdate:
    """For a configured layer whose mixtures now have these numbers of experts, in order.

    Its config changes only if the model that it builds then has experts and routers of the same shapes.
    """
    ours, sizes, choices = Architecture(layer.module), list(dict.fromkeys(counts)), {}
    for name, value in fields(config_of(layer.module)).items():
        if counts_experts(name.rpartition(".")[2]) and is_size(value):
            others = sizes if isinstance(value, int) else [list(counts), *([size] * len(value) for size in sizes)]
            if isinstance(value, list | tuple) or value > min(sizes):
                choices[name] = [value, *(other for other in others if other != value)]
    choices = {name: options for name, options in choices.items() if len(options) > 1}

    def distance(built: Architecture) -> int:
        return sum(ours.shapes.get(name) != built.shapes.get(name) for name in {**ours.shapes, **built.shapes})

    found = search(layer, choices, distance, likely=choices)
    if found.distance > 0:
        return ConfigUpdate()
    return adopt(layer, found, lambda path, name, before, after: counts_experts(name))


def field_aliases(layer: Layer, names: Collection[str]) -> dict[str, str]:
    """Other names under which a config.json may hold these fields, each with its field."""
    return {
        prefix + alias: prefix + name
        for prefix, config in nested(config_of(layer.module))
        for alias, name in getattr(config, "attribute_map", {}).items()
        if prefix + name in names
    }
