"""Masks and frozen rows sit on a parameter's owners. When an edit changes those, they must follow the parameter."""

from collections.abc import Callable

from workbench.model.journal.changes import Change, SetMasks, SetRows
from workbench.model.journal.journal import Journal
from workbench.model.state import held_rows, masks
from workbench.model.structure.tree import Slot, Tree


def hand_over_holds(before: Tree, after: Tree, journal: Journal) -> None:
    """A holder works for as long as it exists, so none may stay on a layer that history keeps outside the model."""
    for identity, now in after.aliases.items():
        earlier = before.aliases.get(identity, [])
        left = [slot for slot in earlier if id(slot.module) not in after.places]
        arrived = [slot for slot in now if id(slot.module) not in before.places]
        if not earlier or not (left or arrived):
            continue
        tensor, source = now[0].tensor, after if len(arrived) < len(now) else before
        mask, rows = masks.mask_of(source, tensor), held_rows.frozen_rows(source, tensor)
        for slot in left:
            _release(slot, journal.record)
        if mask is not None or rows is not None:
            for slot in arrived:  # a copy brings holders that the journal could not take back
                _release(slot, lambda change: change.swap())
            journal.set_mask(tensor, mask)
            journal.hold_rows(tensor, rows)


def _release(slot: Slot, make: Callable[[Change], None]) -> None:
    if (own := masks.own_masks(slot.module)).pop(slot.key, None) is not None:
        make(SetMasks(slot.module, own))
    if (rows := held_rows.own_rows(slot.module)).pop(slot.key, None) is not None:
        make(SetRows(slot.module, rows))
