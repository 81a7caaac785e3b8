"""Factorizing and folding."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from tests.surgery.models import build, run, state
from tests.zoo import _build, _timm
from workbench import Workbench, WorkbenchError, surgery


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(12, 9), (2, 12)),
        (nn.Conv2d(4, 10, (3, 2), stride=2, padding=2, dilation=2, padding_mode="reflect"), (2, 4, 9, 9)),
        (nn.Conv1d(8, 12, 3, groups=2, bias=False, padding="same"), (2, 8, 7)),
    ],
)
def test_the_factors_compute_numpys_truncated_svd(layer, shape):
    expected, inputs = copy.deepcopy(layer).double(), torch.randn(shape).double()
    model = nn.Sequential(copy.deepcopy(expected))
    for group in expected.weight.detach().chunk(getattr(layer, "groups", 1)):
        left, values, right = np.linalg.svd(group.flatten(1).numpy())
        group.copy_(torch.tensor(left[:, :3] * values[:3] @ right[:3]).view_as(group))
    report = surgery.factorize(model, "0", rank=3)
    torch.testing.assert_close(model(inputs), expected(inputs))
    error = (expected.weight - layer.weight).norm() / layer.weight.norm()
    assert report.result["errors"]["0"] == pytest.approx(error.item(), abs=1e-5)


def test_energy_picks_the_lowest_rank_that_keeps_it_and_the_plot_shows_it():
    model = nn.Sequential(nn.Linear(8, 8))
    model[0].weight.data = torch.diag(torch.tensor([4.0, 2, 2, 1, 0, 0, 0, 0]))  # squares: 16, 4, 4 and 1 of 25
    wb = Workbench(model)
    assert list(wb.plot_spectrum("0").axes[0].lines[0].get_ydata()[:4]) == pytest.approx([0.64, 0.8, 0.96, 1])
    ranks = [wb.factorize("0", energy=share, dry_run=True).result["ranks"]["0"] for share in (0.5, 0.7, 0.95, 1)]
    assert ranks == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("name", "path"), [("gpt2", "transformer.h.0.attn.c_attn"), ("encoder", "0.layers.0.self_attn.out_proj")]
)
def test_full_rank_changes_nothing_also_where_the_weight_is_transposed_or_only_read(name, path):
    model, inputs = build(name)
    expected = run(model, inputs)
    assert "has not got smaller" in repr(Workbench(model, inputs).factorize(path, rank=16))
    torch.testing.assert_close(run(model, inputs), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [("fc", {}, "either rank"), ("fc", {"rank": 6}, "rank 5 at most"), ("pool", {"rank": 1}, "no plain linear")],
)
def test_a_wrong_factorizing_is_named(target, options, message):
    with pytest.raises(WorkbenchError, match=message):
        Workbench(*build("net")).factorize(target, **options)


def test_folded_weights_equal_those_of_pytorchs_own_fusion():
    model, inputs = build("net")
    block, expected = model.layer1[0], run(model, inputs)
    fused = nn.utils.fuse_conv_bn_eval(block.conv1, block.bn1)
    assert len(Workbench(model, inputs).fold_norms().changed) == 9
    torch.testing.assert_close(block.conv1.state_dict(), fused.state_dict())
    torch.testing.assert_close(run(model.train(), inputs), expected)


@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.Linear(4, 6), (3, 4)), (nn.ConvTranspose1d(4, 6, 3, groups=2), (3, 4, 5))]
)
def test_linear_and_transposed_layers_fold(layer, shape):
    model, inputs = _build(lambda: (nn.Sequential(layer, nn.BatchNorm1d(6)), (torch.randn(shape),)))
    expected = run(model, inputs)
    assert surgery.fold_norms(model, inputs=inputs).changed == ["1"]
    torch.testing.assert_close(run(model, inputs), expected)


def test_an_activation_that_timm_keeps_inside_its_norm_stays():
    model, inputs = _build(_timm, "test_efficientnet", size=32)
    expected = run(model, inputs)
    Workbench(model, inputs).fold_norms()
    assert not any(isinstance(each, nn.BatchNorm2d) for each in model.modules())
    torch.testing.assert_close(run(model, inputs), expected, atol=1e-4, rtol=1e-4)


class Unfoldable(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.after_a = nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2)
        self.b, self.relu, self.after_b = nn.Conv1d(2, 2, 1), nn.ReLU(inplace=True), nn.BatchNorm1d(2)

    def forward(self, x):
        x = self.a(x)
        return self.after_b(self.relu(self.b(self.after_a(x) + x)))


@pytest.mark.parametrize("inputs", [None, torch.ones(1, 2, 3)])
def test_a_norm_is_left_if_its_input_is_used_elsewhere_or_changed_on_the_way(inputs):
    model = Unfoldable()
    before, report = state(model), Workbench(model, inputs).fold_norms()
    assert "none can be folded" in report.summary
    assert all(name in repr(report) for name in ("after_a", "after_b"))
    assert state(model) == before
