"""Whether a checkpoint numbers its blocks as the model does now, or as it did before `remove` or `duplicate`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from workbench.base.errors import WorkbenchError
from workbench.checkpoints.renaming import Pairs
from workbench.checkpoints.rules import paths_to
from workbench.model.journal.moves import Move
from workbench.model.structure.targets import renamed
from workbench.surgery.loading.places import Place


class BlockNumbering(NamedTuple):
    """The model's state dict at one time."""

    places: Mapping[str, Place]
    present: Mapping[str, str]  # today's name for each that is still there


def numberings(places: Mapping[str, Place], moves: Sequence[Move]) -> list[BlockNumbering]:
    """The present one first."""
    found = [BlockNumbering(places, {name: name for name in places})]
    for move in reversed(moves if any(move.paths for move in moves) else ()):
        later = found[-1].present
        moved = {name: renamed(name, move.paths) for name in move.shapes}
        present = {name: later[new] for name, new in moved.items() if new is not None and new in later}
        earlier = {name: places[present[name]] if name in present else Place(move.shapes[name]) for name in move.shapes}
        found.append(BlockNumbering(earlier, present))
    return found


def _blocks(names: Iterable[str]) -> set[str]:
    return {path for name in names for path in paths_to(name.rpartition(".")[0]) if path[-1:].isdigit()}


def best_numbering(options: list[BlockNumbering], pairings: list[Pairs], origin: str, *, prefer_present: bool) -> int:
    """The one that has a place for most of the checkpoint, and in which no block that moved is left empty."""
    blocks = [_blocks(option.places) for option in options]
    moved = set.union(*blocks) - set.intersection(*blocks)
    for option in options:
        moved |= _blocks(old for old, new in option.present.items() if old != new) - _blocks(
            old for old, new in option.present.items() if old == new
        )
    scores = [(len(pairs), own & moved <= _blocks(pairs.values())) for own, pairs in zip(blocks, pairings, strict=True)]
    first, *rivals = (index for index, score in enumerate(scores) if score == max(scores))
    for rival in () if prefer_present and first == 0 else rivals:
        for name, place in pairings[first].items():
            one, other = options[first].present.get(place), options[rival].present.get(pairings[rival].get(name, ""))
            if one != other:
                raise WorkbenchError(
                    f"Edits have renumbered the model's layers, and '{origin}' could be from before or after them: "
                    f"its {name!r} may be for {repr(one) if one else 'a removed layer'} or for "
                    f"{repr(other) if other else 'a removed layer'}. If it has the present numbers, use match='exact'. "
                    "Otherwise load it before those edits."
                )
    return first
