"""From a request to a proved cut: pick the groups, choose the units, and drop the groups that fail the check."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from workbench.analysis.channels.analysis import Analysis, Removal
from workbench.analysis.channels.checking.proof import Proof, Prover
from workbench.analysis.channels.grouping import MODEL_WIDTH, CoupledGroup
from workbench.base.errors import WorkbenchError, did_you_mean, quoted
from workbench.model.structure.selection import Spec
from workbench.model.structure.sparing import named_outright
from workbench.model.structure.targets import Resolver
from workbench.model.structure.tree import Tree

GROUP_PREFIX = "group:"
Chooser = Callable[[list[CoupledGroup]], Removal]


@dataclass
class CutPlan:
    removal: Removal = field(default_factory=dict)
    proof: Proof | None = None  # None if there is nothing to remove
    failed: dict[CoupledGroup, str] = field(default_factory=dict)


def plan(analysis: Analysis, groups: Iterable[CoupledGroup], choose: Chooser) -> CutPlan:
    """Every round drops at least one group, so this ends."""
    result, prover, groups = CutPlan(), Prover(analysis), list(groups)
    while remaining := [group for group in groups if group not in result.failed]:
        removal = {group: positions for group, positions in choose(remaining).items() if len(positions)}
        if not removal:
            break
        outcome = prover.prove(removal)
        if isinstance(outcome, Proof):
            result.removal, result.proof = removal, outcome
            break
        result.failed |= outcome
    return result


def group_named(analysis: Analysis, tree: Tree, name: str) -> CoupledGroup:
    """The group of that name, or else the one group that the layer of that name makes."""
    name = name.removeprefix(GROUP_PREFIX)
    for group in analysis.groups:
        if group.name == name:
            return group
    if name in tree.layers and len(made := groups_for(analysis, tree, name)) == 1:
        return made[0]
    names = [group.name for group in analysis.groups]
    raise WorkbenchError(f"No channel group is named {name!r}.{did_you_mean(name, names)} See wb.channel_groups().")


def groups_for(analysis: Analysis, tree: Tree, spec: Spec, *, with_spared: bool = False) -> list[CoupledGroup]:
    """The groups that a target names, or whose channels it makes. Those that it only reads are not among them."""
    if spec == "":
        return [group for group in analysis.groups if with_spared or not group.spared]
    if isinstance(spec, list) and spec:
        picked = {group for part in spec for group in _groups_of_part(analysis, tree, part, with_spared)}
        return [group for group in analysis.groups if group in picked]
    return _groups_of_part(analysis, tree, spec, with_spared)


def _groups_of_part(analysis: Analysis, tree: Tree, spec: Spec, with_spared: bool) -> list[CoupledGroup]:
    if isinstance(spec, str) and (spec.startswith(GROUP_PREFIX) or ("@" in spec and spec not in tree.layers)):
        return [group_named(analysis, tree, spec)]
    selection = Resolver(tree, weights=analysis.runnable.weights).select(spec)
    names, named = {tree.first_name(slot.tensor) for slot in selection._slots()}, named_outright(selection)
    made = [group for group in analysis.groups if any(axis.tensor in names for axis in group.makers)]
    if not made:
        _require_unpacked(analysis, selection.parameters)
    made = [group for group in made if with_spared or not group.spared or group.spared in named]
    # Every block writes to the model's width, but who picks a block means what is inside it.
    inside = [group for group in made if group.kind != MODEL_WIDTH or group.members[0].tensor in names]
    return inside or made


def _require_unpacked(analysis: Analysis, names: Iterable[str]) -> None:
    for name in names:
        if (info := analysis.runnable.weights[name]).packed:
            raise WorkbenchError(f"{name!r} {info.obstacle}, whose channels cannot be cut. Slim before quantizing.")


def by_group(
    analysis: Analysis, tree: Tree, targeted: list[CoupledGroup], given: Any, option: str
) -> dict[CoupledGroup, Any]:
    """An option that is given for each group by name, or bare if the target has only one."""
    if isinstance(given, Mapping):
        found = {group_named(analysis, tree, name): value for name, value in given.items()}
        if outside := [group.name for group in found if group not in targeted]:
            raise WorkbenchError(f"{option} names {quoted(outside)}, outside the target. Leave the target out.")
        return found
    open_groups = [group for group in targeted if not group.lock] or targeted
    if len(open_groups) != 1:
        raise WorkbenchError(
            f"The target has {len(open_groups)} groups ({quoted(group.name for group in open_groups)}), so {option} "
            f"must say which it is for: {option}={{name: ...}}."
        )
    return {open_groups[0]: given}
