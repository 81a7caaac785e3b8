"""The model before an edit, and the targets that its activations give to the layers after the edit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from workbench.analysis.calibration.products import Product
from workbench.analysis.calibration.weight_uses import WeightUse
from workbench.model.running.snapshot import Snapshot
from workbench.tensors.casting import widened


class TeacherOutput(NamedTuple):
    product: Product  # its input has a shape and no values
    rows: Tensor  # (positions, channels)
    has_stream: bool  # the residual stream has been added, in the units of the layer's output

    @classmethod
    def of(
        cls, use: WeightUse, product: Product, output: Tensor, stream: Tensor | None, kept: Tensor | None = None
    ) -> "TeacherOutput":
        rows, shape_only = _columns(product.output_rows(output), kept), replace(product, input=product.input.to("meta"))
        if stream is None or stream.numel() != output.numel():
            return cls(shape_only, rows, False)
        return cls(shape_only, rows + _stream_rows(use, product, stream, kept), True)

    def cut(self, kept: Tensor | None) -> "TeacherOutput":
        return self._replace(rows=_columns(self.rows, kept))

    def target(self, use: WeightUse, ours: Product, stream: Tensor | None) -> Tensor | None:
        """What the student's product should give. None if the two runs have gone different ways."""
        theirs, same_axes = self.product, slice(2, None) if ours.options is not None else slice(0, -1)
        if ours.input.shape[same_axes] != theirs.input.shape[same_axes] or ours.part != theirs.part:
            return None
        target = self.rows
        if self.has_stream:  # so the layer also makes up for the error that the stream has gathered so far
            if stream is None:
                return None
            target = target - _stream_rows(use, ours, stream)
        # A bias that is not the layer's own is one that we may not change.
        return target - ours.bias if use.bias is None and ours.bias is not None else target


def _columns(rows: Tensor, kept: Tensor | None) -> Tensor:
    return rows if kept is None else rows[:, kept.to(rows.device)]


def _stream_rows(use: WeightUse, product: Product, stream: Tensor, kept: Tensor | None = None) -> Tensor:
    rows = _columns(product.output_rows(use.residual_scale.like_output(stream)), kept)
    return use.residual_scale.from_stream(widened(rows))


class TeacherRecord:
    """The teacher's outputs from one sweep, so that later ones need not run it. Past `budget` bytes, it keeps none."""

    def __init__(self, budget: float) -> None:
        self._room = budget
        self._residuals: dict[int, nn.Module | None] = {}
        self._outputs: dict[tuple[int, int], TeacherOutput] = {}

    def takes(self, use: WeightUse) -> bool:
        return self._room > 0 and use.is_plain and not use.layout.is_stack

    def add(self, use: WeightUse, batch: int, output: TeacherOutput) -> None:
        self._room -= output.rows.nbytes
        self._residuals[id(use.weight)], self._outputs[id(use.weight), batch] = use.residual, output
        if self._room <= 0:
            self._outputs.clear()

    def covers(self, uses: Sequence[WeightUse]) -> bool:
        return all(self.takes(use) and self._residuals.get(id(use.weight), self) is use.residual for use in uses)

    def get(self, use: WeightUse, batch: int) -> TeacherOutput | None:
        return self._outputs.get((id(use.weight), batch))


@dataclass
class Teacher:
    snapshot: Snapshot
    kept: Mapping[int, Mapping[int, Tensor]] = field(default_factory=dict)  # by the id of a cut weight, and by axis
    recording: TeacherRecord | None = None

    def kept_outputs(self, use: WeightUse, product: Product) -> Tensor | None:
        """The channels of one of its products that the student still has. None is all."""
        layout = product.layout
        if (kept := self.kept.get(id(use.weight), {}).get(1 - layout.input_axis)) is None:
            return None
        if layout.input_axis == 0:  # a transposed convolution has one index for a channel in each group
            return (torch.arange(layout.groups, device="cpu")[:, None] * layout.outputs + kept).flatten()
        first, last, _ = product.part.indices(layout.groups)
        return kept[(kept >= first * layout.outputs) & (kept < last * layout.outputs)] - first * layout.outputs
