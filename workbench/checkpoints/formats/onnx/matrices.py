"""What a graph says about the matrices that it multiplies by. Exporters transpose them, and drop their names."""

import ast
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from workbench.checkpoints.formats.onnx.graph import Graph, attribute, input_of

_PRODUCTS = {
    *((name, 1) for name in ("MatMul", "MatMulInteger", "MatMulNBits", "MatMulIntegerToFloat")),
    *(("DynamicQuantizeMatMul", 1), ("Gemm", 1), ("QLinearMatMul", 3), ("QGemm", 3)),
}
_ANONYMOUS = re.compile(r"onnx::|_?(val|v|const|permute|transpose|t)_\d+$|\d+$|/")
_QUANTIZER_SUFFIX = re.compile(r"(_quantized|_Q[248]|_DQ_Q[248])$")
_PASSED_THROUGH = ("Cast", "QuantizeLinear", "DequantizeLinear")


class OnnxMatrix(NamedTuple):
    """A matrix that the graph uses as [inputs, outputs]."""

    name: str | None  # of the weight of the layer that multiplies by it, where an exporter has dropped its own
    is_anonymous: bool
    may_be_transposed: bool  # False if it is known to be a parameter as the model held it


def plain_name(name: str) -> str:
    """Without what ONNX Runtime's quantizers add."""
    return _QUANTIZER_SUFFIX.sub("", name)


def matrix_of(graph: Graph, name: str, names: Mapping[str, str]) -> OnnxMatrix | None:
    """`names` has the name that each stored tensor is listed under."""
    uses = [
        later
        for node, index in graph.uses(name)
        for later in (graph.uses(node.output[0]) if node.op_type in _PASSED_THROUGH else [(node, index)])
        if later[0].op_type != "Identity"  # each copy is listed, with uses of its own
    ]
    if not uses or any((node.op_type, index) not in _PRODUCTS or attribute(node, "transB") for node, index in uses):
        return None
    node = uses[0][0]
    if names[name].endswith("_Transposed"):
        return OnnxMatrix(names[name].removesuffix("_Transposed"), True, True)
    if not _ANONYMOUS.match(names[name]):
        # To turn a Gemm into a MatMul, older versions of ONNX Runtime transpose its weight under the same name.
        was_gemm = "Gemm" not in node.op_type and re.search(r"^$|(?<!^node)_MatMul", str(node.name))
        return OnnxMatrix(None, False, bool(was_gemm))
    return OnnxMatrix(_by_recorded_scope(node) or _by_bias(graph, node, names) or _by_node_name(node), True, True)


def _by_recorded_scope(node: Any) -> str | None:
    """torch.export lists the paths of the modules around a node, and then the node's own name."""
    for entry in getattr(node, "metadata_props", ()):
        if entry.key == "pkg.torch.onnx.name_scopes" and re.fullmatch(r"\['[\w.]*'(, '[\w.]*'){1,99}\]", entry.value):
            return f"{ast.literal_eval(entry.value)[-2]}.weight".lstrip(".")
    return None


def _by_bias(graph: Graph, node: Any, names: Mapping[str, str]) -> str | None:
    for later, index in graph.after(node):
        if later.op_type == "Add" and index < 2:
            bias = input_of(later, 1 - index)
            if bias not in names and (maker := graph.makers.get(bias)) and maker.op_type == "DequantizeLinear":
                bias = input_of(maker, 0)
            # Equal biases may have been merged into one, which then proves nothing.
            is_own = sum(each.op_type != "Identity" for each, _ in graph.uses(bias)) == 1
            listed = names.get(bias, "")
            return f"{listed.removesuffix('bias')}weight" if is_own and listed.endswith("bias") else None
        if later.op_type not in (*_PASSED_THROUGH, *["Mul"] * (node.op_type == "MatMulInteger")):
            break
    return None


def _by_node_name(node: Any) -> str | None:
    """TorchScript's exporter writes `/blocks/blocks.0/fc/MatMul`, and numbers any further product in that module."""
    if not isinstance(node.name, str) or not re.fullmatch(r"(/[^/]+)*/(MatMul|Gemm)(_[A-Za-z]\w*)?", node.name):
        return None
    scopes = node.name.split("/")[1:-1]
    outer = [
        scope for scope, inner in zip(scopes, [*scopes[1:], ""], strict=False) if not inner.startswith(f"{scope}.")
    ]
    return ".".join([*outer, "weight"])
