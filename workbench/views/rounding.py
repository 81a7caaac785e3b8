"""What a grid would do to a weight, from a sample of its outputs."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workbench.model.state.grid import Grid, Scheme

_QUICK, _CLOSE = 1 << 15, 1 << 20  # values sampled for each layer's errors, and for the one that is drawn
_BINS = 256


def _sampled_outputs(weight: Tensor, scheme: Scheme, most: int) -> Tensor:
    """Evenly spaced indices. No scale is shared between outputs, so theirs stay as they are."""
    count = weight.shape[scheme.axes.outputs]
    return torch.arange(0, count, -(-weight.numel() // most), device="cpu")


def _sample(weight: Tensor, scheme: Scheme, most: int) -> Tensor:
    rows = _sampled_outputs(weight, scheme, most).to(weight.device)
    return weight.detach().index_select(scheme.axes.outputs, rows).cpu()


def relative_errors(weight: Tensor, schemes: list[Scheme]) -> list[float]:
    """‖rounded − w‖ / ‖w‖ for each of the schemes, which share their axes."""
    if weight.is_meta:
        return [math.nan] * len(schemes)
    sample = _sample(weight, schemes[0], _QUICK)
    size = float(sample.float().norm()) or 1
    return [float((each.fit(sample).rounded(sample).float() - sample).norm()) / size for each in schemes]


def error_made(weight: Tensor, grid: Grid, masked: int) -> float:
    """The relative error that rounding onto this grid typically makes: uniform within a step, but for masked zeros."""
    if weight.is_meta:
        return math.nan
    size = float(_sample(weight, grid.scheme, _QUICK).float().square().mean())
    used = grid.scales[grid.scheme.grouped(weight.detach()).any(-1).cpu()]  # the scale of an empty group is arbitrary
    noise = float(used.square().sum()) / grid.scales.numel() / 12 * (1 - masked / weight.numel())
    return math.sqrt(noise / size) if size else 0.0


def histogram_in_steps(weight: Tensor, grid: Grid | Scheme) -> tuple[NDArray[np.int64], float, float]:
    """Counts with their range, on an axis where the codes of every group's grid are the whole numbers.

    Zeros are left out, since they are on any grid and would dwarf the rest of a pruned weight.
    """
    scheme = grid.scheme if isinstance(grid, Grid) else grid
    sample = _sample(weight, scheme, _CLOSE)
    if isinstance(grid, Grid):
        grid = grid.cut({scheme.axes.outputs: _sampled_outputs(weight, scheme, _CLOSE)})
    else:
        grid = scheme.fit(sample)
    steps = sample.float() / grid.spread(grid.scales, sample) + grid.spread(grid.zero_points, sample)
    first, last = scheme.code_range
    levels = last - first + 1
    bins = (max(1, _BINS // 2 // levels) | 1) * levels  # an odd number for each code puts a bar on its line
    low, high = first - 0.5, last + 0.5
    return np.histogram(steps[sample != 0].clamp(low, high).numpy(), bins, (low, high))[0], low, high
