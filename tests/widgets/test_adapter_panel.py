import torch
from torch import nn

from tests.models import mlp, rows
from tests.widgets.fake_browser import Shown
from workbench import Workbench
from workbench.widgets.panels.adapter import AdapterPanel


def test_an_adapter_goes_from_one_model_to_another_by_clicks(tmp_path):
    tuned = Workbench(mlp(), rows())
    tuned.add_lora("0", rank=2, alpha=6)
    nn.init.normal_(tuned.model[0].lora.B)
    saving = Shown(AdapterPanel(tuned, folder=tmp_path))
    assert saving.blocks("table")[0]["rows"] == [["0", "2", "3"]]
    saving.click("Save adapter")

    wb = Workbench(mlp(), rows())
    shown = Shown(AdapterPanel(wb))
    shown.click("Load adapter")
    assert "Type the adapter's folder" in shown.error
    shown.panel.source = f'"{tmp_path}"'
    shown.click("Dry run")
    assert not wb.can_undo
    shown.click("Load adapter")
    assert f"wb.load_adapter('{tmp_path}')" in wb.code().replace('"', "'")
    shown.click("Merge into the weights")
    assert list(wb.model.state_dict()) == list(mlp().state_dict())
    torch.testing.assert_close(wb.model(rows()), tuned.model(rows()))
