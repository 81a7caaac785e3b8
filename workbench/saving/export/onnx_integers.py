"""Rewriting an ONNX graph so that it holds the codes of quantized weights, and runs on kernels that take them."""

from collections import defaultdict

import numpy as np
import onnx_ir as ir
import torch

from workbench.base.errors import WorkbenchError, quoted
from workbench.model.state.grids import GRIDS
from workbench.model.state.lora_layer import adapters_of
from workbench.model.structure.tree import Tree
from workbench.saving.export.activations import DOMAIN, HALF_RANGE, ROUNDING
from workbench.saving.export.onnx_graph import RUNTIME, Builder
from workbench.saving.export.onnx_weights import QuantizedWeight, can_saturate

ZERO_CODE = 128  # the kernels take unsigned activations
_WEIGHT = "QuantizedWeight"
_INTEGER, _FOUR_BIT, _LOOKUP, _FLOAT = (
    "on int8 kernels",
    "on 4-bit kernels",
    "as integer tables",
    "as floats, expanded when the file is loaded",
)


def quantized_weights(tree: Tree) -> list[QuantizedWeight]:
    """Raises unless ONNX can hold each of them exactly."""
    weights = [QuantizedWeight(name, tree.parameters[name], grid) for name, grid in GRIDS.by_name(tree).items()]
    if others := [each.name for each in weights if each.tensor.dtype != torch.float32]:
        raise WorkbenchError(
            f"Integer ONNX computes in float32 between its integer kernels, but the quantized {quoted(others)} would "
            "need another dtype. Nothing was written. Cast the model to float32 and then quantize it, or use "
            "wb.save_pretrained()."
        )
    if moved := [each.name for each in weights if not each.grid.holds(each.tensor)]:
        raise WorkbenchError(
            f"No integer codes give the values of {quoted(moved)}, which changed outside the workbench after "
            "quantising. Nothing was written. Run wb.quantize() on them again."
        )
    if adapted := [
        each.name
        for each in weights
        if any(lora.rounds for lora in adapters_of(tree.tensors[each.name].module).values())
    ]:
        raise WorkbenchError(
            f"The LoRA updates of {quoted(adapted)} are rounded into them at each call, which integer ONNX cannot do. "
            "Nothing was written. Run wb.merge_lora() first: it keeps the outputs and the grids."
        )
    return weights


