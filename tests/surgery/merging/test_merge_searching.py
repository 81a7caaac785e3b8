import pytest
import torch
from torch import nn

from tests.models import mlp, rows, snapshot
from workbench import Workbench, WorkbenchError


def at(value):
    return {"weight": torch.full((2, 2), float(value)).triu()}


def distance(model):
    """The best weights are those of `at(1)`."""
    return float((model.weight.detach() - at(1)["weight"]).abs().max())


def test_the_curve_has_the_metric_of_each_point_and_leaves_no_trace():
    wb = Workbench(nn.Linear(2, 2, bias=False))
    wb.set_metric(distance)
    before = snapshot(wb.model)
    assert wb.merge_curve(at(0), at(4), points=5)["distance"].to_dict() == {0: 1, 0.25: 0, 0.5: 1, 0.75: 2, 1: 3}
    assert snapshot(wb.model) == before
    assert not len(wb.recipe)


def test_without_a_metric_the_curve_has_the_loss_or_the_drift_from_each_end():
    wb = Workbench(mlp())
    with pytest.raises(WorkbenchError, match="set_metric"):
        wb.merge_curve(wb.model, mlp(1))
    wb.calibrate([rows()])
    curve = wb.merge_curve(wb.model, mlp(1), points=3, method="slerp")
    assert 0 == curve["drift from a"][0] < curve["drift from a"][0.5] < curve["drift from a"][1]
    assert 0 == curve["drift from b"][1] < curve["drift from b"][0.5]
    wb.calibrate([rows()], loss=lambda model, batch: model(batch).square().mean())
    losses = wb.merge_curve(wb.model, mlp(1), points=3)["loss"]
    wb.merge([wb.model, mlp(1)])
    assert losses[0.5] == pytest.approx(wb.model(rows()).square().mean().item())


@pytest.mark.parametrize("sign", [1, -1])
def test_a_greedy_soup_keeps_only_what_helps(sign):
    wb = Workbench(nn.Linear(2, 2, bias=False))
    sources, before = [at(9), at(0.25), at(1.5), at(1.6)], snapshot(wb.model)
    with pytest.raises(WorkbenchError, match="needs a score"):
        wb.soup(sources)
    wb.set_metric(lambda model: sign * distance(model))
    assert wb.soup(sources, dry_run=True).kept == [1, 2]
    assert snapshot(wb.model) == before
    report = wb.soup(sources)
    assert report.table()["kept"].to_dict() == {2: True, 3: False, 1: True, 0: False}
    assert list(report.table().index) == [2, 3, 1, 0]
    assert report.score == sign * distance(wb.model) == sign * 0.125
    assert [step.edit for step in wb.recipe] == ["merge"]
