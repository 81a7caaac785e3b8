"""The arithmetic that turns quantized codes into values."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E8M0_BIAS = 127


def _as_scale(scale: Tensor) -> Tensor:
    """Microscaling formats store a power of two as its exponent's byte."""
    return (scale.float() - _E8M0_BIAS).exp2() if scale.dtype == torch.uint8 else scale.float()


def _spread(grid: Tensor, shape: Sequence[int], block: Sequence[int]) -> Tensor:
    """One value for each block, repeated so that it broadcasts. The last block of an axis may be short."""
    grid = grid.reshape([math.ceil(size / step) for size, step in zip(shape, block, strict=True)])
    for axis, (size, step) in enumerate(zip(shape, block, strict=True)):
        if 1 < step < size:
            grid = grid.repeat_interleave(step, axis).narrow(axis, 0, size)
    return grid


def affine(block: Sequence[int], codes: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    """(codes − zero point) × scale, with a scale for each block."""
    values = codes.to(torch.float32, copy=True)
    if zero_point is not None:
        values -= _spread(zero_point.float(), codes.shape, block)
    return values.mul_(_spread(_as_scale(scale), codes.shape, block))


def unpacked(words: Tensor, bits: int) -> Tensor:
    """The unsigned codes in each row of a matrix, read as one stream of bits that starts at the low end."""
    data = words.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        return torch.stack([data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1).flatten(1)
    single: Tensor = unpacked(data, 1).unflatten(1, (-1, bits))
    places = torch.arange(bits, dtype=torch.uint8, device=words.device)
    return torch.bitwise_left_shift(single, places).sum(-1, dtype=torch.uint8)


def gptq(bits: int, offset: int, packed: Tensor, zeros: Tensor, scales: Tensor, groups: Tensor) -> Tensor:
    """As [outputs, inputs]. `groups` has the group of each input, and the zero points are stored less `offset`."""
    zero_points = unpacked(zeros, bits) + offset & (1 << bits) - 1
    return unpacked(packed.T, bits).float().sub_(zero_points.T[:, groups.long()]).mul_(scales.T[:, groups.long()])


def awq(packed: Tensor, zeros: Tensor, scales: Tensor) -> Tensor:
    """As [outputs, inputs]. A word holds eight outputs, the even ones first."""
    codes, zero_points = (unpacked(each, 4).unflatten(1, (-1, 2, 4)).mT.flatten(1).T for each in (packed, zeros))
    return affine([1, len(packed) // len(scales)], codes, scales.T, zero_points).contiguous()


def mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """Two 4-bit floats in each byte, the low half first. The last axis of `blocks` shares one scale."""
    table = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=blocks.device)
    codes = unpacked(blocks.flatten(0, -2), 4).unflatten(0, blocks.shape[:-1])
    return table[codes.int()].mul_(_as_scale(scales).unsqueeze(-1)).flatten(-2)


def bitsandbytes_4bit(
    state: Mapping[str, Any], packed: Tensor, absmax: Tensor, table: Tensor, *nested: Tensor
) -> Tensor:
    """Two indices into `table` in each byte, the high half first. With `nested`, the scales are quantized in turn."""
    if nested:
        nested_absmax, nested_table = nested
        absmax = affine([state["nested_blocksize"]], nested_table[absmax.int()], nested_absmax) + state["nested_offset"]
    packed = packed.reshape(-1).view(torch.uint8)  # FSDP has them stored as floats
    codes = torch.stack([packed >> 4, packed & 15], -1).flatten()[: math.prod(state["shape"])]
    return affine([state["blocksize"]], table[codes.int()], absmax).view(state["shape"])
