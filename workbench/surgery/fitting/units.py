"""What each unit that a layer reads is worth, once the layer has been refitted without it."""

import math

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from workbench.surgery.fitting.regression import inverse

_ROUNDS = 24
_CANDIDATES = 3  # times as many as a round removes


class Surgeon:
    """The optimal-brain-surgeon rule for whole units. Each row of the weights is scaled by how much it matters."""

    def __init__(self, weights_goi: Tensor, hessian_gii: Tensor | None) -> None:
        self._weights_goi = weights_goi
        self._inverse_gii = None if hessian_gii is None else inverse(hessian_gii)

    def costs(self, columns_us: Tensor) -> npt.NDArray[np.float64]:
        """For units with these columns: the error that each adds when the cheapest are removed first.

        The costs are smoothed so that they rise in that order, and so can serve as scores too.
        """
        from scipy.optimize import isotonic_regression

        (units, span), columns = columns_us.shape, columns_us.flatten().to(self._weights_goi.device)
        weights_goi = self._weights_goi[:, :, columns]
        if self._inverse_gii is None:
            return weights_goi.square().sum((0, 1)).view(units, span).sum(1).cpu().double().numpy()
        rest = _Remaining(weights_goi.mT.contiguous(), self._inverse_gii[:, columns][:, :, columns], span)
        order, added = rest.remove_all(math.ceil(units / _ROUNDS))
        rising = isotonic_regression(np.nan_to_num(added).clip(min=0)).x
        costs = np.empty(units)
        costs[order] = rising + (rising + 1e-30) * 1e-9 * np.arange(units)
        return costs


class _Remaining:
    """Weights, a row for each column of the layer, and the inverse Hessian of those columns. A unit is `span` rows."""

    def __init__(self, weights_gio: Tensor, inverse_gii: Tensor, span: int) -> None:
        self.weights_gio, self.inverse_gii, self.span = weights_gio, inverse_gii, span

    def remove_all(self, per_round: int) -> tuple[list[int], list[float]]:
        """Each round tries its cheapest candidates one by one, or it would take two twins as both being free."""
        names = torch.arange(self.inverse_gii.shape[1] // self.span, device=self.inverse_gii.device)
        order, added = [], []
        while len(names):
            candidates = self._costs().argsort(stable=True)[: _CANDIDATES * per_round]
            rows = self._rows(candidates)
            few = _Remaining(self.weights_gio[:, rows], self.inverse_gii[:, rows][:, :, rows], self.span)
            picks, costs = few._remove_singly(min(per_round, len(names)))
            gone = candidates[picks]
            order += names[gone].tolist()
            added += costs
            stays = torch.ones_like(names, dtype=torch.bool).index_fill_(0, gone, False).nonzero()[:, 0]
            self._eliminate(self._rows(gone), self._rows(stays))
            names = names[stays]
        return order, added

    def _remove_singly(self, count: int) -> tuple[list[int], list[float]]:
        picks: list[int] = []
        added = []
        for _ in range(count):
            costs = self._costs().nan_to_num(torch.finfo(torch.float32).max)
            costs[picks] = torch.inf
            picks.append(pick := int(costs.argmin()))
            added.append(float(costs[pick]))
            own = slice(pick * self.span, (pick + 1) * self.span)
            shares = _solve(self.inverse_gii[:, own, own], self.inverse_gii[:, own]).mT
            self.weights_gio.baddbmm_(shares, self.weights_gio[:, own].clone(), alpha=-1)
            self.inverse_gii.baddbmm_(shares, self.inverse_gii[:, own].clone(), alpha=-1)
            self.inverse_gii[:, own, own].diagonal(dim1=1, dim2=2).fill_(1)  # it is zero now, and still gets inverted
        return picks, added

    def _rows(self, units: Tensor) -> Tensor:
        return (units[:, None] * self.span + torch.arange(self.span, device=units.device)).flatten()

    def _costs(self) -> Tensor:
        blocks = self.inverse_gii.unflatten(2, (-1, self.span)).unflatten(1, (-1, self.span))
        blocks_guss, weights_guso = (
            blocks.diagonal(dim1=1, dim2=3).movedim(3, 1),
            self.weights_gio.unflatten(1, (-1, self.span)),
        )
        return _solve(blocks_guss, weights_guso @ weights_guso.mT).diagonal(dim1=2, dim2=3).sum((0, 2))

    def _eliminate(self, gone: Tensor, stays: Tensor) -> None:
        links = self.inverse_gii[:, gone]
        across = links[:, :, stays]
        shares = _solve(links[:, :, gone], across).mT
        self.weights_gio = self.weights_gio[:, stays].baddbmm_(shares, self.weights_gio[:, gone], alpha=-1)
        self.inverse_gii = self.inverse_gii[:, stays][:, :, stays].baddbmm_(shares, across, alpha=-1)


def _solve(matrix: Tensor, right: Tensor) -> Tensor:
    solution: Tensor = right / matrix if matrix.shape[-1] == 1 else torch.linalg.solve_ex(matrix, right)[0]
    return solution
