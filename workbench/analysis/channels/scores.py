"""How much each unit matters. Scoring is separate from cutting: any score can drive the same cut."""

from collections.abc import Iterable
from typing import Protocol
from weakref import WeakKeyDictionary

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, nn

from workbench.analysis.channels.analysis import Analysis
from workbench.analysis.channels.grouping import CoupledGroup
from workbench.base.errors import WorkbenchError
from workbench.tensors.deferred import Deferred, deferred_of, values_of

Scores = npt.NDArray[np.float64]
_CHUNK = 1 << 18  # elements squared at a time, so that they stay in the cache
_already_read: "WeakKeyDictionary[Deferred, list[Scores]]" = WeakKeyDictionary()


class UnitGroup(Protocol):
    """What a user gives scores or indices for: a coupled group, or a mixture's experts."""

    name: str
    kind: str

    @property
    def size(self) -> int: ...


def magnitudes(analysis: Analysis, groups: Iterable[CoupledGroup]) -> dict[CoupledGroup, Scores]:
    """The L2 norm of all the parameters that would go with each unit."""
    groups = list(groups)
    squares = np.zeros(analysis.units.count)
    sums: dict[str, list[Scores]] = {}
    for axis in dict.fromkeys(axis for group in groups for axis in group.members):
        tensor = analysis.runnable.tensors[axis.tensor]
        if not isinstance(tensor, nn.Parameter) or (tensor.is_meta and not deferred_of(tensor)):
            continue
        if axis.dim > 1:
            along = _squares_by_axis(values_of(tensor).detach().movedim(axis.dim, 0))[0]
        else:
            if axis.tensor not in sums:
                sums[axis.tensor] = _squares_of(tensor)
            along = sums[axis.tensor][axis.dim]
        if np.isnan(along).any():
            raise WorkbenchError(
                f"{axis.tensor!r} holds NaN, so its channels cannot be ranked or checked. Load sound weights first."
            )
        np.add.at(squares, analysis.units_along(axis), along)
    return {group: np.sqrt(squares[group.units]) for group in groups}


def _squares_of(tensor: Tensor) -> list[Scores]:
    """Weights that are still in their checkpoint are read only once."""
    if (deferred := deferred_of(tensor)) is None:
        return _squares_by_axis(tensor.detach())
    if deferred not in _already_read:
        _already_read[deferred] = _squares_by_axis(deferred.read().tensor)
    return _already_read[deferred]


def _squares_by_axis(tensor: Tensor) -> list[Scores]:
    """Sums of squares for each index of the first axis and of the second, in one pass."""
    tensor = tensor.abs() if tensor.is_complex() else tensor
    if tensor.ndim == 1:
        return [np.square(tensor.to("cpu", torch.float64).numpy())]
    rows, columns = [], torch.zeros((), device=tensor.device)
    for chunk in tensor.split(max(1, _CHUNK // max(1, tensor[0].numel()))):
        squared = chunk.float().square().flatten(1)
        rows.append(squared.sum(1))
        columns = columns + squared.sum(0)
    by_axis = (torch.cat(rows), columns.view(tensor.shape[1], -1).sum(1))
    return [sums.to("cpu", torch.float64).numpy() for sums in by_axis]


def given_scores(group: UnitGroup, values: object) -> Scores:
    try:
        scores = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError):
        scores = np.empty(0)
    if scores.shape != (group.size,) or np.isnan(scores).any():
        raise WorkbenchError(
            f"{group.name!r} has {group.size:,} {group.kind}, so its scores must be {group.size:,} numbers, none NaN."
        )
    return scores
