"""Drift is measured on data that no edit was fitted to, and every lossy edit reports it."""

import copy
import warnings

import pytest
import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

import workbench
from workbench import WorkbenchError, surgery


def overfitting():
    """A layer with far more inputs than there are calibration samples, which repair then matches by heart."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(24, 128), nn.ReLU(), nn.Linear(128, 16)).eval()
    return model, copy.deepcopy(model), torch.randn(16, 24), torch.randn(64, 24)


@torch.no_grad()
def error(model, original, x):
    return float((model(x) - original(x)).norm() / original(x).norm())


def quiet_drift(wb):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return wb.drift()


@pytest.mark.parametrize("given_as", ["held_out", "example"])
def test_drift_after_a_repair_is_that_of_unseen_data(given_as):
    model, original, seen, unseen = overfitting()
    wb = workbench.Workbench(model, unseen if given_as == "example" else seen)
    wb.calibrate([seen], held_out=[unseen] if given_as == "held_out" else None)
    report = wb.slim(amount=0.5)
    assert error(model, original, unseen) > 1.5 * error(model, original, seen)
    for figure in (quiet_drift(wb), report.drift, wb.metric_history().value.iloc[-1]):
        assert figure == pytest.approx(error(model, original, unseen))
    assert "fitted to" not in report.drift_text


def test_no_edit_is_fitted_to_the_held_out_batches():
    model, other, seen, unseen = overfitting()
    for each, held_out in ((model, [unseen]), (other, None)):
        wb = workbench.Workbench(each, seen)
        wb.calibrate([seen], held_out=held_out)
        wb.slim(amount=0.5)
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("also_held_out", [False, True])
def test_drift_on_fitted_data_says_so_until_the_edit_is_undone(also_held_out):
    model, _, seen, _ = overfitting()
    wb = workbench.Workbench(model, seen[4:12].clone())
    wb.calibrate([seen], held_out=[seen.flip(0)] if also_held_out else None)
    assert "fitted to" not in wb.prune(amount=0.1).drift_text
    assert "An edit was fitted to the" in repr(wb.slim(amount=0.5))
    with pytest.warns(UserWarning, match="held_out="):
        wb.drift()
    assert wb.plot_metric().axes[0].get_ylabel() == "drift on fitted data"
    wb.undo()
    assert quiet_drift(wb) > 0


def test_new_example_inputs_serve_as_held_out_data():
    model, original, seen, unseen = overfitting()
    wb = workbench.Workbench(model, seen)
    wb.calibrate([seen])
    wb.slim(amount=0.5)
    wb.set_inputs(unseen)
    assert quiet_drift(wb) == pytest.approx(error(model, original, unseen))


def test_the_curve_of_shrink_is_on_held_out_data_or_says_that_it_is_not():
    model, original, seen, unseen = overfitting()
    wb = workbench.Workbench(model, seen)
    wb.calibrate([seen])
    assert "The drift on fitted data went" in wb.shrink(keep_params=0.5, points=0, dry_run=True).summary
    wb.calibrate([seen], held_out=[unseen])
    assert wb.shrink(keep_params=0.5, points=0).metric[1] == pytest.approx(error(model, original, unseen))


def test_a_causal_lm_is_measured_on_text_of_its_own():
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=200, n_positions=24, n_embd=32, n_layer=1, n_head=2, initializer_range=0.2)
    model = GPT2LMHeadModel(config).eval()
    original, seen, unseen = copy.deepcopy(model), torch.randint(200, (2, 12)), torch.randint(200, (32, 24))
    wb = workbench.Workbench(model, seen)
    wb.calibrate([seen], augment=False)
    wb.slim(amount=0.5, only="MLP units")
    with torch.no_grad():
        on_seen, on_unseen = (
            float((model(x).logits.softmax(2) - original(x).logits.softmax(2)).abs().sum(2).mean() / 2)
            for x in (seen, unseen)
        )
    assert on_unseen > 1.5 * on_seen
    assert quiet_drift(wb) == pytest.approx(on_unseen, rel=0.15)


def test_a_bad_held_out_batch_is_named():
    model, _, seen, _ = overfitting()
    with pytest.raises(WorkbenchError, match="In held_out: The model rejects"):
        workbench.Workbench(model, seen).calibrate([seen], held_out=[torch.randn(4, 3)])


LOSSY = {
    "prune": lambda wb: wb.prune(amount=0.5),
    "slim": lambda wb: wb.slim(amount=0.5),
    "remove": lambda wb: wb.remove("1"),
    "duplicate": lambda wb: wb.duplicate("1"),
    "replace": lambda wb: wb.replace("1.1", nn.Tanh()),
    "factorize": lambda wb: wb.factorize("0.0", rank=2),
}


def stack():
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(16, 16), nn.ReLU()) for _ in range(3))
    return nn.Sequential(*blocks).eval(), torch.randn(32, 16)


@pytest.mark.parametrize("kind", LOSSY)
def test_a_lossy_edit_reports_its_own_change_of_the_output(kind):
    model, x = stack()
    wb = workbench.Workbench(model, x)
    wb.prune("2", amount=0.3)
    before = copy.deepcopy(model)
    report = LOSSY[kind](wb)
    assert report.drift == pytest.approx(error(model, before, x))
    assert f"moved by {report.drift:.1%} (relative error) on the example inputs" in repr(report)


def test_a_dry_run_gives_the_figure_of_the_real_edit_or_none():
    model, x = stack()
    wb = workbench.Workbench(model, x)
    assert wb.prune(amount=0.5, dry_run=True).drift is None
    assert wb.slim(amount=0.5, dry_run=True).drift == wb.slim(amount=0.5).drift > 0


def test_an_edit_succeeds_where_its_effect_cannot_be_measured():
    model, x = stack()
    assert surgery.prune(model, amount=0.25).drift is None
    report = workbench.Workbench(model, x, forward=lambda model, x: model(x).argmax(1)).prune(amount=0.5)
    assert report.drift is None
    assert "not measured. The model's output holds no floating-point tensor" in repr(report)
    assert surgery.sparsity(model[0][0].weight) == 0.5
