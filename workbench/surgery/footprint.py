"""What an edit records about the tensors that it touches, so that it can be repeated on a checkpoint with no model."""

from collections.abc import Iterable
from typing import Any

from workbench.integrations import configs
from workbench.model.structure.tree import Layer, Slot, Tree, is_saved


def footprint(tree: Tree, slots: Iterable[Slot], *, with_config: bool = False) -> dict[str, Any]:
    """Taken before the edit, for the `expects` of its result. Parts that would be empty are left out.

    `shapes` has the tensors that a checkpoint holds, `also` the other names of tied ones, and `blocks` the length
    of each list that they are in. `config` has the config's
    sizes, since a config.json may leave some to be derived from others, which the edit then changes.
    """
    found: dict[str, Any] = {"shapes": {}, "also": {}}
    above: dict[Layer, None] = {}
    for slot in slots:
        aliases = tree.aliases[id(slot.tensor)]
        if not any(map(is_saved, aliases)):
            continue
        found["shapes"][slot.name] = list(slot.tensor.shape)
        if others := [alias.name for alias in aliases if alias.name != slot.name and is_saved(alias)]:
            found["also"][slot.name] = others
        layer = tree.layers[slot.path].parent
        while layer is not None and layer not in above:
            above[layer], layer = None, layer.parent
    counts = tree.memo.setdefault(_saved_blocks, {})
    counts |= {layer: _saved_blocks(layer, tree) for layer in above if layer not in counts}
    found["blocks"] = {layer.path: counts[layer] for layer in above if counts[layer]}
    found["config"] = configs.sizes_to_record(tree.root.module) if with_config else {}
    return {key: part for key, part in found.items() if part}


def _saved_blocks(layer: Layer, tree: Tree) -> int:
    """How many numbered children every checkpoint of the layer shows, or 0 if ties leave that open."""
    count = 0
    for child in layer.children:
        slots = [slot for part in child.walk() for slot in part.tensors if child.name.isdigit() and is_saved(slot)]
        if slots and all(len(tree.aliases[id(slot.tensor)]) > 1 for slot in slots):
            return 0
        count += bool(slots)
    return count
