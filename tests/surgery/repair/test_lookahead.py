"""The second pass of a repair, which looks ahead along a residual stream."""

import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.calibrated_models import Block, assert_state, calibrated, correlated, error, residual, state
from workbench.analysis.calibration.sweep import Visit
from workbench.analysis.calibration.use_tracing import trace_weight_uses
from workbench.analysis.measure.calibration_data import require_calibration
from workbench.model.running.snapshot import Snapshot
from workbench.surgery.repair import lookahead, refitting


class Shuffle(nn.Module):
    def forward(self, x):
        return x.unflatten(0, (-1, 2)).transpose(0, 1)


def uses_of(model):
    calibration = require_calibration(calibrated(model, [correlated(64, 16)])._editor.context, "")
    weights = {name: weight for name, weight in model.named_parameters() if name.endswith("down.weight")}
    return trace_weight_uses(Snapshot(model), weights, calibration).uses


@pytest.mark.parametrize(
    ("between", "last"),
    [
        (nn.Dropout(), "0"),
        (nn.Unflatten(0, (-1, 2)), "0"),
        (Shuffle(), "3"),
        (nn.LayerNorm(16), "3"),
        (nn.ReLU(inplace=True), "3"),
        (nn.Sequential(nn.Unflatten(0, (-1, 2)), nn.ReLU(inplace=True)), "3"),
    ],
    ids=["dropout", "reshape", "another order", "norm", "in place", "in place on a view"],
)
def test_a_stream_ends_where_anything_but_a_sum_changes_it(between, last):
    model = nn.Sequential(Block(16, 8), Block(16, 8), between, Block(16, 8))
    assert [use.stream for use in uses_of(model)] == [f"{first}.down.weight" for first in ("0", "0", last)]


def test_a_layer_aims_at_the_weighted_mean_of_the_later_errors_of_its_own_stream():
    uses = uses_of(nn.Sequential(Block(16, 8), Block(16, 8), Block(16, 8), nn.Tanh(), Block(16, 8)))
    run, errors = SimpleNamespace(batch=SimpleNamespace(number=0)), torch.randn(4, 5, 16)
    ahead = lookahead.Lookahead(uses)
    for use, own in zip(uses, errors, strict=True):
        ahead.record(use, Visit(run, 0, None), own)
    ahead.look_ahead()
    found = torch.stack([ahead.adjusted(use, Visit(run, 0, None, torch.zeros(5, 16))).target for use in uses])
    first = (errors[1] + lookahead._DECAY * errors[2]) / (1 + lookahead._DECAY)
    expected = lookahead._STEP_SIZE * torch.stack([first, errors[2], 0 * first, 0 * first])
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.02)


def slimmed(model, batches, **options):
    wb = calibrated(model, batches, **options)
    return wb, wb.slim(amount=0.75, only="MLP units")


def test_looking_ahead_lowers_the_error_on_new_data_and_is_undone(monkeypatch):
    (model, _), batches, held = residual(depth=6), list(correlated(4096, 16).split(1024)), [correlated(2000, 16)]
    wb, report = slimmed(model, batches)
    monkeypatch.setattr(refitting, "residual_uses", lambda *_: [])
    plain, plain_report = slimmed(model, batches)
    assert error(wb.model, model, held) < 0.95 * error(plain.model, model, held)
    assert "looking ahead" in report.summary
    assert "looking ahead" not in plain_report.summary
    wb.undo()
    assert_state(wb.model, state(model))


def test_the_report_names_the_budget_that_would_allow_the_second_pass():
    model, batches = residual()

    def complaints(budget):
        return [note for note in slimmed(model, batches, activation_budget=budget)[1].notes if "one pass" in note]

    needed = int(re.search(r"activation_budget=(\d+)", complaints(1)[0])[1])
    assert complaints(needed - 2)
    assert not complaints(needed)
