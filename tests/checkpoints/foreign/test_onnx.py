import tracemalloc

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from torch import nn
from torch.testing import assert_close

from tests.checkpoints.foreign.writers import IDS, Network, export
from tests.widgets.fake_browser import Shown
from workbench import Workbench, WorkbenchError, diff, open_checkpoint
from workbench.widgets import CheckpointExplorer


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return export(Network(), tmp_path_factory.mktemp("onnx") / "model.onnx", opset_version=20)


def holding(*tensors, nodes=()):
    return helper.make_model(helper.make_graph(nodes, "graph", [], [], tensors))


def test_tensors_of_each_type_and_place_are_what_the_library_reads(tmp_path):
    values, tensors = np.arange(3003) % 2, []
    for name in ("FLOAT", "FLOAT16", "BFLOAT16", "DOUBLE", "INT64", "UINT8", "BOOL", "INT4", "FLOAT8E4M3FN"):
        kind = getattr(onnx.TensorProto, name)
        array = values.astype(helper.tensor_dtype_to_np_dtype(kind))
        tensors += [numpy_helper.from_array(array, f"raw.{name}"), numpy_helper.from_array(array[:3], f"few.{name}")]
        tensors.append(helper.make_tensor(f"typed.{name}", kind, [3003], values.tolist()))
    expected = {each.name: numpy_helper.to_array(each).astype(float).tolist() for each in tensors}
    branch = helper.make_graph([], "branch", [], [], tensors[1:3])
    nodes = [helper.make_node("If", ["c"], ["y"], then_branch=branch)]
    nodes.append(helper.make_node("Constant", [], [tensors[0].name], value=tensors[0]))
    model = holding(*tensors[3:], nodes=nodes)
    helper.set_model_props(model, {"author": "someone"})
    for external in False, True:
        onnx.save(model, tmp_path / "m.onnx", save_as_external_data=external, location="data")
        checkpoint = open_checkpoint(tmp_path)
        assert {name: each.double().tolist() for name, each in checkpoint.items()} == expected
        assert (len(checkpoint.files), checkpoint.metadata["author"]) == (1 + external, "someone")


def test_a_folder_is_opened_by_its_export_only_if_it_has_no_other_weights(tmp_path):
    (tmp_path / "onnx").mkdir()
    for name in "model", "model_quantized":
        onnx.save(holding(numpy_helper.from_array(np.ones(1), name)), tmp_path / "onnx" / f"{name}.onnx")
    assert list(open_checkpoint(tmp_path)) == list(open_checkpoint(tmp_path / "onnx")) == ["model"]
    torch.save({"w": torch.ones(1)}, tmp_path / "onnx" / "last.pth")
    assert list(open_checkpoint(tmp_path / "onnx")) == ["w"]


def test_opening_reads_no_weights(tmp_path):
    onnx.save(holding(numpy_helper.from_array(np.zeros(2_000_000, np.float32), "w")), tmp_path / "m.onnx")
    tracemalloc.start()
    assert open_checkpoint(tmp_path / "m.onnx").nbytes == 8_000_000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000


@pytest.mark.parametrize("location", ["../outside", "absolute", "link", "folder/outside", "missing"])
def test_external_data_cannot_leave_its_folder(tmp_path, location):
    (folder := tmp_path / "model").mkdir()
    (tmp_path / "outside").write_bytes(bytes(4))
    (folder / "link").symlink_to(tmp_path / "outside")
    (folder / "folder").symlink_to(tmp_path)
    tensor = onnx.TensorProto(name="w", dims=[1], data_type=1, data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=str(tmp_path / "outside") if location == "absolute" else location)
    (folder / "m.onnx").write_bytes(holding(tensor).SerializeToString())
    with pytest.raises(WorkbenchError, match="is missing" if location == "missing" else "leaves its folder"):
        open_checkpoint(folder / "m.onnx")


def test_external_data_is_found_in_the_hubs_cache(tmp_path):
    for name in "blobs", "snapshot":
        (tmp_path / name).mkdir()
    model = holding(numpy_helper.from_array(np.ones(999, np.float32), "w"))
    onnx.save(model, tmp_path / "blobs" / "m.onnx", save_as_external_data=True, location="data")
    for name in "m.onnx", "data":
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{name}")
    assert open_checkpoint(tmp_path / "snapshot")["w"].sum() == 999


def test_nesting_is_bounded(tmp_path):
    model = holding()
    graph = model.graph
    for _ in range(40):
        graph = graph.node.add().attribute.add().g
    graph.name = "deep"
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(WorkbenchError, match="100 levels"):
        open_checkpoint(tmp_path / "m.onnx")


