"""Choosing units, refitting, BatchNorm statistics and block scores."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import workbench
from tests.calibrated_models import assert_state, calibrated, cnn, correlated, error, mlp, residual, state
from workbench.analysis.calibration.fisher import estimate_fisher
from workbench.analysis.calibration.use_tracing import trace_weight_uses
from workbench.analysis.measure.calibration_data import require_calibration
from workbench.analysis.solvers.units import OptimalBrainSurgeon
from workbench.model.running.snapshot import Snapshot
from workbench.surgery.repair import repairer


@pytest.mark.parametrize("span", [1, 3])
def test_the_cost_of_units_is_the_error_left_by_a_greedy_search_with_real_refits(span):
    x, weight = correlated(300, 8 * span).double(), torch.randn(5, 8 * span).double()
    columns = torch.arange(8 * span).view(8, span)

    def error_with(units):
        kept, y = x[:, columns[units].flatten()], x @ weight.T
        return float((kept @ torch.linalg.lstsq(kept, y).solution - y).square().sum())

    left, order = list(range(8)), []
    while len(left) > 1:
        order.append(min(left, key=lambda unit: error_with([other for other in left if other != unit])))
        left.remove(order[-1])
    costs = OptimalBrainSurgeon(weight[None], (x.T @ x)[None]).costs(columns)
    assert costs.argsort().tolist() == order + left
    assert costs.sum() == pytest.approx(float((x @ weight.T).square().sum()))


@torch.no_grad()
def test_twins_and_constant_units_go_at_no_cost_though_their_weights_are_the_largest():
    model = nn.Sequential(nn.Linear(16, 12), nn.ReLU(), nn.Linear(12, 4))
    model[0].weight[:3], model[0].bias[:3] = 5 * model[0].weight[3:6], 5 * model[0].bias[3:6]
    model[0].weight[6], model[0].bias[6] = 0, 9
    batches = list(torch.randn(2000, 16).split(500))
    wb = calibrated(model, batches)
    wb.slim(amount=1 / 3)
    assert wb.model[2].in_features == 8
    assert error(wb.model, model, [torch.randn(500, 16)]) < 0.01


class Gated(nn.Module):
    """The output is shut off wherever the first input is positive."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 8, bias=False), nn.Linear(8, 4)

    def forward(self, x):
        return self.down(self.up(x).relu()) * (x[:, :1] < 0)


def test_a_loud_unit_goes_first_if_it_fires_only_where_the_output_ignores_it():
    model, x = Gated(), torch.randn(4000, 8)
    model.up.weight.data = torch.eye(8)
    model.down.weight.data = torch.ones(4, 8)
    x[:, 0] = torch.where(torch.rand(4000) < 0.1, 3.2, -1)
    wb = calibrated(model, x.split(1000))
    assert list(wb.slim(amount=1 / 8).kept["up.weight"][0]) == list(range(1, 8))


@pytest.mark.parametrize("batched", [True, False])
def test_repair_beats_a_plain_cut_with_transposed_convolutions(batched):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.GELU(), nn.ConvTranspose2d(16, 2, 3, stride=2))
    images = torch.randn(16, 3, 12, 12)
    batches = list(images.split(4) if batched else images)
    repaired, plain = calibrated(copy.deepcopy(model), batches), calibrated(copy.deepcopy(model), batches)
    assert not repaired.slim(amount=0.5).notes
    plain.slim(amount=0.5, repair=False)
    assert error(repaired.model, model, [images]) < 0.9 * error(plain.model, model, [images])


def test_given_indices_are_refitted_about_as_well_as_by_least_squares():
    model, x = nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 4)), correlated(2000, 16)
    wb = calibrated(model, x.split(500))
    wb.slim(indices=list(range(12)))
    with torch.no_grad():
        kept, y = F.pad(model[:2](x)[:, 12:], (0, 1), value=1), model(x)
        least = (kept @ torch.linalg.lstsq(kept, y).solution - y).norm()
        assert least <= (wb.model(x) - y).norm() < 1.05 * least


def test_without_repair_a_calibrated_workbench_cuts_like_any_other():
    model, batches = cnn()
    wb = calibrated(model, batches)
    wb.slim(amount=0.5, repair=False)
    workbench.surgery.slim(model, batches[0], amount=0.5)
    assert_state(wb.model, state(model))
    assert "repair=False" in wb.code()


def test_a_global_cut_takes_most_where_it_matters_least():
    model, batches = residual()
    model.blocks[2].down.weight.data *= 0.01
    wb = calibrated(model, batches)
    wb.slim(amount=0.25, scope="global")
    widths = [block.up.out_features for block in wb.model.blocks]
    assert sum(widths) == 192
    assert widths[2] < min(widths[:2] + widths[3:]) / 2


def test_masks_and_frozen_flags_survive_a_repair():
    wb = calibrated(*mlp())
    wb.prune(amount=0.5)
    wb.freeze("2")
    zeros = wb.model[2].weight == 0
    kept = wb.slim(amount=0.25).kept["2.weight"]
    assert torch.equal(wb.model[2].weight == 0, zeros[kept[0]][:, kept[1]])
    assert not wb.model[2].weight.requires_grad


