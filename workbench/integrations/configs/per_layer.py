"""Widths that differ by block, in a config whose architecture reads them so: as a list, or as `per_layer_config`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

from torch import nn

from workbench.integrations.configs.building import Architecture, build, reloaded_config
from workbench.integrations.configs.fields import PER_LAYER, fields, is_transformers, nested
from workbench.integrations.configs.widths import Shapes
from workbench.model.structure.size_attributes import counts_heads, is_size, looks_like_width

_BLOCK = re.compile(r"(?<![^.])\d+(?=\.)")


def per_layer_values(model: nn.Module, shapes: Shapes) -> dict[str, Any]:
    """Fields that take some axes of the model all the way to these narrower shapes, and leave the others alone."""
    values: dict[str, Any] = {}
    present = Architecture(model).shapes
    for ratios in _ratios(present, shapes):
        for candidate in _candidates(reloaded_config(model, values), ratios):
            try:
                built = Architecture(build(model, reloaded_config(model, values | candidate))).shapes
            except Exception:  # the config rejects it, or the architecture reads one value for all blocks
                continue
            if built != present and built.keys() == present.keys() and _is_on_the_way(present, built, shapes):
                values, present = values | candidate, built
                break
    return values


def _is_on_the_way(present: Mapping[str, Any], built: Mapping[str, Any], shapes: Shapes) -> bool:
    return all(
        size in ends
        for name, shape in built.items()
        for size, *ends in zip(shape, present[name], shapes.get(name, present[name]), strict=True)
    )


def _ratios(present: Mapping[str, Any], shapes: Shapes) -> list[dict[int, Fraction]]:
    """For each axis that blocks have in common: by block, the share of it that is needed."""
    found: dict[tuple[str, int], dict[int, Fraction]] = defaultdict(dict)
    for name, shape in shapes.items():
        for axis, (size, built) in enumerate(zip(shape, present[name], strict=True)):
            if size != built and (block := _BLOCK.search(name)):
                found[_BLOCK.sub("*", name, 1), axis][int(block[0])] = Fraction(size, built)
    return list({tuple(each.items()): each for each in found.values()}.values())


def _candidates(config: Any, ratios: Mapping[int, Fraction]) -> Iterator[dict[str, Any]]:
    present = fields(config)
    for prefix, each in nested(config) if is_transformers(config) else ():
        depth = getattr(each, "num_hidden_layers", None)
        if type(depth) is not int or max(ratios) >= depth:
            continue
        scaled: dict[str, list[int]] = {}
        for name, value in vars(each).items():
            if prefix + name in present and is_size(value) and (counts_heads(name) or looks_like_width(name)):
                old = [value] * depth if isinstance(value, int) else value
                new = [size * ratios.get(index, Fraction(1)) for index, size in enumerate(old)]
                if len(old) == depth and all(size.denominator == 1 for size in new):
                    scaled[name] = list(map(int, new))
        heads = [name for name in scaled if counts_heads(name)]  # a key/value head takes its query heads with it
        earlier = present.get(prefix + PER_LAYER, [{}] * depth)
        for names in [heads] * (len(heads) > 1) + [[name] for name in scaled]:
            yield {prefix + name: scaled[name] for name in names}
            if hasattr(type(each), PER_LAYER):
                entries = [own | {name: scaled[name][index] for name in names} for index, own in enumerate(earlier)]
                yield {prefix + PER_LAYER: entries}
