"""Hidden matrices: the 2-D weights between a model's stems and its heads, which is what Muon is meant for."""

import re
from collections.abc import Sequence

from workbench.model.structure import kinds
from workbench.model.structure.blocks import STEM_NAME, Structure
from workbench.model.structure.heads import box_layers, find_heads, output_width
from workbench.model.structure.tree import Layer, Slot, class_names
from workbench.model.structure.weights import Weights
from workbench.tensors.chunks import shape_of

_ATTENTION_CLASS = re.compile(r"Attention|Attn")


def hidden_matrices(weights: Weights, run_order: Sequence[str] = ()) -> list[str]:
    """Every name of each such parameter. Where no run showed what a matrix reads and feeds, the structure decides."""
    places = _Places(weights, run_order)
    aliases = (weights.tree.aliases[id(tensor)] for tensor in weights.tree.parameters.values())
    return [slot.name for slots in aliases if all(map(places.is_hidden, slots)) for slot in slots]


class _Places:
    def __init__(self, weights: Weights, run_order: Sequence[str]) -> None:
        self._weights, self._tree, self._seen = weights, weights.tree, weights.observed()
        self._structure, self._ran = Structure(), set(run_order)
        heads = find_heads(self._tree, run_order)
        self._predictors = {*heads, *box_layers(self._tree)}
        layers = [weights.owner(slot)[0] for slot in self._tree.tensors.values() if self._is_layer_weight(slot)]
        self._first = layers[0] if layers else None
        # With no run, what follows the last block is taken for a head, whatever it is for.
        self._is_stacked = self._structure.has_stack(self._tree.root)
        ends = heads or [last for last in layers[-1:] if not self._seen.used and not self._is_in_block(last)]
        self._head_widths = {output_width(each.module) for each in ends if kinds.is_linear(each.module)}

    def is_hidden(self, slot: Slot) -> bool:
        info = self._weights[slot]
        if not _is_2d(slot) or info.packed or slot.tensor.is_complex():
            return False
        if info.role != "adapter":
            return self._lies_inside(slot)
        # An adapter's factors go with the weight that they adapt.
        for layer in self._tree.layers[slot.path].ancestors():
            if adapted := [each for each in layer.parameters() if self._is_layer_weight(each)]:
                shaped = (each for each in adapted if _is_2d(each) or self._weights[each].packed)
                return layer.parent is not None and not self._is_output(slot) and any(map(self._lies_inside, shaped))
        return False

    def _is_layer_weight(self, slot: Slot) -> bool:
        return self._weights[slot].role not in ("other", "adapter")

    def _lies_inside(self, slot: Slot) -> bool:
        info, layer = self._weights[slot], self._weights.owner(slot)[0]
        # A bare parameter counts if the run multiplied by it. Relative position tables are multiplied by, too.
        is_bare = info.role == "other" and info.axes is not None and not STEM_NAME.search(slot.key)
        if not (info.role == "matrix" or is_bare) or layer in self._predictors:
            return False
        chain, in_block = [layer, *layer.ancestors()[:-1]], self._is_in_block(layer)
        if in_block and any(_is_attention(each) for each in chain):
            return True  # it may read an input as it is, as cross-attention does, or fill a cache that is returned
        if (name := self._tree.first_name(slot.tensor)) in self._seen.used:
            return name not in self._seen.first and not self._is_output(slot)
        is_stem = layer is self._first or (not in_block and any(map(self._structure.is_stem, chain)))
        return not is_stem and (in_block or not self._is_like_head(layer))

    def _is_in_block(self, layer: Layer) -> bool:
        return any(each in self._structure.repeated(each.parent) for each in (layer, *layer.ancestors()) if each.parent)

    def _is_output(self, slot: Slot) -> bool:
        return self._tree.first_name(slot.tensor) in self._seen.last

    def _is_like_head(self, layer: Layer) -> bool:
        """As wide as the head and not run, as an auxiliary one is. With no run, any layer of a plain network may be."""
        can_tell = layer.path not in self._ran if self._seen.used else self._is_stacked
        return can_tell and kinds.is_linear(layer.module) and output_width(layer.module) in self._head_widths


def _is_2d(slot: Slot) -> bool:
    return len(shape_of(slot.tensor) or ()) == 2


def _is_attention(layer: Layer) -> bool:
    return any(map(_ATTENTION_CLASS.search, class_names(type(layer.module))))  # type: ignore[arg-type]
