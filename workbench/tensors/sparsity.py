"""Plain functions of tensors: sparsity, density, samples and order statistics."""

import math
from collections.abc import Iterable, Sequence
from typing import overload

import torch
from torch import Tensor

from workbench.base import arguments
from workbench.base.errors import WorkbenchError
from workbench.tensors.chunks import Array, Slab, as_array, as_integers, count_true, map_slabs, require_values
from workbench.tensors.shards import local, sum_over_shards
from workbench.tensors.threshold import Magnitudes

AxisOrAxes = int | Sequence[int]


def count_zeros(tensors: Sequence[Tensor]) -> list[int]:
    def count(slab: Slab) -> int:
        return int(sum(count_true(_is_zero(chunk)) for _, chunk in slab.chunks()))

    zeros = [0] * len(tensors)
    for slab, found in map_slabs(count, list(map(local, tensors))):
        zeros[slab.number] += found
    return sum_over_shards(torch.tensor(zeros, dtype=torch.long, device="cpu"), tensors).tolist()


def _is_zero(chunk: Tensor) -> Array:
    if chunk.dtype in (torch.bfloat16, torch.float16):  # as integers less the sign, which needs no conversion
        return as_array(as_integers(chunk)) & 0x7FFF == 0
    return as_array(chunk) == 0 if chunk.dtype == torch.float32 else as_array(chunk == 0)


@overload
def sparsity(tensors: Tensor | Iterable[Tensor], dim: None = None) -> float: ...
@overload
def sparsity(tensors: Tensor, dim: AxisOrAxes) -> Tensor: ...
def sparsity(tensors: Tensor | Iterable[Tensor], dim: AxisOrAxes | None = None) -> float | Tensor:
    """The share of zeros in a tensor, or in several together.

    `dim` names the axes to keep, in the order wanted: `sparsity(weight, dim=0)` has one share for each output channel.
    """
    listed = list(_named(tensors, shards=True).values())
    if dim is None:
        size = sum(tensor.numel() for tensor in listed)
        return sum(count_zeros(listed)) / size if size else 0.0
    rows = _keeping(tensors, dim)
    return (rows == 0).sum(-1) / max(rows.shape[-1], 1)


@overload
def density(tensors: Tensor | Iterable[Tensor], dim: None = None) -> float: ...
@overload
def density(tensors: Tensor, dim: AxisOrAxes) -> Tensor: ...
def density(tensors: Tensor | Iterable[Tensor], dim: AxisOrAxes | None = None) -> float | Tensor:
    """One minus `sparsity`."""
    return 1 - sparsity(tensors, dim)  # type: ignore[arg-type]


def sample(tensor: Tensor, size: int, dim: AxisOrAxes | None = None, *, seed: int | None = None) -> Tensor:
    """`size` values drawn with replacement, or that many for each index of the axes in `dim`, which come first."""
    size = arguments.whole_number("size", size)
    rows = _keeping(tensor, () if dim is None else dim)
    if not rows.shape[-1]:
        raise WorkbenchError(f"A tensor of shape {tuple(tensor.shape)} has no values to sample.")
    generator = torch.Generator().manual_seed(arguments.seed_or_new(seed))
    picks = torch.randint(rows.shape[-1], (*rows.shape[:-1], size), generator=generator, device="cpu")
    return rows.gather(-1, picks.to(rows.device))


def kth_magnitude(tensors: Tensor | Iterable[Tensor], k: int) -> float:
    """The k-th smallest absolute value of all the tensors together, counting from 1. Exact, and it copies nothing."""
    magnitudes = Magnitudes(_named(tensors))
    if arguments.whole_number("k", k, low=1) > magnitudes.size:
        raise WorkbenchError(f"k is {k}, but the tensors hold only {magnitudes.size:,} values.")
    return magnitudes.kth(int(k))


def _named(tensors: Tensor | Iterable[Tensor], *, shards: bool = False) -> dict[str, Tensor]:
    listed = list(tensors) if isinstance(tensors, Iterable) and not isinstance(tensors, Tensor) else [tensors]
    named = {f"tensor {index}": tensor for index, tensor in enumerate(listed)}
    for name, tensor in named.items():
        if not isinstance(tensor, Tensor):
            raise WorkbenchError(f"Expected a tensor or a list of tensors, but got a {type(tensor).__name__}.")
        require_values(name, local(tensor) if shards else tensor)
    return named


def _keeping(tensor: object, dim: AxisOrAxes) -> Tensor:
    """The tensor with the axes in `dim` first, and all the others flattened into a last one."""
    if not isinstance(tensor, Tensor):
        raise WorkbenchError(f"This needs one tensor, but got a {type(tensor).__name__}.")
    require_values("the tensor", tensor)
    given = list(dim) if isinstance(dim, Sequence) else [dim]
    kept = [axis % tensor.ndim for axis in given if isinstance(axis, int) and -tensor.ndim <= axis < tensor.ndim]
    if len(set(kept)) != len(given):
        raise WorkbenchError(f"dim={dim!r} must name different axes of a tensor of shape {tuple(tensor.shape)}.")
    rest = [axis for axis in range(tensor.ndim) if axis not in kept]
    shape = [*(tensor.shape[axis] for axis in kept), math.prod(tensor.shape[axis] for axis in rest)]
    return tensor.detach().permute([*kept, *rest]).reshape(shape)
