"""Rounding a layer's weights to a grid, so that its outputs move least."""

import torch
from torch import Tensor

from workbench.analysis.calibration.products import MatmulLayout
from workbench.analysis.solvers.sparse import upper_factor
from workbench.model.state.grid import Grid, Scheme

_COLUMNS = 64  # their errors reach the later columns in one product
_RANGES = (1.0, 0.95, 0.9, 0.84, 0.76, 0.66, 0.54)  # shares of a group's range that its grid may span


def clipped_grid(scheme: Scheme, weight: Tensor, layout: MatmulLayout, squares_gi: Tensor) -> Grid:
    """For each group, the range with the least rounding error, weighted by the mean square of each input."""
    values = scheme.grouped(weight.detach().float())
    emphasis = scheme.grouped(layout.weight(squares_gi[:, None].float().expand(-1, layout.outputs, -1)))
    (low, high), (first, last) = values.aminmax(dim=-1), scheme.code_range
    least, best = torch.full_like(low, torch.inf), torch.ones_like(low)
    for share in _RANGES[: 2 * max(0, 6 - scheme.bits) + 1]:  # a fine grid gains nothing by clipping
        grid = scheme.spanning(low * share, high * share, weight.shape, weight.dtype)
        scales, zero_points = (each.to(values)[..., None] for each in (grid.scales, grid.zero_points))
        rounded = (values / scales).round_().clamp_(first - zero_points, last - zero_points).mul_(scales)
        error = rounded.sub_(values).square_().mul_(emphasis).sum(-1)
        least, best = torch.minimum(error, least), best.masked_fill(error < least, share)
    return scheme.spanning(low * best, high * best, weight.shape, weight.dtype)


def gptq(weight: Tensor, grid: Grid, layout: MatmulLayout, gram_gii: Tensor, zeros: Tensor | None) -> Tensor:
    """Frantar et al., 2023. Columns are rounded in order, and the later ones take up each one's error.

    Those with the largest inputs go first. The grid is fixed beforehand, so its groups stay contiguous in any order.
    Weights that are marked in `zeros` become zero.
    """
    squares_gi = gram_gii.diagonal(dim1=1, dim2=2)
    order_gi = squares_gi.argsort(dim=1, descending=True, stable=True)
    groups = torch.arange(len(order_gi), device=order_gi.device)[:, None]
    size_g = squares_gi.mean(1)
    ordered_gii = gram_gii[groups[:, :, None], order_gi[:, :, None], order_gi[:, None]]
    factor = upper_factor(ordered_gii.div_(size_g.where(size_g > 0, 1)[:, None, None]))
    del ordered_gii
    factor = factor / factor.diagonal(dim1=1, dim2=2)[:, :, None]

    def in_order(tensor: Tensor) -> Tensor:
        return layout.matrices(tensor.to(gram_gii).expand(weight.shape)).mT[groups, order_gi].contiguous()

    scales, zero_points = grid.spread(grid.scales, weight), grid.spread(grid.zero_points.float(), weight)
    ends = [(end - zero_points) * (1 if zeros is None else ~zeros) for end in grid.scheme.code_range]
    weights_gio, scales_gio, lowest_gio, highest_gio = map(in_order, (weight.detach(), scales, *ends))
    del scales, zero_points, ends
    for start in range(0, order_gi.shape[1], _COLUMNS):
        stop = min(start + _COLUMNS, order_gi.shape[1])
        errors = torch.empty_like(weights_gio[:, start:stop])
        for column in range(start, stop):
            values, scale = weights_gio[:, column], scales_gio[:, column]
            rounded = (values / scale).round_().clamp_(lowest_gio[:, column], highest_gio[:, column]).mul_(scale)
            error = torch.sub(values, rounded, out=errors[:, column - start])
            weights_gio[:, column:stop].addcmul_(factor[:, column, column:stop, None], error[:, None], value=-1)
        weights_gio[:, stop:] -= factor[:, start:stop, stop:].mT @ errors
    solved = layout.weight(weights_gio[groups, order_gi.argsort(dim=1)].mT)
    return grid.rounded(weight, solved if zeros is None else solved.masked_fill(zeros, 0))
