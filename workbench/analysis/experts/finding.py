"""The mixtures of a model, and all that each holds once for every expert."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import nn

from workbench.model.structure import kinds
from workbench.model.structure.tree import Layer, Slot, is_within
from workbench.model.structure.weights import Weights

EXPERTS = "experts"
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


@dataclass(eq=False)
class Mixture:
    name: str
    block: Layer  # the nearest layer that runs both the router and the experts
    size: int
    routers: list[Slot]
    stacked: list[Layer]  # layers whose tensors have the experts along their first axis
    lists: list[Layer]  # layers with a child for each expert
    axes: dict[str, int] = field(default_factory=dict)  # by tensor: the axis along which the experts run
    layers: list[Layer] = field(default_factory=list)  # those that may know the number of experts
    lock: str = ""  # why no expert can be removed
    kind: str = field(default="experts", init=False)

    def members(self, expert: int) -> list[Layer]:
        return [each.children[expert] for each in self.lists]


def find_mixtures(weights: Weights) -> list[Mixture]:
    """In definition order. What is found is a proposal, which a cut has to prove."""
    tree, found = weights.tree, dict[tuple[int, int], Mixture]()
    for router, holder in weights.mixtures.routes:
        if weights[router].role != "router":
            continue
        stacks = [slot for slot in holder.tensors if weights[slot].role == "experts"]
        size = len(stacks[0].tensor) if stacks else len(holder.children)
        if _expert_axis(router, size, weights) is None:
            continue
        above = [each for each in (holder, *holder.ancestors()) if is_within(router.path, each.path)]
        block = next((each for each in above if type(each.module) not in _CONTAINERS), above[-1])
        if block.path != tree.places[id(block.module)][0]:
            continue  # a block that runs at several depths is cut once
        mixture = found.setdefault((id(block.module), size), Mixture("", block, size, [], [], []))
        holders = mixture.stacked if stacks else mixture.lists
        holders += [] if holder in holders else [holder]
        mixture.routers += [] if any(router.tensor is each.tensor for each in mixture.routers) else [router]
    by_block = defaultdict(list)
    for mixture in found.values():
        by_block[mixture.block].append(mixture)
    for mixture in found.values():
        is_alone = len(by_block[mixture.block]) == 1
        paths = (mixture.block.path if is_alone else "", *(each.path for each in mixture.stacked + mixture.lists))
        mixture.name = next(filter(None, paths), mixture.routers[0].name)
        _complete(mixture, weights)
    return list(found.values())


def _complete(mixture: Mixture, weights: Weights) -> None:
    tree, block = weights.tree, mixture.block
    mixture.layers = list(dict.fromkeys(_routing_layers(mixture, weights)))
    stacked = {inner for each in mixture.stacked for inner in _with_descendants(each, mixture)}
    for layer in mixture.layers:
        for slot in layer.tensors:
            is_stacked = layer in stacked and slot.tensor.shape[:1] == (mixture.size,)
            is_stacked &= weights[slot].role in ("experts", "other") and (layer is not block or slot.tensor.ndim > 1)
            axis = 0 if is_stacked else _expert_axis(slot, mixture.size, weights)
            if axis is not None:
                mixture.axes[tree.first_name(slot.tensor)] = axis
                mixture.lock = mixture.lock or _obstacle(slot, mixture, weights)
            elif slot.tensor.ndim and slot.tensor.numel() > mixture.size and not slot.tensor.is_floating_point():
                mixture.lock = f"{slot.name!r} is a table of whole numbers, which may name experts by their position"


def _with_descendants(layer: Layer, mixture: Mixture) -> Iterator[Layer]:
    """The block's other children, such as a shared expert, may have a size that equals the count by chance."""
    return iter([layer]) if layer is mixture.block else layer.walk()


def _routing_layers(mixture: Mixture, weights: Weights) -> Iterator[Layer]:
    block = mixture.block
    yield block
    for router in mixture.routers:
        layer = weights.owner(router)[0]
        outermost = next((each for each in (layer, *layer.ancestors()) if each.parent is block), block)
        is_apart = not any(is_within(each.path, outermost.path) for each in mixture.stacked + mixture.lists)
        yield from _with_descendants(outermost if is_apart else layer, mixture)
    for holder in mixture.stacked + mixture.lists:
        yield from (each for each in holder.ancestors() if is_within(each.path, block.path))
        yield from [holder] if holder in mixture.lists else _with_descendants(holder, mixture)
    yield from (child for child in block.children if "noise" in child.name)  # of noisy top-k gating


def _expert_axis(slot: Slot, size: int, weights: Weights) -> int | None:
    """For a router's tensor: the axis of its outputs, or else the only one that is as long as there are experts."""
    shape, info = slot.tensor.shape, weights[slot]
    if info.output_axis is not None and info.role != "experts":
        return info.output_axis if shape[info.output_axis] == size else None
    if kinds.is_norm(slot.module):
        return None
    matching = [axis for axis, length in enumerate(shape) if length == size]
    return matching[0] if len(matching) == 1 or (matching and info.role == "router") else None


def _obstacle(slot: Slot, mixture: Mixture, weights: Weights) -> str:
    if obstacle := weights[slot].obstacle:
        return f"{slot.name!r} {obstacle}"
    own = {id(each.module) for each in mixture.block.walk()}
    outside = [each.name for each in weights.tree.aliases[id(slot.tensor)] if id(each.module) not in own]
    return f"{slot.name!r} is tied to {outside[0]!r}, outside this mixture" if outside else ""
