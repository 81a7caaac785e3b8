"""Cuts next to a layer whose weight is computed from other tensors."""

from collections.abc import Mapping

import torch
from torch import Tensor

from workbench.analysis.channels.tracing.fields import Indices
from workbench.model.structure.weights import Weights
from workbench.tensors.casting import arithmetic_dtype, widened
from workbench.tensors.resizing import index_select


def select(tensor: Tensor, kept: Mapping[int, Indices]) -> Tensor:
    for axis, indices in kept.items():
        tensor = index_select(tensor, axis, torch.from_numpy(indices))
    return tensor


def lengths_of(direction: Tensor, gain: Tensor) -> Tensor:
    """Weight norm's `|v|`, in the shape of `g`."""
    return widened(direction).square().sum_to_size(gain.shape).sqrt()


def normed_weight(direction: Tensor, gain: Tensor) -> Tensor:
    return (direction * (gain / lengths_of(direction, gain))).to(direction.dtype)


def rescaled_gains(
    weights: Weights, kept: Mapping[str, Mapping[int, Indices]], values: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Cut tensors with new values, under which what stays of each normalized weight is as it was.

    Weight norm makes `g * v / |v|`, so `g` shrinks with `|v|`. Spectral norm divides by `uᵀWv`, so `u` keeps that
    product, until training estimates it again.
    """
    gains = {}
    for name, axes in kept.items():
        if vectors := weights.singular_vectors_of(weights.tree.tensors[name]):
            names = name, *(weights.tree.first_name(each.tensor) for each in vectors[:2])
            whole = [values[each].detach() for each in names]
            cut = [select(tensor, kept.get(each, {})) for each, tensor in zip(names, whole, strict=True)]
            gains[names[1]] = cut[1] * (_spectral_norm(whole, vectors[2]) / _spectral_norm(cut, vectors[2]))
        if (slot := weights.gain_of(weights.tree.tensors[name])) is None:
            continue
        gain_name = weights.tree.first_name(slot.tensor)
        gain, own_axes = values[gain_name].detach(), kept.get(gain_name, {})
        if axes.keys() - own_axes.keys():
            squares = values[name].detach().to(arithmetic_dtype(gain.dtype)).square()
            before, gain = select(squares.sum_to_size(gain.shape), own_axes), select(gain, own_axes)
            gains[gain_name] = (gain * (select(squares, axes).sum_to_size(gain.shape) / before).sqrt()).to(gain.dtype)
    return gains


def _spectral_norm(tensors: list[Tensor], axis: int) -> Tensor:
    weight, left, right = tensors
    return left @ (weight.movedim(axis, 0).flatten(1) @ right)


def silenced(weights: Weights, name: str, axis: int, gone: Tensor, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """New values with which the layer's weight is zero at these indices, and the same elsewhere."""
    zeroed = values[name].detach().index_fill(axis, gone, 0)
    if (slot := weights.gain_of(weights.tree.tensors[name])) is None:
        return {name: zeroed}
    gain_name = weights.tree.first_name(slot.tensor)
    gain = values[gain_name].detach()
    if gain.ndim and gain.shape[axis] > 1:  # zeros in `v` would be divided by their length
        return {gain_name: gain.index_fill(axis, gone, 0)}
    after, before = (each.detach().float().square().sum_to_size(gain.shape) for each in (zeroed, values[name]))
    return {name: zeroed, gain_name: (gain * (after / before).sqrt()).to(gain.dtype)}
