"""Constraints follow a parameter when an edit gives it other owners or other values."""

from collections.abc import Callable

from workbench.base.errors import quoted
from workbench.model.journal.changes import Change, Resize, SetConstraints, Write
from workbench.model.journal.journal import Journal
from workbench.model.state.parameter_constraints import parameter_constraints
from workbench.model.structure.tree import Slot, Tree


def hand_over_constraints(before: Tree, after: Tree, journal: Journal) -> None:
    """A constraint works for as long as it exists, so none may stay on a layer that history keeps outside the model."""
    for identity, now in after.aliases.items():
        earlier = before.aliases.get(identity, [])
        left = [slot for slot in earlier if id(slot.module) not in after.places]
        arrived = [slot for slot in now if id(slot.module) not in before.places]
        if not earlier or not (left or arrived):
            continue
        tensor, source = now[0].tensor, after if len(arrived) < len(now) else before
        values = {kind: kind.of(source, tensor) for kind in parameter_constraints()}
        for slot in left:
            _release(slot, journal.record)
        if any(value is not None for value in values.values()):
            for slot in arrived:  # a copy brings constraints that the journal could not take back
                _release(slot, lambda change: change.swap())
            for kind, value in values.items():
                journal.constrain(kind, tensor, value)


def settle_constraints(journal: Journal, start: int) -> list[str]:
    """Bring what the changes from `start` on have written back within its constraints. Returns notes."""
    written = {id(each.tensor): each.tensor for each in journal.changes[start:] if isinstance(each, Write | Resize)}
    moved: dict[str, list[str]] = {}
    for tensor in written.values():
        for kind, value in journal.constraints(tensor).items():
            if (settled := kind.settled(value, tensor)) is not None:
                journal.constrain(kind, tensor, settled[0])
                journal.write(tensor, settled[1])
                moved.setdefault(kind.when_settled, []).append(journal._slots(tensor)[0].name)
    return [text.format(owners=quoted(names)) for text, names in moved.items()]


def _release(slot: Slot, make: Callable[[Change], None]) -> None:
    for kind in parameter_constraints():
        if (own := kind.on(slot.module)).pop(slot.key, None) is not None:
            make(SetConstraints(kind, slot.module, own))
