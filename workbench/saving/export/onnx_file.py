"""A captured program as an ONNX file, and running that file with ONNX Runtime."""

import functools
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime
import torch
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor

from workbench.saving.export.activations import CodeReader
from workbench.saving.export.axes import DynamicAxis
from workbench.saving.export.capturing import Captured
from workbench.saving.export.limits import AxisLimits
from workbench.saving.export.onnx_graph import Builder
from workbench.saving.export.onnx_integers import ZERO_CODE, Lowering
from workbench.saving.export.onnx_weights import QuantizedWeight
from workbench.saving.export.signature import MARK, ExportCall, Runner

_INTEGER_OPSET = 21  # the first with 4-bit integers


def is_marked(path: Path) -> bool:
    try:
        return any(entry.key == MARK for entry in onnx.load(path, load_external_data=False).metadata_props)
    except DecodeError:
        return False


def write(
    captured: Captured, path: Path, output_names: list[str], quantized: list[QuantizedWeight]
) -> tuple[Runner, CodeReader | None, list[str]]:
    """Returns ways to run the file and to read its activation codes, and notes on how it holds the weights."""
    program, opset = captured.program, _INTEGER_OPSET if quantized else None
    taken = program.graph_signature.user_inputs
    names = [f"{name}_out" if name in taken else name for name in output_names]
    converted = torch.onnx.export(program, output_names=names, opset_version=opset, optimize=False, verbose=False)
    assert converted is not None
    Lowering.hide(converted.model, program, quantized)
    converted.optimize()
    model, builder = converted.model, Builder(converted.model)
    lowering = Lowering(builder, quantized)

    inputs = list(model.graph.inputs)  # one for each tensor of the call, in order
    for axis, limits in captured.limits.items():
        if axis in captured.fenced:
            _fence(builder, inputs, axis, limits)
    builder.finish()
    _name_axes(model, inputs, list(captured.limits))
    ClearMetadataAndDocStringPass()(model)  # stack traces, with the paths of this machine
    model.metadata_props[MARK] = "1"
    converted.save(path)
    session = _session(path)

    def feed(call: ExportCall) -> dict[str | None, Any]:
        return {value.name: each.cpu().numpy() for value, each in zip(inputs, call.tensors(), strict=True)}

    def run(call: ExportCall) -> list[Tensor]:
        return [torch.as_tensor(array, device="cpu") for array in session.run(names, feed(call))]

    taps = {number: str(value.name) for number, value in lowering.codes.items() if value.uses()}
    tapped = functools.cache(lambda: _tapped_session(path, set(taps.values())))

    def read_codes(call: ExportCall) -> dict[int, Tensor]:
        arrays = zip(taps, tapped().run(list(taps.values()), feed(call)), strict=True)
        return {number: torch.as_tensor(array, device="cpu").int() - ZERO_CODE for number, array in arrays}

    return run, read_codes if taps else None, lowering.notes()


def _session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def _tapped_session(path: Path, names: set[str]) -> onnxruntime.InferenceSession:
    """Of the same file, with those values as further outputs."""
    proto, copy = onnx.load(path, load_external_data=False), path.with_name(f"{path.name}.tapped")
    proto.graph.output.extend(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.UINT8, None) for name in names)
    copy.write_bytes(proto.SerializeToString())
    session = _session(copy)
    copy.unlink()
    return session


def _name_axes(model: ir.Model, inputs: list[ir.Value], axes: list[DynamicAxis]) -> None:
    """In place of the exporter's symbols. Axes that must be equal get one name, which tells a runtime so."""
    names: dict[str | None, str] = {}
    for rank, axis in enumerate(axes):
        name = axis.name if all(axis.name != other.name for other in axes[:rank]) else f"{axis.name}_{rank}"
        for member in axis.members:
            if (shape := inputs[member.position].shape) and not isinstance(dim := shape[member.dim], int):
                names.setdefault(dim.value, name if member.size == axis.size else f"{member.input}_{member.dim}")
    for value in [*model.graph.inputs, *(output for node in model.graph for output in node.outputs)]:
        if value.shape is not None:
            value.shape = ir.Shape([dim if isinstance(dim, int) else names.get(dim.value, dim) for dim in value.shape])


def _fence(build: Builder, inputs: list[ir.Value], axis: DynamicAxis, limits: AxisLimits) -> None:
    """Make a run fail outside the limits. ONNX has no assertion, but it has an index that is out of range."""
    lead = axis.members[0]
    source = inputs[lead.position]
    size, low = build.op("Shape", source, start=lead.dim, end=lead.dim + 1), build.constant(limits.low)
    nearest = build.op("Clip", size, low, build.constant(limits.high) if limits.high else None)
    excess = build.op("Mod", build.op("Sub", size, low), build.constant(limits.step))
    distance = build.op("Add", build.op("Abs", build.op("Sub", size, nearest)), excess)
    zero = build.op("Gather", build.constant([0]), distance, name=f"the size of {lead} must be {limits}")
    for output in list(build.model.graph.outputs):  # or a runtime could drop the test as unused
        build.replace_output(
            output, build.op("Reshape", output, build.op("Add", build.op("Shape", output), zero), allowzero=1)
        )
