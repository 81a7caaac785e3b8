"""Weighted sums over the rows that a weight multiplies: all that a least-squares fit needs."""

import torch
from torch import Tensor

from workbench.errors import WorkbenchError
from workbench.measure.calibration.products import Layout

_COPIES = 4  # a solver holds about this many matrices of the Gram matrix's size
_STRIP = 384  # the Gram matrix is symmetric, so only strips of its upper half are summed


def arithmetic_dtype(weight: Tensor) -> torch.dtype:
    return torch.promote_types(weight.dtype, torch.float32)


def bytes_needed(layout: Layout, weight: Tensor) -> int:
    return _COPIES * layout.groups * layout.inputs**2 * arithmetic_dtype(weight).itemsize


class Moments:
    """After `finish`, these are means, on the weight's device. Axes: groups, outputs, inputs."""

    def __init__(self, layout: Layout, weight: Tensor, *, gram: bool, targets: bool = False) -> None:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(layout.groups, *shape, dtype=arithmetic_dtype(weight), device=weight.device)

        inputs, outputs = layout.inputs, layout.outputs
        self.total_g, self._squared_total_g = zeros(), zeros()
        self.mean_gi, self.squares_gi = zeros(inputs), zeros(inputs)
        self.gram_gii = zeros(inputs, inputs) if gram else None
        self.target_go = zeros(outputs) if targets else None
        self.cross_goi = zeros(outputs, inputs) if targets and gram else None

    @property
    def rows(self) -> float:
        """How many rows of equal weight would say as much."""
        return max(1.0, float((self.total_g.square() / self._squared_total_g).nan_to_num().min()))

    def add(self, part: slice, x_gri: Tensor, y_gro: Tensor | None, weights_r: Tensor | None) -> None:
        x_gri = x_gri.to(self.mean_gi)
        weights_r = x_gri.new_ones(x_gri.shape[1]) if weights_r is None else weights_r.to(x_gri)
        weighted_gri = x_gri * weights_r[:, None]
        self.total_g[part] += weights_r.sum()
        self._squared_total_g[part] += weights_r.square().sum()
        self.mean_gi[part] += weighted_gri.sum(1)
        if self.gram_gii is None:
            self.squares_gi[part] += weighted_gri.mul_(x_gri).sum(1)
        else:
            for start in range(0, x_gri.shape[2], _STRIP):
                strip = slice(start, start + _STRIP)
                _add_product(self.gram_gii[part, strip, start:], weighted_gri[:, :, strip].mT, x_gri[:, :, start:])
        if y_gro is not None and self.target_go is not None:
            y_gro = y_gro.to(x_gri)
            self.target_go[part] += weights_r @ y_gro
            if self.cross_goi is not None:
                _add_product(self.cross_goi[part], y_gro.mT, weighted_gri)

    def finish(self, name: str, *, distributed: bool) -> None:
        optional = (self.gram_gii, self.target_go, self.cross_goi)
        sums = [self.mean_gi, self.squares_gi, *(tensor for tensor in optional if tensor is not None)]
        if distributed:
            for tensor in (self.total_g, self._squared_total_g, *sums):
                torch.distributed.all_reduce(tensor)
        for tensor in sums:
            tensor /= self.total_g.clamp_min(torch.finfo(tensor.dtype).tiny).view(-1, *[1] * (tensor.ndim - 1))
        if self.gram_gii is not None:
            self.gram_gii.triu_().add_(self.gram_gii.triu(1).mT)
            self.squares_gi.copy_(self.gram_gii.diagonal(dim1=1, dim2=2))
        if not all(bool(tensor.sum().isfinite()) for tensor in sums):
            raise not_finite(name)


def not_finite(name: str) -> WorkbenchError:
    return WorkbenchError(
        f"On the calibration data, the activations at {name!r} hold NaN or infinity. Nothing was changed. Check the "
        "data and the weights up to that layer; in float16, try bfloat16 or float32."
    )


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if len(total) == 1:  # the batched form would copy a strided result
        total[0].addmm_(left[0], right[0])
    else:
        total += left @ right
