"""What `slim` and `channel_groups` are asked, and what they answer."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models import resnet18

from tests.analysis.channels import oracle
from tests.analysis.channels.networks import Net, conv, images, norm
from workbench import Workbench, WorkbenchError
from workbench.surgery import get_masks


@pytest.fixture
def wb():
    model = nn.Sequential(conv(3, 20), norm(20), nn.ReLU(), conv(20, 40), nn.ReLU(), conv(40, 4))
    return Workbench(model.eval(), images())


def multiply_adds(model, inputs):
    with FlopCounterMode(display=False) as counter:
        model(*inputs)
    return counter.get_total_flops() // 2


def test_half_of_resnet18_is_a_resnet_of_half_the_width():
    model, inputs = resnet18().eval(), images(side=32)
    before = multiply_adds(model, inputs)
    report = Workbench(model, inputs).slim(amount=0.5)
    assert oracle.size(model) == 3_055_880
    assert report.multiply_adds == (before, multiply_adds(model, inputs))
    assert (model.layer4[1].bn2.num_features, model.fc.in_features, model.fc.out_features) == (256, 256, 1000)


def test_groups_say_what_they_touch_and_cost(wb):
    groups = wb.channel_groups()
    assert list(groups) == ["0", "3", "5"]
    first = groups["0"]
    assert (first.kind, first.size, first.layers, first.locked) == ("channels", 20, ("0", "1", "3"), None)
    assert first.parameters == 20 * (3 * 9 + 1 + 2 + 40 * 9)
    assert first.multiply_adds == 2 * 64 * 20 * 9 * (3 + 40)
    assert groups["5"].locked == "it is part of the model's output"
    assert groups.to_frame().loc["3", "size"] == 40
    with pytest.raises(WorkbenchError, match="No channel group is named"):
        groups["4"]


def test_names_are_shown_as_text():
    model = nn.Sequential()
    model.add_module("<img src=x>", conv(3, 8))
    model.add_module("b", conv(8, 2))
    wb = Workbench(model, images())
    for shown in (wb.channel_groups(), wb.slim(amount=0.5)):
        assert "&lt;img" in shown._repr_html_()
        assert "<img" not in shown._repr_html_()


def test_the_units_of_least_magnitude_go_and_the_rest_are_unchanged(wb):
    old = copy.deepcopy(wb.model)
    squares = old[3].weight.square().sum((1, 2, 3)) + old[3].bias.square() + old[5].weight.square().sum((0, 2, 3))
    stays = squares.argsort()[10:].sort().values
    wb.slim("3", 0.25)
    assert torch.equal(wb.model[3].weight, old[3].weight[stays])
    assert torch.equal(wb.model[5].weight, old[5].weight[:, stays])


def test_given_scores_and_amounts_for_each_group(wb):
    report = wb.slim(amount={"0": 0.1, "3": 0.05}, scores={"0": -torch.arange(20), "3": np.arange(40)})
    assert report.removed == {"0": [18, 19], "3": [0, 1]}


def test_a_global_ranking_takes_more_where_the_weak_units_are(wb):
    scores = {"0": [1.0] * 20, "3": [0.01] * 15 + [1.0] * 25}
    assert wb.slim(amount=0.25, scope="global", scores=scores).removed == {"3": list(range(15))}


def test_multiple_of_rounds_the_widths_that_stay(wb):
    assert wb.slim(amount=0.3, multiple_of=8).sizes == {"0": (20, 16), "3": (40, 32)}


def test_a_dry_run_reports_the_same_and_changes_nothing(wb):
    before, random_state = oracle.state(wb.model), torch.get_rng_state()
    planned = wb.slim(amount=0.5, dry_run=True)
    assert oracle.state(wb.model) == before
    assert torch.equal(torch.get_rng_state(), random_state)
    assert planned.kept == wb.slim(amount=0.5).kept


def test_masks_and_modes_survive_and_undo_is_exact(wb):
    wb.model.train()
    wb.prune("3", amount=0.5)
    before, mask = oracle.state(wb.model), get_masks(wb.model)["3.weight"]
    kept = wb.slim(amount=0.5).kept["3.weight"]
    after = oracle.state(wb.model)
    assert torch.equal(get_masks(wb.model)["3.weight"], mask[kept[0]][:, kept[1]])
    assert all(module.training for module in wb.model.modules())
    wb.undo()
    assert oracle.state(wb.model) == before
    wb.redo()
    assert oracle.state(wb.model) == after


def test_generated_code_repeats_the_cut(wb):
    model = copy.deepcopy(wb.model)
    wb.slim(wb.channel_groups()["3"], 0.25)
    wb.slim("0", indices=[1, 2])
    exec(wb.code(), {"model": model})
    assert oracle.state(model) == oracle.state(wb.model)


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"amount": 0.5, "scores": "l1"}, "a number for each unit"),
        ({"amount": 1}, "would remove every channel"),
        ({"target": "0", "indices": range(20)}, "would remove all 20 channels"),
        ({"target": "5", "amount": 0.5}, "locked: it is part of the model's output"),
        ({"amount": {"0": 0.5, "5": 0.5}}, "'5' is locked"),
        ({"target": "2", "amount": 0.5}, "makes no channels"),
        ({"target": "0", "indices": [20]}, "no index 20"),
        ({"target": "0", "indices": [0.5]}, "whole numbers"),
        ({"indices": [0]}, "must say which"),
        ({"target": "0", "amount": 0.5, "scores": [1, 2]}, "must be 20 numbers"),
        ({"target": "0", "amount": 0.5, "scores": [float("nan")] * 20}, "none NaN"),
        ({}, "Say what to remove"),
        ({"amount": -0.1}, "amount"),
        ({"amount": 0.5, "multiple_of": 0}, "multiple_of"),
        ({"amount": 0.5, "only": "heads"}, "no 'heads'"),
        ({"amount": {"7": 0.5}}, "No channel group is named '7'"),
    ],
)
def test_a_bad_request_is_explained_and_changes_nothing(wb, request_, message):
    before = oracle.state(wb.model)
    with pytest.raises(WorkbenchError, match=message):
        wb.slim(**request_)
    assert oracle.state(wb.model) == before


def test_almost_everything_leaves_one_unit(wb):
    assert wb.slim(amount=0.999).sizes == {"0": (20, 1), "3": (40, 1)}


def test_unbalanced_indices_for_a_grouped_conv_are_refused():
    wb = Workbench(nn.Sequential(conv(4, 8, groups=2), conv(8, 2)), images(4))
    with pytest.raises(WorkbenchError, match="lose the same number"):
        wb.slim("0", indices=[0, 1])


def test_missing_inputs_and_nan_weights_are_named(wb):
    with pytest.raises(WorkbenchError, match="needs example inputs"):
        Workbench(wb.model).slim(amount=0.5)
    wb.model[3].weight.data[0] = torch.nan
    with pytest.raises(WorkbenchError, match=r"'3.weight' holds NaN"):
        wb.slim(amount=0.5)


@pytest.mark.parametrize("calls", [1, 2, 3, 4])
def test_an_interrupt_in_any_run_leaves_the_model_as_it_was(calls):
    left = [1000]

    def run(net, x):
        left[0] -= 1
        if not left[0]:
            raise KeyboardInterrupt
        return net.b(net.a(x))

    wb = Workbench(Net(run, a=nn.Sequential(conv(3, 8), norm(8)), b=conv(8, 2)), images())
    before, left[0] = oracle.state(wb.model), calls
    with pytest.raises(KeyboardInterrupt):
        wb.slim(amount=0.5)
    assert oracle.state(wb.model) == before


def test_the_result_is_an_ordinary_model(wb, tmp_path):
    wb.slim(amount=0.5)
    torch.save(wb.model, tmp_path / "model.pt")
    inputs = images()
    for twin in (torch.load(tmp_path / "model.pt", weights_only=False), torch.export.export(wb.model, inputs).module()):
        assert torch.equal(twin(*inputs), wb.model(*inputs))


def test_a_wrapper_is_never_called_since_it_may_wait_for_other_ranks(wb):
    wrapped = nn.DataParallel(wb.model)
    wrapped.register_forward_pre_hook(lambda *_: pytest.fail("the wrapper ran"))
    report = Workbench(wrapped, wb._editor.context.example.inputs).slim("0", 0.25)
    assert report.sizes == {"0": (20, 15)}