def test_reestimated_statistics_are_those_of_all_the_data_whatever_the_batch_sizes():
    model, batches = cnn()
    x = torch.cat(batches) * 2 + 1
    wb = calibrated(model, x.split([1, 60, 35]))
    wb.reestimate_norms()
    for position in (1, 4):
        variance, mean = torch.var_mean(wb.model[:position](x).detach(), (0, 2, 3))
        torch.testing.assert_close((wb.model[position].running_var, wb.model[position].running_mean), (variance, mean))
    wb.undo()
    assert_state(wb.model, state(model))


def test_frozen_statistics_are_not_reestimated():
    model, batches = cnn()
    wb = calibrated(model, [batch + 1 for batch in batches])
    wb.freeze("1")
    assert wb.reestimate_norms().changed == ["4"]
    assert_state(wb.model[1], state(model[1]))
    with pytest.raises(workbench.WorkbenchError, match="no BatchNorm"):
        wb.reestimate_norms("0")


def test_block_scores_are_one_minus_the_cosine_and_the_idle_block_comes_first():
    model, batches = residual()
    for parameter in model.blocks[2].down.parameters():
        parameter.data *= 0.01
    scores, x = calibrated(copy.deepcopy(model), batches).block_scores(), torch.cat(batches)
    assert scores.index[0] == "blocks.2"
    for number, block in enumerate(model.blocks):
        x, before = block(x).detach(), x
        expected = float((1 - F.cosine_similarity(x, before)).mean())
        assert scores.score[f"blocks.{number}"] == pytest.approx(expected, abs=1e-6)


def test_a_loud_unit_goes_first_if_its_outputs_cancel_further_on():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.ReLU(), nn.Linear(2, 2), nn.Linear(2, 1))
    model[0].weight.data, model[3].weight.data = torch.eye(2), torch.ones(1, 2)
    model[2].weight.data = torch.tensor([[2.0, 1.0], [-2.0, 1.0]])
    wb = calibrated(model, torch.randn(2000, 2).split(500))
    assert list(wb.slim("0", amount=0.5).kept["0.weight"][0]) == [1]


@pytest.mark.parametrize("make", [residual, cnn])
def test_recorded_targets_give_the_weights_that_a_running_teacher_does_with_fewer_runs(make, monkeypatch):
    (model, batches), found = make(), []
    for share in (0.25, 1e-6):
        monkeypatch.setattr(repairer, "_RECORDING_SHARE", share)
        wb, runs = calibrated(model, batches), []
        with wb.model.register_forward_pre_hook(lambda *_, runs=runs: runs.append(1)):
            wb.slim(amount=0.5, inexact=True)
        found.append((state(wb.model), len(runs)))
    torch.testing.assert_close(found[0][0], found[1][0], rtol=1e-3, atol=1e-4)
    assert found[0][1] == found[1][1] - len(batches)


class Steep(nn.Module):
    """The first class depends on one channel, very steeply, in the few samples that the last input marks."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)

    def forward(self, x):
        y = self.layer(x)
        score = torch.where(x[:, 2] > 0, 100 * y[:, 0], y[:, 1])
        return {"logits": torch.stack([score - score.detach(), torch.zeros_like(score)], 1)}


def test_each_sample_has_the_same_weight_in_a_classifiers_fisher_information():
    x = torch.randn(200, 3)
    x[:, 2] = (torch.arange(200) < 20).float()
    wb = calibrated(Steep(), x.split(50))
    snapshot, calibration = Snapshot(wb.model), require_calibration(wb._editor.context, "the test")
    execution = trace_weight_uses(snapshot, {"layer.weight": wb.model.layer.weight}, calibration)
    (channels,) = estimate_fisher(snapshot, execution.uses, calibration, []).channels.values()
    assert float(channels[0, 0] / channels[0, 1]) == pytest.approx(20 / 180, rel=1e-3)


class SteepAtFirst(nn.Module):
    """A few samples are a hundred times as steep in the first layer. In the second, all are alike."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 1), nn.Linear(1, 1)
        nn.init.ones_(self.second.weight)

    def forward(self, x):
        score = self.second(self.first(x) * torch.where(x[:, 2:] > 0, 100, 1))
        return {"logits": F.pad(score - score.detach(), (0, 1))}


def test_steep_samples_count_in_full_when_layers_are_compared():
    x = torch.randn(200, 3)
    x[:, 2] = (torch.arange(200) < 20).float()
    model = SteepAtFirst()
    wb = calibrated(model, x.split(50))
    snapshot, calibration = Snapshot(wb.model), require_calibration(wb._editor.context, "the test")
    weights = {name: each for name, each in wb.model.named_parameters() if each.ndim == 2}
    first, second = estimate_fisher(
        snapshot, trace_weight_uses(snapshot, weights, calibration).uses, calibration, []
    ).channels.values()
    assert float(first / second) == pytest.approx((20 * 100**2 + 180) / 200, rel=0.25)
