"""Finds the widths and head counts that make a config describe a model that has been cut.

It compares the model with the one that its config builds now, so it does not matter how many cuts lie between them.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from workbench.integrations.configs import generation
from workbench.integrations.configs.building import Architecture, reloaded_config
from workbench.integrations.configs.fields import config_of, fields, is_transformers, nested
from workbench.integrations.configs.search import ConfigUpdate, adopt, search
from workbench.integrations.configs.verdicts import Verdict, judge, rejected, unbuildable
from workbench.model.running.context import ModelContext
from workbench.model.structure.size_attributes import Sizes, counts_heads, is_size, looks_like_width, own_sizes
from workbench.model.structure.tree import Layer, join

Shapes = Mapping[str, tuple[int, ...]]
_HEAD_SIZE = re.compile(r"(?<!all_)head_?([qkv]+_)?(dim|size)|dim_head|d_kv")
_FILLED_IN_LATER = re.compile(r"inner|intermediate|ffn|head_dim|key_value_heads")
_OTHER_WIDTHS = re.compile(r"^d_|ffn?($|_)|rank$")
_RATIOS = re.compile(r"(mlp|ffn?|expand|expansion)_?(ratio|factor|mult\w*)$|^expand$")


class Pair(NamedTuple):
    """One axis of a tensor, or one integer attribute."""

    name: str
    axis: int | None
    built: int
    ours: int
    in_attention: bool


def plan_widths(
    layer: Layer, kept: Mapping[str, Mapping[int, Any]], sizes: Mapping[str, Sizes], context: ModelContext
) -> tuple[ConfigUpdate, Verdict]:
    """For a configured layer that has just been cut to the `kept` indices, with these new attributes.

    The widths in its config change only if it then describes the model.
    """
    update, verdict = _plan(layer, sizes, context)
    if values := generation.after_cut(layer, kept):
        update.values.setdefault(layer.path, {}).update(values)
    return update, verdict


def _plan(layer: Layer, sizes: Mapping[str, Sizes], context: ModelContext) -> tuple[ConfigUpdate, Verdict]:
    ours = Architecture(layer.module)
    own = {path: sizes.get(join(layer.path, each.path).rstrip("."), {}) for path, each in ours.layers.items()}
    _, _, present, error = search(layer, {}, lambda _: 0)
    if present is None:
        assert error is not None
        return ConfigUpdate(), unbuildable(layer, error)
    if other := sorted(ours.shapes.keys() ^ present.shapes.keys()):
        return ConfigUpdate(), Verdict(layer.path, f"it and the model do not both have {other[0]!r}")
    pairs = list(_pairs(ours, present, own))
    if uneven := _uneven(pairs):
        return ConfigUpdate(), Verdict(layer.path, uneven)

    def wrong(built: Architecture) -> list[Pair]:
        return [pair for pair in _pairs(ours, built, own) if pair.built != pair.ours]

    choices, likely = _candidates(layer.module, pairs)
    found = search(layer, choices, lambda built: _distance(_pairs(ours, built, own)), likely)
    if found.distance > 0:
        if found.error:
            return ConfigUpdate(), rejected(layer, found.error)
        cut = wrong(present)  # the nearest config may instead be wrong about a tensor that was left alone
        names = {pair.name for pair in wrong(found.built or present)}
        first = next((pair for pair in cut if pair.name in names), cut[0] if cut else wrong(found.built or present)[0])
        obstacle = f"none of its fields makes {first.name!r} {first.ours} wide while the rest still fits"
        return ConfigUpdate(), Verdict(layer.path, obstacle)
    verdict = judge(layer, found.values, context, layers_fit=True)
    return adopt(layer, found, lambda *_: True) if verdict.fits else ConfigUpdate(), verdict


def values_for_shapes(layer: Layer, present: Architecture, shapes: Shapes) -> dict[str, Any] | None:
    """The fields with which the config, which builds `present` now, builds these shapes and keeps each head's size."""
    pairs = list(_pairs(present, present, {}, shapes))
    choices, likely = _candidates(layer.module, pairs)
    found = search(layer, choices, lambda built: _distance(_pairs(present, built, {}, shapes)), likely)
    if found.distance > 0 or found.built is None or found.built.shapes.keys() != present.shapes.keys():
        return None
    try:
        reloaded_config(layer.module, found.values)
    except Exception:  # loading validates more than building does
        return None
    return found.values


def _distance(pairs: Iterable[Pair]) -> float:
    """Ratios tell the search that a field has come nearer, where a count of mismatches would not."""
    return sum(0.1 + abs(math.log(max(p.built, 1) / max(p.ours, 1))) for p in pairs if p.built != p.ours)


