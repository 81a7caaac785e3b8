import gc
import weakref

import pytest
import torch

import workbench
from tests.calibrated_models import assert_state, calibrated, cnn, error, mlp, state
from workbench import WorkbenchError


def test_drift_is_the_relative_error_even_when_calibration_comes_after_the_edits():
    model, batches = mlp()
    wb = calibrated(model, batches[:1])
    assert wb.drift() == 0
    wb.prune(amount=0.5)
    wb.slim(amount=0.25)
    edited = state(wb.model)
    wb.calibrate(batches[1:3])
    assert wb.drift() == pytest.approx(error(wb.model, model, batches[1:3]))
    assert_state(wb.model, edited)


def test_for_class_scores_drift_is_the_share_of_probability_that_moved():
    model, [x, *_] = mlp()
    model.num_classes, before = 8, model(x).softmax(1)
    wb = workbench.Workbench(model, x)
    wb.prune(amount=0.8)
    assert wb.drift() == pytest.approx((model(x).softmax(1) - before).clamp_min(0).sum(1).mean().item(), rel=1e-4)


def test_the_history_has_each_step_including_those_before_the_metric_was_set():
    model, batches = mlp()
    wb, expected = calibrated(model, batches), [0]
    for amount in (0.2, 0.4, 0.6):
        wb.prune(amount=amount)
        expected.append(error(wb.model, model, batches))
        if amount == 0.4:
            wb.set_metric(lambda edited: error(edited, model, batches))
    assert wb.metric_history().value.tolist() == expected
    wb.undo()
    assert wb.plot_metric().axes[0].lines[1].get_ydata().tolist() == expected[:-1]
    wb.model[0].weight.data *= 2
    assert wb.metric_history().iloc[-1, :2].tolist() == ["now", error(wb.model, model, batches)]


def test_a_metric_that_trains_the_statistics_leaves_no_trace():
    model, batches = cnn()
    wb = calibrated(model, batches)
    random_state = torch.get_rng_state()
    wb.set_metric(lambda edited: edited.train()(batches[0] + torch.rand(1)).mean())
    assert_state(wb.model, state(model))
    assert not wb.model.training
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (0.9, "must be a function"),
        (lambda model: 1 / 0, "ZeroDivisionError"),
        (lambda model: {"accuracy": 1}, "one number, not a dict"),
        (lambda model: float("nan"), "NaN"),
    ],
)
def test_a_bad_metric_is_refused_and_the_earlier_one_stays(metric, message):
    wb = calibrated(*mlp())
    wb.set_metric(lambda model: 7)
    with pytest.raises(WorkbenchError, match=message):
        wb.set_metric(metric)
    assert wb.metric_history().value.tolist() == [7]


def test_closing_frees_the_model():
    wb = calibrated(*cnn())
    wb.sensitivity()
    wb.shrink(keep_flops=0.5, points=0)
    model = weakref.ref(wb.model)
    wb.close()
    gc.collect()
    assert model() is None
