"""Which tensors of a target get pruned."""

from collections.abc import Collection, Iterable

from workbench.analysis.solvers.patterns import Pattern
from workbench.base.errors import WorkbenchError, quoted
from workbench.model.structure import kinds
from workbench.model.structure.blocks import STEM_NAME
from workbench.model.structure.selection import Selection, Spec
from workbench.model.structure.sparing import named_outright, spared_notes
from workbench.model.structure.targets import literal_names
from workbench.model.structure.tree import Slot
from workbench.model.structure.weights import Axes
from workbench.tensors.chunks import element_count, shape_of
from workbench.tensors.deferred import require_readable
from workbench.tensors.shards import is_sharded


def prunable_slots(selection: Selection) -> list[Slot]:
    """The target's weight matrices, with any other parameter that it names outright. Each tensor is listed once.

    A target that holds no weight matrix gives its other matrices, such as embeddings, or else the parameters that were
    picked without their layer, such as '*.bias'. Routers, constants and adapters have to be named.
    """
    tree, weights, wanted = selection._tree, selection._weights, named_outright(selection)
    slots = [s for s in selection._slots() if s.is_parameter and (not weights[s].spared or s.name in wanted)]
    named = set(literal_names(selection._spec))

    def is_matrix(slot: Slot) -> bool:
        return len(shape_of(slot.tensor) or ()) >= 2 and (
            weights[slot].is_prunable or not weights[slot].is_parametrized
        )

    def is_named(slot: Slot) -> bool:
        if weights[slot].spared and is_matrix(slot):
            return True
        return slot.name in named or (slot.path in named and kinds.is_leaf(tree.layers[slot.path]) and is_matrix(slot))

    if any(weights[slot].is_prunable for slot in slots):
        chosen = [slot for slot in slots if weights[slot].is_prunable or (is_named(slot) and slot.key != "weight_g")]
    else:
        alone = [slot for slot in slots if slot.path not in selection._members]
        chosen = [slot for slot in slots if is_matrix(slot) or slot.name in named] or alone
    return list({id(slot.tensor): slot for slot in reversed(chosen)}.values())[::-1]


def weights_to_prune(selection: Selection, notes: list[str]) -> list[Slot]:
    """`prunable_slots`, which must exist and be readable. Adds a note on layers that had to be left."""
    infos = [selection._weights[slot] for slot in selection._slots()]
    computed = [
        selection._weights.owner(info.slot)[0].path for info in infos if info.is_matrix and not info.is_prunable
    ]
    why = "compute their weight from other tensors. Remove the parametrization to prune them"
    slots = prunable_slots(selection)
    taken = {slot.name for slot in slots}
    for info in infos:
        if info.packed and (info.slot.name in taken or not info.slot.is_parameter or info.role == "other"):
            raise WorkbenchError(
                f"'{info.slot.name}' {info.obstacle}. Only floating-point weights can be pruned, so prune before "
                "quantizing."
            )
    if not slots and computed:
        raise WorkbenchError(f"The target's layers ({quoted(computed)}) {why}.")
    if not slots:
        example = next(iter(selection.parameters), None)
        hint = f" To prune another kind of parameter, name it, as in {example!r}." if example else ""
        raise WorkbenchError(f"There is no weight matrix to prune in {quoted(selection.roots)}.{hint}")
    # `g` has to follow the zeros, and that takes the whole of `v`.
    if apart := [s.name for s in slots if selection._weights.gain_of(s) and (s.tensor.is_meta or is_sharded(s.tensor))]:
        text = f"{quoted(apart)}: under weight norm, only a weight that is whole and in memory can be pruned."
        if not (slots := [slot for slot in slots if slot.name not in apart]):
            raise WorkbenchError(f"Cannot prune {text}")
        notes.append(f"Left out {text}")
    if computed:
        notes.append(f"Left out {quoted(computed)}: they {why}.")
    notes += spared_notes(info for info in infos if info.slot.name not in taken) + _large_leftovers(selection, slots)
    for slot in slots:
        require_readable(slot.name, slot.tensor)
        if not slot.tensor.is_floating_point():
            raise WorkbenchError(f"'{slot.name}' is {slot.tensor.dtype}. Only floating-point weights can be pruned.")
    return slots


def axes_of(selection: Selection, slots: Iterable[Slot], pattern: Pattern | None) -> dict[str, Axes]:
    """A matrix that multiplies nothing, such as an embedding, is tiled along its rows."""
    found = {}
    for slot in slots:
        info = selection._weights[slot]
        if (
            pattern
            and info.axes is None
            and (info.role == "experts" or (len(shape_of(slot.tensor) or ()) == 3 and not kinds.is_conv(slot.module)))
        ):
            raise WorkbenchError(
                f"The pattern '{pattern}' runs along a weight's inputs, and nothing shows which axis of "
                f"'{slot.name}' those are. Give example inputs on which the model multiplies by it."
            )
        found[slot.name] = Axes() if info.axes is None or kinds.is_embedding(slot.module) else info.axes
    return found


def depends_on_run(selection: Selection, slots: list[Slot]) -> bool:
    """Whether other weights or axes would have been taken without example inputs."""
    if selection._weights.seen is None:
        return False
    blind = Selection(selection._tree, selection._members, selection._spec)
    found = [(slot.name, blind._weights[slot].axes) for slot in prunable_slots(blind)]
    return found != [(slot.name, selection._weights[slot].axes) for slot in slots]


def as_recorded(selection: Selection, recorded: Collection[str]) -> Spec:
    """The target of a step from the first release, which took routers, constants and peft's factors, but no experts."""
    weights, spec, now = selection._weights, selection._spec, {slot.name for slot in prunable_slots(selection)}
    old = set(recorded)
    added = [name for name in now - old if not kinds.is_weight_matrix(weights[name].slot) and weights[name].is_matrix]
    spared = [slot.name for slot in selection._slots() if slot.name in old - now and weights[slot].spared]
    spec = {"select": [spec], "exclude": sorted(added)} if added else spec
    return [spec, *spared] if spared else spec


def _large_leftovers(selection: Selection, taken: list[Slot]) -> list[str]:
    """A note on matrices that a custom layer holds itself, if they are much of the target."""
    known = {id(slot.tensor) for slot in taken}
    left = {
        name: element_count(tensor)
        for name, tensor in selection.parameters.items()
        if id(tensor) not in known and len(shape_of(tensor) or ()) >= 2 and not STEM_NAME.search(name)
        if selection._weights[name].role == "other" and not selection._weights[name].computed
    }
    if sum(left.values()) <= 0.1 * sum(element_count(slot.tensor) for slot in taken):
        return []
    return [
        f"Left out {sum(left.values()):,} weights in {quoted(left)}, which belong to no linear or conv layer. "
        f"To prune them, give them as the target, as in '*{next(iter(left)).rpartition('.')[2]}'."
    ]
