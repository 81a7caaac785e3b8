"""A replacement that comes from another model, or another position, takes on the index and the config of its place."""

from collections import defaultdict

from torch import nn

from workbench.base.errors import WorkbenchError
from workbench.integrations import configs
from workbench.model.journal import Journal
from workbench.model.structure.reordering import LAYER_INDEX, LISTS, Reordering, index_offsets, layer_indices
from workbench.model.structure.size_attributes import Sizes
from workbench.model.structure.tree import Layer, Tree
from workbench.surgery import parts
from workbench.surgery.depth.following import follow_depth
from workbench.surgery.edit import Data
from workbench.tensors.chunks import shape_of

_MAX_SIZES = 4  # each takes a search, and no one field explains more


def fitted_to(place: Layer, new: nn.Module, journal: Journal) -> nn.Module:
    """`new` itself if it fits. Otherwise a copy on the same tensors, so that the model it came from still works."""
    own = {id(layer.module): layer.module for layer in place.walk()}
    memo = configs.config_for(new, place)
    indices = _wrong_indices(place, new)
    if any(id(config) != key for key, config in memo.items()) or any(id(module) not in own for module in indices):
        new = parts.copied(new, memo | own, share=True)
        indices = _wrong_indices(place, new)
    for module, values in indices.items():
        for name, value in values.items():
            journal.set_attribute(module, name, value)
    return new


def _wrong_indices(place: Layer, new: nn.Module) -> dict[nn.Module, Sizes]:
    """The values that attributes such as `layer_idx` should have in `new`, where they have others."""
    if not any(map(layer_indices, new.modules())):
        return {}
    if (reordering := reordering_of(place, new)) is not None:
        if len(set(new.children())) < len(new._modules):
            raise WorkbenchError(
                f"The replacement for '{place.path}' holds one block twice, and each place needs an index of its own "
                "in the KV cache. List it once, and repeat it with wb.duplicate(..., share=True)."
            )
        return reordering.renumbered(list(new.children()))
    by_name: dict[str, int] = {}
    for block in reversed([place, *place.ancestors()]):
        if block.parent is not None and isinstance(block.parent.module, LISTS):
            position = block.parent.children.index(block)
            by_name |= {name: position + offset for name, offset in index_offsets(block.parent).items()}
    old = {layer.path[len(place.path) + 1 :]: layer for layer in place.walk()}
    staying = {id(layer.module) for layer in old.values()}
    wrong = defaultdict[nn.Module, Sizes](dict)
    for path, module in new.named_modules():
        # The old layer knows best, where a block has several indices or the blocks are in no list.
        before = layer_indices(old[path].module) if path in old else {}
        wanted = by_name | {name: value for name, value in before.items() if LAYER_INDEX.search(name)}
        for name, value in layer_indices(module).items():
            if id(module) not in staying and wanted.get(name, value) != value:
                wrong[module][name] = wanted[name]
    return wrong


def reordering_of(place: Layer, new: nn.Module) -> Reordering | None:
    """For one `ModuleList` in the place of another. A block that is new stands for the one that had its position."""
    if not (isinstance(place.module, nn.ModuleList) and isinstance(new, nn.ModuleList) and place.children):
        return None
    positions = {id(child.module): position for position, child in enumerate(place.children)}
    last = len(place.children) - 1
    return Reordering(place, [positions.get(id(block), min(at, last)) for at, block in enumerate(new)])


def follow_replacements(
    before: Tree, after: Tree, given: dict[str, nn.Module], journal: Journal, result: Data
) -> list[str]:
    """Bring the configs up to date with the layers that were `given` for these paths. Returns notes."""
    reorderings = [each for path in given if (each := reordering_of(before.layers[path], after.layers[path].module))]
    for each in reorderings:
        owner = each.owner.module
        for name, value in (each.counts(owner) | each.lists(owner)).items():
            journal.set_attribute(owner, name, value)
    if reorderings:
        follow_depth(reorderings, after, journal, result)
        if "slices" in result:
            raise WorkbenchError(
                f"Each block has a part of {next(iter(result['slices']))!r}, so the list cannot be replaced whole. "
                "Use wb.remove() and wb.duplicate()."
            )
    places = [after.layers[path] for path in given]
    lists = [block for each in reorderings for block in after.layers[each.container.path].children]
    changed = configs.follow_block([*places, *lists], list(given.values()), journal)
    notes = [f"The config's {name} is now {values}." for name, values in changed.items()]
    for old, new in _resized(before, places):
        notes += configs.follow_size(places, old, new, journal)
    return notes


def _resized(before: Tree, places: list[Layer]) -> list[tuple[int, int]]:
    """Each size that a parameter had, with the size that the parameter of that name has now."""
    pairs: dict[tuple[int, int], None] = {}
    for slot in (slot for place in places for slot in place.parameters() if slot.name in before.tensors):
        shapes = (shape_of(before.tensors[slot.name].tensor), shape_of(slot.tensor))
        pairs |= {(old, new): None for old, new in zip(*(shape or () for shape in shapes), strict=False) if old != new}
    return list(pairs) if len(pairs) <= _MAX_SIZES else []
