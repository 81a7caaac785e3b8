"""What the list of layers sends: its bars, its order and its flow."""

import copy
import json

import pytest
import torch
from torch import nn

from tests.models import convnet, images, mlp, rows, train
from workbench import Workbench, widgets
from workbench.analysis.measure import weight_change


def shown(wb, **traits):
    tree = widgets.LayerTree(wb, **traits)
    tree.on_shown()
    return tree


def listed(tree):
    data = json.loads(tree._rows, parse_constant=pytest.fail)
    return data["flow"] or data | {"names": tree.live.outline.names}


def bars(tree, field="shares"):
    data = listed(tree)
    column = data["columns"][2]
    texts = [column["texts"]["values"][index] for index in column["texts"]["indices"]]
    return dict(zip(data["names"], texts if field == "texts" else column[field], strict=True))


def order(tree):
    return [listed(tree)["names"][row] for row in json.loads(tree._order)["rows"]]


def test_a_sort_ranks_layers_and_the_tensors_that_have_none():
    model = nn.Sequential(nn.Embedding(100, 8), nn.TransformerEncoderLayer(8, 2, 16))
    wb = Workbench(model, torch.zeros(3, 2, dtype=torch.long))
    tree = shown(wb, sort="Params")
    assert order(tree)[:4] == ["0", "1.self_attn.in_proj_weight", "1.linear1", "1.linear2"]
    assert sum(map(bars(tree).get, order(tree))) == sum(each.numel() for each in model.parameters())
    tree.show = "macs"
    assert order(tree)[0] == "1.self_attn"
    wb.prune("1.linear2", amount=0.9)
    tree.sort, tree.ascending = "Zero", True
    assert order(tree).index("1.linear2") > order(tree).index("1.linear1")


def test_gradients_follow_a_backward_pass_and_nan_comes_first():
    wb = Workbench(mlp())
    tree = shown(wb, show="gradient", sort="Gradient")
    assert listed(tree)["note"]["code"] == "loss.backward()"
    wb.model(rows()).sum().backward()
    wb.model[2].bias.grad[0] = torch.nan
    tree.live.cell_ended()
    wanted = torch.cat([each.grad.flatten() for each in wb.model[4].parameters()]).norm()
    assert bars(tree)["4"] == pytest.approx(float(wanted))
    assert bars(tree, "texts")["2"] == "NaN"
    assert order(tree)[0] == "2"


@pytest.mark.parametrize("p", [1, 2, torch.inf])
def test_a_watched_run_gives_the_gradients_in_its_own_norm(p):
    wb = Workbench(mlp())
    optimizer = torch.optim.SGD(wb.model.parameters(), 0.1)
    wb.watch(optimizer, p=p, every=1)
    wb.model(rows()).sum().backward()
    wanted = torch.cat([each.grad.flatten() for each in wb.model.parameters()]).norm(p)
    optimizer.step()
    optimizer.zero_grad()
    assert bars(shown(wb, show="gradient"))[""] == pytest.approx(float(wanted), 1e-5)


def test_a_time_is_old_until_the_edit_is_undone():
    wb = Workbench(convnet(), images())
    table = wb.profile(runs=1)
    tree = shown(wb, show="time")
    assert bars(tree)["blocks.1"] == table.loc["blocks.1", "seconds"]
    wb.remove("blocks.2")
    assert listed(tree)["columns"][2]["is_old"]
    wb.undo()
    assert not listed(tree)["columns"][2]["is_old"]


@pytest.mark.parametrize("how", ["training", "pruning", "one row", "a shift"])
def test_the_change_is_close_to_the_exact_one(how):
    torch.manual_seed(0)
    wb = Workbench(nn.Sequential(nn.Linear(8, 300), nn.Linear(300, 2048), nn.Linear(2048, 4).requires_grad_(False)))
    before, weight = copy.deepcopy(wb.model), wb.model[1].weight
    if how == "training":
        train(wb.model, rows(), torch.optim.Adam(wb.model.parameters()))
    elif how == "pruning":
        wb.prune("1", amount=0.3)
    else:
        weight.data[slice(7, 8) if how == "one row" else slice(None)] += 0.01
    found = bars(shown(wb, show="change"))
    assert found["1.weight"] == pytest.approx(
        ((weight - before[1].weight).norm() / before[1].weight.norm()).item(), 0.07
    )
    assert found["2"] == 0


def test_the_change_names_new_layers_and_a_late_start(monkeypatch):
    wb = Workbench(mlp(), rows())
    wb.replace_head(2)
    assert bars(shown(wb, show="change"), "texts")["4"] == "new"
    monkeypatch.setattr(weight_change, "_QUICK_VALUES", 10)
    assert "first shown" in listed(shown(Workbench(mlp()), show="change"))["note"]["text"]


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.norm = nn.LayerNorm(8)

    def forward(self, x, mask):
        return super().forward(self.norm(x)) * mask


class Net(nn.ModuleList):
    def forward(self, x):
        mask = x > 0
        if self.in_series:
            for block in self:
                x = block(x, mask)
            return x
        return torch.cat([block(x, mask) for block in self])


@pytest.mark.parametrize("in_series", [True, False])
def test_a_mask_for_every_block_gets_a_word_and_branches_get_lanes(in_series):
    model = Net(Masked() for _ in range(4))
    model.in_series = in_series
    flow = listed(shown(Workbench(model, rows()), mode="flow"))
    lanes = sum(sources.count(flow["names"].index("gt()")) for sources in flow["sources"])
    assert lanes == (1 if in_series else 4)
    assert flow["side_inputs"][flow["names"].index("3")] == ["mask"] * in_series
    assert [flow["names"][row] for row in flow["opened"]] == ["", "0"]
