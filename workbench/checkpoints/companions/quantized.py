"""Quantized weights. A layout is decoded only if its library defines it; anything like it is recognized and refused."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import partial

import torch

from workbench.checkpoints import dequantizing, limits
from workbench.checkpoints.companions.blocks import block_of
from workbench.checkpoints.companions.group import Group, Origin, present, split_name
from workbench.checkpoints.companions.packed import packed_group
from workbench.checkpoints.datafile import reading
from workbench.checkpoints.limits import OverLimit
from workbench.checkpoints.stored import Tensors, checked_shape, dtype_name, raw_bytes

_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
_CODES = (*_FLOAT8, torch.int8, torch.uint8, torch.int16, torch.int32, torch.uint32, torch.float4_e2m1fn_x2)
_COMPANION = re.compile(r"scale|zero|absmax|codebook|g_idx|shift|offset|SCB|biases|weight_(format|shape)|quant_|^meta$")
_OF_ACTIVATIONS = re.compile(r"input|output|act(?!_pre_scale)|^[qkv]_|^kv_|^prob_")
_OF_LAYER = ("weight", "qweight", "weight_packed", "_weight_qdata", "W_q", "codes")  # all its companions are theirs
_PACKED_BY = {"qweight": "GPTQ or AWQ", "weight_packed": "compressed-tensors", "_weight_qdata": "torchao", "W_q": "HQQ"}
_ADVICE = "Dequantize the model with the library that wrote it, or use a model that is quantized in the same way"


def find_quantized(tensors: Tensors, origin: Origin) -> Iterator[Group]:
    ordered: list[str] = []
    for name, tensor in tensors.items():
        is_candidate = tensor.dtype in _CODES or f"{name}_scale_inv" in tensors or f"{name}.absmax" in tensors
        if is_candidate and len(tensor.shape) > 1 and not _COMPANION.search(split_name(name)[1]):
            ordered = ordered or sorted(tensors)
            parts = present(tensors, name, *_companions(name, ordered))
            if len(parts) > 1 or split_name(name)[1] in _PACKED_BY:
                known = packed_group(parts, origin) or _bitsandbytes(parts) or _mxfp4(parts) or _scaled(parts, origin)
                yield known or _unknown(parts)


def _plain_name(name: str) -> str:
    layer, leaf = split_name(name)
    return f"{layer}weight" if leaf in _OF_LAYER else re.sub(r"[._]blocks$|\._data(\._data)?$", "", name)


def _companions(name: str, ordered: list[str]) -> Iterator[str]:
    layer, leaf = split_name(name)
    plain = _plain_name(name)
    prefix = layer if leaf in _OF_LAYER else plain
    for index in range(bisect_left(ordered, prefix), len(ordered)):
        other = ordered[index]
        if not other.startswith(prefix):
            break
        rest = other[len(prefix) :]
        is_own = other.startswith((f"{plain}.", f"{plain}_")) or (leaf in _OF_LAYER and "." not in rest)
        if is_own and _COMPANION.search(rest) and not _OF_ACTIVATIONS.search(rest):
            yield other


def _unknown(parts: Tensors) -> Group:
    name, codes = next(iter(parts.items()))
    kind = f"{_PACKED_BY.get(split_name(name)[1], dtype_name(codes.dtype))} codes"
    problem = f"it is stored as {kind}, in a layout that cannot be decoded here. {_ADVICE}"
    return Group(kind, _plain_name(name), parts, problem, is_quantized=True)


def _bitsandbytes(parts: Tensors) -> Group | None:
    name, codes = next(iter(parts.items()))
    layer, _ = split_name(name)
    if (maxima := parts.get(f"{layer}SCB")) and codes.dtype == torch.int8 and maxima.shape == codes.shape[:1]:
        layout = parts.get(f"{layer}weight_format")
        if layout and layout.values().any():  # tiled for one generation of GPU
            return None
        return Group(
            "bitsandbytes int8",
            name,
            present(parts, name, f"{layer}SCB") | dict(parts),
            lambda codes, maxima, *_: codes.float() * maxima.float().unsqueeze(1) / 127,
            is_quantized=True,
        )
    states = [other for other in parts if other.startswith(f"{name}.quant_state.bitsandbytes__")]
    if not states:
        return None
    with reading(states[0]):
        if parts[states[0]].nbytes > limits.JSON_BYTES:
            raise OverLimit("its JSON", limits.JSON_BYTES, "bytes")
        state = json.loads(raw_bytes(parts[states[0]].values().cpu()).tobytes())
        shape = checked_shape(state["shape"])
    keys = ("absmax", "quant_map", *("nested_absmax", "nested_quant_map") * ("nested_offset" in state))
    names = [name, *(f"{name}.{key}" for key in keys), states[0]]
    if set(names) != parts.keys():
        return None
    return Group(
        f"bitsandbytes {states[0].rpartition('__')[2]}",
        name,
        present(parts, *names),
        lambda *values: dequantizing.bitsandbytes_4bit(state, *values[:-1]),
        shape=shape,
        is_quantized=True,
    )


def _mxfp4(parts: Tensors) -> Group | None:
    """The experts of gpt-oss, which transformers holds with their inputs first."""
    (name, codes), *others = parts.items()
    plain = name.removesuffix("_blocks")
    if [(other, part.shape) for other, part in others] != [(f"{plain}_scales", codes.shape[:-1])]:
        return None
    if plain == name or len(codes.shape) != 4 or {part.dtype for part in parts.values()} != {torch.uint8}:
        return None
    experts, outputs, blocks, size = codes.shape
    shape = (experts, 2 * blocks * size, outputs)
    return Group(
        "MXFP4",
        plain,
        parts,
        lambda *values: dequantizing.mxfp4(*values).mT.contiguous(),
        shape=shape,
        is_quantized=True,
    )


def _scaled(parts: Tensors, origin: Origin) -> Group | None:
    """One byte for each value, times a scale for each tensor, row, group or block."""
    name, codes = next(iter(parts.items()))
    plain, (layer, leaf) = _plain_name(name), split_name(name)
    scales = [f"{plain}_scale", f"{plain}._scale", f"{layer}_weight_scale"]  # compressed-tensors, quanto, torchao
    if codes.dtype in _FLOAT8:
        scales += [f"{plain}_scale_inv", f"{layer}scale", f"{layer}scale_weight"]  # DeepSeek's two, and ComfyUI's
    scale = next((each for each in scales if each in parts), None)
    if scale is None or leaf == "weight_packed":
        return None
    known = present(parts, name, scale, scale.removesuffix("scale") + "zero_point")
    # Unsigned bytes with no zero point hold several values each.
    is_unpacked = codes.dtype in (*_FLOAT8, torch.int8) or (codes.dtype == torch.uint8 and len(known) == 3)
    if not is_unpacked or len(known) < len(parts) or len({part.numel for part in list(known.values())[1:]}) > 1:
        return None
    kind = f"scaled {dtype_name(codes.dtype)}"
    block = block_of(codes.shape, parts[scale].shape, origin, is_float8=codes.dtype in _FLOAT8)
    problem = (
        f"the blocks that its {list(parts[scale].shape)} scales stand for cannot be told from its shape, "
        f"{list(codes.shape)}. Keep the model's config.json beside the weights"
    )
    group = Group(kind, plain, known, partial(dequantizing.affine, block) if block else problem, is_quantized=True)
    group.settings, group.view = block, (group.view, block)
    return group
