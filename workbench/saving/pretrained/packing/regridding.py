"""The same values on another grid, for a padded weight or a reader that takes only one scheme."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from workbench.analysis.channels.tracing.fields import Indices
from workbench.model.state.grid import Grid, Scheme


def padded(grid: Grid, shape: Sequence[int], placed: Mapping[int, Indices]) -> Grid:
    """For the weight with zeros around the `placed` indices. Groups shrink until all are whole and have one scale."""
    inputs, scales, zero_points, scheme = grid.scheme.axes.inputs, grid.scales, grid.zero_points, grid.scheme
    for axis, length in enumerate(shape):
        own = torch.arange(grid.shape[axis], device="cpu")
        places = torch.as_tensor(placed.get(axis, own), device="cpu")
        if axis != inputs:
            picks = own.new_zeros(length).index_put((places,), own)
        elif size := grid.scheme.group_size:
            for smaller in (each for each in range(size, 0, -1) if not length % each):
                picks = own.new_zeros(length // smaller).index_put((places // smaller,), own // size)
                if torch.equal(picks[places // smaller], own // size):
                    break
            scheme = scheme._replace(group_size=smaller)
        else:
            continue
        scales, zero_points = scales.index_select(axis, picks), zero_points.index_select(axis, picks)
    return Grid.of(scheme, shape, scales, zero_points)


def symmetric_bits(scheme: Scheme) -> int:
    """A code less its zero point needs one more bit."""
    return scheme.bits + (not scheme.symmetric)


def unified(grids: Mapping[str, Grid], *, symmetric: bool) -> dict[str, Grid]:
    """All with the narrowest scheme that holds each. With `symmetric`, none may need more than 8 `symmetric_bits`."""
    schemes = [grid.scheme for grid in grids.values()]
    bits = max((symmetric_bits(each) if symmetric else each.bits for each in schemes), default=0)
    symmetric = symmetric or all(each.symmetric for each in schemes)
    size = math.gcd(*_group_sizes(grids.values())) if any(each.group_size for each in schemes) else None
    found = {}
    for (name, grid), own in zip(grids.items(), _group_sizes(grids.values()), strict=True):
        zero_points = torch.zeros_like(grid.zero_points) if symmetric else grid.zero_points
        parts = (each.repeat_interleave(own // (size or own), -1) for each in (grid.scales, zero_points))
        found[name] = Grid.of(grid.scheme._replace(bits=bits, group_size=size, symmetric=symmetric), grid.shape, *parts)
    return found


def _group_sizes(grids: Iterable[Grid]) -> list[int]:
    return [grid.scheme.group_size or grid.shape[-1] for grid in grids]


def packed_bytes(scheme: Scheme, weight: Tensor) -> int:
    """Of its codes, scales and zero points."""
    groups = math.prod(scheme.scale_shape(weight.shape))
    return (weight.numel() + groups * (not scheme.symmetric)) * scheme.bits // 8 + groups * weight.itemsize
