"""Tells a weight that was written down, such as a blur kernel or the bins of a box decoder, from one that was learned.

Being frozen says nothing, since whole models are. So the values must also follow a rule that training does not produce.
"""

import torch
from torch import Tensor

from workbench.tensors.chunks import has_values
from workbench.tensors.deferred import deferred_of

_SAMPLE = 4096  # values, of the first rows. They rule out a learned weight without a pass over it.
_GRID = 256  # hand-written filters are whole numbers, or divided by a power of two up to this
_LARGEST_ON_GRID = 1 << 16  # a larger weight on a grid has been quantized
_FEWEST_OF_ONE_SIGN = 32
_FEWEST_POSITIONS, _MOST_POSITIONS = 8, 256  # rows that are compared
_GAP_TOLERANCE = 5e-3  # wide enough for bfloat16
_LARGEST_UNREAD = 1 << 16  # of a weight that is still in its checkpoint, and is read for this


def is_constant(weight: Tensor) -> bool:
    if not weight.requires_grad and (unread := deferred_of(weight)) is not None and unread.numel <= _LARGEST_UNREAD:
        weight = unread.read().tensor
    if weight.requires_grad or not has_values(weight) or not weight.is_floating_point() or weight.numel() < 2:
        return False
    rows = max(2, _SAMPLE // weight[0].numel())
    may_be_on_grid = weight.numel() <= _LARGEST_ON_GRID
    return _follows_rule(weight[:rows], may_be_on_grid) and _follows_rule(weight, may_be_on_grid) and bool(weight.any())


def _follows_rule(weight: Tensor, may_be_on_grid: bool) -> bool:
    weight = weight.detach().cpu().float()
    rows, tolerance = weight.flatten(1), 1e-4 * float(weight.abs().max())

    def same(left: Tensor, right: Tensor) -> bool:
        return bool(((left - right).abs() <= tolerance).all())

    def is_mirrored(kernels: Tensor) -> bool:
        """Each is even or odd about its center."""
        mirror = kernels.flip(-1)
        gaps = torch.minimum((kernels - mirror).abs().amax(-1), (kernels + mirror).abs().amax(-1))
        return kernels.shape[-1] > 2 and bool((gaps <= tolerance).all())

    kernels, steps = weight.reshape(*weight.shape[:2], -1), weight.flatten().diff()
    return (
        (may_be_on_grid and bool(((weight * _GRID).frac() == 0).all()))
        or (len(steps) > 2 and same(steps, steps[0]))  # bins, or a mean
        or (len(rows) > 1 and same(rows, rows[0]))  # one filter for every channel
        or (len(rows) > 2 and torch.equal(rows != 0, torch.eye(*rows.shape, dtype=torch.bool, device="cpu")))
        or is_mirrored(kernels)  # Gaussians, derivatives, cosine bases
        or (kernels.shape[-1] > 3 and is_mirrored(kernels[..., 1:]))  # a windowed Fourier basis
        or (int(weight.count_nonzero()) >= _FEWEST_OF_ONE_SIGN and bool((weight >= 0).all()))  # a filter bank
    )


def is_fixed_table(weight: Tensor) -> bool:
    """Sinusoidal positions: each row is the one before it, rotated, so all are equally far apart."""
    if weight.requires_grad or weight.ndim != 2 or len(weight) < _FEWEST_POSITIONS or not has_values(weight):
        return False
    gaps = weight[:_MOST_POSITIONS].float().diff(dim=0).norm(dim=1)
    return bool(gaps.max() - gaps.min() < _GAP_TOLERANCE * gaps.max())
