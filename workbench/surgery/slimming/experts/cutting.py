"""Taking experts out of a model or a stream. What is recorded is a `Cut`, and the listed experts that went."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import nn

from workbench.analysis.experts.choosing import ExpertRemoval
from workbench.analysis.experts.finding import Mixture
from workbench.analysis.experts.routing import Limits
from workbench.base.errors import WorkbenchError
from workbench.integrations import configs
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.structure.experts import counts_experts
from workbench.model.structure.layer_sizes import has_stock_forward, layer_sizes, shapes_after
from workbench.model.structure.reading_code import names_in_code
from workbench.model.structure.reordering import LISTS
from workbench.model.structure.size_attributes import Sizes, is_settings, own_sizes
from workbench.model.structure.tree import Layer, Tree, join
from workbench.surgery.cut import Cut, checked_sizes, damaged, set_sizes, stream_cut
from workbench.surgery.depth.containers import take_out
from workbench.surgery.edit import Data
from workbench.surgery.footprint import footprint
from workbench.surgery.streaming import Stream

SizesByPath = dict[str, Sizes]
_LISTS = (*LISTS, nn.ModuleDict)
_PER_GROUP = re.compile(r"per_?group|group_size")
_TELLING = re.compile(r"expert|top_?k|dim|size|head|group|idx")
_MOST_ATTEMPTS = 16


def size_attempts(removal: ExpertRemoval, limits: Mapping[Mixture, Limits]) -> Iterator[SizesByPath]:
    """Attributes to update: those named as counts of experts, and then also others that have such a value."""
    named: SizesByPath = {}
    others: dict[tuple[type, str], SizesByPath] = {}
    for mixture, gone in removal.items():
        old, new, groups = mixture.size, mixture.size - len(gone), limits[mixture].groups
        for layer in mixture.layers:
            for name, value in _held_sizes(layer).items():
                last = name.rpartition(".")[2]
                if value == old // groups and _PER_GROUP.search(last):
                    named.setdefault(layer.path, {})[name] = new // groups
                elif value == old and counts_experts(last) and (name == last or not configs.owners([layer])):
                    named.setdefault(layer.path, {})[name] = new
                elif value in (old, old // groups) and not has_stock_forward(layer.module):
                    others.setdefault((type(layer.module), name), {})[layer.path] = {name: value * new // old}
    picks = (pick for count in range(len(others) + 1) for pick in itertools.combinations(others.values(), count))
    for pick in itertools.islice(picks, _MOST_ATTEMPTS):
        yield merged(named, *pick)


def doubtful_size(attempts: list[SizesByPath]) -> str:
    """An attribute that may count the experts, though its name does not say what it is. Empty if there is none."""
    tried = (join(path, name) for each in attempts for path, own in each.items() for name in own)
    certain = {join(path, name) for path, own in attempts[0].items() for name in own}
    return next((name for name in tried if name not in certain and not _TELLING.search(name.rpartition(".")[2])), "")


def _held_sizes(layer: Layer) -> dict[str, int]:
    """Its own, and those that its code reads from an object such as a config."""
    found, read = own_sizes(layer.module), names_in_code(layer.module)
    for holder, settings in vars(layer.module).items():
        if holder in read and is_settings(settings):
            names = read.intersection({*vars(settings), *getattr(settings, "attribute_map", ())})
            found |= {f"{holder}.{name}": getattr(settings, name, None) for name in sorted(names)}
    return {name: value for name, value in found.items() if type(value) is int}


def merged(*parts: SizesByPath) -> SizesByPath:
    paths = dict.fromkeys(path for part in parts for path in part)
    return {path: {name: size for part in parts for name, size in part.get(path, {}).items()} for path in paths}


def counts_above(every: list[Mixture], removal: ExpertRemoval) -> tuple[SizesByPath, list[str]]:
    """The numbers of experts that outer layers keep, as for a load-balancing loss, and those that cannot be one."""
    below: dict[Layer, list[Mixture]] = {}
    for mixture in every:
        for layer in mixture.block.ancestors():
            below.setdefault(layer, []).append(mixture)
    sizes: SizesByPath = {}
    uneven = []
    for layer, mixtures in below.items():
        left = {each.size - len(removal.get(each, ())) for each in mixtures}
        for name, value in own_sizes(layer.module).items() if any(each in removal for each in mixtures) else ():
            if counts_experts(name) and any(value == each.size for each in mixtures):
                if len(left) == 1:
                    sizes.setdefault(layer.path, {})[name] = min(left)
                else:
                    uneven.append(f"{type(layer.module).__name__}.{name}")
    return sizes, uneven


def cut_experts(
    every: list[Mixture], removal: ExpertRemoval, sizes: SizesByPath, context: ModelContext, journal: Journal
) -> Data:
    """Make the cut, and bring the configs up to date. Returns what a recipe keeps."""
    tree, cut = context.tree(), Cut()
    for mixture, gone in removal.items():
        for name, axis in mixture.axes.items():
            cut.shapes[name] = tuple(tree.tensors[name].tensor.shape)
            cut.kept.setdefault(name, {})[axis] = np.setdiff1d(np.arange(mixture.size), gone).astype(np.intp)
    shape_of = shapes_after({name: tree.tensors[name].tensor for name in cut.kept}, cut.kept)
    layers = {tree.tensors[name].path: tree.tensors[name].module for name in cut.kept}
    derived = {path: layer_sizes(module, shape_of) for path, module in layers.items()}
    cut.sizes = merged(sizes, {path: own for path, own in derived.items() if own})
    members = [layer for mixture, gone in removal.items() for expert in gone for layer in mixture.members(expert)]
    touched = [tree.tensors[name] for name in cut.kept]
    touched += [slot for member in members for layer in member.walk() for slot in layer.tensors]
    result: Data = {"expects": footprint(tree, touched, with_config=True), **cut.to_data(tree)}
    result["lengths"] = {each.path: mixture.size for mixture in removal for each in mixture.lists}
    result["removed"] = [member.path for member in members]
    cut.apply(tree, journal)
    moves = _take_out(members, context, journal)
    result["renamed"] = {old: new for old, new in moves.items() if new is not None}

    tree, result["config"], result["config_sizes"] = context.tree(), {}, {}
    for owner in configs.owners(mixture.block for mixture in removal):
        inside = [each for each in every if owner in (each.block, *each.block.ancestors())]
        counts = [each.size - len(removal.get(each, ())) for each in inside]
        update = configs.plan_expert_count(tree.layers[owner.path], counts)
        configs.set_values(update.values, tree, journal)
        set_sizes(update.sizes, tree, journal)
        result["config"] |= update.values
        result["config_sizes"] |= update.sizes
        if not owner.path:
            result["aliases"] = configs.field_aliases(owner, update.values.get("", {}))
    return result


def _take_out(members: list[Layer], context: ModelContext, journal: Journal) -> dict[str, str | None]:
    if not members:
        return {}
    moves = take_out(members, Tree(context.model), journal, _LISTS)
    context.note_moves(moves, journal)
    return moves


def _listed(result: Mapping[str, Any]) -> tuple[list[str], dict[str, int], dict[str, str]]:
    removed, lengths, renamed = (result.get(key) for key in ("removed", "lengths", "renamed"))
    if not (isinstance(removed, list) and isinstance(lengths, dict) and isinstance(renamed, dict)):
        damaged("it needs 'removed', 'lengths' and 'renamed'")
    if not all(isinstance(path, str) for path in (*removed, *renamed.values())):
        damaged("'removed' and 'renamed' must hold paths")
    return removed, lengths, renamed


def repeat_expert_cut(result: Data, context: ModelContext, journal: Journal) -> None:
    (removed, lengths, _), tree = _listed(result), context.tree()
    members: list[Layer] = []
    for path, length in lengths.items():
        own, present = [name for name in removed if name.rpartition(".")[0] == path], len(tree.layer(path).children)
        if present == length:
            members += map(tree.layer, own)
        elif present + len(own) != length:  # a model built from the updated config has lost them already
            raise WorkbenchError(
                f"The recorded cut expects {length} experts in {path!r}, but this model has {present}. "
                "Build the architecture that the cut was made on."
            )
    Cut.from_data(result).apply(tree, journal)
    _take_out(members, context, journal)
    configs.replay(result, context.tree(), journal)
    set_sizes(checked_sizes(result.get("config_sizes", {})), context.tree(), journal)


def stream_expert_cut(result: Data, stream: Stream) -> None:
    removed, _, renamed = _listed(result)
    stream.expected(result)
    shapes = {name: shape for name, shape in result["expects"]["shapes"].items() if name in result["tensors"]}
    stream_cut({**result, "expects": {**result["expects"], "shapes": shapes}}, stream)
    stream.move(renamed | dict.fromkeys(removed))
