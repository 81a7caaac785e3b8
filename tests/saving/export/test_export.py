from collections import UserDict

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import workbench
from tests.disasters import fails_cleanly_on_full_disk
from tests.zoo import ZOO
from workbench import Workbench, WorkbenchError


def small_network():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.Dropout(), nn.Conv2d(16, 4, 3)]
    return nn.Sequential(*layers), torch.randn(1, 3, 8, 8)


def load(path):
    return torch.export.load(path).module()


def test_both_formats_hold_the_edited_model_at_any_batch_size(tmp_path):
    model, example = small_network()
    wb = Workbench(model, example)
    wb.slim(amount=0.5)
    wb.prune(amount=0.5)
    wb.freeze("1")
    for name in ("model.pt2", "model.onnx"):
        report = wb.export(tmp_path / name, dynamic_batch=True)
        assert report.files == [tmp_path / name]
        assert "1 or more: checked at 1, 2, 3 and 4" in report.notes[0]
    assert model.training
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.onnx", "model.pt2"]

    batch = torch.randn(7, 3, 8, 8)
    expected = model.eval()(batch).detach()
    program = load(tmp_path / "model.pt2")
    torch.testing.assert_close(program(batch), expected)
    assert program.state_dict()["0.weight"].shape[0] == 8
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    np.testing.assert_allclose(session.run(["output"], {"input": batch.numpy()})[0], expected, atol=1e-5)


def test_a_language_model_loses_its_cache_and_says_so(tmp_path):
    model, inputs = ZOO["hf_llama"]()
    wb = Workbench(model, inputs)
    wb.remove(["model.layers.0", "model.layers.1"])
    assert "not made of tensors" in wb.export(tmp_path / "llama.pt2").notes[0]
    output = load(tmp_path / "llama.pt2")(**inputs)
    assert type(output) is dict
    torch.testing.assert_close(output["logits"], model(**inputs).logits)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, left, scale, right):
        return {"left": self.layer(left) * scale - right, "parts": [right + 1]}


def test_an_input_given_twice_stays_two_inputs_and_constants_are_baked_in(tmp_path):
    model, same = TwoInputs(), torch.randn(2, 4)
    workbench.export(model, (same, 3, same), tmp_path / "two.onnx")
    left, right = torch.randn(2, 2, 4)
    session = onnxruntime.InferenceSession(tmp_path / "two.onnx")
    assert [output.name for output in session.get_outputs()] == ["left_out", "parts_0"]
    found = session.run(None, {"left": left.numpy(), "right": right.numpy()})[0]
    np.testing.assert_allclose(found, model(left, 3, right)["left"].detach(), atol=1e-5)


def test_a_forward_function_is_exported_with_the_model(tmp_path):
    model, example = small_network()
    Workbench(model, example, forward=lambda model, image: model(image).mean((2, 3))).export(tmp_path / "pooled.pt2")
    torch.testing.assert_close(load(tmp_path / "pooled.pt2")(example), model.eval()(example).mean((2, 3)))


class Awkward(nn.Linear):
    def forward(self, x, scale):
        return {"a": {"b": super().forward(x) * scale}, "a_b": x, "count": 3}


def test_onnx_takes_an_input_with_no_batch_and_gives_back_an_input_and_names_that_clash(tmp_path):
    report = workbench.export(
        Awkward(4, 2), (torch.randn(1, 4), torch.ones(2)), tmp_path / "m.onnx", dynamic_batch=True
    )
    assert "'count'" in report.notes[0]
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    batch, scale = np.ones((5, 4), np.float32), np.zeros(2, np.float32)
    scaled, same = session.run(None, {e.name: v for e, v in zip(session.get_inputs(), (batch, scale), strict=True)})
    assert (scaled.tolist(), same.tolist()) == ([[0, 0]] * 5, batch.tolist())


def test_a_forward_function_gets_its_inputs_in_their_own_class(tmp_path):
    class Encoding(UserDict):
        ids = property(lambda self: self["ids"])

    model, fresh = nn.Linear(4, 2), torch.randn(2, 4)
    Workbench(model, Encoding(ids=torch.ones(2, 4)), forward=lambda net, batch: net(batch.ids)).export(
        tmp_path / "m.pt2"
    )
    torch.testing.assert_close(load(tmp_path / "m.pt2")({"ids": fresh}), model(fresh))


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(("layer", "message"), [(Noisy(), "differs from the model's"), (Branching(), "cannot capture")])
def test_a_failed_export_keeps_the_old_file(tmp_path, layer, message):
    (tmp_path / "model.pt2").write_text("old")
    with pytest.raises(WorkbenchError, match=message):
        workbench.export(
            nn.Sequential(nn.Linear(4, 4), layer), torch.ones(2, 4), tmp_path / "model.pt2", overwrite=True
        )
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_what_cannot_be_exported_is_refused(tmp_path):
    model, example = small_network()
    (tmp_path / "file").touch()
    with pytest.raises(WorkbenchError, match="example inputs"):
        Workbench(model).export(tmp_path / "model.pt2")
    with pytest.raises(WorkbenchError, match=r"\.pt2 for torch.export"):
        Workbench(model, example).export(tmp_path / "model.pt")
    with pytest.raises(WorkbenchError, match="Cannot write"):
        Workbench(model, example).export(tmp_path / "file" / "model.pt2")
    with pytest.raises(WorkbenchError, match="meta device"):
        Workbench(model.to("meta"), example).export(tmp_path / "model.pt2")


@pytest.mark.parametrize("name", ["model.pt2", "model.onnx"])
def test_only_an_earlier_export_is_replaced_and_a_full_disk_keeps_it(tmp_path, name):
    model, example, path = nn.Linear(8, 4000), torch.randn(2, 8), tmp_path / name
    path.write_text("someone's notes")
    with pytest.raises(WorkbenchError, match="overwrite=True"):
        workbench.export(model, example, path)
    workbench.export(model, example, path, overwrite=True)
    workbench.export(model, example, path)
    before = path.read_bytes()
    assert fails_cleanly_on_full_disk(50_000, lambda: workbench.export(model, example, path))
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {name: before}


def test_a_program_that_pytorch_exported_is_not_ours(tmp_path):
    model, example = nn.Linear(8, 4), torch.randn(2, 8)
    torch.export.save(torch.export.export(model, (example,)), tmp_path / "model.pt2")
    with pytest.raises(WorkbenchError, match="overwrite=True"):
        Workbench(model, example).export(tmp_path / "model.pt2")
