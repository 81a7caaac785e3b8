"""What each unit that a layer reads is worth, once the layer has been refitted without it."""

import math
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from workbench.analysis.solvers.regression import inverse

Array = Any  # of NumPy, which is quicker than PyTorch at thousands of small steps
_HUGE = 1e300
_ROUNDS = 24
_CANDIDATES = 3  # times as many as a round removes


class OptimalBrainSurgeon:
    """The optimal-brain-surgeon rule for whole units. Each row of the weights is scaled by how much it matters."""

    def __init__(self, weights_goi: Tensor, hessian_gii: Tensor | None) -> None:
        self._weights_goi = weights_goi
        self._inverse_gii = None if hessian_gii is None else inverse(hessian_gii)

    def costs(self, columns_us: Tensor, emphasis_u: Tensor | None = None) -> npt.NDArray[np.float64]:
        """For units with these columns: the error that each adds, times its emphasis, when the cheapest go first.

        The costs are smoothed so that they rise in that order, and so can serve as scores too.
        """
        from scipy.optimize import isotonic_regression

        (units, span), columns = columns_us.shape, columns_us.flatten().to(self._weights_goi.device)
        emphasis = np.ones(units) if emphasis_u is None else _array(emphasis_u)
        weights_gio = self._weights_goi.mT.index_select(1, columns)
        if self._inverse_gii is None:
            return np.asarray(_array(weights_gio.square().sum((0, 2)).view(units, span).sum(1)) * emphasis)
        rest = _Remaining(weights_gio, _square_part(self._inverse_gii, columns), span)
        with np.errstate(all="ignore"):
            order, added = rest.remove_all(math.ceil(units / _ROUNDS), emphasis)
        rising = isotonic_regression(np.nan_to_num(added).clip(min=0)).x
        costs = np.empty(units)
        costs[order] = rising + (rising + 1e-30) * 1e-9 * np.arange(units)
        return costs


class _Remaining:
    """Weights, a row for each column of the layer, and the inverse Hessian of those columns. A unit is `span` rows."""

    def __init__(self, weights_gio: Tensor, inverse_gii: Tensor, span: int) -> None:
        self.weights_gio, self.inverse_gii, self.span = weights_gio, inverse_gii, span

    def remove_all(self, per_round: int, emphasis: Array) -> tuple[list[int], list[float]]:
        """Each round tries its cheapest candidates one by one, or it would take two twins as both being free."""
        names = np.arange(len(emphasis))
        order, added = [], []
        while len(names):
            weights_guso = self.weights_gio.unflatten(1, (-1, self.span))
            blocks = self.inverse_gii.unflatten(2, (-1, self.span)).unflatten(1, (-1, self.span))
            alone = _costs(_array(blocks.diagonal(dim1=1, dim2=3).movedim(3, 1)), _array(_squares(weights_guso)))
            candidates = np.argsort(alone * emphasis[names], kind="stable")[: _CANDIDATES * per_round]
            rows = self._rows(candidates)
            few = _array(_square_part(self.inverse_gii, rows)), _array(_squares(self.weights_gio[:, rows]))
            picks, costs = _remove_singly(*few, emphasis[names[candidates]], min(per_round, len(names)))
            gone = candidates[picks]
            order += names[gone].tolist()
            added += costs
            stays = np.delete(np.arange(len(names)), gone)
            self._eliminate(self._rows(gone), self._rows(stays))
            names = names[stays]
        return order, added

    def _rows(self, units: Array) -> Tensor:
        return torch.from_numpy(units[:, None] * self.span + np.arange(self.span)).flatten().to(self.inverse_gii.device)

    def _eliminate(self, gone: Tensor, stays: Tensor) -> None:
        links = self.inverse_gii[:, gone]
        across = links[:, :, stays]
        shares = torch.linalg.solve_ex(links[:, :, gone], across)[0].mT
        self.weights_gio = self.weights_gio.index_select(1, stays).baddbmm_(shares, self.weights_gio[:, gone], alpha=-1)
        self.inverse_gii = _square_part(self.inverse_gii, stays).baddbmm_(shares, across, alpha=-1)


def _remove_singly(
    inverse_gii: Array, squares_gii: Array, emphasis: Array, count: int
) -> tuple[list[int], list[float]]:
    """`squares` is the weights times their transpose. Of the two matrices, only what the next pick needs is updated."""
    groups, size, _ = inverse_gii.shape
    span = size // len(emphasis)

    times: Any = np.multiply if span == 1 else np.matmul  # NumPy is slow at a stack of 1×1 matrices

    def by_unit(rows_gsi: Array) -> Array:
        return rows_gsi.reshape(groups, span, -1, span).swapaxes(1, 2)

    inverse_guss, squares_guss = (
        np.einsum("gusut->gust", each.reshape(groups, -1, span, len(emphasis), span)).copy()
        for each in (inverse_gii, squares_gii)
    )
    # So far, the inverse has lost sharesᵀ links, and the squares have lost sharesᵀ pulls and its transpose.
    shares, links, pulls = np.zeros((3, groups, count * span, size))
    picks: list[int] = []
    added, is_gone, identity = [], np.zeros(len(emphasis), bool), np.eye(span)
    while True:
        costs = np.fmin(_costs(inverse_guss, squares_guss) * emphasis, _HUGE)
        costs[is_gone] = np.inf
        past, now = slice(len(picks) * span), slice(len(picks) * span, (len(picks) + 1) * span)
        picks.append(pick := int(costs.argmin()))
        added.append(float(costs[pick]))
        if len(picks) == count:
            return picks, added
        own = slice(pick * span, (pick + 1) * span)
        links[:, now] = inverse_gii[:, own] - shares[:, past, own].mT @ links[:, past]
        shares[:, now] = _solve(links[:, now, own], links[:, now])
        squares = squares_gii[:, own] - shares[:, past, own].mT @ pulls[:, past]
        squares -= pulls[:, past, own].mT @ shares[:, past]
        pulls[:, now] = squares - squares[:, :, own] @ shares[:, now] / 2
        shares_guss = by_unit(shares[:, now]).mT
        inverse_guss -= times(shares_guss, by_unit(links[:, now]))
        half = times(shares_guss, by_unit(pulls[:, now]))
        squares_guss -= half + half.mT
        is_gone[pick], inverse_guss[:, pick] = True, identity  # it is zero now, and still gets inverted


def _costs(inverse_guss: Array, squares_guss: Array) -> Array:
    return np.einsum("guss->u", _solve(inverse_guss, squares_guss))


def _solve(matrix: Array, right: Array) -> Array:
    if matrix.shape[-1] == 1:
        return right / matrix
    return torch.linalg.solve_ex(torch.from_numpy(matrix), torch.from_numpy(right))[0].numpy()


def _squares(rows: Tensor) -> Tensor:
    return rows.square().sum(-1, keepdim=True) if rows.shape[-2] == 1 else rows @ rows.mT


def _square_part(matrix_gii: Tensor, rows: Tensor) -> Tensor:
    return matrix_gii.index_select(1, rows).gather(2, rows.expand(len(matrix_gii), len(rows), -1))


def _array(tensor: Tensor) -> Array:
    return tensor.cpu().double().numpy()
