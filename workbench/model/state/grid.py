"""The values that a quantized weight may take: `(code - zero_point) * scale`, with signed integer codes."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from workbench.model.structure.weights import Axes
from workbench.tensors.resizing import keep_indices
from workbench.tensors.shards import local, local_part

DITHER = 0.99  # latent weights start anywhere in this share of their step
_HEADER = 32  # bytes


class Scheme(NamedTuple):
    """A group is `group_size` neighboring inputs of one output, with all their kernel positions. None is all of them.

    The last group is shorter only if another edit has changed the width. `activations` says that the layer's input is
    rounded to int8 at each call.
    """

    bits: int
    group_size: int | None = None
    symmetric: bool = False
    axes: Axes = Axes()
    activations: bool = False

    @property
    def code_range(self) -> tuple[int, int]:
        """Both ends are included. Symmetric int8 leaves out -128, as integer kernels expect.

        With int8 inputs it ends at ±64, since on CPUs without VNNI those kernels add two products in 16 bits.
        """
        if self.symmetric and self.bits == 8:
            return (-64, 64) if self.activations else (-127, 127)
        return -(1 << (self.bits - 1)), (1 << (self.bits - 1)) - 1

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The weight's, with the number of groups for the inputs and 1 for each axis of a kernel."""
        sizes = [size if axis <= max(self.axes) else 1 for axis, size in enumerate(shape)]
        sizes[self.axes.inputs] = -(-shape[self.axes.inputs] // self.group_size) if self.group_size else 1
        return tuple(sizes)

    def encoded_size(self, shape: Sequence[int]) -> int:
        return _HEADER + 5 * math.prod(self.scale_shape(shape))

    def grouped(self, tensor: Tensor) -> Tensor:
        """(*scale_shape, the members of a group). A short group is filled with zeros."""
        axis, shape = self.axes.inputs, self.scale_shape(tensor.shape)
        rows = tensor.reshape(*tensor.shape[: max(self.axes) + 1], -1)
        if missing := -tensor.shape[axis] % (self.group_size or 1):
            rows = functional.pad(rows.movedim(axis, -1), (0, missing)).movedim(-1, axis)
        return torch.unflatten(rows, axis, (shape[axis], -1)).movedim(axis + 1, -1).reshape(*shape, -1)

    def fit(self, weight: Tensor) -> "Grid":
        """The grid that spans each group's range, and zero."""
        low, high = self.grouped(weight.detach()).aminmax(dim=-1)
        return self.spanning(low, high, weight.shape, weight.dtype)

    def spanning(self, low: Tensor, high: Tensor, shape: Sequence[int], dtype: torch.dtype) -> "Grid":
        """Its scales are numbers of the weight's dtype, in which the packed formats store them."""
        (first, last), low, high = self.code_range, low.float().clamp_max(0), high.float().clamp_min(0)
        steps = (
            torch.maximum(high / last, low / first) if self.symmetric else high / (last - first) - low / (last - first)
        )
        scales = steps.where(steps > 0, 1).to(dtype).float().clamp_min(_least_scale(dtype))
        zero_points = torch.zeros_like(scales) if self.symmetric else (first - low / scales).round().clamp(first, last)
        return Grid.of(self, shape, scales, zero_points)


def _least_scale(dtype: torch.dtype) -> float:
    return 2.0**-24 if dtype == torch.float16 else torch.finfo(torch.float32).tiny


class Grid:
    """A scheme with its scales and zero points, for a weight of one shape. It never changes, and zero is always on it.

    Pickled models name this class, and files hold `encoded`.
    """

    def __init__(self, encoded: Tensor, shape: Sequence[int]) -> None:
        self.encoded, self.shape = encoded, tuple(shape)
        bits, size, symmetric, inputs, outputs, activations, *_ = encoded[:_HEADER].view(torch.int32).tolist()
        self.scheme = Scheme(bits, size or None, bool(symmetric), Axes(inputs, outputs), bool(activations))

    def __reduce__(self) -> tuple[type["Grid"], tuple[Tensor, tuple[int, ...]]]:
        return Grid, (self.encoded, self.shape)

    @classmethod
    def of(cls, scheme: Scheme, shape: Sequence[int], scales: Tensor, zero_points: Tensor) -> "Grid":
        fields = [scheme.bits, scheme.group_size or 0, scheme.symmetric, *scheme.axes]
        header = torch.tensor([*fields, scheme.activations, 0, 0], dtype=torch.int32, device="cpu")
        parts = header, scales.to("cpu", torch.float32), zero_points.to("cpu", torch.int8)
        return cls(torch.cat([each.contiguous().view(-1).view(torch.uint8) for each in parts]), shape)

    @classmethod
    def decode(cls, stored: Tensor, shape: Sequence[int]) -> "Grid | None":
        """None unless the bytes are a grid for a weight of this shape."""
        if stored.dtype != torch.uint8 or stored.ndim != 1 or len(stored) < _HEADER:
            return None
        grid = cls(stored.to("cpu", copy=True), shape)
        bits, size, symmetric, axes, _ = grid.scheme
        if not (2 <= bits <= 8 and (size or 1) > 0 and sorted(axes) in ([0, 1], [1, 2]) and max(axes) < len(shape)):
            return None
        if len(stored) != grid.scheme.encoded_size(shape):
            return None
        first, last = (0, 0) if symmetric else grid.scheme.code_range
        is_valid = grid.scales.isfinite() & (grid.scales > 0) & (grid.zero_points >= first) & (grid.zero_points <= last)
        return grid if is_valid.all() else None

    @property
    def scales(self) -> Tensor:
        """Positive float32 on the CPU, of `scheme.scale_shape`."""
        shape = self.scheme.scale_shape(self.shape)
        return self.encoded[_HEADER : _HEADER + 4 * math.prod(shape)].view(torch.float32).view(shape)

    @property
    def zero_points(self) -> Tensor:
        """int8 in the range of the codes, of the same shape. All are 0 if the scheme is symmetric."""
        shape = self.scheme.scale_shape(self.shape)
        return self.encoded[_HEADER + 4 * math.prod(shape) :].view(torch.int8).view(shape)

    def spread(self, by_group: Tensor, like: Tensor) -> Tensor:
        """A figure for each group, so that it broadcasts against the weight `like`, or this rank's shard of it."""
        (axis, _), size = self.scheme.axes, self.scheme.group_size
        values = by_group.to(local(like).device)
        if size and values.shape[axis] > 1:
            values = values.repeat_interleave(size, axis).narrow(axis, 0, self.shape[axis])
        return values if local(like) is like else local_part(values.expand(self.shape), like)

    def codes(self, weight: Tensor) -> Tensor:
        """int8, in the weight's shape: the nearest code to each value."""
        zero_points = self.spread(self.zero_points.float(), weight)
        steps = local(weight).detach().float() / self.spread(self.scales, weight)
        return steps.round_().add_(zero_points).clamp_(*self.scheme.code_range).to(torch.int8)

    def nearest(self, like: Tensor, values: Tensor) -> Tensor:
        """In float32, the points of the grid that are nearest to these values of the weight `like`. NaN stays NaN."""
        scales, zero_points = self.spread(self.scales, like), self.spread(self.zero_points.float(), like)
        codes = (values.float() / scales).round_().add_(zero_points).clamp_(*self.scheme.code_range)
        return codes.sub_(zero_points).mul_(scales)

    def rounded(self, weight: Tensor, values: Tensor | None = None) -> Tensor:
        """The same in the weight's dtype, and by default of its own values."""
        return self.nearest(weight, local(weight).detach() if values is None else values).to(weight.dtype)

    def moved(self, weight: Tensor, update: Tensor) -> Tensor:
        """The weight with an update, on the grid. A tenth of a step moves about a tenth of the weights by a whole one.

        Which ones is decided by a hash of each value, so it stays the same through cuts, casts and saves.
        """
        points, scales = self.nearest(weight, weight.detach()), self.spread(self.scales, weight)
        hashed = points.add(scales).view(torch.int32) % 65521 * 20251 % 65521
        return self.rounded(weight, points + update + (hashed / 65521 - 0.5) * DITHER * scales)

    def holds(self, weight: Tensor) -> bool:
        return tuple(weight.shape) == self.shape and torch.equal(self.rounded(weight), local(weight).detach())

    def refitted(self, weight: Tensor) -> "Grid":
        """For values that have left the grid. Each group takes a new scale only if that rounds it better."""
        fresh, values = self.scheme.fit(weight), weight.detach().float()
        old, new = (
            self.scheme.grouped(each.rounded(weight) - values).square_().sum(-1).cpu() for each in (self, fresh)
        )
        is_better = new < old
        scales, zero_points = (
            fresh.scales.where(is_better, self.scales),
            fresh.zero_points.where(is_better, self.zero_points),
        )
        return Grid.of(self.scheme, self.shape, scales, zero_points)

    def scaled(self, factors: Tensor, dtype: torch.dtype) -> "Grid":
        """For the weight times a factor for each output. A negative one mirrors the codes."""
        shape = [-1 if axis == self.scheme.axes.outputs else 1 for axis in range(len(self.shape))]
        factors, (first, last) = factors.detach().cpu().view(shape), self.scheme.code_range
        scales = (self.scales * factors.abs()).to(dtype).float().clamp_min(_least_scale(dtype))
        zero_points = self.zero_points.where(factors >= 0, first + last - self.zero_points.int())
        scheme = self.scheme._replace(symmetric=False) if zero_points.any() else self.scheme
        return Grid.of(scheme, self.shape, scales, zero_points)

    def cut(self, kept: Mapping[int, Tensor]) -> "Grid":
        """Exact unless it cuts into groups. A new group then has the scale of its first input."""
        shape = [len(kept[axis]) if axis in kept else size for axis, size in enumerate(self.shape)]
        (inputs, _), size = self.scheme.axes, self.scheme.group_size
        picks = {axis: each for axis, each in kept.items() if axis != inputs and axis <= max(self.scheme.axes)}
        if size and inputs in kept:
            picks[inputs] = kept[inputs][::size] // size
        return Grid.of(self.scheme, shape, keep_indices(self.scales, picks), keep_indices(self.zero_points, picks))
