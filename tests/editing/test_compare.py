import copy
import math
from collections import OrderedDict

import pandas as pd
import pytest
import torch
from torch import nn

from tests.accelerator import ACCELERATOR
from workbench import Workbench, WorkbenchError
from workbench.editing.comparing import recording


class Block(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.conv1, self.bn = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)
        self.conv2, self.relu = nn.Conv2d(width, width, 1), nn.ReLU(inplace=True)

    def forward(self, x):
        return self.relu(self.conv2(self.relu(self.bn(self.conv1(x)))) + x)


@pytest.fixture
def wb():
    torch.manual_seed(0)
    parts = {"stem": nn.Conv2d(3, 8, 1), "blocks": nn.Sequential(Block(), Block(), Block()), "flat": nn.Flatten()}
    return Workbench(nn.Sequential(OrderedDict(**parts, head=nn.Linear(128, 5))), torch.randn(2, 3, 4, 4))


def output_of(model, path, inputs):
    model, seen = copy.deepcopy(model).eval(), []
    model.get_submodule(path).register_forward_hook(lambda module, args, output: seen.append(output.clone()))
    model(inputs)
    return seen[-1].detach()


def error(actual, expected):
    return pytest.approx(float((actual - expected).norm() / expected.norm()), rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("in_memory", [1 << 20, 100])
def test_errors_are_those_of_plain_hooks_and_the_first_is_named(wb, monkeypatch, in_memory):
    monkeypatch.setattr(recording, "IN_MEMORY", in_memory)
    other, inputs = copy.deepcopy(wb.model), wb._editor.context.example.inputs
    other.blocks[1].conv2.weight.data *= 1.01
    table = wb.compare(Workbench(other))
    assert isinstance(table, pd.DataFrame)
    assert table.index.is_unique
    for path in ("blocks.1.bn", "blocks.1.conv2", "blocks.1.relu", "blocks.2", ""):
        assert table.error[path] == error(output_of(wb.model, path, inputs), output_of(other, path, inputs))
    assert table.first_difference == table.index[table.error > 0][0] == "blocks.1.conv2"
    assert table.calls["blocks.1.relu"] == 2
    assert table.first_nan is None
    assert "'blocks.1.conv2'" in repr(table).splitlines()[0]
    assert "first difference" in table._repr_html_()
    assert "first difference" not in repr(table.head())


def test_the_unedited_model_comes_from_the_history_which_stays_as_it_was(wb):
    original = copy.deepcopy(wb.model)
    wb.prune("blocks.1.conv1", 0.5)
    wb.slim("blocks.2.conv1", amount=0.5)
    wb.freeze("stem")
    wb.undo()
    wb.model(torch.randn(2, 3, 4, 4)).sum().backward()
    before, grad, state = copy.deepcopy(wb.model.state_dict()), wb.model.head.weight.grad, torch.get_rng_state()
    with pytest.raises(WorkbenchError, match="Pass a copy"):  # that run moved the statistics that slim had cut
        wb.compare()
    torch.testing.assert_close(wb.model.state_dict(), before, rtol=0, atol=0)
    assert wb.compare(original).first_difference == "blocks.0.bn"
    wb.undo(force=True)
    before = copy.deepcopy(wb.model.state_dict())
    table = wb.compare()
    assert table.first_difference == "blocks.1.conv1"
    assert "does not take back" in table.summary
    torch.testing.assert_close(wb.model.state_dict(), before, rtol=0, atol=0)
    assert wb.model.training
    assert wb.model.head.weight.grad is grad
    assert torch.equal(torch.get_rng_state(), state)
    wb.redo(force=True)
    wb.redo()
    assert not wb.model.stem.weight.requires_grad


def test_after_cuts_each_layer_meets_what_is_kept_of_its_ancestor(wb):
    original, inputs = copy.deepcopy(wb.model), wb._editor.context.example.inputs
    wb.remove("blocks.1")
    first = wb.slim("stem", amount=0.25).kept["stem.weight"][0]
    kept = [first[n] for n in wb.slim("stem", amount=0.34).kept["stem.weight"][0]]
    for table in (wb.compare(), wb.compare(original)):
        assert table.only_in_other == ["blocks.1"]
        assert table.other["blocks.1.conv2"] == "blocks.2.conv2"
        assert table.error.notna().all()
        assert table.first_difference == "blocks.0.conv1"
        assert "channels kept" in table.note["stem"]
        last = output_of(original, "blocks.2", inputs)[:, kept]
        assert table.error["blocks.1"] == error(output_of(wb.model, "blocks.1", inputs), last)
        assert table.error["flat"] == error(output_of(wb.model, "flat", inputs), last.flatten(1))
    assert Workbench(original, inputs).compare(wb).error.dropna().size == len(table)
    unrelated = Workbench(copy.deepcopy(wb.model), inputs).compare(original)  # no history says what is kept
    assert math.isnan(unrelated.error["stem"])
    assert unrelated.first_difference == "stem"


def test_new_layers_have_no_error_and_replacements_meet_what_they_replaced(wb):
    wb.replace("blocks.2.relu", nn.Tanh())
    wb.duplicate("blocks.0")
    table = wb.compare()
    assert math.isnan(table.error["blocks.1.conv1"])
    assert table.other["blocks.3.relu"] == "blocks.2.relu"
    wb.undo()
    assert wb.compare().first_difference == "blocks.2.relu"


def test_a_port_with_other_names_is_paired_down_to_its_activations():
    torch.manual_seed(0)
    theirs = nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Linear(8, 7), nn.GELU(), nn.Linear(7, 3))
    first, second, third = copy.deepcopy(theirs)[::2]
    body = nn.Sequential(OrderedDict(up=first, act=nn.GELU(), mid=second, act2=nn.GELU("tanh")))
    table = Workbench(nn.Sequential(OrderedDict(body=body, out=third)), 3 * torch.randn(9, 6)).compare(theirs)
    assert table.other[["body.up", "body.act", "body.act2", "out"]].tolist() == ["0", "1", "3", "4"]
    assert table.first_difference == "body.act2"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_another_precision_is_rounding_and_a_fault_in_it_is_not(wb, dtype):
    port = copy.deepcopy(wb.model).to(dtype)
    table = wb.compare(port)
    assert table.first_difference is None
    assert table.error[""] > 0
    port.blocks[1].bn.eps = 0.3
    assert wb.compare(port).first_difference == "blocks.1.bn"


