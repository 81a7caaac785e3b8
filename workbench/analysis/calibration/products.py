"""Sees any linear layer or convolution as a matrix product, whichever module or function makes it."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from workbench.analysis.calibration.stacked_products import one_expert_at_a_time
from workbench.model.structure.weights import Axes

_CONVOLUTION = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED = ("input", "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation")
_ARGUMENTS: dict[Any, tuple[str, ...]] = {
    F.linear: ("input", "weight", "bias"),
    **dict.fromkeys((torch.addmm, Tensor.addmm), ("bias", "input", "weight")),
    **dict.fromkeys((torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__), ("input", "weight")),
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), _CONVOLUTION),
    **dict.fromkeys((F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d), _TRANSPOSED),
}


@dataclass(frozen=True)
class MatmulLayout:
    """How a weight becomes matrices of shape (groups, outputs, inputs).

    The groups are those of a convolution, or the parts of a weight that meet different inputs. A convolution's columns
    run through all its channels at one kernel position and then the next, so that N:M tiles are neighbors.
    """

    shape: tuple[int, ...]
    input_axis: int
    groups: int = 1
    is_stack: bool = False  # the groups are experts on an axis of their own, which `shape` has merged with the next

    @classmethod
    def of(cls, shape: Sequence[int], axes: Axes) -> "MatmulLayout":
        if 0 in axes:
            return cls(tuple(shape), axes.inputs)
        return cls((shape[0] * shape[1], shape[2]), axes.inputs - 1, shape[0], is_stack=True)

    @property
    def axes(self) -> Axes:
        """Those of the weight itself."""
        return Axes(self.input_axis + self.is_stack, 1 - self.input_axis + self.is_stack)

    @property
    def channels(self) -> int:
        return self.shape[1] if self.input_axis else self.shape[0] // self.groups

    @property
    def inputs(self) -> int:
        return self.channels * math.prod(self.shape[2:])

    @property
    def outputs(self) -> int:
        return self.shape[0] // self.groups if self.input_axis else self.shape[1]

    def matrices(self, weight: Tensor) -> Tensor:
        grouped = weight if self.is_stack else torch.unflatten(weight, 0, (self.groups, -1))
        return grouped.movedim(self.input_axis + 1, -1).flatten(2)

    def weight(self, matrices: Tensor) -> Tensor:
        grouped = torch.unflatten(matrices, 2, (*self.shape[2:], -1)).movedim(-1, self.input_axis + 1)
        return grouped if self.is_stack else grouped.flatten(0, 1)


@dataclass
class Product:
    """One use of a weight, or of one of its equal parts."""

    weight: Tensor  # the model's own
    layout: MatmulLayout
    part: slice  # of the layout's groups
    input: Tensor
    bias: Tensor | None
    options: Mapping[str, Any] | None  # a convolution's

    def _option(self, name: str, default: int) -> list[int]:
        value = (self.options or {}).get(name, default)
        values = list(value) if isinstance(value, Sequence) else [value]
        return values * ((len(self.layout.shape) - 2) // len(values))

    def _batched(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.ndim == len(self.layout.shape) else tensor[None]

    def patches(self) -> Tensor:
        """A view of shape (*positions, *kernel, channels)."""
        if self.options is None:
            return self.input if self.input.ndim > 1 else self.input[None]
        kernel, dilation, stride = self.layout.shape[2:], self._option("dilation", 1), self._option("stride", 1)
        reach = [step * (size - 1) for step, size in zip(dilation, kernel, strict=True)]
        image, padding = self._batched(self.input), self.options.get("padding")
        if isinstance(padding, str):
            edges = [(extra // 2, extra - extra // 2) if padding == "same" else (0, 0) for extra in reach]
        else:
            edges = [(size, size) for size in self._option("padding", 0)]
        if transposed := self.layout.input_axis == 0:  # a plain convolution of the input with zeros in between
            sizes = [(size - 1) * step + 1 for size, step in zip(image.shape[2:], stride, strict=True)]
            spread = image.new_zeros(*image.shape[:2], *sizes)
            spread[tuple(slice(None, None, step) for step in (1, 1, *stride))] = image
            extras = zip(reach, edges, self._option("output_padding", 0), strict=True)
            edges = [(extra - edge, extra - edge + more) for extra, (edge, _), more in extras]
            image, stride = spread, [1] * len(stride)
        view = F.pad(image, [size for edge in reversed(edges) for size in edge]).movedim(1, -1).contiguous()
        for axis, (extra, step, gap) in enumerate(zip(reach, stride, dilation, strict=True)):
            view = view.unfold(axis + 1, extra + 1, step)[..., ::gap]
        view = view.movedim(len(kernel) + 1, -1)
        return view.flip(list(range(-len(kernel) - 1, -1))) if transposed else view

    def positions(self, patches: Tensor) -> tuple[int, ...]:
        return tuple(patches.shape[: patches.ndim - len(self.layout.shape) + 1])

    def input_rows(self, patches: Tensor, rows: Tensor | None) -> Tensor:
        """(groups, rows, inputs), for these of the flattened positions or for all."""
        positions = self.positions(patches)
        if rows is None or patches.is_contiguous():
            picked = patches.flatten(0, len(positions) - 1)
            picked = picked if rows is None else picked[rows]
        else:
            picked = patches[torch.unravel_index(rows, positions)]
        return torch.unflatten(picked, -1, (-1, self.layout.channels)).movedim(-2, 0).flatten(2)

    def output_rows(self, output: Tensor) -> Tensor:
        """(positions, channels) of anything that has the shape of this product's output."""
        output = output if self.options is None else self._batched(output).movedim(1, -1)
        return output.reshape(-1, output.shape[-1])


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def owner_of(tensor: object, owners: Mapping[int, Tensor]) -> Tensor | None:
    """The model's tensor for which this stands in, or of whose stand-in it is a view."""
    if not isinstance(tensor, Tensor):
        return None
    return owners.get(id(base_of(tensor)))


