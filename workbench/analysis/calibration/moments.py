"""Weighted sums over the rows that a weight multiplies: all that a least-squares fit needs."""

import torch
from torch import Tensor

from workbench.analysis.calibration.products import MatmulLayout
from workbench.base.errors import WorkbenchError
from workbench.tensors.casting import arithmetic_dtype

_COPIES = 4  # a solver holds about this many matrices of the Gram matrix's size
_STRIP = 384  # the Gram matrix is symmetric, so only strips of its upper half are summed


def bytes_needed(layout: MatmulLayout, weight: Tensor) -> int:
    return _COPIES * layout.groups * layout.inputs**2 * arithmetic_dtype(weight.dtype).itemsize


class Moments:
    """After `finish`, these are means and covariances, on the weight's device. Axes: groups, outputs, inputs.

    Inputs are summed relative to the mean of the first rows, or a large constant would drown their spread in rounding.
    """

    def __init__(self, layout: MatmulLayout, weight: Tensor, *, gram: bool, targets: bool = False) -> None:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(layout.groups, *shape, dtype=arithmetic_dtype(weight.dtype), device=weight.device)

        inputs, outputs = layout.inputs, layout.outputs
        self.total_g, self._squared_total_g = zeros(), zeros()
        self.mean_gi, self.variance_gi, self._origin_gi = zeros(inputs), zeros(inputs), zeros(inputs)
        self.covariance_gii = zeros(inputs, inputs) if gram else None
        self.target_go = zeros(outputs) if targets else None
        self.cross_goi = zeros(outputs, inputs) if targets and gram else None

    @property
    def rows(self) -> float:
        """How many rows of equal weight would say as much."""
        rows_g = self.total_g.square() / self._squared_total_g
        return max(1.0, float(rows_g.nan_to_num(torch.inf).min().nan_to_num(posinf=0)))

    @property
    def squares_gi(self) -> Tensor:
        return self.variance_gi + self.mean_gi.square()

    def gram_gii(self) -> Tensor | None:
        """The mean of `x xᵀ`."""
        if self.covariance_gii is None:
            return None
        return self.covariance_gii.baddbmm(self.mean_gi[:, :, None], self.mean_gi[:, None])

    def add(self, part: slice, x_gri: Tensor, y_gro: Tensor | None, weight: float = 1.0) -> None:
        if not x_gri.shape[1]:
            return
        x_gri = x_gri.to(self.mean_gi)
        if not self.total_g[part].any():
            self._origin_gi[part] = x_gri.mean(1)
        x_gri = x_gri - self._origin_gi[part, None]
        self.total_g[part] += weight * x_gri.shape[1]
        self._squared_total_g[part] += weight**2 * x_gri.shape[1]
        self.mean_gi[part] += weight * x_gri.sum(1)
        if self.covariance_gii is None:
            self.variance_gi[part] += weight * x_gri.square_().sum(1)
        else:
            for start in range(0, x_gri.shape[2], _STRIP):
                strip, total = slice(start, start + _STRIP), self.covariance_gii[part]
                _add_product(total[:, strip, start:], x_gri[:, :, strip].mT, x_gri[:, :, start:], weight)
        if y_gro is not None and self.target_go is not None:
            y_gro = y_gro.to(x_gri)
            self.target_go[part] += weight * y_gro.sum(1)
            if self.cross_goi is not None:
                _add_product(self.cross_goi[part], y_gro.mT, x_gri, weight)

    def finish(self, name: str, *, distributed: bool) -> None:
        self._divide(self.total_g, self.mean_gi, self.target_go, *self._spreads)
        self._add_offsets(self.mean_gi, self.target_go, -1)
        self.mean_gi += self._origin_gi
        if distributed:
            self._pool_ranks()
        if self.covariance_gii is not None:
            self.covariance_gii.triu_().add_(self.covariance_gii.triu(1).mT)
            self.variance_gi.copy_(self.covariance_gii.diagonal(dim1=1, dim2=2))
        self.variance_gi.clamp_min_(0)
        self.variance_gi[self.total_g == 0] = 1  # a group that saw no rows is ranked by its weights alone
        if not all(t is None or t.sum().isfinite() for t in (self.squares_gi, self.target_go, *self._spreads)):
            raise not_finite(name)

    @property
    def _spreads(self) -> tuple[Tensor | None, ...]:
        return self.variance_gi, self.covariance_gii, self.cross_goi

    def _add_offsets(self, x_gi: Tensor, y_go: Tensor | None, sign: int) -> None:
        self.variance_gi.addcmul_(x_gi, x_gi, value=sign)
        for total, left in ((self.covariance_gii, x_gi), (self.cross_goi, y_go)):
            if total is not None and left is not None:
                total.baddbmm_(left[:, :, None], x_gi[:, None], alpha=sign)

    def _pool_ranks(self) -> None:
        """The spread of all the data is that within each rank plus that between the ranks' means."""
        own_g, mean_gi = self.total_g.clone(), self.mean_gi.clone()
        target_go = None if self.target_go is None else self.target_go.clone()
        torch.distributed.all_reduce(self.total_g)
        torch.distributed.all_reduce(self._squared_total_g)

        def average(*tensors: Tensor | None) -> None:
            self._divide((self.total_g / own_g).nan_to_num(1), *tensors)
            for tensor in tensors:
                if tensor is not None:
                    torch.distributed.all_reduce(tensor)

        average(self.mean_gi, self.target_go)
        gap_go = None if target_go is None or self.target_go is None else target_go - self.target_go
        self._add_offsets(mean_gi - self.mean_gi, gap_go, 1)
        average(*self._spreads)

    @staticmethod
    def _divide(by_g: Tensor, *tensors: Tensor | None) -> None:
        for tensor in tensors:
            if tensor is not None:
                tensor /= by_g.where(by_g > 0, 1).view(-1, *[1] * (tensor.ndim - 1))


def not_finite(name: str) -> WorkbenchError:
    return WorkbenchError(
        f"On the calibration data, the activations at {name!r} hold NaN or infinity. Nothing was changed. Check the "
        "data and the weights up to that layer; in float16, try bfloat16 or float32."
    )


def _add_product(total: Tensor, left: Tensor, right: Tensor, weight: float) -> None:
    if len(total) == 1:  # the batched form would copy a strided result
        total[0].addmm_(left[0], right[0], alpha=weight)
    else:
        total.add_(left @ right, alpha=weight)
