"""Following a change to a list of blocks: counts, per-layer lists, and tensors with a part for each block."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from workbench.integrations.configs import backbones, generation
from workbench.integrations.configs.building import Architecture
from workbench.integrations.configs.fields import config_of, fields, nested, owners, set_fields
from workbench.integrations.configs.search import ConfigUpdate, adopt, search
from workbench.model.journal import Journal
from workbench.model.structure.reordering import ABOUT_DEPTH, COUNTS_BLOCKS, LAYER_INDEX, LISTS, Reordering
from workbench.model.structure.size_attributes import is_size
from workbench.model.structure.tree import Layer, Tree, is_within, join


def plan_depth(reorderings: Sequence[Reordering], tree: Tree) -> ConfigUpdate:
    """For a model whose lists have just changed. Its code reads the config, so that gets the nearest values even if
    none describe the whole model."""
    whole = ConfigUpdate()
    places = {each: _place_now(each.container, tree) for each in reorderings}
    for layer in owners(places.values()):
        update = _plan(layer, {each: place for each, place in places.items() if is_within(place.path, layer.path)})
        whole.values |= update.values
        whole.sizes |= update.sizes
        whole.slices |= update.slices
    for each, place in places.items():
        if values := plain_config_values(each):
            whole.values.setdefault(Reordering(place, []).owner.path, {}).update(values)
    return whole


def _place_now(container: Layer, tree: Tree) -> Layer:
    """The list may have moved with a block that holds it, or have been replaced."""
    return tree.layers[tree.places.get(id(container.module), [container.path])[0]]


def plain_config_values(reordering: Reordering) -> dict[str, Any]:
    """For a config that no library builds the model from, where names are all there is to go by."""
    config = config_of(reordering.owner.module)
    if config is None or owners([reordering.owner]):
        return {}
    return reordering.counts(config) | reordering.lists(config)


def _plan(layer: Layer, places: dict[Reordering, Layer]) -> ConfigUpdate:
    ours, config = Architecture(layer.module), config_of(layer.module)
    # An encoder and a decoder may be equally deep. Only the configs held around a list are likely to be about it.
    held = {type(config_of(each.module)) for place in places.values() for each in (*place.walk(), *place.ancestors())}
    near = {prefix for prefix, each in nested(config) if type(each) in held}
    choices, likely, favored = {}, [], []
    for name, value in fields(config).items():
        last = name.rpartition(".")[2]
        if candidates := _candidates(last, value, list(places)):
            choices[name] = [value, *candidates]
            if name.removesuffix(last) in near:
                per_layer = "layer" in last and any(each.has_entry_per_block(value) for each in places)
                counts = COUNTS_BLOCKS.search(last) and any(value == each.length for each in places)
                favored += [name] if per_layer else []
                likely += [name] if per_layer or counts else []
    found = search(layer, choices, lambda built: _distance(ours, built), likely, favored)
    paths = {id(each.module): path for path, each in ours.layers.items()}
    lists = {paths[id(place.module)]: each for each, place in places.items() if id(place.module) in paths}
    built = found.built
    if built is None or any(_length(built, path) != len(each.sources) for path, each in lists.items()):
        update = adopt(layer, found, lambda *_: False)
    else:
        slices = _slices(layer, ours, built, lists)
        sliced = {name.rpartition(".")[0] for name in slices}

        def follows_depth(path: str, name: str, *_: Any) -> bool:
            in_a_block = any(is_within(path, each) for each in lists)
            return path in sliced or bool((LAYER_INDEX if in_a_block else ABOUT_DEPTH).search(name))

        update = adopt(layer, found, follows_depth)
        update.slices = {join(layer.path, ours.tensors[name].name): each for name, each in slices.items()}
    for holder in (each for each in layer.walk() if each.path in update.values):
        for prefix, each in nested(config_of(holder.module)):
            depth = update.values[holder.path].get(f"{prefix}num_hidden_layers")
            if depth and (indices := backbones.moved_out_indices(each, depth, places)):
                update.values[holder.path][prefix + backbones.OUT_INDICES] = indices
    for path, reordering in lists.items():
        if values := generation.after_reordering(layer.module, path, reordering):
            update.values.setdefault(layer.path, {}).update(values)
    return update


def _length(built: Architecture, path: str) -> int:
    return len(built.layers[path].children) if path in built.layers else 0


def _distance(ours: Architecture, built: Architecture) -> int:
    """After a cut every shape may differ from the config's, so a missing block must weigh more than that."""
    return len(ours.differences(built)) + 4 * len(ours.shapes.keys() ^ built.shapes.keys())