def recognize(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], owners: Mapping[int, Tensor]
) -> Product | None:
    if (names := _ARGUMENTS.get(function)) is None or not kwargs.keys() <= set(names):
        return None
    given = dict(zip(names, args, strict=False)) | dict(kwargs)
    if (own := owner_of(used := given.get("weight"), owners)) is None or given["input"].is_nested:
        return None
    assert isinstance(used, Tensor)
    whole = base_of(used)
    shape, everything = tuple(whole.shape), slice(None)
    if "stride" in names:
        layout = MatmulLayout(shape, int(names is _CONVOLUTION), given.get("groups", 1))
        options = {name: value for name, value in given.items() if name not in ("input", "weight", "bias")}
        return Product(own, layout, everything, given["input"], given.get("bias"), options) if used is whole else None
    if used.ndim != 2 or whole.ndim not in (2, 3):
        return None
    matrix = used if function is F.linear else used.T
    if whole.ndim == 3:
        expert, misaligned = divmod(int(matrix.storage_offset() - whole.storage_offset()), whole.stride(0))
        for axes, view in ((Axes(2, 1), matrix), (Axes(1, 2), matrix.T)):
            if not misaligned and (view.shape, view.stride()) == (shape[1:], whole.stride()[1:]):
                layout = MatmulLayout.of(shape, axes)
                return Product(own, layout, slice(expert, expert + 1), given["input"], given.get("bias"), None)
        return None
    candidates = [(1, matrix), (0, matrix.T)]
    for axis, view in candidates:
        if view.stride() != whole.stride() or view.shape[1] != shape[1] or not view.numel() or shape[0] % len(view):
            continue
        number, misaligned = divmod(int(view.storage_offset() - whole.storage_offset()), len(view) * whole.stride(0))
        if not misaligned and (axis == 1 or len(view) == shape[0]):
            layout = MatmulLayout(shape, axis, shape[0] // len(view))
            return Product(own, layout, slice(number, number + 1), given["input"], given.get("bias"), None)
    return None


def unstacked(
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    owners: Mapping[int, Tensor],
    weights: Collection[int],
) -> Callable[[], Tensor] | None:
    """For a product with a whole stack among `weights`, the same as a product with each expert."""

    def is_stack(tensor: object) -> bool:
        own = owner_of(tensor, owners)
        return own is not None and id(own) in weights and isinstance(tensor, Tensor) and tensor.ndim == own.ndim == 3

    return one_expert_at_a_time(function, args, kwargs, is_stack)


class Intercepting(TorchFunctionMode):
    """Hands each product with one of these weights to `handle(product, compute)`, which returns its output."""

    def __init__(
        self,
        owners: Mapping[int, Tensor],
        weights: Collection[int],
        handle: Callable[[Product, Callable[[], Tensor]], Tensor],
    ) -> None:
        super().__init__()
        self._owners, self._weights, self._handle = owners, weights, handle

    def __torch_function__(self, func: Any, types: Collection[type], args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (in_parts := unstacked(func, args, kwargs, self._owners, self._weights)) is not None:
            with self:
                return in_parts()
        product = recognize(func, args, kwargs, self._owners)
        if product is None or id(product.weight) not in self._weights:
            return func(*args, **kwargs)
        return self._handle(product, lambda: func(*args, **kwargs))
