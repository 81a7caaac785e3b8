"""The names that a model's tensors had before edits moved its layers, so that an older checkpoint still finds them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from workbench.model.journal.journal import Journal
from workbench.model.structure.tree import Tree, is_saved, unwrap
from workbench.tensors.chunks import shape_of

_MOVES: Any = WeakIdKeyDictionary()  # by model, since they outlast a workbench


class Move(NamedTuple):
    shapes: dict[str, tuple[int, ...]]  # the state dict before it
    paths: dict[str, str | None]  # where layers went; None for one that was removed


def moves_of(model: nn.Module) -> tuple[Move, ...]:
    """The earliest first."""
    found: tuple[Move, ...] = _MOVES.get(unwrap(model), ())
    return found


def record_move(before: Tree, paths: Mapping[str, str | None], journal: Journal) -> None:
    shapes = {name: shape_of(slot.tensor) or () for name, slot in before.tensors.items() if is_saved(slot)}
    journal.set_item(_MOVES, unwrap(before.model), (*moves_of(before.model), Move(shapes, dict(paths))))