@pytest.mark.parametrize("dynamo", [False, True])
def test_an_export_has_the_weights_of_its_model_and_loads_back(tmp_path, exported, dynamo):
    model, other = Network(), Network(seed=1)
    path = export(model, tmp_path / "m.onnx", dynamo=True) if dynamo else exported
    for found in diff(model, path), diff(path, model.state_dict()):
        assert sorted(found.unchanged) == sorted(model.state_dict())
    Workbench(nn.ModuleDict({"inner": other})).load(path)
    assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_the_explorer_says_which_layer_an_anonymous_matrix_belongs_to(exported):
    explorer = CheckpointExplorer(exported)
    explorer.selected = [name for name in explorer.outline.names if name.startswith("onnx::MatMul")][1:2]
    assert "in the place of body.2.weight" in Shown(explorer.panel).text


def test_with_no_names_in_the_graph_a_diff_goes_by_values_and_a_load_leaves_the_layer_out(tmp_path, exported):
    graph = onnx.load(exported)
    for node in graph.graph.node:
        node.name = ""
    onnx.save(graph, tmp_path / "m.onnx")
    assert diff(Network(), tmp_path / "m.onnx").identical
    report = Workbench(Network(seed=1)).load(tmp_path / "m.onnx")
    assert "body.2.weight" in report.missing


def test_a_matrix_that_is_not_a_linear_layers_is_never_transposed_into_place(tmp_path):
    class Doubled(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.bias = nn.Parameter(torch.randn(4, 4)), nn.Parameter(torch.randn(4))

        def forward(self, x):
            return x @ (2 * self.weight) + self.bias

    model = nn.Sequential(nn.Linear(4, 4), Doubled())
    path = export(model, tmp_path / "m.onnx", torch.ones(1, 2, 4))
    assert Workbench(model).load(path).missing == ["1.weight"]


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"ids": IDS.numpy()}])

    def get_next(self):
        return next(self.batches, None)


def n_bits(source, path, **options):
    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=16, **options)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def static(source, path, **options):
    quantization.quantize_static(source, path, _Calibration(), **options)


# Without reduce_range, ONNX Runtime's integer kernels saturate on some processors.
QUANTIZERS = {
    "dynamic": (quantization.quantize_dynamic, {"reduce_range": True}, 0.03),
    "dynamic by channel": (quantization.quantize_dynamic, {"per_channel": True, "reduce_range": True}, 0.03),
    "QDQ": (static, {"per_channel": True}, 0.02),
    "operators": (
        static,
        {"quant_format": quantization.QuantFormat.QOperator, "per_channel": True, "reduce_range": True},
        0.03,
    ),
    "4 bits": (n_bits, {}, 0.12),
    "4 bits, symmetric": (n_bits, {"is_symmetric": True, "op_types_to_quantize": ("MatMul", "Gather")}, 0.12),
    "4 bits, QDQ": (n_bits, {"quant_format": quantization.QuantFormat.QDQ}, 0.12),
}


@pytest.mark.parametrize(("quantize", "options", "most"), QUANTIZERS.values(), ids=QUANTIZERS)
def test_a_quantized_export_differs_by_its_rounding(tmp_path, exported, quantize, options, most):
    quantize(exported, path := tmp_path / "q.onnx", **options)
    assert not open_checkpoint(path).unreadable
    for original in Network(), exported:
        found = diff(original, path)
        assert not found.removed + found.reshaped
        assert len(found.changed) >= 4
        assert 0 < found.table()["relative_change"].max() < most
    Workbench(model := Network(seed=1)).load(path)
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # or it rounds even more
    [output] = onnxruntime.InferenceSession(path, settings).run(None, {"ids": IDS.numpy()})
    assert_close(model(IDS), torch.from_numpy(output), rtol=0, atol=1e-5 if quantize is n_bits else 0.02)


def test_a_gemm_that_was_transposed_under_its_own_name_is_turned_back(tmp_path):
    model, path = nn.Sequential(nn.Linear(4, 4, bias=False)), tmp_path / "m.onnx"
    weight = numpy_helper.from_array(model[0].weight.detach().T.numpy(), "0.weight")
    onnx.save(holding(weight, nodes=[helper.make_node("MatMul", ["x", "0.weight"], ["y"], "/0/Gemm_MatMul")]), path)
    assert diff(model, path).identical
    Workbench(other := nn.Sequential(nn.Linear(4, 4, bias=False))).load(path)
    assert torch.equal(other[0].weight, model[0].weight)


def test_codes_for_another_operator_are_listed_as_unreadable(tmp_path):
    codes = numpy_helper.from_array(np.ones((4, 4), np.uint8), "w")
    onnx.save(holding(codes, nodes=[helper.make_node("MatMulBnb4", ["x", "w"], ["y"])]), tmp_path / "m.onnx")
    assert "MatMulBnb4" in open_checkpoint(tmp_path / "m.onnx").unreadable["w"]
