"""Mixtures of experts: stacks of matrices in one parameter, and the routers that choose among experts."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torch import nn

from workbench.model.structure import kinds
from workbench.model.structure.blocks import STEM_NAME
from workbench.model.structure.tree import Layer, Slot, Tree
from workbench.tensors.chunks import shape_of

_EXPERT = re.compile("expert", re.IGNORECASE)
_ROUTER_CLASS = re.compile(r"(Router|Top\w*Gat(e|ing)|Mo[eE]Gate)$")
_ROUTER_NAME = re.compile(r"(^|[._])(router|gate|gating|wg)(\.|$)")
_NO_COUNT = re.compile(r"per_?tok|top_?k|(^|_)k$|activ|select|chosen|used|share|groups?$|capacity|dim|size|layer", re.I)
_FIRST_OF_MLP = re.compile(r"(^|[._])(up|gate|w1|w3|wi|fc1|input)([._]|$)")
_LAST_OF_MLP = re.compile(r"(^|[._])(down|w2|wo|fc2|output)([._]|$)")


@dataclass
class SeenWeights:
    """What a run showed of the parameters, each by its first name."""

    axes: dict[str, tuple[int, int]] = field(default_factory=dict)  # (input, output) in a matrix product
    choosers: set[str] = field(default_factory=set)  # its outputs are ranked or normalized, and more products follow
    used: set[str] = field(default_factory=set)  # in a product, a convolution or a look-up
    first: set[str] = field(default_factory=set)  # it reads what has been through no other weight
    last: set[str] = field(default_factory=set)  # it makes an output of the model, and feeds no other weight


class Mixtures:
    """`seen` gives what a run showed. It is called only for a model that may hold a mixture."""

    def __init__(self, tree: Tree, seen: Callable[[], SeenWeights]) -> None:
        self._tree, self._seen = tree, seen
        self.stacks = {id(slot.tensor): slot for slot in tree.tensors.values() if self._is_stack(slot)}
        self.routes: list[tuple[Slot, Layer]] = []  # each router's matrix, and a layer whose experts it chooses among
        self.routers = {
            id(slot.tensor)
            for layer in tree.layers.values()
            for slot in self._routers_of(layer)
            if id(slot.tensor) not in self.stacks
        }

    def _is_stack(self, slot: Slot) -> bool:
        shape = shape_of(slot.tensor) or ()
        if not slot.is_parameter or len(shape) != 3 or min(shape) < 2 or kinds.is_conv(slot.module):
            return False
        if isinstance(slot.module, nn.Bilinear) or "parametrizations." in slot.name or STEM_NAME.search(slot.key):
            return False
        if is_named_expert(slot) and "bias" not in slot.key:
            return True
        return set(self._seen().axes.get(self._tree.first_name(slot.tensor), ())) == {1, 2}

    def _routers_of(self, layer: Layer) -> Iterator[Slot]:
        """The layer's own matrices if it is a router, or those beside it that choose among it if it holds experts."""
        if _ROUTER_CLASS.search(type(layer.module).__name__) and not self._holds_experts(layer):
            yield from _matrices(layer)
        stacks = [slot for slot in layer.tensors if id(slot.tensor) in self.stacks]
        is_list = isinstance(layer.module, nn.ModuleList | nn.ModuleDict) and len(layer.children) > 1
        if not stacks and not is_list:
            return
        count = len(stacks[0].tensor) if stacks else len(layer.children)
        is_known = bool(stacks or _EXPERT.search(layer.name))
        for block in [layer, *layer.ancestors()[:2]] if stacks else layer.ancestors()[:1]:
            found = False
            for slot in _matrices(block, without=layer if block is not layer else None):
                shape = slot.tensor.shape
                is_named = is_known and _ROUTER_NAME.search(slot.name[len(block.path) :])
                if count in shape[:2] and (is_named or self._chooses(slot, count)):
                    found = True
                    self.routes.append((slot, layer))
                    yield slot
                elif is_named and shape[0] == 1:  # it weighs a shared expert
                    yield slot
            if found:
                return

    def _holds_experts(self, layer: Layer) -> bool:
        return any(
            id(slot.tensor) in self.stacks or _EXPERT.search(slot.name[len(layer.path) :])
            for slot in layer.parameters()
            if slot.tensor.ndim > 1
        )

    def _chooses(self, slot: Slot, count: int) -> bool:
        if kinds.is_quantizable(slot.module) and slot.tensor.shape[1 - kinds.input_axis(slot.module)] != count:
            return False
        name, seen = self._tree.first_name(slot.tensor), self._seen()
        return name in seen.choosers and slot.tensor.shape[seen.axes.get(name, (1, 0))[1]] == count

    def axes(self, slot: Slot) -> tuple[int, int] | None:
        """The input and output axes of a stack: as its library states them, as it ran, or as the shapes prove."""
        if isinstance(transposed := getattr(slot.module, "is_transposed", None), bool):
            return (1, 2) if transposed else (2, 1)
        if seen := self._seen().axes.get(self._tree.first_name(slot.tensor)):
            return seen
        layer = self._tree.layers[slot.path]
        for block in [layer, *layer.ancestors()[:2]]:
            slots = block.parameters()
            if widths := {max(each.tensor.shape[1:2]) for each in slots if id(each.tensor) in self.routers}:
                stacks = [each for each in slots if id(each.tensor) in self.stacks]
                votes = {_input_axis(each, each.name[len(block.path) :], widths) for each in stacks} - {None}
                return {frozenset([1]): (1, 2), frozenset([2]): (2, 1)}.get(frozenset(votes))  # type: ignore[arg-type]
        return None


def counts_experts(name: str) -> bool:
    """Whether an attribute or a config's field is named as the number of routed experts."""
    return bool(_EXPERT.search(name)) and not _NO_COUNT.search(name)


def is_named_expert(slot: Slot) -> bool:
    return bool(_EXPERT.search(type(slot.module).__name__) or _EXPERT.search(".".join(slot.name.split(".")[-3:])))


def _matrices(block: Layer, without: Layer | None = None) -> Iterator[Slot]:
    """Those of the block, down to two layers under it."""
    near = [child for child in block.children if child is not without]
    for layer in [block, *near, *(inner for child in near for inner in child.children)]:
        for slot in layer.tensors:
            if slot.is_parameter and len(shape_of(slot.tensor) or ()) >= 2 and "bias" not in slot.key:
                yield slot


def _input_axis(stack: Slot, name: str, widths: set[int]) -> int | None:
    """An expert's first matrix reads what the router reads, and its last matrix writes that width."""
    matching = [axis for axis in (1, 2) if stack.tensor.shape[axis] in widths]
    if len(matching) != 1:
        return None
    return 3 - matching[0] if _LAST_OF_MLP.search(name) else matching[0] if _FIRST_OF_MLP.search(name) else None