def _candidates(name: str, value: Any, reorderings: list[Reordering]) -> list[Any]:
    found: list[Any] = []
    for each in reorderings:
        if each.has_entry_per_block(value):
            found.append(each.reordered(value))
        if not ABOUT_DEPTH.search(name) or not is_size(value):
            continue
        if not isinstance(value, int):  # the depth of each stage, or the positions of special blocks
            depths = value
            for other in reorderings:
                depths = other.stage_depths(depths)
            positions = [position for position, source in enumerate(each.sources) if source in value]
            found += [depths, type(value)(positions + [item for item in value if item < 0])]
        elif 0 < value <= each.length:  # a count of all the blocks, of the first few, or of the last few
            found += [each.count_before(value), len(each.sources) - each.count_before(each.length - value)]
    return [each for position, each in enumerate(found) if each not in (value, *found[:position])]


def _slices(
    layer: Layer, ours: Architecture, built: Architecture, lists: dict[str, Reordering]
) -> dict[str, dict[str, Any]]:
    """Tensors outside the lists that the config sizes by the number of blocks, as Gemma's per-layer embeddings."""
    found = {}
    for name in ours.resized(built):
        sizes = enumerate(zip(ours.tensors[name].tensor.shape, built.tensors[name].tensor.shape, strict=False))
        (axis, old, new), *others = [(axis, old, new) for axis, (old, new) in sizes if old != new] or [(0, 1, 0)]
        for each in lists.values() if not others and not any(is_within(name, path) for path in lists) else ():
            if old % each.length == 0 and old * len(each.sources) == new * each.length:
                found[name] = {"axis": axis, "length": each.length, "sources": each.sources}
    # The ratio could be a coincidence, left by a cut. Then the config did not fit that tensor before this edit either.
    before = search(layer, {}, lambda _: 0).built if found else None
    return {name: each for name, each in found.items() if before and before.shapes.get(name) == ours.shapes[name]}


def follow_block(places: Sequence[Layer], donors: Sequence[nn.Module], journal: Journal) -> dict[str, Any]:
    """Give per-layer lists, such as `layer_types`, the entries that build the layers now at these places.

    The entries to try are those that the lists already have, here or in the configs of `donors`.
    """
    given = [fields(each) for donor in donors for part in donor.modules() if (each := config_of(part)) is not None]
    changed: dict[str, Any] = {}
    for layer in owners(places) if given else ():
        ours = Architecture(layer.module)
        if (built := search(layer, {}, lambda _: 0).built) is None:
            continue
        wrong = [join(layer.path, name) for name in ours.differences(built)]
        blocks = [each for place in places for each in (place, *place.ancestors()) if each.path != layer.path]
        for block in dict.fromkeys(blocks):
            is_listed = block.parent and isinstance(block.parent.module, LISTS) and is_within(block.path, layer.path)
            if is_listed and any(is_within(name, block.path) for name in wrong):
                choices = _entries_to_try(fields(config_of(layer.module)), block, given)
                values = search(layer, choices, lambda built: _distance(ours, built)).values  # noqa: B023
                set_fields(layer.module, values, journal)
                changed |= values
    return changed


def _entries_to_try(own: dict[str, Any], block: Layer, given: list[dict[str, Any]]) -> dict[str, list[Any]]:
    assert block.parent is not None
    position, choices = block.parent.children.index(block), {}
    boundaries = {position, position + 1} - {len(block.parent.children)}
    for name, value in own.items():
        if Reordering(block.parent, []).has_entry_per_block(value):
            lists = [value, *(each.get(name.rpartition(".")[2]) for each in given)]
            entries = [value[position], *(item for each in lists if isinstance(each, list | tuple) for item in each)]
            distinct = {repr(entry): entry for entry in entries}.values()
            choices[name] = [type(value)([*value[:position], entry, *value[position + 1 :]]) for entry in distinct]
        elif type(value) is int and ABOUT_DEPTH.search(name) and value in boundaries:
            choices[name] = [value, 2 * position + 1 - value]  # as in "the first two are dense": move it past the block
    return choices
