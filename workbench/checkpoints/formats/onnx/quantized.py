"""The codes of a quantized ONNX model. The operator that takes them says which scales are theirs, and on which axis."""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.checkpoints import dequantizing
from workbench.checkpoints.datafile import reading
from workbench.checkpoints.formats.onnx.graph import Graph, attribute, input_of
from workbench.checkpoints.formats.onnx.matrices import plain_name
from workbench.checkpoints.stored import Encoding, Shape, StoredTensor, Tensors, Unreadable, dtype_name

# By operator and the input that holds the codes: the inputs of the scale and the zero point, and the scales' axis.
_AFFINE = {
    ("DequantizeLinear", 0): (1, 2, 1),
    ("GatherBlockQuantized", 0): (2, 3, 1),
    ("QLinearConv", 3): (4, 5, 0),
    ("QLinearMatMul", 3): (4, 5, -1),
    ("QGemm", 3): (4, 5, -1),
    ("DynamicQuantizeMatMul", 1): (2, 3, -1),
    ("MatMulIntegerToFloat", 1): (3, 5, -1),
    ("QAttention", 1): (4, 7, -1),
    **{(operator, index): (index + 1, index + 2, 0) for operator in ("QLinearAdd", "QLinearMul") for index in (0, 3)},
}
_BIASES = (("QLinearConv", 8), ("QGemm", 6))  # in units of the input's scale times the weight's
_OF_CODES = re.compile(r"Quant|Integer|NBits|Bnb4|^Q[A-Z]")


class Decoding(NamedTuple):
    kind: str
    shape: Shape
    companions: list[str]
    decode: Callable[..., Tensor]  # of the codes and the companions


def with_codes_decoded(graph: Graph, tensors: Tensors) -> dict[str, StoredTensor]:
    """Each quantized weight in the place of its codes, and without its scales."""
    result, companions = dict(tensors), set[str]()
    for name, codes in tensors.items():
        if codes.problem or (codes.dtype.itemsize > 1 and codes.dtype.is_floating_point) or codes.dtype == torch.int64:
            continue
        uses = graph.uses(name)
        found = next(filter(None, (_decoding(graph, tensors, codes, *use) for use in uses)), None)
        if found is None and (stem := name.removesuffix("_quantized")) != name:
            # ONNX Runtime's names serve for one scale. Only an operator could tell the axis of more.
            found = _affine(tensors, codes, f"{stem}_scale", f"{stem}_zero_point", None)
        if found is not None:
            parts = [codes, *(tensors[each] for each in found.companions)]
            result[name] = StoredTensor(found.shape, torch.float32, partial(_read, name, found.decode, parts))
            result[name].encoding = Encoding(found.kind, sum(part.stored_bytes for part in parts))
            companions.update(found.companions)
        elif len(codes.shape) > 1 and (operator := _quantized_operator(graph, uses)):
            problem = f"it holds codes for the operator {operator[:50]}, in a layout that cannot be decoded here"
            result[name] = Unreadable(codes.shape, codes.dtype, problem)
    return {name: tensor for name, tensor in result.items() if name not in companions}


def _read(name: str, decode: Callable[..., Tensor], parts: list[StoredTensor]) -> Tensor:
    with reading(name):
        return decode(*(part.values() for part in parts))


def _quantized_operator(graph: Graph, uses: list[tuple[Any, int]]) -> str | None:
    nodes = (each for node, _ in uses for each, _ in ((node, 0), *graph.after(node, int(node.op_type == "Gather"))))
    return next((node.op_type for node in nodes if _OF_CODES.search(node.op_type)), None)


