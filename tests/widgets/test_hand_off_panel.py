import torch
import transformers
from torch import nn

from tests.tiny_tokenizers import batch, model_for, sentences, tiny_tokenizer
from tests.widgets.fake_browser import Shown
from workbench import Workbench
from workbench.analysis.measure import latency
from workbench.widgets.panels import hand_off


def test_it_writes_a_folder_with_the_notebook_s_tokenizer_and_asks_before_replacing(tmp_path, monkeypatch):
    tokenizer = tiny_tokenizer()
    monkeypatch.setattr(latency, "_SECONDS", 0)
    monkeypatch.setattr(hand_off, "notebook_variables", lambda: [("number", 3), ("tok", tokenizer)])
    wb = Workbench(model_for(tokenizer), batch(tokenizer, sentences("abc", 2)))
    (tmp_path / "README.md").write_text("mine")
    shown = Shown(panel := hand_off.HandOffPanel(wb, path=str(tmp_path)))
    assert shown.blocks("code")[0]["text"].endswith("tokenizer=tok)")
    shown.click("Write")
    assert "README.md" in shown.error
    assert (tmp_path / "README.md").read_text() == "mine"
    shown.act(*panel._message["retry"]["action"])
    assert "Checked" in shown.message
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).get_vocab() == tokenizer.get_vocab()
    shown.act("write", "")  # a click from before the folder was there
    assert "already exists" in shown.error


def test_any_other_model_is_exported_with_the_axes_that_were_clicked(tmp_path):
    wb = Workbench(nn.Linear(4, 2))
    shown = Shown(panel := hand_off.HandOffPanel(wb, path=str(tmp_path / "model.onnx")))
    assert "needs example inputs" in shown.text
    wb.set_inputs(torch.randn(3, 4))
    panel.format = ".pt2"
    shown.act("draw_again")
    shown.click("axis 0: 3")
    shown.click("Write")
    inputs = torch.randn(7, 4)
    torch.testing.assert_close(torch.export.load(tmp_path / "model.pt2").module()(inputs), wb.model(inputs))