def test_a_small_edit_in_half_precision_is_no_rounding():
    torch.manual_seed(0)
    wb = Workbench(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 4)).bfloat16(), torch.randn(4, 64).bfloat16())
    wb.prune("0", 0.03)
    table = wb.compare()
    assert table.error["0"] < torch.finfo(torch.bfloat16).eps
    assert table.first_difference == "0"


class Several(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.fc, self.shift = nn.LSTM(3, 4), nn.Linear(4, 4), 9.0

    def forward(self, x):
        sequence, (_, cell) = self.rnn(x)
        return {"sequence": sequence, "logits": self.fc((cell + self.shift).log()), "loss": None}


def test_every_tensor_of_an_output_counts_and_nan_is_blamed_on_its_maker():
    wb = Workbench(nn.Sequential(Several()), torch.randn(5, 2, 3))
    other = copy.deepcopy(wb.model)
    other[0].fc.bias.data += 1
    assert wb.compare(other).differs.to_dict() == {"0.rnn": False, "0.fc": True, "0": True, "": True}
    other[0].fc.bias.data[0] = math.nan
    table = wb.compare(other)
    assert (table.first_nan, table.first_difference, table.error["0.fc"]) == ("0.fc", "0.fc", math.inf)
    assert "In the other model, '0.fc' makes the first NaN" in table.summary
    wb.model[0].shift = -9.0
    table = wb.compare()
    assert table.first_nan == "0"
    assert math.isnan(table.error["0.fc"])


def test_bad_input_is_refused_with_its_cause(wb):
    with pytest.raises(WorkbenchError, match=r"workbench\.diff"):
        wb.compare(wb.model.state_dict())
    with pytest.raises(WorkbenchError, match="needs example inputs"):
        Workbench(wb.model).compare()
    with pytest.raises(WorkbenchError, match="other model rejects the example inputs in layer '0'"):
        wb.compare(nn.Sequential(nn.Linear(9, 9)))
    with pytest.raises(WorkbenchError, match="meta device"):
        wb.compare(copy.deepcopy(wb.model).to("meta"))


@pytest.mark.accelerator
def test_the_other_model_may_be_on_another_device(wb):
    other = copy.deepcopy(wb.model).to(ACCELERATOR)
    assert wb.compare(other).first_difference is None
    other.head.bias.data += 1
    assert wb.compare(other).first_difference == "head"


class Odd(nn.Module):
    def forward(self, x):
        mask = torch.zeros_like(x).masked_fill(x > 0, torch.finfo(x.dtype).min)
        return x[:0], x.sum(), x > 0, x.T, x.to_sparse(), mask, x[:1, :1].expand(3, 3)


def test_outputs_of_any_kind_are_compared_and_an_attention_mask_is_equal_in_every_dtype():
    model = nn.Sequential(nn.Embedding(4, 6), Odd())
    wb = Workbench(model, torch.arange(4))
    assert wb.compare(copy.deepcopy(model)).error.tolist() == [0, 0, 0]
    assert wb.compare(copy.deepcopy(model).double()).first_difference is None
