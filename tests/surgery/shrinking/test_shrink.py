import copy
import re

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import workbench
from tests.calibrated_models import assert_state, calibrated, cnn, error, residual, state
from tests.models import gpt2
from workbench import WorkbenchError
from workbench.analysis.measure import latency


def flops(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()


def parameters(model, x):
    return sum(map(torch.numel, model.parameters()))


@pytest.mark.parametrize("make", [cnn, residual])
@pytest.mark.parametrize(("budget", "count"), [("flops", flops), ("params", parameters)])
def test_the_budget_is_a_share_of_the_model_as_it_is_now(make, budget, count):
    model, batches = make()
    wb = calibrated(model, batches)
    for share in (0.7, 0.5):
        before = count(wb.model, batches[0])
        report = wb.shrink(**{f"keep_{budget}": share}, points=0)
        assert share - 0.1 < count(wb.model, batches[0]) / before <= share
        assert getattr(report, budget) == pytest.approx(count(wb.model, batches[0]) / before)


def test_it_beats_an_even_cut_by_removing_the_idle_block_and_the_result_restores(tmp_path):
    model, batches = residual()
    for parameter in model.blocks[1].down.parameters():
        parameter.data *= 1e-3
    even, wb = calibrated(model, batches), calibrated(model, batches)
    even.slim(amount=0.375)
    report = wb.shrink(keep_flops=0.63, multiple_of=8, points=0)
    assert report.blocks == ["blocks.1"]
    assert all(block.up.out_features % 8 == 0 for block in wb.model.blocks)
    assert error(wb.model, model, batches) < 0.7 * error(even.model, model, batches)
    wb.save(tmp_path / "saved")
    assert_state(workbench.restore(tmp_path / "saved", copy.deepcopy(model)), state(wb.model))
    wb.undo()
    assert not wb.shrink(keep_flops=0.63, blocks=False, points=0).blocks


def test_a_budget_out_of_reach_names_one_that_is_not():
    model, batches = residual()
    wb = calibrated(model, batches)
    with pytest.raises(WorkbenchError, match="out of reach") as raised:
        wb.shrink("blocks.0", keep_flops=0.5)
    assert_state(wb.model, state(model))
    reachable = float(re.search(r"keeps ([\d.]+)%", str(raised.value))[1]) / 100
    assert wb.shrink("blocks.0", keep_flops=reachable, points=0).flops > reachable - 0.01


@pytest.mark.parametrize("sign", [1, -1])
def test_too_large_a_drop_changes_nothing_and_the_advice_works_whichever_way_the_metric_points(sign):
    model, batches = residual()
    wb = calibrated(model, batches)
    wb.set_metric(lambda edited: sign * error(edited, model, batches))
    with pytest.raises(WorkbenchError, match=r"more than max_drop=0\.05") as raised:
        wb.shrink(keep_flops=0.1, max_drop=0.05, points=0)
    assert_state(wb.model, state(model))
    assert not len(wb.recipe)
    wb.shrink(keep_flops=float(re.search(r"keep_flops=([\d.]+)", str(raised.value))[1]), max_drop=0.05, points=0)
    assert 0.02 < error(wb.model, model, batches) <= 0.05


def test_a_drop_alone_shrinks_as_far_as_it_allows():
    model, batches = residual()
    wb = calibrated(model, batches)
    wb.shrink(max_drop=0.06)
    assert 0.045 < error(wb.model, model, batches[:1]) <= 0.06


def test_a_latency_budget_follows_the_clock_and_not_the_multiply_adds(monkeypatch):
    model, batches = residual()
    wb, now = calibrated(model, batches), [0.0]

    def tick(layer, *_):  # a fixed cost for each call, as small layers have
        now[0] += (layer.out_features + 16) / 1000

    for block in wb.model.blocks:
        block.up.register_forward_hook(tick)
    monkeypatch.setattr(latency, "perf_counter", lambda: now[0])
    report = wb.shrink(keep_latency=0.6, points=0)
    assert report.latency == pytest.approx(sum(block.up.out_features + 16 for block in wb.model.blocks) / 320)
    assert 0.5 < report.latency <= 0.6


def test_each_point_of_a_dry_runs_curve_is_a_real_model():
    model, batches = residual()
    wb = calibrated(model, batches)
    wb.set_metric(lambda edited: error(edited, model, batches))
    curve = wb.shrink(keep_flops=0.5, dry_run=True).curve
    assert curve.chosen.tolist() == [False, False, True, False]
    assert curve.flops.is_monotonic_decreasing
    assert wb.plot_tradeoff().axes[0].lines[0].get_ydata().tolist() == curve.value.tolist()
    for point in curve[1:].itertuples():
        wb.shrink(keep_flops=point.flops, points=0)
        assert error(wb.model, model, batches) == pytest.approx(point.value)
        wb.undo()


def test_the_plain_function_equals_the_method():
    model, batches = cnn()
    wb = calibrated(model, batches)
    wb.shrink(keep_params=0.5, points=0)
    workbench.surgery.shrink(model, batches[0], batches, keep_params=0.5, points=0)
    assert_state(model, state(wb.model))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give one budget"),
        ({"keep_flops": 0.5, "keep_params": 0.5}, "Give one budget"),
        ({"keep_flops": 50}, "use 0.5"),
        ({"target": 0.5}, "keep_flops=0.5"),
        ({"keep_flops": 0.5, "max_drop": -1}, "max_drop must be"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(WorkbenchError, match=message):
        calibrated(*cnn()).shrink(**options)


def test_the_report_has_one_verdict_on_the_config_after_cutting_widths_and_blocks():
    model, batches = gpt2(), torch.randint(20, (32, 8)).split(8)
    for name, parameter in model.transformer.h[1].named_parameters():
        parameter.data *= 0 if "c_proj" in name else 1
    wb = workbench.Workbench(model, batches[0])
    wb.calibrate(batches, augment=False)
    report = wb.shrink("transformer.h", keep_flops=0.5, points=0)
    assert report.blocks
    assert report.sizes
    assert sum("from_pretrained" in note for note in report.notes) == 1
