import matplotlib.figure
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from tests.models import convnet, images, mlp, snapshot
from workbench import Workbench, WorkbenchError


def test_layers_agree_with_pytorch():
    model = convnet().eval()
    table = Workbench(model, images()).layers()
    assert list(table.index) == [name for name, _ in model.named_modules()]
    for name, module in model.named_modules():
        assert table.loc[name, "parameters"] == sum(parameter.numel() for parameter in module.parameters())
    with FlopCounterMode(display=False) as counter:
        model(images())
    assert table.loc["", "macs"] == counter.get_total_flops() // 2
    assert table.loc["stem.0", "macs"] == 4 * 8 * 6 * 6 * 27
    assert table.loc["stem.0", "output_shape"] == (4, 8, 6, 6)


def test_a_module_under_three_parents_is_counted_once_and_shown_as_shared():
    shared = nn.Linear(4, 4)
    table = Workbench(nn.ModuleDict({name: nn.Sequential(shared) for name in "abc"})).layers()
    assert table.loc["", "parameters"] == table["own_parameters"].sum() == 20
    assert table.loc["b.0", "shared_with"] == ["a.0", "c.0"]


def test_looking_changes_nothing():
    model = convnet().train()
    model.fc.weight.grad = torch.ones_like(model.fc.weight)
    before, random_state = snapshot(model), torch.get_rng_state()
    wb = Workbench(model, images())
    wb.layers(), wb.sparsity(), wb.group_table(), wb.plot_weights(), wb.check(), repr(wb)
    assert snapshot(model) == before
    assert torch.equal(torch.get_rng_state(), random_state)
    assert model.fc.weight.grad.eq(1).all()


def test_tables_follow_changes_made_by_hand():
    wb = Workbench(mlp())
    wb.prune("0", amount=0.5)
    wb.model[2].weight.data[:4] = 0
    assert wb.sparsity()[["zeros", "masked"]].values.tolist() == [[64, 64], [64, 0], [0, 0]]


def test_plots_draw_the_data_on_the_given_axes():
    wb = Workbench(mlp())
    wb.prune("2", amount=0.25)
    wb.set_rates(0.1, layer_decay=0.5)
    figure = matplotlib.figure.Figure()
    bars, weights, rates = figure.subplots(3)
    assert wb.plot_sparsity(ax=bars) is wb.plot_weights("2", ax=weights) is wb.plot_rates(ax=rates) is figure
    assert [bar.get_width() for bar in bars.patches] == [0, 0.25, 0]
    assert weights.patches[0].get_data().values.sum() == pytest.approx(192, abs=2)
    assert list(rates.lines[0].get_ydata()) == [0.025, 0.05, 0.1]


def test_names_stay_text_in_every_static_form():
    name = "<img src=x>$a^$"
    wb = Workbench(nn.ModuleDict({name: nn.Linear(2, 2)}))
    forms = [wb.freeze(name), wb.select(name), wb.recipe, wb.layers()]
    for page in [*(each._repr_html_() for each in forms), wb._repr_mimebundle_()["text/html"]]:
        assert "&lt;img src=x&gt;" in page
        assert "<img" not in page
    assert wb.plot_sparsity()._repr_png_().startswith(b"\x89PNG")


def test_the_text_form_lists_the_top_rows_and_spells_out_control_characters():
    layers = {"a\x1b": nn.Linear(2, 2), **{f"b{n}": nn.ReLU() for n in range(41)}}
    lines = repr(Workbench(nn.ModuleDict(layers))).splitlines()
    assert lines[1:3] == ["a\\x1b  Linear  6", "b0     ReLU"]
    assert lines[41:] == ["… and 2 more rows"]


def test_new_inputs_are_taken_only_if_the_model_accepts_them():
    wb = Workbench(mlp())
    wb.set_inputs({"rows": torch.ones(3, 8)}, forward=lambda model, inputs: model(inputs["rows"]))
    with pytest.raises(WorkbenchError, match="rejects"):
        wb.set_inputs({"rows": torch.ones(3, 7)})
    assert wb.layers().loc["4", "output_shape"] == (3, 4)
