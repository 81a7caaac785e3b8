"""Finding the field values that make a config build the edited model."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from workbench.integrations.configs.building import Architecture, build, changed_config
from workbench.integrations.configs.fields import ConfigValues, config_of, fields, nested
from workbench.model.structure.size_attributes import Sizes, own_sizes
from workbench.model.structure.tree import Layer, join

_MAX_BUILDS = 40


@dataclass
class ConfigUpdate:
    """What to set so that configs describe the model, as plain data for a recipe."""

    values: ConfigValues = field(default_factory=dict)
    sizes: dict[str, Sizes] = field(default_factory=dict)  # attributes that the constructors derive from the config
    slices: dict[str, dict[str, Any]] = field(default_factory=dict)  # tensors with an equal part for each block


class Found(NamedTuple):
    values: dict[str, Any]
    distance: float
    built: Architecture | None  # None if no config that was tried could be built
    error: Exception | None  # from building with the values that the search started from


def search(
    layer: Layer,
    choices: Mapping[str, list[Any]],
    distance_to: Callable[[Architecture], float],
    likely: Collection[str] = (),
    favored: Collection[str] = (),
) -> Found:
    """Coordinate descent on the distance between the edited model and the one that the config builds.

    Each field's first choice is its present value. The search starts from the second choice of the `likely` fields,
    and returns that if nothing can be built. The present value wins a tie, unless the field is `favored`.
    """
    tried: dict[tuple[int, ...], Found] = {}

    def attempt(picks: dict[str, int]) -> Found:
        key, values = tuple(picks.values()), {name: choices[name][pick] for name, pick in picks.items() if pick}
        if key not in tried and len(tried) < _MAX_BUILDS:
            try:
                built = Architecture(build(layer.module, changed_config(layer.module, values)))
            except Exception as error:  # the library rejects these values
                tried[key] = Found(values, math.inf, None, error)
            else:
                tried[key] = Found(values, distance_to(built), built, None)
        return tried.get(key, Found(values, math.inf, None, None))

    def descend(best: dict[str, int]) -> dict[str, int]:
        while True:
            before = attempt(best).distance
            for name, options in choices.items():
                for pick in range(len(options)):
                    preferred = pick > 0 and not best[name] if name in favored else pick == 0
                    if (distance := attempt(best).distance) > 0 or preferred:
                        other = attempt(best | {name: pick}).distance
                        if other < distance or (preferred and other == distance < math.inf):
                            best = best | {name: pick}
            if not 0 < attempt(best).distance < before:
                return best

    start = {name: int(name in likely) for name in choices}
    best = attempt(descend(start))
    if best.built is None:
        best = attempt(descend(dict.fromkeys(start, 0)))
    return attempt(start) if best.built is None else best._replace(error=attempt(start).error)


def adopt(layer: Layer, found: Found, wanted: Callable[[str, str, Any, Any], bool]) -> ConfigUpdate:
    """The values found, with what the built model has otherwise in its sizes and in the configs that its parts hold.

    `wanted(path, name, ours, theirs)` picks among those differences.
    """
    update = ConfigUpdate({layer.path: dict(found.values)} if found.values else {})
    ours, seen = Architecture(layer.module), {id(config) for _, config in nested(config_of(layer.module))}
    for path, theirs in found.built.layers.items() if found.built else ():
        if path not in ours.layers:
            continue
        module, full_path = ours.layers[path].module, join(layer.path, ours.layers[path].path).rstrip(".")
        config, other = config_of(module), config_of(theirs.module)
        pairs = [(update.sizes, own_sizes(module), own_sizes(theirs.module))]
        if config is not None and type(config) is type(other) and id(config) not in seen:
            seen.update(id(each) for _, each in nested(config))
            pairs.append((update.values, fields(config), fields(other)))
        for target, own, built in pairs:
            for name, value in built.items():
                differs = type(value) in (int, list, tuple) and name[0] != "_" and own.get(name, value) != value
                if differs and wanted(path, name.rpartition(".")[2], own[name], value):
                    target.setdefault(full_path, {})[name] = value
    return update
