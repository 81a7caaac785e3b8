import pytest

import workbench
from tests.calibrated_models import assert_state, calibrated, cnn, error, residual, state
from tests.widgets.fake_browser import Shown
from workbench import widgets


def test_the_header_shows_the_drift_and_then_the_metric_with_its_change():
    model, batches = residual()
    wb = calibrated(model, batches[:1])
    header = Shown(widgets.Header(wb))
    wb.prune(amount=0.5)
    assert f"drift {error(wb.model, model, batches[:1]):.1%}" in header.text.replace("\xa0", " ")
    wb.set_metric(lambda model: (model.head.weight != 0).sum() / 80, name="<b>density")
    assert "<b>density 0.5 (−0.5)" in header.text.replace("\xa0", " ")
    wb.set_metric(lambda model: 1 / int((model.head.weight != 0).sum()))
    wb.prune(amount=1)
    assert "metric fails" in header.text.replace("\xa0", " ")
    assert "ZeroDivisionError" in Shown(widgets.MetricPanel(wb)).text


def test_calibrated_methods_wait_for_data_and_show_progress():
    model, batches = residual()
    wb = workbench.Workbench(model)
    shown, sent = Shown(widgets.PrunePanel(wb, method="wanda")), []
    assert shown.blocks("button")[0]["disabled"]
    assert "wb.calibrate" in shown.blocks("code")[0]["text"]
    wb.calibrate(batches)
    shown.panel.send = sent.append
    shown.click("Apply")
    assert wb.recipe.steps[0].request["method"] == "wanda"
    assert sent[0]["text"] == "Pruning: 1 of 9."


def test_the_quality_panel_plots_the_history_and_removes_a_scored_block():
    model, batches = residual()
    wb = calibrated(model, batches)
    wb.prune(amount=0.3)
    wb.set_metric(lambda edited: error(edited, model, batches))
    expected, weakest = [0, error(wb.model, model, batches)], wb.block_scores().index[0]
    shown = Shown(widgets.QualityPanel(wb))
    shown.click("Measure earlier steps")
    shown.click("Score blocks")
    shown.click("Remove")
    assert wb.recipe.steps[1].request["target"] == weakest
    assert shown.blocks("lines")[0]["series"][0]["y"] == [*expected, error(wb.model, model, batches)]
    assert "Remove" not in [button["label"] for button in shown.blocks("button")]


def test_clicks_on_the_heat_map_set_each_layers_amount():
    wb = calibrated(*cnn())
    shown = Shown(widgets.QualityPanel(wb, view="Sensitivity", by="layer", method="wanda"))
    shown.click("Scan")
    for row, column in [(0, 1), (0, 0), (1, 2), (2, 1), (2, 1)]:
        shown.act("pick_cell", row, column)
    assert shown.blocks("heat_map")[0]["chosen"] == [[0, 0], [1, 2]]
    shown.click("Apply")
    assert [float((wb.model[n].weight == 0).float().mean()) for n in (0, 3, 6)] == [0.25, 0.75, 0]
    assert shown.blocks("heat_map")[0]["action"] is None
    wb.undo()
    assert shown.blocks("heat_map")[0]["action"] == "pick_cell"


def test_a_scan_from_a_cell_appears_with_its_locks_and_slims_the_clicked_group():
    wb = calibrated(*cnn())
    shown = Shown(widgets.SensitivityPanel(wb))
    wb.sensitivity()
    assert shown.blocks("heat_map")[0]["shades"][2] == [None] * 3
    shown.act("pick_cell", 1, 1)
    shown.click("Apply")
    assert (wb.model[0].out_channels, wb.model[3].out_channels) == (16, 12)


def test_a_picked_point_of_the_curve_is_the_model_that_apply_gives():
    model, batches = residual()
    wb = calibrated(model, batches)
    shown = Shown(widgets.ShrinkPanel(wb))
    shown.click("Measure the curve")
    assert_state(wb.model, state(model))
    shown.act("pick_point", 0, 2)
    [line] = shown.blocks("lines")[0]["series"]
    assert line["chosen"] == 2
    shown.click("Apply")
    assert 100 * wb.drift() == pytest.approx(line["y"][2])
    wb.undo()
    assert shown.blocks("lines")[0]["series"] == [line]


def test_apply_cuts_only_what_the_heat_map_shows():
    wb = calibrated(*cnn())
    wb.selection = "0"
    shown = Shown(widgets.SensitivityPanel(wb))
    shown.click("Scan")
    shown.act("pick_cell", 0, 1)
    wb.selection = "3"
    shown.click("Scan")
    shown.act("pick_cell", 0, 1)
    shown.panel.by = "layer"
    assert not shown.blocks("heat_map")
    shown.panel.by = "group"
    shown.click("Apply")
    assert (wb.model[0].out_channels, wb.model[3].out_channels) == (16, 12)


def test_a_negligible_drift_is_pale():
    wb = calibrated(*cnn())
    wb.model[0].weight.data[:, :, 0] = 1e-6
    wb.sensitivity("0", [0.25], by="layer")
    assert Shown(widgets.SensitivityPanel(wb)).blocks("heat_map")[0]["shades"][0][0] < 0.1
