"""A model as the load planner sees it: a shape and a role for each name in its state dict."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch

from workbench.base.torch_private import ConvNd
from workbench.checkpoints.stored import Shape, in_memory
from workbench.integrations import configs
from workbench.model.running.trace import Trace
from workbench.model.structure.heads import find_heads
from workbench.model.structure.tree import Slot, Tree, is_saved, is_within, join
from workbench.surgery.input_channels import Packing, find_stems, packing_of
from workbench.surgery.loading.positions import Positions, positions_of
from workbench.tensors.chunks import require_values


@dataclass(frozen=True)
class Place:
    shape: Shape
    dtype: torch.dtype = torch.float32
    identity: Hashable = None  # equal for the names of a tied tensor
    is_parameter: bool = True
    is_head: bool = False
    is_stem: bool = False  # the weight of a first convolution
    packing: Packing | None = None  # of a stem, when the model shows it
    positions: Positions | None = None


def ties_of(places: Mapping[str, Place]) -> dict[Hashable, list[str]]:
    """The names of each tensor."""
    ties: dict[Hashable, list[str]] = defaultdict(list)
    for name, place in places.items():
        ties[name if place.identity is None else place.identity].append(name)
    return ties


def _identity(tensor: torch.Tensor) -> Hashable:
    """Two parameters over the same memory are as tied as one."""
    view = in_memory(tensor).view
    return view if isinstance(view, tuple) else id(tensor)


def is_sparse_buffer(slot: Slot) -> bool:
    return not slot.is_parameter and str(slot.tensor.layout).startswith("torch.sparse")


def places_of(
    tree: Tree,
    traced: Trace | None,
    first_conv: Sequence[str] = (),
    classifier: Sequence[str] = (),
    in_chans: int | None = None,
) -> dict[str, Place]:
    """`first_conv` and `classifier` name those layers, when finding them is not left to us."""
    slots = [slot for slot in tree.tensors.values() if is_saved(slot)]
    for slot in slots:
        if not slot.tensor.is_meta and not is_sparse_buffer(slot):
            require_values(slot.name, slot.tensor)
    stems = {
        join(layer.path, "weight"): packing_of(tree, layer, traced, in_chans)
        for layer in [tree.layer(path) for path in first_conv] or find_stems(tree, traced)
        if isinstance(layer.module, ConvNd) and layer.module.groups == 1
    }
    heads = [tree.layer(path) for path in classifier] or [
        *configs.declared_layers(tree, "classifier"),
        *find_heads(tree, traced.run_order if traced else ()),
    ]
    return {
        slot.name: Place(
            tuple(slot.tensor.shape),
            slot.tensor.dtype,
            _identity(slot.tensor),
            slot.is_parameter,
            any(is_within(slot.name, head.path) for head in heads),
            slot.name in stems,
            stems.get(slot.name),
            positions_of(slot, tree),
        )
        for slot in slots
    }
