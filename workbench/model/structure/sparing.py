"""Routers, constants and adapters are left out of an edit, unless its target names them."""

from collections import defaultdict
from collections.abc import Iterable

from workbench.base.errors import quoted
from workbench.model.structure.selection import Selection
from workbench.model.structure.targets import Resolver, literal_names
from workbench.model.structure.weights import WeightInfo


def named_outright(selection: Selection) -> set[str]:
    """The tensors under each part of the target, such as '*.gate', whose weights are all ones that edits spare."""
    weights, named = selection._weights, set[str]()
    if not any(weights[slot].spared for slot in selection._slots()):
        return named
    resolver = Resolver(selection._tree, weights=weights)
    for part in literal_names(selection._spec):
        if part in selection._tree.layers:
            names = [slot.name for slot in selection._tree.layers[part].parameters()] if part else []
        else:
            names = [name for name in resolver._members(part) if name in selection._tree.tensors]
        if all(weights[name].spared or weights[name].role == "other" for name in names):
            named.update(names)
    return named


def spared_notes(left: Iterable[WeightInfo]) -> list[str]:
    """Nobody expects an edit to reach an adapter, so those go unmentioned."""
    names = defaultdict(list)
    for info in left:
        if info.role in ("router", "constant"):
            names[info.role].append(info.slot.name)
    return [
        f"Left out the {role}{'s' * (len(each) > 1)} {quoted(each)}. Name one to include it."
        for role, each in names.items()
    ]