class Lowering:
    """Replaces the placeholders for weights and for the rounding of activations. `codes` has each rounding's result."""

    @staticmethod
    def hide(model: ir.Model, program: torch.export.ExportedProgram, weights: list[QuantizedWeight]) -> None:
        """Put an unknown operator in each weight's place, so that the optimizer cannot fold anything into it."""
        indices, build = {id(each.tensor): index for index, each in enumerate(weights)}, Builder(model)
        for name, value in list(model.graph.initializers.items()):
            if (index := indices.get(id(program.state_dict.get(name)))) is not None:
                build.replace(value, build.op(_WEIGHT, domain=DOMAIN, index=index))
                del model.graph.initializers[name]
        model.graph.sort()

    def __init__(self, build: Builder, weights: list[QuantizedWeight]) -> None:
        self.codes: dict[int, ir.Value] = {}
        self._build, self._weights = build, weights
        self._ways: dict[str, dict[str, QuantizedWeight]] = defaultdict(dict)
        self._unsigned: list[str] = []
        rules = {"MatMul": self._product, "Gemm": self._product, "Conv": self._conv, "Gather": self._lookup}
        for node in list(build.model.graph):
            if node.op_type in rules and (result := rules[node.op_type](node)) is not None:
                build.replace(node.outputs[0], result)
        build.finish()
        for node in [node for node in build.model.graph if node.domain == DOMAIN]:
            if (weight := self._weight(node.outputs[0])) is not None:
                build.replace(node.outputs[0], self._noted(_FLOAT, weight, weight.expanded(build)))
            else:
                codes, step = self._rounded(node, node.inputs[0])
                steps = build.op(
                    "Sub", build.op("Cast", codes, to=ir.DataType.FLOAT), build.constant(ZERO_CODE, np.float32)
                )
                build.replace(node.outputs[0], build.op("Mul", steps, step))
        for node in build.model.graph if self._ways[_INTEGER] else ():
            # ONNX Runtime would fuse an Add into the norm after it, and that CPU kernel is slower than the two.
            if node.op_type == "LayerNormalization" and (residual := _producer(node.inputs[0], "Add")):
                residual.op_type = "Sum"

    def notes(self) -> list[str]:
        ways = [f"{len(self._ways[way]):,} {way}" for way in (_INTEGER, _FOUR_BIT, _LOOKUP, _FLOAT) if self._ways[way]]
        notes = (
            [f"The file holds the quantized weights' codes and scales. They run: {'; '.join(ways)}."] if ways else []
        )
        used = {name: each for way in self._ways.values() for name, each in way.items()}
        others = {*self._ways[_FLOAT], *self._ways[_FOUR_BIT]}
        if slow := [name for name, each in used.items() if each.grid.scheme.activations and name in others]:
            notes.append(
                f"The inputs of {quoted(slow)} are rounded, but multiplied as floats. An int8 kernel needs a linear "
                "layer or a zero-padded conv, with a scale for each channel, symmetric if a conv, and LoRA merged."
            )
        if self._unsigned:
            notes.append(
                f"The codes of {quoted(self._unsigned)} would overflow the fastest kernel of CPUs without VNNI, so "
                "they use a slower one. Symmetric weights avoid that."
            )
        if odd := sorted({each.grid.scheme.bits for each in used.values()} - {4, 8}):
            notes.append(
                f"Codes of {quoted(odd, limit=5)} bits take the room of 4 or 8, the sizes that the kernels read."
            )
        return notes

    def _weight(self, value: ir.Value | None) -> QuantizedWeight | None:
        node = _producer(value, _WEIGHT)
        return None if node is None else self._weights[node.attributes["index"].as_int()]

    def _noted(self, way: str, weight: QuantizedWeight, result: ir.Value) -> ir.Value:
        self._ways[way][weight.name] = weight
        return result

    def _rounded(self, marker: ir.Node, inputs: ir.Value | None) -> tuple[ir.Value, ir.Value]:
        """The unsigned codes and their step. DynamicQuantizeLinear has one step for a whole batch, padding included."""
        op, constant = self._build.op, self._build.constant
        peak = op("ReduceMax", op("Abs", inputs), constant(list(marker.attributes["axes"].as_ints())))
        tiny = constant(float(np.finfo(np.float32).tiny), np.float32)
        step = op("Max", op("Div", peak, constant(HALF_RANGE, np.float32)), tiny)
        codes = op("QuantizeLinear", op("Div", inputs, step), constant(1, np.float32), constant(ZERO_CODE, np.uint8))
        self.codes[marker.attributes["number"].as_int()] = codes
        return codes, step

    def _product(self, node: ir.Node) -> ir.Value | None:
        inputs, matrix, bias = [*node.inputs, None][:3]
        settings = {name: attribute.value for name, attribute in node.attributes.items()}
        contracted = settings.get("transB", 0)
        while (turn := _producer(matrix, "Transpose")) and list(turn.attributes.get_ints("perm", [1, 0])) == [1, 0]:
            matrix, contracted = turn.inputs[0], 1 - contracted
        weight = self._weight(matrix)
        if weight is None or weight.tensor.ndim != 2 or weight.grid.scheme.axes.inputs != contracted:
            return None
        if settings.get("transA") or settings.get("alpha", 1) != 1 or settings.get("beta", 1) != 1:
            return None
        reshape = _producer(inputs, "Reshape")  # GPT-2's layers flatten the tokens after the hook
        marker = _producer(reshape.inputs[0] if reshape else inputs, ROUNDING)
        shape = marker.outputs[0].shape if marker else None
        by_token = marker and shape and shape[-1] == weight.width and list(marker.attributes["axes"].as_ints()) == [-1]
        if marker and by_token and not weight.is_grouped:
            raw = self._build.op("Reshape", marker.inputs[0], reshape.inputs[1]) if reshape else marker.inputs[0]
            result = self._noted(_INTEGER, weight, self._integer_product(*self._rounded(marker, raw), weight))
        elif weight.block_size:
            sizes = {"K": weight.width, "N": weight.grid.shape[1 - contracted], "block_size": weight.block_size}
            product = self._build.op(
                "MatMulNBits", inputs, *weight.blocks(self._build), domain=RUNTIME, bits=4, **sizes
            )
            result = self._noted(_FOUR_BIT, weight, product)
        else:
            return None
        return result if bias is None else self._build.op("Add", result, bias)

    def _integer_product(self, codes: ir.Value, step: ir.Value, weight: QuantizedWeight) -> ir.Value:
        build, inputs = self._build, weight.grid.scheme.axes.inputs
        codes_io, zero_points = np.moveaxis(weight.codes, inputs, 0), weight.grid.zero_points.numpy().ravel()
        if can_saturate(codes_io):
            self._unsigned += [weight.name] * (weight.name not in self._unsigned)
            matrix, zero_points = build.stored(f"{weight.name}.unsigned", _unsigned(codes_io)), _unsigned(zero_points)
        elif weight.grid.scheme.bits <= 4:  # rearranged when the file is loaded
            matrix = build.op("Transpose", weight.stored_codes(build, ir.DataType.INT8), perm=[inputs, 1 - inputs])
        else:
            matrix = build.stored(f"{weight.name}.codes_by_input", codes_io)
        scales = build.stored(f"{weight.name}.channel_scales", weight.grid.scales.numpy().ravel())
        zeros = build.stored(
            f"{weight.name}.channel_zero_points", zero_points[0] if weight.is_symmetric else zero_points
        )
        operands = codes, matrix, step, scales, build.constant(ZERO_CODE, np.uint8), zeros
        return build.op("MatMulIntegerToFloat", *operands, domain=RUNTIME)

    def _conv(self, node: ir.Node) -> ir.Value | None:
        build, (inputs, kernel, bias) = self._build, [*node.inputs, None][:3]
        marker, weight = _producer(inputs, ROUNDING), self._weight(kernel)
        if marker is None or weight is None or weight.is_grouped or not weight.is_symmetric:
            return None
        (codes, step), zero = self._rounded(marker, marker.inputs[0]), build.constant(ZERO_CODE, np.uint8)
        settings = {name: attribute.value for name, attribute in node.attributes.items()}
        sums = build.op(
            "ConvInteger",
            codes,
            build.stored(f"{weight.name}.unsigned", _unsigned(weight.codes)),
            zero,
            zero,
            **settings,
        )
        by_channel = [-1] + [1] * (weight.tensor.ndim - 2)
        scales = build.stored(f"{weight.name}.channel_scales", weight.grid.scales.numpy().reshape(by_channel))
        result = build.op("Mul", build.op("Cast", sums, to=ir.DataType.FLOAT), build.op("Mul", step, scales))
        if bias is not None:
            result = build.op("Add", result, build.op("Reshape", bias, build.constant(by_channel)))
        return self._noted(_INTEGER, weight, result)

    def _lookup(self, node: ir.Node) -> ir.Value | None:
        build, (table, rows) = self._build, node.inputs
        weight = self._weight(table)
        if weight is None or node.attributes.get_int("axis", 0) != 0 or weight.grid.scheme.axes.inputs == 0:
            return None
        if weight.tensor.ndim != 2 or not (block := weight.block_size) or weight.width % block:
            return self._noted(_LOOKUP, weight, weight.expanded(build, rows))
        blocks, scales, zero_points = weight.blocks(build)  # which a tied head shares
        operands = build.op("Flatten", blocks), rows, scales, zero_points
        found = build.op("GatherBlockQuantized", *operands, domain=RUNTIME, bits=4, block_size=block)
        return self._noted(_LOOKUP, weight, found)


def _producer(value: ir.Value | None, kind: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type == kind else None


def _unsigned(codes: np.ndarray) -> np.ndarray:
    return (codes.astype(np.int16) + ZERO_CODE).astype(np.uint8)
