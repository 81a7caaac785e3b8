"""Which units to remove: how many a group can legally lose, and the lowest-scoring choice of that many."""

import functools
import math
from collections.abc import Mapping

import numpy as np

from workbench.analysis.channels.grouping import HEADS, KEY_VALUE_GROUPS, Counts, CoupledGroup
from workbench.analysis.channels.scores import Scores, UnitGroup
from workbench.analysis.channels.tracing.fields import Indices
from workbench.base.errors import WorkbenchError

# A global ranking leaves each group at least this share of what an even cut would, so that none is cut to a thread.
_GLOBAL_FLOOR = 0.2
_SOLVER_NODES = 200


def step_of(group: CoupledGroup) -> int | None:
    """How many units go at a time when every class loses the same share. None if that breaks a balance."""
    sizes = np.bincount(group.classes)
    return None if (group.constraints @ sizes).any() else group.size // math.gcd(*sizes.tolist())


def lowest(group: CoupledGroup, scores: Scores, wanted: float, multiple_of: int = 1) -> Indices:
    """The positions of about `wanted` units with low scores. It rounds to a legal count, down on a tie."""
    counts = _counts_by_class(group, wanted, _unit_multiple(group, multiple_of))
    order = np.lexsort((-np.arange(group.size), scores, group.classes))
    starts = np.searchsorted(group.classes[order], np.arange(len(counts)))
    return np.sort(np.concatenate([order[start : start + count] for start, count in zip(starts, counts, strict=True)]))


def _unit_multiple(group: CoupledGroup, multiple_of: int) -> int:
    return 1 if group.kind in (HEADS, KEY_VALUE_GROUPS) else multiple_of // math.gcd(multiple_of, group.span)


def _counts_by_class(group: CoupledGroup, wanted: float, multiple: int) -> Counts:
    sizes = np.bincount(group.classes)
    if wanted <= 0:
        return sizes * 0
    if step := step_of(group):
        legal = np.arange(0, group.size, step)
        legal = legal[(group.size - legal) % multiple == 0]
        count = int(legal[np.argmin(np.abs(legal - wanted + 1e-9))]) if len(legal) else 0
        if len(sizes) == 1 or step * 8 <= group.size or abs(count - wanted) < 1:
            return sizes * count // group.size
    rows = tuple(map(tuple, group.constraints.tolist()))
    return np.array(_solve(tuple(sizes.tolist()), rows, wanted, multiple), np.int64)


@functools.lru_cache(maxsize=1024)
def _solve(sizes: tuple[int, ...], rows: tuple[tuple[int, ...], ...], wanted: float, multiple: int) -> list[int]:
    """Balanced counts that come near `wanted` in all, and near an even share in each class."""
    from scipy.optimize import Bounds, LinearConstraint, milp

    count, total = len(sizes), sum(sizes)
    # The unknowns: each class's count; its distance from the even share; the total's distance; the width's multiple.
    counted = np.vstack([np.eye(count), np.ones(count)])
    goals = np.append(np.array(sizes) * wanted / total, wanted - 1e-3)
    slack, unused = np.eye(count + 1), np.zeros((count + 1, 1))
    constraints = [
        LinearConstraint(np.hstack([counted, -slack, unused]), ub=goals),
        LinearConstraint(np.hstack([counted, slack, unused]), lb=goals),
        LinearConstraint(np.hstack([np.array(rows), np.zeros((len(rows), count + 2))]), 0, 0),
        LinearConstraint(np.concatenate([np.ones(count), np.zeros(count + 1), [multiple]]), total, total),
    ]
    solution = milp(
        np.concatenate([np.zeros(count), np.ones(count), [4, 0]]),
        constraints=constraints,
        integrality=[1] * count + [0] * (count + 1) + [1],
        bounds=Bounds([0] * (2 * count + 1) + [1], [max(1, size - 1) for size in sizes] + [np.inf] * (count + 2)),
        options={"node_limit": _SOLVER_NODES},
    )
    return [0] * count if solution.x is None else [round(value) for value in solution.x[:count]]


def shares_of_one_ranking(scores: Mapping[CoupledGroup, Scores], amount: float) -> dict[CoupledGroup, float]:
    """How many units each group loses when all are ranked together, each by its score over its group's mean."""
    relative, owners = [], []
    for position, (group, values) in enumerate(scores.items()):
        floor = max(1, math.ceil(group.size * (1 - amount) * _GLOBAL_FLOOR))
        candidates = np.sort(values)[: group.size - floor]
        scale = np.abs(values[np.isfinite(values)]).sum() / group.size
        relative.append(candidates / (scale or 1))
        owners.append(np.full(len(candidates), position))
    total = round(amount * sum(group.size for group in scores))
    losers = np.concatenate(owners)[np.argsort(np.concatenate(relative), kind="stable")[:total]]
    return dict(zip(scores, np.bincount(losers, minlength=len(scores)).tolist(), strict=True))


def given_positions(group: UnitGroup, indices: object) -> Indices:
    """A user's indices, checked, sorted and counted from the start."""
    if not isinstance(indices, list) or not all(type(index) is int for index in indices):
        raise WorkbenchError(f"The indices for {group.name!r} must be a list of whole numbers, but are {indices!r}.")
    if outside := [index for index in indices if not -group.size <= index < group.size]:
        raise WorkbenchError(
            f"{group.name!r} has {group.size:,} {group.kind}, so there is no index {outside[0]}. "
            f"Use 0 to {group.size - 1}."
        )
    return np.unique(np.array(indices, np.intp) % group.size)


def given_indices(group: CoupledGroup, indices: object) -> Indices:
    positions = given_positions(group, indices)
    if len(positions) == group.size:
        raise WorkbenchError(
            f"That would remove all {group.size:,} {group.kind} of {group.name!r}. Keep at least one, "
            "or take out the whole block with wb.remove()."
        )
    if (group.constraints @ np.bincount(group.classes[positions], minlength=group.constraints.shape[1])).any():
        raise WorkbenchError(
            f"{group.name!r} is divided into parts, by a grouped convolution, a GroupNorm or a split, that must each "
            "lose the same number. These indices do not. Give scores= instead, and a balanced choice is made."
        )
    return positions
