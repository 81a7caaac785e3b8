"""A saved optimizer's state gets a name only as far as the file proves it."""

import pytest
import torch
from torch import nn

from tests.widgets.fake_browser import Shown
from workbench import WorkbenchError, open_checkpoint, save_checkpoint
from workbench.widgets import CheckpointExplorer


def trained(parameters):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4))
    optimizer = torch.optim.AdamW(parameters(model), lr=0.01)
    model(torch.randn(8, 3)).square().sum().backward()
    optimizer.step()
    return model, optimizer


def backwards(model):
    return list(model.parameters())[::-1]


def test_recorded_names_give_each_parameter_its_own_moments(tmp_path):
    model, optimizer = trained(backwards)
    save_checkpoint(tmp_path / "ours.pth", model, optimizer=optimizer)
    _, named = trained(lambda model: list(model.named_parameters())[::-1])
    for source in tmp_path / "ours.pth", {"model": model.state_dict(), "optimizer_states": [named.state_dict()]}:
        table = open_checkpoint(source).optimizer_table()
        for name, parameter in model.named_parameters():
            moment = optimizer.state[parameter]["exp_avg"].square().mean().sqrt().item()
            expected = ["recorded", 0.01, 1, pytest.approx(moment)]
            assert list(table.loc[name, ["named_by", "lr", "step", "exp_avg"]]) == expected


def test_the_order_of_parameters_is_no_proof():
    model, optimizer = trained(lambda model: model.parameters())
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    table = open_checkpoint(saved).optimizer_table()
    assert list(table.index) == ["0.weight", *(f"#{number}" for number in range(1, 8))]
    assert list(table["likely_name"]) == [name for name, _ in model.named_parameters()]
    saved["optimizer"] = trained(backwards)[1].state_dict()
    assert list(open_checkpoint(saved).optimizer_table()["named_by"]) == ["none"] * 7 + ["shape"]
    assert set(open_checkpoint(optimizer.state_dict()).optimizer_table()["named_by"]) == {"none"}
    with pytest.raises(WorkbenchError, match="no optimizer"):
        open_checkpoint(model).optimizer_table()


def test_a_group_that_is_repeated_counts_against_the_limit_each_time():
    saved = {"state": {}, "param_groups": [{"params": list(range(2000))}] * 2000}
    with pytest.raises(WorkbenchError, match="past the limit"):
        open_checkpoint(saved).optimizer_table()


def test_the_explorer_shows_the_state_of_what_is_picked_and_marks_guesses():
    model, optimizer = trained(lambda model: model.parameters())
    optimizer.state[model[0].weight]["exp_avg"][0, 0] = torch.nan
    explorer = CheckpointExplorer({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    explorer.selected, explorer.panel.tab = ["0"], "Optimizer"
    shown = Shown(explorer.panel)
    assert [row[0] for row in shown.blocks("table")[0]["rows"]] == ["0.weight ⚠ 1 NaN or Inf", "0.bias ?"]
    assert "not proved" in shown.text


def test_the_explorer_switches_to_the_average_and_back():
    saved = {"model": {"fc.weight": torch.ones(2, 2)}, "ema": {"fc.weight": torch.eye(2)}}
    explorer = CheckpointExplorer(open_checkpoint(saved, ema=True))
    explorer.selected = ["fc"]
    shown = Shown(explorer.panel)
    serial = shown.blocks("picture")[0]["serial"]
    assert (explorer.averaged, shown.facts["zero"]) == (True, "50%")
    explorer.averaged = False
    assert (shown.facts["zero"], explorer.selected) == ("0%", ["fc"])
    assert shown.blocks("picture")[0]["serial"] != serial
    with pytest.raises(WorkbenchError, match="both plain and averaged"):
        CheckpointExplorer(saved["model"]).averaged = True


def test_the_optimizer_beside_a_trainers_weights_is_read_and_a_half_written_one_hides_nothing(tmp_path):
    model, optimizer = trained(lambda model: model.parameters())
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    torch.save(optimizer.state_dict(), path := tmp_path / "optimizer.pt")
    moment = optimizer.state[model[0].weight]["exp_avg"].square().mean().sqrt().item()
    assert open_checkpoint(tmp_path).optimizer_table().loc["0.weight", "exp_avg"] == pytest.approx(moment)
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(WorkbenchError, match=r"optimizer\.pt.*truncated"):
        open_checkpoint(tmp_path).optimizer_table()
    panel = CheckpointExplorer(tmp_path).panel
    panel.tab = "Optimizer"
    assert "truncated" in Shown(panel).text
