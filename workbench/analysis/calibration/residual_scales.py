"""What lies between a layer and the residual stream that it adds to: a fixed gain, or a move of the channels."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.analysis.calibration.products import owner_of

# A channel with less gain is all but switched off. It would need huge weights to correct the stream in full.
_FAINT = 0.02


@dataclass(frozen=True, eq=False)
class ResidualScale:
    gain: Tensor | None = None  # one factor, or one for each channel, as in LayerScale
    moves_channels: bool = False  # from the last axis to the second, as in ConvNeXt

    def like_output(self, stream: Tensor) -> Tensor:
        return stream.movedim(1, -1) if self.moves_channels else stream

    def from_stream(self, rows: Tensor) -> Tensor:
        """(positions, channels) of the stream, in the units of the layer's output."""
        if self.gain is None:
            return rows
        gain = self.gain.detach().flatten().to(rows)
        return rows * (gain / gain.square().clamp_min(_FAINT**2))


def gain_of(factor: object, axis: int, owners: Mapping[int, Tensor]) -> Tensor | None:
    """None unless the factor is a number, or a tensor of the model that varies only along this axis from the end."""
    if isinstance(factor, int | float):
        return torch.tensor(float(factor), device="cpu")
    if not isinstance(factor, Tensor) or (own := owner_of(factor, owners)) is None or own.numel() != factor.numel():
        return None
    return own if factor.numel() == (factor.shape[axis] if factor.ndim >= -axis else 1) else None
