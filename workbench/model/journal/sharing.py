"""Models that were built on another's tensors. A cut of one would leave the other with sizes that no longer fit."""

import weakref
from collections.abc import Sequence

from torch import nn

from workbench.base.errors import WorkbenchError, quoted
from workbench.model.journal.changes import Change, Resize
from workbench.model.structure.tree import Tree

_sharing: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def note_shared(original: nn.Module, built: nn.Module) -> None:
    _sharing.update((original, built))


def shared_tensors() -> set[int]:
    """The ids of all tensors in such models, and in the ones that they were built on."""
    return {id(tensor) for model in list(_sharing) for tensor in (*model.parameters(), *model.buffers())}


def check_sizes_are_own(model: nn.Module, changes: Sequence[Change]) -> None:
    """Refuse changes that have resized a tensor which such a model, still alive, also uses."""
    resized = {id(c.tensor) for c in changes if isinstance(c, Resize) and c.tensor.shape != c.other.shape}
    if not resized or not _sharing:
        return
    own = Tree(model).places
    for other in list(_sharing):
        tree = Tree(other)
        if own.keys() & tree.places.keys():
            continue  # the model itself, or one that it is a part of
        if names := [name for name, slot in tree.tensors.items() if id(slot.tensor) in resized]:
            raise WorkbenchError(
                f"This would resize {quoted(names)} of a {type(other).__name__} that shares tensors with this model, "
                "and break it. Nothing was changed. Delete that model first, or build without share=True."
            )
