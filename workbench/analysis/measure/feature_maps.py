"""Reading a layer's output as a feature map: where its channels are, and how much coarser than the input it is."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from workbench.base.torch_private import NormBase
from workbench.model.running.trace import Trace
from workbench.model.structure import kinds
from workbench.model.structure.tree import Tree, is_within


class FeatureMaps:
    def __init__(self, tree: Tree, trace: Trace) -> None:
        self._tree, self._trace = tree, trace
        self._first_call = {path: index for index, path in reversed(list(enumerate(trace.run_order)))}
        self._strides: dict[int, int] = {}  # by the length of the first spatial axis
        self._cells: dict[int, int] = {}  # by the number of positions in a conv's output
        self._spatial_axes = 0
        for path in trace.run_order:
            self._note(tree.layers[path].module, trace.input_shapes.get(path, ()), trace.output_shapes.get(path, ()))

    def _note(self, module: Any, before: Sequence[int], after: Sequence[int]) -> None:
        """Strides come from the layers' own settings, since sizes that do not divide evenly would mislead."""
        if not hasattr(module, "kernel_size") or module._modules or not len(before) == len(after) > 2:
            return
        if not self._strides:
            given = self._trace.input_shapes.get("", ())
            self._strides[given[2] if len(given) == len(before) and given[1] == before[1] else before[2]] = 1
            self._spatial_axes = len(before) - 2
        step = getattr(module, "stride", None) or module.kernel_size
        step = step if isinstance(step, int) else step[0]
        if len(after) - 2 == self._spatial_axes and before[2] > 1 and not getattr(module, "transposed", False):
            stride = self._strides.setdefault(after[2], self._stride_at(before[2]) * step)
            self._cells.setdefault(math.prod(after[2:]), stride)

    def _stride_at(self, size: int) -> int:
        near = min(self._strides, key=lambda known: abs(math.log(known / size)))
        return max(
            1, self._strides[near] * round(near / size) if near >= size else self._strides[near] // round(size / near)
        )

    def channel_axis(self, path: str, shape: Sequence[int]) -> int | None:
        """Found from the nearest layer, in it or before it, that made as many channels as one of the axes has."""
        if len(shape) < 3:
            return 1 if len(shape) == 2 else None
        for earlier in self._leading_to(path):
            module, made = self._tree.layers[earlier].module, self._trace.output_shapes.get(earlier, ())
            is_first = kinds.is_conv(module) or isinstance(module, NormBase | nn.GroupNorm)
            if len(made) > 1 and (is_first or kinds.is_linear(module) or kinds.is_embedding(module)):
                axes = (1, len(shape) - 1) if is_first else (len(shape) - 1, 1)
                if fitting := [axis for axis in axes if shape[axis] == made[1 if is_first else -1]]:
                    return fitting[0]
                if len(made) == len(shape) and (
                    made[2:] == tuple(shape[2:]) if is_first else made[:-1] == tuple(shape[:-1])
                ):
                    return axes[0]  # several outputs were joined
        return 1 if len(shape) > 3 or self._spatial_axes == 1 else 2

    def _leading_to(self, path: str) -> Iterator[str]:
        """The layers that have run by the end of this one's first call, latest first."""
        order, end = self._trace.run_order, self._first_call.get(path, 0) + 1
        while end < len(order) and order[end] != path and is_within(order[end], path):
            end += 1
        return (order[index] for index in reversed(range(min(end, len(order)))))

    def _is_text(self, path: str) -> bool:
        """Whether its tokens come from an embedding. One that sits beside a conv only gives the patches' positions."""
        for layer in (self._tree.layers[earlier] for earlier in self._leading_to(path)):
            if kinds.is_conv(layer.module):
                return False
            if kinds.is_embedding(layer.module):
                return not any(kinds.is_conv(each.module) for each in (layer.parent or layer).walk())
        return False

    def has_grid(self, path: str) -> bool:
        """Whether the layer's output still has positions, and has not been pooled over all of them."""
        shape = self._trace.output_shapes.get(path, ())
        axis = self.channel_axis(path, shape) if len(shape) > 2 else None
        pooled = "Adaptive" in type(self._tree.layers[path].module).__name__
        return axis is not None and math.prod(shape[1:]) > shape[axis] and not pooled

    def stride(self, path: str, shape: Sequence[int]) -> int | None:
        if not self._strides or len(shape) < 3 or 0 in shape or self._is_text(path):
            return None
        positions = [size for axis, size in enumerate(shape) if axis not in (0, self.channel_axis(path, shape))]
        if len(positions) == self._spatial_axes:
            return self._stride_at(positions[0])
        if len(positions) != 1 or not self._cells:
            return None
        # A row of tokens: the cells of some grid, perhaps merged since, and perhaps with a class token or a few.
        if grids := [cells for cells in self._cells if 0 <= positions[0] - cells <= 8]:
            return self._cells[max(grids)]
        grid = min((cells for cells in self._cells if cells > positions[0]), default=max(self._cells))
        return max(1, self._cells[grid] * round((grid / positions[0]) ** (1 / self._spatial_axes)))
