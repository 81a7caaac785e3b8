"""Which tensors of a target get pruned."""

from torch.nn.utils import parametrize

from workbench.base.errors import WorkbenchError, quoted
from workbench.model.structure import kinds
from workbench.model.structure.blocks import STEM_NAME
from workbench.model.structure.selection import Selection
from workbench.model.structure.targets import literal_names
from workbench.model.structure.tree import Slot
from workbench.tensors.chunks import element_count, shape_of
from workbench.tensors.deferred import require_readable


def prunable_slots(selection: Selection) -> list[Slot]:
    """The target's weight matrices, with any other parameter that it names outright. Each tensor is listed once.

    A target that holds no weight matrix gives its other matrices, such as embeddings, or else the parameters that were
    picked without their layer, such as '*.bias'.
    """
    tree = selection._tree
    slots = [slot for slot in selection._slots() if slot.is_parameter]
    named = set(literal_names(selection._spec))

    def is_matrix(slot: Slot) -> bool:
        return len(shape_of(slot.tensor) or ()) >= 2 and ".parametrizations." not in f".{slot.name}"

    def is_named(slot: Slot) -> bool:
        return slot.name in named or (slot.path in named and kinds.is_leaf(tree.layers[slot.path]) and is_matrix(slot))

    if any(kinds.is_prunable(slot, tree) for slot in slots):
        chosen = [
            slot for slot in slots if kinds.is_prunable(slot, tree) or (is_named(slot) and slot.key != "weight_g")
        ]
    else:
        alone = [slot for slot in slots if slot.path not in selection._members]
        chosen = [slot for slot in slots if is_matrix(slot) or slot.name in named] or alone
    return list({id(slot.tensor): slot for slot in reversed(chosen)}.values())[::-1]


def weights_to_prune(selection: Selection, notes: list[str]) -> list[Slot]:
    """`prunable_slots`, which must exist and be readable. Adds a note on layers that had to be left."""
    computed = [
        layer.path
        for layer in selection._layers()
        if kinds.is_quantizable(layer.module) and parametrize.is_parametrized(layer.module, "weight")
    ]
    why = "compute their weight from other tensors. Remove the parametrization to prune them"
    slots = prunable_slots(selection)
    if not slots and computed:
        raise WorkbenchError(f"The target's layers ({quoted(computed)}) {why}.")
    if not slots:
        example = next(iter(selection.parameters), None)
        hint = f" To prune another kind of parameter, name it, as in {example!r}." if example else ""
        raise WorkbenchError(f"There is no weight matrix to prune in {quoted(selection.roots)}.{hint}")
    if computed:
        notes.append(f"Left out {quoted(computed)}: they {why}.")
    notes += _large_leftovers(selection, slots)
    for slot in slots:
        require_readable(slot.name, slot.tensor)
        if not slot.tensor.is_floating_point():
            raise WorkbenchError(f"'{slot.name}' is {slot.tensor.dtype}. Only floating-point weights can be pruned.")
    return slots


def _large_leftovers(selection: Selection, taken: list[Slot]) -> list[str]:
    """A note on matrices that a custom layer holds itself, such as fused experts, if they are much of the target."""
    tree, known = selection._tree, {id(slot.tensor) for slot in taken}
    left = {
        name: element_count(tensor)
        for name, tensor in selection.parameters.items()
        if id(tensor) not in known and len(shape_of(tensor) or ()) >= 2 and not STEM_NAME.search(name)
        if "parametrizations." not in name
        if not any(kinds.is_embedding(slot.module) for slot in tree.aliases[id(tensor)])
    }
    if sum(left.values()) <= 0.1 * sum(element_count(slot.tensor) for slot in taken):
        return []
    return [
        f"Left out {sum(left.values()):,} weights in {quoted(left)}, which belong to no linear or conv layer. "
        f"To prune them, give them as the target, as in '*{next(iter(left)).rpartition('.')[2]}'."
    ]