def _decoding(graph: Graph, tensors: Tensors, codes: StoredTensor, node: Any, index: int) -> Decoding | None:
    operator = node.op_type
    if (operator, index) == ("Gather", 0):  # an embedding's rows are picked first, and then dequantized
        later = (each for each, _ in graph.uses(node.output[0]) if each.op_type == "DequantizeLinear")
        return next((_affine(tensors, codes, input_of(each, 1), input_of(each, 2), None) for each in later), None)
    if index == 1 and operator in ("MatMulInteger", "ConvInteger"):
        scale = _scale_of_product(graph, tensors, node)
        return _affine(tensors, codes, scale, input_of(node, 3), -1 if operator == "MatMulInteger" else 0)
    if (operator, index) == ("MatMulNBits", 1):
        return _n_bits(tensors, codes, node)
    if (operator, index) in _BIASES:
        scales = [input_of(node, 1), input_of(node, 4)]
        if all(name in tensors and tensors[name].numel in (1, codes.numel) for name in scales):
            return Decoding("scaled int32", codes.shape, scales, lambda bias, a, b: bias * (a * b).flatten().float())
    if (operator, index) not in _AFFINE or (operator == "GatherBlockQuantized" and not codes.encoding):
        return None
    scale_index, zero_index, axis = _AFFINE[operator, index]
    axis = 0 if attribute(node, "transB") else attribute(node, "axis", attribute(node, "quantize_axis", axis))
    block = attribute(node, "block_size", 128 * (operator == "GatherBlockQuantized"))
    return _affine(tensors, codes, input_of(node, scale_index), input_of(node, zero_index), axis, block)


def _scale_of_product(graph: Graph, tensors: Tensors, node: Any) -> str:
    """A product of integers is cast, and multiplied by the input's scale times the weight's."""
    for later, index in graph.after(node, 3):
        if later.op_type == "Mul" and index < 2 and (both := graph.makers.get(input_of(later, 1 - index))):
            constant = [name for name in both.input if name in tensors]
            if len(constant) > 1:
                constant = [name for name in constant if name == f"{plain_name(input_of(node, 1))}_scale"]
            return constant[0] if both.op_type == "Mul" and constant else ""
        if later.op_type not in ("Cast", "Add"):
            break
    return ""


def _affine(
    tensors: Tensors, codes: StoredTensor, scale: str, zero_point: str, axis: int | None, size: int = 0
) -> Decoding | None:
    names, block = [scale, *[zero_point] * bool(zero_point)], list(codes.shape)
    if not codes.numel or not all(name in tensors for name in names):
        return None
    if tensors[scale].numel != 1:
        if axis is None or not -len(block) <= axis < len(block) or size < 0:
            return None
        block = [1] * len(block) if size else block
        block[axis] = size or 1
    count = math.prod(math.ceil(length / step) for length, step in zip(codes.shape, block, strict=True))
    if any(tensors[name].numel != count for name in names):
        return None
    kind = codes.encoding.kind if codes.encoding else dtype_name(codes.dtype)
    return Decoding(f"scaled {kind}", codes.shape, names, partial(dequantizing.affine, block))


def _n_bits(tensors: Tensors, codes: StoredTensor, node: Any) -> Decoding | None:
    """It is given as [inputs, outputs], like the weight of the MatMul that it replaced."""
    inputs, outputs, size = (attribute(node, name) for name in ("K", "N", "block_size"))
    bits, names = attribute(node, "bits", 4), [input_of(node, 2), *filter(None, [input_of(node, 3)])]
    if bits not in (2, 4, 8) or min(inputs, outputs, size) < 1 or input_of(node, 4) or set(names) - tensors.keys():
        return None
    blocks = math.ceil(inputs / size)
    if codes.dtype != torch.uint8 or 8 * codes.numel != outputs * blocks * size * bits:
        return None

    def decode(packed: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
        if zero is None:
            zero = torch.full_like(scale, 1 << bits - 1)
        elif zero.dtype == torch.uint8:
            zero = dequantizing.unpacked(zero.reshape(outputs, -1), bits)[:, :blocks]
        values = dequantizing.unpacked(packed.reshape(outputs, -1), bits)[:, :inputs]
        return dequantizing.affine([1, size], values, scale, zero).T.contiguous()

    return Decoding(f"scaled uint{bits}", (inputs, outputs), names, decode)
