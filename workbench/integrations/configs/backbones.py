"""The outputs of a transformers backbone in which each block is a stage, as in DINOv2 and BEiT."""

from collections.abc import Iterable
from typing import Any

from workbench.base.errors import WorkbenchError
from workbench.model.structure.reordering import Reordering
from workbench.model.structure.tree import MAX_LAYERS

OUT_INDICES = "out_indices"


def _stage_names(depth: int) -> list[str]:
    return ["stem", *(f"stage{number}" for number in range(1, depth + 1))]


def moved_out_indices(config: Any, depth: int, reorderings: Iterable[Reordering]) -> list[int] | None:
    """For a config that is about to get this depth. None if it is no such backbone's."""
    for each in reorderings:
        if len(each.sources) == depth and vars(config).get("stage_names") == _stage_names(each.length):
            indices = vars(config).get(f"_{OUT_INDICES}") or ()
            return sorted({each.count_before(index % (each.length + 1)) for index in indices}) or None
    return None


def stage_fields(depth: int, out_indices: list[Any]) -> dict[str, list[Any]]:
    """The three fields that must agree."""
    if not all(type(index) is int and 0 <= index <= depth for index in out_indices):
        raise WorkbenchError(f"The recorded out_indices, {out_indices}, do not fit a backbone of {depth} blocks.")
    if depth > MAX_LAYERS:
        raise WorkbenchError(f"A model may have up to {MAX_LAYERS:,} layers, but the recorded depth is {depth:,}.")
    names = _stage_names(depth)
    return {"stage_names": names, OUT_INDICES: out_indices, "out_features": [names[index] for index in out_indices]}
