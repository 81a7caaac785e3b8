import argparse
import json
import math

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from tests.widgets.fake_browser import Shown
from workbench import WorkbenchError, open_checkpoint
from workbench.checkpoints.datafile import Blob
from workbench.views.name_tree import NameTree
from workbench.widgets import CheckpointExplorer, explorer


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    model = nn.ModuleDict({"embed": nn.Embedding(10, 4), "body": nn.Linear(4, 4).half(), "head": nn.Linear(4, 10)})
    model.head.weight = model.embed.weight
    model.body.weight.data[0] = 0
    model.body.weight.data[1, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    torch.save({"model": model.state_dict(), "epoch": 3, "args": argparse.Namespace(lr=0.1)}, tmp_path / "last.pth")
    return tmp_path / "last.pth"


def marks(tree):
    sent = json.loads(tree._rows)["marks"]
    return {
        name: [mark[1] for mark in sent["values"][i]] for name, i in zip(tree.names.paths, sent["indices"], strict=True)
    }


def facts(shown):
    return dict(shown.blocks("facts")[0]["items"])


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float8_e4m3fn", "int8", "bool", "complex64"])
def test_the_table_agrees_with_the_obvious_computation_across_chunks(tmp_path, dtype):
    torch.manual_seed(0)
    values = ((torch.randn(600, 500) * 3 + 5) * (torch.rand(600, 500) > 0.3)).to(getattr(torch, dtype))
    torch.save({"w": values}, tmp_path / "w")
    row = open_checkpoint(tmp_path / "w").table().loc["w"]
    exact = values.abs().double() if values.is_complex() else values.double()
    assert (row["dtype"], row["bytes"], row["zeros"]) == (dtype, values.nbytes, (exact == 0).sum())
    expected = [exact.min(), exact.max(), exact.mean(), exact.std(correction=0)]
    assert list(row[["min", "max", "mean", "std"]]) == pytest.approx(list(map(float, expected)))
    assert CheckpointExplorer(tmp_path / "w").outline.summaries([0])[0].histogram.zeros == row["zeros"]


def test_the_table_counts_what_is_not_finite_and_names_what_is_shared(path):
    table = open_checkpoint(path).table()
    assert list(table.loc["body.weight", ["sparsity", "nans", "infinities"]]) == [0.25, 1, 2]
    assert math.isfinite(table.loc["body.weight", "std"])
    assert table.loc["head.weight", "shared_with"] == ["embed.weight"]
    odd = open_checkpoint({"empty": torch.ones(0, 3), "nan": torch.tensor(math.nan)}).table()
    assert (list(odd["nans"]), odd["min"].isna().all()) == ([0, 1], True)


def test_the_text_form_and_a_table_without_values_read_no_data(path, monkeypatch):
    checkpoint = open_checkpoint(path)
    monkeypatch.setattr(Blob, "stream", None)
    assert list(checkpoint.table(values=False)["bytes"]) == [160, 32, 8, 160, 40]
    text = repr(checkpoint)
    assert "5 tensors · 70 values · 240 B" in text
    assert "shared with embed.weight" in text
    assert "args: argparse.Namespace(lr=0.1)" in text


def test_the_explorer_follows_what_is_picked(path):
    view = CheckpointExplorer(path)
    shown = Shown(view.panel)
    assert facts(shown) == {"values": "70", "zero": "6%", "NaN": "1", "infinite": "2"}
    assert marks(view.tree)["body"] == ["1 NaN, 2 Inf"]
    assert marks(view.tree)["head"] == ["shared with embed.weight"]
    assert view.tree.late_cells(view.tree.names.row_of["body"]) == [("20%", 0.2), ("3", None)]
    view.selected = ["embed"]
    drawn, values = shown.blocks("histogram")[0], open_checkpoint(path)["embed.weight"]
    assert drawn["counts"] == pytest.approx(np.histogram(values, 80, drawn["range"])[0], abs=1)
    view.panel.tab = "Extras"
    assert shown.text == "epoch: 3\nlr: 0.1"
    assert view.tree.matching("re:bias$") == ["body.bias", "head.bias"]
    with pytest.raises(WorkbenchError, match="Did you mean 'body'"):
        view.selected = ["bod"]


def test_a_large_checkpoint_is_read_only_where_it_is_asked_for(path, monkeypatch):
    monkeypatch.setattr(explorer, "READ_UNASKED", 100)
    monkeypatch.setattr(explorer, "_READ_FOR_STATIC_FORMS", 100)
    view = CheckpointExplorer(path)
    shown = Shown(view.panel)
    assert not shown.blocks("facts")
    view.selected = ["body"]
    assert facts(shown)["NaN"] == "1"
    view.tree.sort = "NaN, Inf"
    ranked = [view.tree.names.paths[row] for row in json.loads(view.tree._order)["rows"]]
    assert (ranked[:2], len(ranked)) == (["body.weight", "body.bias"], 5)
    assert "Not read yet: 3 tensors" in view.tree._error
    view.selected = []
    shown.click("Read 200 B")
    assert not view.tree._error
    assert facts(shown)["values"] == "70"
    assert "NaN" in view.header._drawing


def test_a_tensor_that_cannot_be_read_is_pointed_out_and_the_rest_is_shown(tmp_path):
    torch.save({"good": torch.ones(8), "bad": torch.full((64,), 7, dtype=torch.uint8)}, tmp_path / "w")
    (tmp_path / "w").write_bytes((tmp_path / "w").read_bytes().replace(b"\7" * 64, b"\6" * 64))
    view = CheckpointExplorer(tmp_path / "w")
    assert facts(Shown(view.panel))["values"] == "8"
    assert marks(view.tree)["bad"] == ["cannot be read"]
    assert "NaN" not in view.header._drawing
    with pytest.raises(WorkbenchError, match=r"'bad'.*checksum"):
        open_checkpoint(tmp_path / "w").table()


@pytest.mark.parametrize("content", [{"epoch": 1}, {}, {"w": torch.ones(2, device="meta")}, {"w": torch.ones(0)}])
def test_a_file_with_no_values_still_shows(tmp_path, content):
    torch.save(content, tmp_path / "w")
    assert "tensor" in open_checkpoint(tmp_path / "w")._repr_mimebundle_()["text/html"]
    assert Shown(CheckpointExplorer(tmp_path / "w").panel).text


def test_names_stay_text_in_html_and_in_a_terminal():
    checkpoint = open_checkpoint({"<img src=x>.\x1b[2J": torch.ones(1), "note": "<script>"})
    bundle = checkpoint._repr_mimebundle_()
    assert "&lt;img src=x&gt;" in bundle["text/html"]
    assert "<script" not in bundle["text/html"]
    assert "\\x1b[2J" in bundle["text/plain"]


def test_every_name_gets_a_row_of_its_own_however_odd():
    names = ["a", "a.b", "a/b", "", ".", "a..b", "x." * 500 + "y", "a.b'"]
    tree = NameTree(names)
    assert sorted(tree.under(0)) == list(range(len(names)))
    assert len(set(tree.paths)) == len(tree)


@pytest.mark.parametrize("order", [sorted, lambda names: names[5:] + names[:5]])
def test_layers_are_shown_by_depth_when_the_file_has_lost_their_order(tmp_path, order):
    names = ["wte.weight", *(f"h.{n}.{leaf}" for n in range(11) for leaf in ("weight", "bias")), "ln_f.weight"]
    torch.save({name: torch.ones(1) for name in order(names)}, tmp_path / "w")
    assert list(open_checkpoint(tmp_path / "w").table().index) == names


def test_the_histogram_is_of_the_weight_matrices(tmp_path):
    weight = torch.randn(50, 40)
    safetensors.torch.save_file({"a.weight": weight, "a.var": torch.full((500,), 1e3)}, tmp_path / "w")
    counts, edges, _ = open_checkpoint(tmp_path / "w").plot_weights("a").axes[0].patches[0].get_data()
    assert counts == pytest.approx(np.histogram(weight, edges)[0], abs=4)
    with pytest.raises(WorkbenchError, match="No tensor"):
        open_checkpoint(tmp_path / "w").plot_weights("b")


def test_long_values_are_shown_whole_up_to_a_limit_that_is_stated(tmp_path):
    safetensors.torch.save_file({"w": torch.ones(1)}, tmp_path / "w", {"card": "x" * 900})
    shown = Shown(CheckpointExplorer(tmp_path / "w").panel)
    shown.panel.tab = "File"
    assert shown.blocks("code")[0]["text"] == "x" * 900
    extras = open_checkpoint({"model": {"w": torch.ones(1)}, "log": "<" * 100_007}).extras
    assert f"{'&lt;' * 100_000}\n… and 7 more characters" in extras._repr_html_()
