"""A quantized weight's codes and scales, in the layouts that ONNX's operators take."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir
from torch import Tensor

from workbench.model.state.grid import Grid
from workbench.saving.export.onnx_graph import Builder

_SHORTEST_BLOCK, _LONGEST_BLOCK = 16, 128  # ONNX Runtime's 4-bit kernels take powers of two


class QuantizedWeight(NamedTuple):
    name: str
    tensor: Tensor
    grid: Grid

    @property
    def codes(self) -> np.ndarray:
        return self.grid.codes(self.tensor).cpu().numpy()

    @property
    def width(self) -> int:
        return self.grid.shape[self.grid.scheme.axes.inputs]

    @property
    def is_grouped(self) -> bool:
        return self.grid.scales.shape[self.grid.scheme.axes.inputs] > 1

    @property
    def is_symmetric(self) -> bool:
        return not self.grid.zero_points.any()

    @property
    def block_size(self) -> int | None:
        """For a 4-bit kernel, if one can run it. A group is one or more blocks, which repeat its scale."""
        size = self.grid.scheme.group_size if self.is_grouped else None
        block = math.gcd(size or self.width, _LONGEST_BLOCK)
        if size is None:  # the last block may be short
            block = max(block, 2 * _SHORTEST_BLOCK)
        return block if self.grid.scheme.bits <= 4 and block >= _SHORTEST_BLOCK else None

    def stored_codes(self, build: Builder, to: ir.DataType) -> ir.Value:
        """In the weight's own layout, and in 4 bits if they fit."""
        narrow = self.grid.scheme.bits <= 4
        stored = build.stored(f"{self.name}.codes", self.codes.astype(ml_dtypes.int4 if narrow else np.int8))
        return stored if stored.dtype == to else build.op("Cast", stored, to=to)

    def expanded(self, build: Builder, rows: ir.Value | None = None) -> ir.Value:
        """The float values, or only those `rows`. ONNX Runtime computes the whole once, when it loads the file.

        It would run DequantizeLinear at each call, or fuse it into a kernel that also rounds the activations.
        """

        def picked(stored: ir.Value) -> ir.Value:
            return build.op("Cast", stored if rows is None else build.op("Gather", stored, rows), to=ir.DataType.FLOAT)

        def by_group(part: str, values: Tensor) -> ir.Value:
            figures, scheme = picked(build.stored(f"{self.name}.{part}", values.numpy())), self.grid.scheme
            if not self.is_grouped:
                return figures
            inputs = build.op("Range", build.constant(0), build.constant(self.width), build.constant(1))
            groups = build.op("Div", inputs, build.constant(scheme.group_size or 1))
            return build.op("Gather", figures, groups, axis=scheme.axes.inputs - values.ndim)

        steps = (
            self.stored_codes(build, ir.DataType.FLOAT)
            if rows is None
            else picked(self.stored_codes(build, ir.DataType.INT8))
        )
        if not self.is_symmetric:
            steps = build.op("Sub", steps, by_group("zero_points", self.grid.zero_points))
        return build.op("Mul", steps, by_group("scales", self.grid.scales))

    def blocks(self, build: Builder) -> tuple[ir.Value, ir.Value, ir.Value | None]:
        """A matrix as MatMulNBits takes it: a row of unsigned nibbles, scales and zero points for each output."""
        scheme, block = self.grid.scheme, self.block_size or 1
        starts = np.arange(0, self.width, block)
        groups = starts // (scheme.group_size or self.width)
        codes, scales, zero_points = (
            np.moveaxis(each, scheme.axes.outputs, 0)
            for each in (self.codes, self.grid.scales.numpy(), self.grid.zero_points.numpy())
        )
        packed = _nibbles(codes, block).reshape(len(codes), len(starts), -1)
        return (
            build.stored(f"{self.name}.blocks", packed),
            build.stored(f"{self.name}.block_scales", scales[:, groups]),
            None
            if self.is_symmetric
            else build.stored(f"{self.name}.block_zero_points", _nibbles(zero_points[:, groups], 2)),
        )


def _nibbles(codes: np.ndarray, multiple: int) -> np.ndarray:
    """Signed 4-bit codes, offset by 8, two to a byte with the first in the low half. Rows are padded to a multiple."""
    unsigned = (np.pad(codes, ((0, 0), (0, -codes.shape[1] % multiple))) + 8).astype(np.uint8)
    packed: np.ndarray = unsigned[:, ::2] | unsigned[:, 1::2] << 4
    return packed


def can_saturate(codes_io: np.ndarray) -> bool:
    """x86 CPUs without VNNI add the products of two neighboring uint8 inputs and int8 weights in 16 bits."""
    wide = codes_io.astype(np.int16)
    return bool((255 * np.abs(wide[1:] + wide[:-1]).astype(np.int32) > np.iinfo(np.int16).max).any())
