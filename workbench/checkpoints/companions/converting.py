"""Casting and renaming that leave every group whole."""

from collections.abc import Mapping

import torch

from workbench.base.errors import WorkbenchError, quoted
from workbench.checkpoints.companions.combining import find_groups
from workbench.checkpoints.companions.group import Group, Origin
from workbench.checkpoints.stored import Tensors, dtype_name, refusal


def dequantized_by(goals: Mapping[str, torch.dtype], groups: list[Group]) -> list[Group]:
    """The quantized groups whose codes are to get a wider float type. No other cast may touch such a group."""
    chosen = []
    for group in groups:
        changed = [name for name, part in group.parts.items() if goals.get(name, part.dtype) != part.dtype]
        if not changed or not group.is_quantized:
            continue
        if group.problem:
            raise refusal(group.name, group.problem)
        goal = goals[changed[0]]
        if changed[0] != group.main or not goal.is_floating_point or goal.itemsize < 2:
            raise WorkbenchError(
                f"Casting {quoted(changed)} to {dtype_name(goal)} would change what the codes of {group.name!r} "
                f"({group.kind}) stand for. Cast that weight to float16 or wider to dequantize it, or leave its layer "
                "out of dtype=."
            )
        chosen.append(group)
    return chosen


def require_whole_after_renaming(tensors: Tensors, groups: list[Group], names: Mapping[str, str]) -> None:
    moved = [group for group in groups if any(names.get(name, name) != name for name in group.parts)]
    if not moved:
        return
    renamed = {names[name]: tensor for name, tensor in tensors.items()}
    found = {frozenset(_stored_names(group, renamed)) for group in find_groups(renamed, Origin(lambda _: {}))}
    for group in moved:
        if frozenset(after := [names[name] for name in _stored_names(group, tensors)]) not in found:
            raise WorkbenchError(
                f"rename= turns {quoted(group.parts)} into {quoted(after)}, which are no longer one weight "
                f"({group.kind}). Rename their layer, so that they stay together."
            )


def _stored_names(group: Group, tensors: Tensors) -> list[str]:
    """The weight under an adapter may be a group itself, with a name that no tensor has."""
    return [
        part.main if isinstance(part, Group) and name not in tensors else name for name, part in group.parts.items()
    ]
