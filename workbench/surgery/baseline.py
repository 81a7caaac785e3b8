"""A model as it was first seen: its architecture, and checksums by which a save can leave out what has not changed."""

import dataclasses
import weakref
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn

from workbench.integrations.configs.fields import config_of, configured, with_values
from workbench.model.state.constraints import CONSTRAINTS, value_kinds
from workbench.model.state.lora_layer import LoRA
from workbench.model.structure.heads import find_heads
from workbench.model.structure.tree import Slot, Tree, is_saved
from workbench.surgery.original_files import Original, originals
from workbench.tensors.checksum import checksums
from workbench.tensors.chunks import element_count, has_values, shape_of

# Of a model with very many tensors, the small ones are always saved, so that making a workbench stays quick.
_MANY, _LEAST_OF_MANY = 5000, 1 << 14
SMALL_HEAD = 1 << 20  # values
_MOST_WRITES_UNTRAINED = 24  # initializing and loading a tensor write it a few times


class _Mark(NamedTuple):
    owner: weakref.ref[nn.Module]  # since another module may get its id later
    name: str
    rows: int
    device: torch.device  # a checksum is made in another way on each kind of device
    checksum: Hashable | Original
    was_trained: bool  # by then, so that no pretrained model has it

    def matches(self, tensor: Tensor) -> bool | None:
        """None if that can no longer be told."""
        known = self.checksum.checksum if isinstance(self.checksum, Original) else self.checksum
        return None if known is None else checksums([tensor.to(self.device).contiguous()]) == [known]


@dataclasses.dataclass(frozen=True)
class Baseline:
    """`marks` are by module and key, so that they follow layers that are renumbered.

    `configs` are copies of those that other libraries build the model from, by the path of their layer.
    """

    architecture: str
    marks: Mapping[tuple[int, str], _Mark]
    configs: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(model: nn.Module) -> "Baseline":
        """Nothing announces training or a write by hand, so only what a file also holds is left unread."""
        tree = Tree(model)
        least, own = _LEAST_OF_MANY if len(tree.tensors) > _MANY else 0, _already_changed(tree)
        slots = [
            slot
            for slot in tree.tensors.values()
            if id(slot.tensor) not in own and element_count(slot.tensor) >= least and has_values(slot.tensor)
        ]
        tensors = {id(slot.tensor): in_rows(slot.tensor) for slot in slots}
        sums: dict[int, Hashable] = dict(originals(tree, tensors))
        dense = {key: tensor for key, tensor in tensors.items() if tensor.is_contiguous() and key not in sums}
        sums.update(zip(dense, checksums(list(dense.values())), strict=True))
        # One copy at a time, or a channels-last model would need its size again.
        sums |= {key: checksums([tensor.contiguous()])[0] for key, tensor in tensors.items() if key not in sums}
        trained = _trained(tree)
        marks = {
            (id(module), key): _Mark(
                weakref.ref(module),
                name,
                len(tensors[id(tensor)]),
                tensor.device,
                sums[id(tensor)],
                id(tensor) in trained,
            )
            for name, module, _, key, tensor, _ in reversed(slots)  # of a shared module, the first name wins
        }
        return Baseline(architecture_of(tree), marks, _config_copies(tree))

    def for_copies(self, copies: Mapping[int, Any]) -> "Baseline":
        """The baseline of a model that is made from copies of this one's layers."""
        marks = {
            (id(copies[owner]), key): mark._replace(owner=weakref.ref(copies[owner]))
            for (owner, key), mark in self.marks.items()
            if owner in copies and mark.owner() is not None
        }
        return dataclasses.replace(self, marks=marks)

    def with_loaded(self, names: Collection[str], tree: Tree) -> "Baseline":
        """With these tensors as they are now."""
        keys = {(id(slot.module), slot.key) for name, slot in tree.tensors.items() if name in names}
        now = {k: mark._replace(was_trained=False) for k, mark in Baseline.of(tree.model).marks.items() if k in keys}
        return dataclasses.replace(self, marks={key: mark for key, mark in self.marks.items() if key not in keys} | now)

    def is_unchanged(self, slot: Slot) -> bool | None:
        """None if that is not known."""
        mark = self.marks.get((id(slot.module), slot.key))
        is_known = mark and mark.owner() is slot.module and has_values(slot.tensor)
        return mark.matches(in_rows(slot.tensor)) if mark and is_known else None

    def changed(self, tree: Tree) -> list[str]:
        """The tensors that are known to hold other values than they did."""
        return [slot.name for slot, *_ in tree.aliases.values() if self.is_unchanged(slot) is False]

    def unchanged_rows(self, tree: Tree, *, may_move: bool) -> dict[str, int]:
        """By name, how many of a tensor's first rows are as they were: all, or those from before it grew.

        Unless a recorded step `may_move` layers, a tensor that has a new name was moved by hand, and counts as changed.
        """
        found = {}
        # A model is often built with a fresh head on pretrained weights, and the next one would draw another.
        heads = [slot.tensor for head in find_heads(tree) for slot in head.parameters()]
        kept = {id(each) for each in heads if len(tree.aliases[id(each)]) == 1 and element_count(each) <= SMALL_HEAD}
        for slot, *_ in (slots for identity, slots in tree.aliases.items() if identity not in kept):
            mark = self.marks.get((id(slot.module), slot.key))
            if (
                mark
                and not mark.was_trained
                and mark.owner() is slot.module
                and has_values(slot.tensor)
                and (may_move or mark.name == slot.name)
                and mark.matches(in_rows(slot.tensor)[: mark.rows])
            ):
                found[slot.name] = mark.rows
        return found


def _config_copies(tree: Tree) -> dict[str, Any]:
    try:
        return {layer.path: with_values(config_of(layer.module), {}) for layer in configured(tree)}
    except Exception:  # a config may hold something that cannot be copied
        return {}


def _already_changed(tree: Tree) -> set[int]:
    """The ids of tensors that show surgery or fine-tuning from before now, so that no pretrained model has them."""
    found: list[Tensor] = []
    kinds = [CONSTRAINTS[name] for name in value_kinds()]
    for layer in tree.layers.values():
        for kind in kinds:
            if keys := kind.on(layer.module):
                found += [slot.tensor for slot in layer.tensors if slot.key in keys]
        if isinstance(layer.module, LoRA):
            found += layer.module.parameters()
        for name in getattr(type(layer.module), "adapter_layer_names", ()):  # peft's
            found += [slot.tensor for child in layer.children if child.name == name for slot in child.parameters()]
    frozen = sum(element_count(each) for each in tree.parameters.values() if not each.requires_grad)
    if frozen and 2 * frozen > sum(map(element_count, tree.parameters.values())):
        found += [each for each in tree.parameters.values() if each.requires_grad]  # it is being fine-tuned
    return set(map(id, found))


def _trained(tree: Tree) -> set[int]:
    """The ids of tensors that have trained in this process. Running statistics keep no count of their writes."""
    found = [slot.tensor for slot in tree.tensors.values() if _shows_training(slot.tensor)]
    return set(map(id, [*found, *tree.model.buffers()])) if found else set()


def _shows_training(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or tensor.is_inference():
        return False
    return tensor._version > _MOST_WRITES_UNTRAINED or (tensor.is_leaf and tensor.grad is not None)


def architecture_of(tree: Tree) -> str:
    """A digest of the names and shapes in the state dict."""
    shapes = [(name, [*(shape_of(slot.tensor) or ())]) for name, slot in tree.tensors.items() if is_saved(slot)]
    return xxhash.xxh3_64_hexdigest(repr(shapes).encode())


def in_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim else tensor.reshape(1)