def _pairs(
    ours: Architecture, built: Architecture, sizes: Mapping[str, Sizes], shapes: Shapes | None = None
) -> Iterator[Pair]:
    """`shapes` stand in for those of our tensors."""
    attention = {path for path, layer in ours.layers.items() if any("head" in name for name in own_sizes(layer.module))}
    for name, slot in built.tensors.items():
        if name in ours.tensors:
            inside = slot.path.rpartition(".")[0] in attention
            shape = (shapes or {}).get(name, ours.tensors[name].tensor.shape)
            for axis, both in enumerate(zip(slot.tensor.shape, shape, strict=False)):
                yield Pair(name, axis, *both, inside)
    for path in filter(ours.layers.__contains__, built.layers):
        theirs = built.layers[path].module
        head_sizes = {
            name: size for name, size in own_sizes(ours.layers[path].module).items() if _HEAD_SIZE.search(name)
        }
        for name, size in (head_sizes | sizes.get(path, {})).items():
            holder, _, inner = name.rpartition(".")
            other = getattr(getattr(theirs, holder, None) if holder else theirs, inner, None)
            # The sizes of PyTorch's own layers only repeat the shapes of their tensors.
            if type(other) is int and type(size) is int and not theirs._parameters:
                yield Pair(join(path, name), None, other, size, path in attention)


def _uneven(pairs: list[Pair]) -> str:
    """A field holds one width for all the blocks of a list, so blocks that differ end the search before it starts."""
    seen: dict[tuple[str, int | None, int], Pair] = {}
    for pair in pairs:
        pattern = re.sub(r"\.\d+\.", ".*.", pair.name, count=1)
        first = seen.setdefault((pattern, pair.axis, pair.built), pair)
        if first.ours != pair.ours:
            return (
                f"it has one width for every block, but {first.name!r} is {first.ours} wide "
                f"and {pair.name!r} is {pair.ours}"
            )
    return ""


def _candidates(model: nn.Module, pairs: list[Pair]) -> tuple[dict[str, list[Any]], list[str]]:
    """For each field that may hold a size: its value and then what it could become, and those likely to change."""
    outcomes: dict[int, Counter[int]] = defaultdict(Counter)
    for pair in pairs:
        outcomes[pair.built][pair.ours] += 1
    changed = Counter((pair.built, pair.ours) for pair in pairs if pair.built != pair.ours)
    of_heads = Counter((pair.built, pair.ours) for pair in pairs if pair.built != pair.ours and pair.in_attention)
    head_sizes = list({pair.ours: None for pair in pairs if pair.axis is None and _HEAD_SIZE.search(pair.name)})

    def likeliest(size: int) -> int:
        return outcomes[size].most_common(1)[0][0] if size in outcomes else size

    def scaled(size: int, changes: Counter[tuple[int, int]]) -> list[int]:
        ranked = sorted(changes, key=lambda change: (change[0] != size, -changes[change]))
        return [size * new // old for old, new in ranked if size > 1 and old % size == 0 and size * new % old == 0]

    choices, likely_fields = {}, []
    for name, value in (*fields(config_of(model)).items(), *_optional_fields(model)):
        last = name.rpartition(".")[2]
        others: list[Any] = []
        likely = False
        if value is None and _HEAD_SIZE.search(last):
            others, likely = head_sizes, bool(of_heads)
        elif value is None and _FILLED_IN_LATER.search(last):
            others, likely = [new for _, new in sorted(changed, reverse=True)], False
        elif type(value) is int and counts_heads(last):
            others, likely = scaled(value, of_heads or changed), bool(of_heads)
        elif isinstance(value, int | float) and _RATIOS.search(last):
            others = [ratio for (old, new), _ in changed.most_common() if (ratio := _scaled_ratio(value, old, new))]
        elif is_size(value) and (looks_like_width(last) or _OTHER_WIDTHS.search(last) or _HEAD_SIZE.search(last)):
            if isinstance(value, int):
                others = [new for new, _ in outcomes.get(value, Counter()).most_common()]
                likely = likeliest(value) != value and not _HEAD_SIZE.search(last)
            elif isinstance(value, list | tuple):
                others, likely = [type(value)(map(likeliest, value))], True
        if others := [other for position, other in enumerate(others) if other not in (value, *others[:position])]:
            choices[name] = [value, *others[:3]]
            likely_fields += [name] if likely else []
    return choices, likely_fields


def _scaled_ratio(ratio: float, old: int, new: int) -> float | None:
    """A config checks the types of its fields, so a whole number has to stay one."""
    if isinstance(ratio, float):
        return ratio * new / old
    return None if ratio * new % old else ratio * new // old


def _optional_fields(model: nn.Module) -> Iterator[tuple[str, None]]:
    """Fields that a config lacks but that the code would use, as in `getattr(config, "head_dim", default)`."""
    owners = {type(each): prefix for prefix, each in nested(config_of(model)) if is_transformers(each)}
    found: dict[str, None] = {}
    for module in model.modules():
        config, code = config_of(module), getattr(type(module).__init__, "__code__", None)
        for name in own_sizes(module) if type(config) in owners else ():
            if name in getattr(code, "co_consts", ()) and name not in vars(config) and not hasattr(config, name):
                found[owners[type(config)] + name] = None
    yield from found.items()
