"""Undoing image normalization, for display."""

from collections.abc import Sequence

import torch
from torch import Tensor

from workbench.base.errors import WorkbenchError

PerChannel = float | Sequence[float] | Tensor


def denormalize(
    images: Tensor,
    mean: PerChannel = (0.485, 0.456, 0.406),
    std: PerChannel = (0.229, 0.224, 0.225),
    *,
    channels_last: bool = False,
) -> Tensor:
    """Images of shape (..., C, H, W) as float32 from 0 to 1, on the CPU. The default statistics are ImageNet's.

    With `channels_last=True` the result is (..., H, W, C), as `imshow` takes it.
    """
    if not isinstance(images, Tensor) or images.ndim < 3:
        found = f"has shape {tuple(images.shape)}" if isinstance(images, Tensor) else f"is a {type(images).__name__}"
        raise WorkbenchError(f"images must be a tensor of shape (C, H, W) or (N, C, H, W), but it {found}.")
    channels = images.shape[-3]
    restored = images.detach().cpu().float() * _column("std", std, channels) + _column("mean", mean, channels)
    return restored.clamp(0, 1).movedim(-3, -1 if channels_last else -3)


def _column(name: str, values: PerChannel, channels: int) -> Tensor:
    try:
        column = torch.as_tensor(values, dtype=torch.float32, device="cpu").reshape(-1, 1, 1)
    except (TypeError, ValueError) as error:
        raise WorkbenchError(f"{name} must be a number or one for each channel, but it is {values!r}.") from error
    if len(column) not in (1, channels):
        raise WorkbenchError(f"{name} has {len(column)} values, but the images have {channels} channels.")
    return column
