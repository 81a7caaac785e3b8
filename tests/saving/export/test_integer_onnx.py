import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from workbench import Workbench, WorkbenchError
from workbench.saving.export import onnx_integers


class Language(nn.Module):
    """A tied table, a linear layer, and one of GPT-2's, whose weight is transposed."""

    def __init__(self, width=64):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.up, self.down = nn.Embedding(300, width), nn.Linear(width, 96), Conv1D(width, 96)
        self.head = nn.Linear(width, 300, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.down(self.up(self.table(ids)).relu()))


def exported(wb, path, **options):
    report = wb.export(path, **options)
    graph, session = onnx.load(path).graph, onnxruntime.InferenceSession(path)
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}

    def error(inputs):
        [found], wanted = session.run(None, {graph.input[0].name: inputs.numpy()}), wb.model(inputs).detach().numpy()
        return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)

    return report, [node.op_type for node in graph.node], stored, error


def quantized(model, example, *target, **scheme):
    wb = Workbench(model.eval(), example)
    wb.quantize(*target, **scheme)
    return wb


def test_int8_runs_on_integer_kernels_from_exactly_the_codes_and_scales_of_the_grid(tmp_path):
    wb = quantized(Language(), torch.randint(300, (2, 5)), ["up", "down", "head"], bits=8, activations=True)
    report, ops, stored, error = exported(wb, tmp_path / "m.onnx", dynamic=[0, 1])
    assert ops.count("MatMulIntegerToFloat") == 2
    assert "2 on int8 kernels; 1 as integer tables; 1 as floats" in report.notes[0]
    assert stored["up.weight.codes_by_input"].dtype == np.int8
    values = stored["up.weight.codes_by_input"] * stored["up.weight.channel_scales"]
    assert np.array_equal(values.T, wb.model.up.weight.detach())
    assert (tmp_path / "m.onnx").stat().st_size < 1.3 * sum(each.numel() for each in wb.model.parameters())
    assert error(torch.randint(300, (3, 9))) < 2e-3  # without the rounding of activations, it is 1e-2


@pytest.mark.parametrize(
    ("width", "scheme", "operators", "bits"),
    [
        (64, {"bits": 4, "group_size": 32}, {"MatMulNBits", "GatherBlockQuantized"}, 6.5),
        (40, {"bits": 3, "symmetric": True}, {"MatMulNBits", "Gather"}, 14),
        (64, {"bits": 4, "group_size": 8}, {"MatMul"}, 14),
    ],
)
def test_weights_alone_are_stored_as_integers(tmp_path, width, scheme, operators, bits):
    wb = quantized(Language(width), torch.randint(300, (2, 5)), ["up", "down", "head"], **scheme)
    _, ops, _, error = exported(wb, tmp_path / "m.onnx")
    assert operators <= set(ops)
    assert 8 * (tmp_path / "m.onnx").stat().st_size < bits * sum(each.numel() for each in wb.model.parameters())
    assert error(torch.randint(300, (2, 5))) < 1e-5


def test_convs_run_on_integer_kernels_or_say_why_not(tmp_path):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3, groups=4, bias=False)
    model = nn.Sequential(*layers, nn.Conv2d(8, 4, 3, padding=1, padding_mode="reflect"))
    wb = quantized(model, torch.randn(2, 3, 9, 9), ["0", "2", "3"], bits=8, activations=True)
    report, ops, _, error = exported(wb, tmp_path / "m.onnx", dynamic=[0, 2])
    assert (ops.count("ConvInteger"), ops.count("Conv")) == (2, 1)
    assert "The inputs of '3.weight' are rounded, but multiplied as floats" in report.notes[1]
    assert error(torch.randn(3, 3, 12, 9)) < 2e-3


def test_codes_that_would_saturate_the_fast_kernel_take_the_exact_one(tmp_path):
    model = nn.Sequential(nn.Linear(32, 16, bias=False))
    model[0].weight.data = torch.rand(16, 32) / 10 + 1
    wb = quantized(model, torch.ones(4, 32), bits=8, activations=True, symmetric=False)
    report, _, stored, error = exported(wb, tmp_path / "m.onnx")
    assert stored["0.weight.unsigned"].min() > 200
    assert "would overflow" in report.notes[1]
    assert error(torch.ones(4, 32)) < 1e-5


@pytest.fixture(scope="module")
def deep():
    """Deep and wide enough that some tie is broken differently."""
    torch.manual_seed(0)
    layers = [layer for _ in range(3) for layer in (nn.Linear(128, 128), nn.LayerNorm(128))]
    return quantized(nn.Sequential(*layers), torch.randn(256, 128), bits=8, activations=True)


def test_ties_in_rounding_do_not_widen_the_tolerance(tmp_path, deep):
    report = deep.export(tmp_path / "m.onnx", tolerance=1e-5)
    assert report.error > 1e-5
    assert "break the ties" in report.summary


def test_a_fault_no_larger_than_the_noise_of_rounding_is_caught(tmp_path, deep, monkeypatch):
    monkeypatch.setattr(onnx_integers, "HALF_RANGE", 127.0)
    with pytest.raises(WorkbenchError, match="differs from the model's"):
        deep.export(tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_a_program_holds_the_same_model_in_floats(tmp_path):
    wb = quantized(nn.Sequential(nn.Linear(8, 8)), example := torch.randn(2, 8), bits=8, activations=True)
    assert "as floats" in wb.export(tmp_path / "m.pt2").notes[0]
    assert torch.equal(torch.export.load(tmp_path / "m.pt2").module()(example), wb.model(example))


def test_what_integer_onnx_cannot_hold_is_refused(tmp_path):
    wb = quantized(nn.Sequential(nn.Linear(8, 8)).bfloat16(), torch.randn(2, 8).bfloat16(), bits=4)
    with pytest.raises(WorkbenchError, match="Cast the model to float32"):
        wb.export(tmp_path / "m.onnx")
    wb = quantized(nn.Sequential(nn.Linear(8, 8)), torch.randn(2, 8), bits=4)
    wb.model[0].weight.data[0, 0] += 1e-3
    with pytest.raises(WorkbenchError, match=r"No integer codes give the values of '0.weight'"):
        wb.export(tmp_path / "m.onnx")
    wb = quantized(nn.Sequential(nn.Linear(8, 8)), torch.randn(2, 8), bits=4)
    wb.add_lora("0", rank=2)
    with pytest.raises(WorkbenchError, match=r"wb.merge_lora\(\) first"):
        wb.export(tmp_path / "m.onnx")
