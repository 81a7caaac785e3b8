"""Each mask method beside a slow, obvious form of its mathematics."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import workbench
from tests.calibrated_models import assert_state, calibrated, cnn, correlated, error, inputs_of, mlp, state

CALIBRATED = ["wanda", "sparsegpt", "best", "taylor", "fisher"]


def loss(model, batch):
    return (model(batch).float() - 1).square().mean()


def test_wanda_zeroes_the_lowest_of_weight_times_input_norm_in_each_row():
    model, batches = mlp()
    wb = calibrated(model, batches)
    wb.prune(amount=0.25, method="wanda")
    for layer in model[::2]:
        scores = layer.weight.abs() * inputs_of(model, layer, batches).norm(dim=0)
        layer.weight.data.scatter_(1, scores.argsort(1)[:, : layer.in_features // 4], 0)
    assert_state(wb.model, state(model))


@pytest.mark.parametrize("pattern", [None, "2:4"])
def test_sparsegpt_equals_one_optimal_brain_surgeon_step_for_each_column(pattern):
    layer, x = nn.Linear(160, 6).double(), correlated(400, 160).double()
    weight, hessian = layer.weight.detach().clone(), x.T @ x
    hessian += 0.01 * hessian.diagonal().mean() * torch.eye(160)
    inverses = [hessian[column:, column:].inverse()[0] for column in range(160)]
    pivots, zeros = torch.stack([row[0] for row in inverses]), torch.zeros(6, 160, dtype=torch.bool)
    for column in range(160):
        if not column % (width := 4 if pattern else 128):
            scores = (weight.square() / pivots)[:, column : column + width]
            middle = scores.median(1, keepdim=True).values if pattern else scores.median()
            zeros[:, column : column + width] = scores <= middle
        weight[:, column:] -= torch.outer(weight[:, column] * zeros[:, column] / pivots[column], inverses[column])
    workbench.surgery.prune(layer, amount=0.5, method="sparsegpt", pattern=pattern, batches=x.split(100))
    assert torch.equal(layer.weight == 0, zeros)
    torch.testing.assert_close(layer.weight.detach(), weight)


def test_best_is_close_to_the_least_squares_fit_on_its_own_zeros():
    original, x = nn.Linear(40, 8), correlated(2000, 40)
    layer, y = copy.deepcopy(original), original(x).detach()
    workbench.surgery.prune(layer, amount=0.7, method="best", batches=x.split(500))
    least = 0
    for row, target in zip(layer.weight, y.T, strict=True):
        columns = F.pad(x[:, row != 0], (0, 1), value=1)
        least += (columns @ torch.linalg.lstsq(columns, target[:, None]).solution[:, 0] - target).square().sum()
    assert least <= (layer(x) - y).square().sum() < 1.15 * least


@pytest.mark.parametrize(("method", "power"), [("taylor", 1), ("fisher", 2)])
def test_gradient_scores_equal_those_of_plain_backward_passes(method, power):
    model, batches = mlp()
    wb = calibrated(model, batches, loss=loss, statistics_budget=1)
    wb.freeze("0")
    wb.prune(amount=0.5, method=method)
    for ours, layer in zip(wb.model[::2], model[::2], strict=True):
        terms = [torch.autograd.grad(loss(model, batch), layer.weight)[0] * layer.weight for batch in batches]
        scores = sum(term**power for term in terms).abs()
        assert torch.equal(ours.weight == 0, scores <= scores.median())
        assert ours.weight.grad is None


@pytest.mark.parametrize("method", CALIBRATED)
@pytest.mark.parametrize("make", [mlp, cnn])
def test_counts_and_patterns_are_exact_and_earlier_zeros_stay(make, method):
    wb = calibrated(*make(), loss=loss)
    weights = [parameter for parameter in wb.model.parameters() if parameter.ndim > 1]
    wb.prune(amount=0.2, method="random", seed=0)
    earlier = [weight == 0 for weight in weights]
    wb.prune(amount=0.61, method=method)
    assert [int((weight == 0).sum()) for weight in weights] == [round(0.61 * weight.numel()) for weight in weights]
    wb.undo()
    wb.prune(amount=0.7, method=method, scope="global")
    assert sum(int((weight == 0).sum()) for weight in weights) == round(0.7 * sum(map(torch.numel, weights)))
    assert not any(weight[zeros].any() for weight, zeros in zip(weights, earlier, strict=True))
    wb.undo()
    wb.prune(pattern="2:4", method=method)
    assert all((weight.unflatten(1, (-1, 4)).count_nonzero(2) <= 2).all() for weight in weights)
    assert "Nothing changed" in wb.prune(pattern="2:4", method=method).summary


@pytest.mark.parametrize("method", CALIBRATED)
def test_block_patterns_zero_whole_blocks_that_hold_in_training(method):
    model, batches = mlp()
    wb = calibrated(model, batches, loss=loss)
    wb.prune(amount=0.5, pattern="4x4", method=method)
    loss(wb.model, batches[0]).backward()
    torch.optim.SGD(wb.model.parameters(), 0.1).step()
    counts = wb.model[2].weight.view(8, 4, 12, 4).count_nonzero((1, 3))
    assert counts.flatten().sort().values.tolist() == [0] * 48 + [16] * 48


@pytest.mark.parametrize("method", ["wanda", "sparsegpt", "best"])
def test_a_conv1d_of_transformers_is_pruned_like_the_same_linear_layer(method):
    from transformers.pytorch_utils import Conv1D

    linear, other, batches = nn.Linear(16, 12).double(), Conv1D(12, 16).double(), [correlated(200, 16).double()]
    other.load_state_dict({"weight": linear.weight.T, "bias": linear.bias})
    for layer in (linear, other):
        workbench.surgery.prune(layer, pattern="2:4", method=method, batches=batches)
    torch.testing.assert_close(other.weight.T, linear.weight)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_does_as_well_as_single(dtype):
    model, batches = mlp()
    single, half = (
        calibrated(model, batches),
        calibrated(copy.deepcopy(model).to(dtype), [b.to(dtype) for b in batches]),
    )
    for wb in (single, half):
        wb.prune(amount=0.5, method="best")
    assert half.model[0].weight.dtype == dtype
    assert error(half.model.float(), model, batches) < 1.2 * error(single.model, model, batches)


def test_a_registered_method_can_be_wanda_or_the_reverse_of_magnitude():
    model, batches = mlp()
    workbench.register_pruning_method("largest", lambda layer: 1 / layer.weight.abs())
    for name, refit in (("mine", False), ("refitted", True)):
        workbench.register_pruning_method(
            name, lambda layer: layer.weight.abs() * layer.input_norms, calibrated=True, per_row=True, refit=refit
        )
    pruned = {name: calibrated(model, batches) for name in ("largest", "mine", "refitted", "wanda")}
    for name, wb in pruned.items():
        wb.prune(amount=0.5, method=name)
    assert_state(pruned["mine"].model, state(pruned["wanda"].model))
    assert error(pruned["refitted"].model, model, batches) < error(pruned["mine"].model, model, batches) / 2
    assert torch.equal(pruned["largest"].model[0].weight == 0, model[0].weight.abs() > model[0].weight.abs().median())
    assert pruned["mine"].recipe.steps[0].request["method"] == "mine"


def test_a_layer_that_does_not_run_is_pruned_by_magnitude_and_the_report_says_so():
    model, batches = mlp()
    model[1].unused = nn.Linear(4, 4)
    wb = calibrated(model, batches)
    assert "'1.unused.weight'" in wb.prune(amount=0.5, method="best").notes[0]
    sizes = model[1].unused.weight.abs()
    assert torch.equal(wb.model[1].unused.weight == 0, sizes <= sizes.median())


def test_best_spends_more_steps_on_a_small_layer_and_gets_closer(monkeypatch):
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 64), correlated(1024, 64)

    def error_of_a_deep_cut():
        pruned = copy.deepcopy(layer)
        workbench.surgery.prune(pruned, amount=0.8, method="best", batches=x.split(256))
        assert (pruned.weight == 0).sum() == round(0.8 * 64 * 64)
        return F.mse_loss(pruned(x), layer(x)).item()

    thorough = error_of_a_deep_cut()
    monkeypatch.setattr("workbench.analysis.solvers.sparse._SMALL", 0)
    assert thorough < 0.98 * error_of_a_deep_cut()
