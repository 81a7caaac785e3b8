"""Weights with several codes in each word: GPTQ, AWQ and compressed-tensors."""

import importlib.util
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench.base.optional import install_advice
from workbench.checkpoints import dequantizing
from workbench.checkpoints.companions.blocks import block_of
from workbench.checkpoints.companions.group import Group, Origin, split_name
from workbench.checkpoints.datafile import reading
from workbench.checkpoints.stored import Shape, Tensors, checked_shape

_KEEP_CONFIG = "Keep the model's config.json beside the weights"
_GPTQ_OFFSETS = {"gptq": 1, "gptq_v2": 0}  # by how much the stored zero points are too low
_FLOAT4 = {torch.float8_e4m3fn: ("NVFP4", 16), torch.uint8: ("MXFP4", 32)}  # by the scales' dtype


def packed_group(parts: Tensors, origin: Origin) -> Group | None:
    """None unless the parts are exactly those of a known layout."""
    layer, leaf = split_name(next(iter(parts)))
    own = {name.removeprefix(layer): part for name, part in parts.items()}
    find = {"qweight": _gptq_or_awq, "weight_packed": _compressed}.get(leaf)
    if find is None or not all(part.numel and not part.problem for part in parts.values()):
        return None
    with reading(layer + leaf):
        found = find(own, origin)
    if found is None:
        return None
    kind, shape, decode, settings = found
    by_name = decode if isinstance(decode, str) else lambda *values: decode(**dict(zip(own, values, strict=True)))
    group = Group(kind, f"{layer}weight", parts, by_name, shape=shape, is_quantized=True)
    group.settings, group.view = settings, (group.view, settings)
    return group


_Found = tuple[str, Shape, Callable[..., Tensor] | str, object]


def _gptq_or_awq(parts: Tensors, origin: Origin) -> _Found | None:
    if parts.keys() - {"g_idx"} != {"qweight", "qzeros", "scales"}:
        return None
    codes, zeros, scales = (parts[name] for name in ("qweight", "qzeros", "scales"))
    if {len(each.shape) for each in (codes, zeros, scales)} != {2} or {codes.dtype, zeros.dtype} != {torch.int32}:
        return None
    groups, outputs = scales.shape
    bits, rest = divmod(32 * zeros.shape[1], outputs)
    if rest or bits not in (2, 3, 4, 8) or zeros.shape[0] != groups:
        return None
    config = _settings(origin)
    if codes.shape[1] == zeros.shape[1] and bits == 4 and "g_idx" not in parts and codes.shape[0] % groups == 0:
        shape = (outputs, codes.shape[0])
        if config.get("quant_method", "awq") != "awq" or str(config.get("version", "gemm")).lower() != "gemm":
            return None
        return "AWQ int4", shape, lambda qweight, qzeros, scales: dequantizing.awq(qweight, qzeros, scales), None
    inputs, rest = divmod(32 * codes.shape[0], bits)
    if rest or codes.shape[1] != outputs or ("g_idx" in parts and parts["g_idx"].shape != (inputs,)):
        return None
    kind, shape = f"GPTQ int{bits}", (outputs, inputs)
    if config.get("bits") is None:
        return kind, shape, f"GPTQ has two ways to store zero points, and only a config tells. {_KEEP_CONFIG}", None
    offset = _GPTQ_OFFSETS.get(config.get("checkpoint_format") or config.get("format") or "gptq")
    size = config["group_size"] if config.get("group_size", -1) > 0 else inputs
    if (
        offset is None
        or config.get("quant_method", "gptq") not in ("gptq", "auto-round")
        or config.get("is_marlin_format")
    ):
        return None
    if "g_idx" not in parts and (config.get("desc_act") or math.ceil(inputs / size) != groups):
        return None

    def decode(qweight: Tensor, qzeros: Tensor, scales: Tensor, g_idx: Tensor | None = None) -> Tensor:
        in_order = torch.arange(inputs, device=qweight.device) // size
        return dequantizing.gptq(bits, offset, qweight, qzeros, scales, in_order if g_idx is None else g_idx)

    return kind, shape, decode, offset


def _settings(origin: Origin) -> dict[str, Any]:
    return origin.config("config.json").get("quantization_config") or origin.config("quantize_config.json")


def _compressed(parts: Tensors, origin: Origin) -> _Found | None:
    codes, scale = parts["weight_packed"], parts.get("weight_scale")
    if scale is None or len(codes.shape) < 2:
        return None
    found = _float4(parts) if codes.dtype == torch.uint8 else _integers(parts, origin)
    if found is None or importlib.util.find_spec("compressed_tensors"):
        return found
    return *found[:2], f"it needs the 'compressed_tensors' package. {install_advice('compressed-tensors')}", None


def _float4(parts: Tensors) -> _Found | None:
    codes, scale = parts["weight_packed"], parts["weight_scale"]
    if scale.dtype not in _FLOAT4 or parts.keys() - {"weight_packed", "weight_scale", "weight_global_scale"}:
        return None
    (kind, size), shape = _FLOAT4[scale.dtype], (*codes.shape[:-1], 2 * codes.shape[-1])
    if len(shape) != 2 or (scale.shape[0], scale.shape[-1] * size) != shape:
        return None

    def decode(weight_packed: Tensor, weight_scale: Tensor, weight_global_scale: Tensor | float = 1.0) -> Tensor:
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

        values = unpack_fp4_from_uint8(weight_packed, *shape)
        return dequantizing.affine([1, size], values, weight_scale) / weight_global_scale

    return kind, shape, decode, None


def _integers(parts: Tensors, origin: Origin) -> _Found | None:
    codes, scale, sizes = parts["weight_packed"], parts["weight_scale"], parts.get("weight_shape")
    known = {"weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx"}
    if sizes is None or sizes.shape != (len(codes.shape),) or codes.dtype != torch.int32 or parts.keys() - known:
        return None
    shape = checked_shape(sizes.values().tolist())
    fitting = {bits for bits in range(1, 9) if (*shape[:-1], math.ceil(shape[-1] * bits / 32)) == codes.shape}
    if schemes := (_settings(origin).get("config_groups") or {}).values():
        fitting &= {(scheme.get("weights") or {}).get("num_bits") for scheme in schemes}
    if not fitting:
        return None
    block = block_of(shape, scale.shape, origin)
    if len(fitting) > 1 or block is None:
        return "packed integers", shape, f"its bits or groups cannot be told from its shapes. {_KEEP_CONFIG}", None
    bits = fitting.pop()
    return f"packed int{bits}", shape, partial(_unpack_integers, bits, shape, block), (bits, block)


def _unpack_integers(bits: int, shape: Shape, block: Shape, **parts: Tensor) -> Tensor:
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    scale, zero, groups = (parts.get(f"weight_{name}") for name in ("scale", "zero_point", "g_idx"))
    assert scale is not None
    if zero is not None and zero.dtype == torch.int32:
        zero = unpack_from_int32(zero, bits, scale.shape, packed_dim=0)
    if groups is not None and groups.min() >= 0:  # the columns were grouped in the order of their activations
        scale, zero = scale[..., groups.long()], None if zero is None else zero[..., groups.long()]
        block = (1,) * len(shape)
    return dequantizing.affine(block, unpack_from_int32(parts["weight_packed"], bits, torch.Size(shape)), scale, zero)
