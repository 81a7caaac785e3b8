import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

import workbench
from workbench import WorkbenchError

FORMATS = ["m.pt2", "m.onnx"]


def runner(path):
    """Runs the file as someone without this package would."""
    if path.suffix == ".pt2":
        return torch.export.load(path).module()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(path, options)
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: session.run(None, {name: each.numpy() for name, each in zip(names, inputs, strict=True)})[0]


def assert_agrees(run, model, *inputs):
    np.testing.assert_allclose(torch.as_tensor(run(*inputs)).detach(), model(*inputs).detach(), atol=1e-5)


class Text(nn.Module):
    """Its mask may broadcast over the batch, and its positions start at 2, as RoBERTa's do."""

    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(9, 4), nn.Embedding(42, 4)

    def forward(self, ids, mask, scale):
        return (self.words(ids) + self.positions(torch.arange(ids.shape[1]) + 2)) * mask[..., None] * scale


@pytest.mark.parametrize("name", FORMATS)
def test_the_mask_follows_the_ids_up_to_the_end_of_the_position_table(tmp_path, name):
    model, example = Text(), (torch.randint(9, (1, 4)), torch.ones(1, 4), torch.rand(4))
    report = workbench.export(model, example, tmp_path / name, dynamic={"ids": {0: "batch", -1: "length"}})
    both = {0: (1, None, 1), 1: (1, 40, 1)}
    assert report.limits == {(key, dim): limits for key in ("ids", "mask") for dim, limits in both.items()}
    assert "1 to 40: checked at 1, 4, 5, 8 and 40. It goes with axis 1 of 'mask'." in report.notes[1]
    run = runner(tmp_path / name)
    for shape in [(1, 1), (5, 17), (2, 40)]:
        assert_agrees(run, model, torch.randint(9, shape), torch.rand(shape), torch.rand(4))
    if name == "m.onnx":
        shapes = [each.shape for each in onnxruntime.InferenceSession(tmp_path / name).get_inputs()]
        assert shapes == [["batch", "length"], ["batch", "length"], [4]]


class Skip(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(3, 4, 4, 4), nn.ConvTranspose2d(4, 3, 4, 4)

    def forward(self, image, latents):
        return image + self.up(self.down(image) + latents)


def test_a_stride_is_found_and_an_input_at_another_scale_follows(tmp_path):
    model, path = Skip(), tmp_path / "m.pt2"
    report = workbench.export(model, (torch.randn(1, 3, 8, 8), torch.randn(1, 4, 2, 2)), path, dynamic=[2, 3])
    assert report.limits["image", 2] == report.limits["image", 3] == (4, None, 4)
    assert report.limits["latents", 2] == (1, None, 1)
    assert_agrees(runner(path), model, torch.randn(1, 3, 28, 4), torch.randn(1, 4, 7, 1))


class CrossAttention(nn.Module):
    def forward(self, queries, keys, mask):
        return (queries @ keys.mT + mask[:, None]).softmax(-1) @ keys


def test_lengths_that_are_equal_by_chance_stay_independent(tmp_path):
    model, path = CrossAttention(), tmp_path / "m.pt2"
    example = torch.randn(1, 5, 3), torch.randn(1, 5, 3), torch.randn(1, 5)
    report = workbench.export(model, example, path, dynamic={"queries": [1], "keys": 1})
    assert ["goes with" in note for note in report.notes] == [False, True]
    assert_agrees(runner(path), model, torch.randn(1, 2, 3), torch.randn(1, 9, 3), torch.randn(1, 9))


class Windowed(nn.Module):
    def forward(self, x):
        return x * 2 if x.shape[1] > 20 else x + 1


@pytest.mark.parametrize("name", FORMATS)
def test_a_file_refuses_sizes_at_which_the_model_takes_another_path(tmp_path, name):
    report = workbench.export(Windowed(), torch.ones(2, 5), tmp_path / name, dynamic={"x": [1]})
    assert report.limits == {("x", 1): (1, 20, 1)}
    run = runner(tmp_path / name)
    assert_agrees(run, Windowed(), torch.randn(2, 20))
    with pytest.raises(Exception, match=r"<= 20|must be 1 to 20"):
        run(torch.randn(2, 21))


class ByArea(nn.Module):
    def forward(self, x):
        return x * 2 if x.numel() > 60 else x + 1


def test_a_limit_on_two_axes_together_is_reported_or_refused(tmp_path):
    report = workbench.export(ByArea(), torch.zeros(3, 4), tmp_path / "m.pt2", dynamic=[0, 1])
    assert "refuses some combinations" in report.notes[-1]
    with pytest.raises(WorkbenchError, match=r"differs .* axis 0 of 'x' at 15 and axis 1 of 'x' at 20"):
        workbench.export(ByArea(), torch.zeros(3, 4), tmp_path / "m.onnx", dynamic=[0, 1])


class Interpolating(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions = nn.Parameter(torch.randn(1, 1, 6))

    def forward(self, x):
        length = x.shape[2]
        return x + (self.positions if length == 6 else functional.interpolate(self.positions, length, mode="linear"))


def test_a_shortcut_at_the_size_of_the_example_does_not_fix_that_size(tmp_path):
    model = Interpolating()
    workbench.export(model, torch.randn(1, 1, 6), tmp_path / "m.onnx", dynamic=[2])
    for length in (3, 6, 31):
        assert_agrees(runner(tmp_path / "m.onnx"), model, torch.randn(1, 1, length))


@pytest.mark.skipif(torch.__version__ < "2.10", reason="it unrolls recurrent layers")
def test_a_recurrent_layer_takes_any_batch_and_length(tmp_path):
    model, inputs = nn.GRU(2, 2, batch_first=True), torch.randn(3, 9, 2)
    workbench.export(model, torch.randn(1, 3, 2), tmp_path / "m.pt2", dynamic=[0, 1])
    torch.testing.assert_close(runner(tmp_path / "m.pt2")(inputs), model(inputs))


class Looping(nn.Module):
    def forward(self, x):
        return sum(x[:, step] for step in range(x.shape[1]))


class OddAtOne(nn.Module):
    def forward(self, x):
        return x if torch.compiler.is_exporting() or x.shape[1] > 1 else -x


@pytest.mark.parametrize(
    ("model", "dynamic", "message"),
    [
        (nn.Linear(4, 2), {"input": [0, 1]}, "axis 1 of 'input' dynamic: the model fails at every other size"),
        (Looping(), {0: [0, 1]}, "axis 1 of 'x' dynamic: the model's code makes a constant of it"),
        (OddAtOne(), [1], "differs from the model's by .* with axis 1 of 'x' at 1,"),
        (nn.Linear(4, 2), {"inputs": [0]}, "Did you mean 'input'"),
        (nn.Linear(4, 2), {"input": [2]}, r"axis 2 of 'input', whose shape is \(2, 4\)"),
        (nn.Linear(4, 2), {"input": "length"}, "axis 'length' of 'input'"),
        (nn.Linear(4, 2), True, "must map inputs to axes"),
    ],
)
def test_an_axis_that_cannot_vary_is_refused_by_name(tmp_path, model, dynamic, message):
    with pytest.raises(WorkbenchError, match=message):
        workbench.export(model, torch.ones(2, 4), tmp_path / "m.pt2", dynamic=dynamic)
    assert not list(tmp_path.iterdir())
