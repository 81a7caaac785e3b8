"""Turn a saved tensor into one of another shape that does the same job."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Grid = tuple[int, int]


class Packing(NamedTuple):
    """How a space-to-depth stem lays `blocks` neighbouring pixels along the channel axis."""

    blocks: int = 1
    channel_major: bool = False  # RRRRGGGGBBBB, as from nn.PixelUnshuffle, and not RGBRGBRGBRGB


def _working(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 or tensor.is_complex() else tensor.float()


def split_channels(weight: Tensor, packing: Packing) -> Tensor:
    """A convolution's weight as (out, blocks, channels, *kernel)."""
    if packing.channel_major:
        return torch.unflatten(weight, 1, (-1, packing.blocks)).transpose(1, 2)
    return torch.unflatten(weight, 1, (packing.blocks, -1))


def join_channels(weight: Tensor, packing: Packing) -> Tensor:
    return (weight.transpose(1, 2) if packing.channel_major else weight).flatten(1, 2).contiguous()


def adapt_input_weight(weight: Tensor, channels: int, packing: Packing = Packing()) -> Tensor:  # noqa: B008
    """A first convolution's weight for `channels` input channels: their sum for one, or else repeated and rescaled."""
    split = split_channels(_working(weight), packing)
    present = split.shape[2]
    if channels == 1:
        split = split.sum(2, keepdim=True)
    else:
        split = split[:, :, torch.arange(channels, device=weight.device) % present] * (present / channels)
    return join_channels(split, packing).to(weight.dtype)


def resize_grid(values: Tensor, grid: Grid) -> Tensor:
    """Resample (batch, features, height, width) as timm does."""
    resized = functional.interpolate(_working(values), size=grid, mode="bicubic", antialias=True)
    return resized.to(values.dtype)


def resample_tokens(tokens: Tensor, old: Grid, new: Grid, present: Tensor) -> Tensor:
    """Position embeddings (..., prefix + height × width, features) for the grid `new`, in the shape of `present`.

    Prefix tokens are copied. Those that only the model has keep their values from `present`.
    """
    tokens, result = tokens.flatten(0, -2), present.detach().to("cpu", copy=True).flatten(0, -2)
    old_prefix, new_prefix = len(tokens) - math.prod(old), len(result) - math.prod(new)
    shared = min(old_prefix, new_prefix)
    result[:shared] = tokens[:shared]
    image = tokens[old_prefix:].reshape(1, *old, -1).permute(0, 3, 1, 2)
    result[new_prefix:] = (image if old == new else resize_grid(image, new)).permute(0, 2, 3, 1).flatten(0, 2)
    return result.reshape(present.shape)
