import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn

from tests import mixtures
from tests.table.rows import ROWS
from workbench import Workbench, WorkbenchError
from workbench.model.state.grids import GRIDS
from workbench.surgery.quantizing import budget


def bits_of(model):
    return {name: GRIDS.on(module)["weight"].scheme.bits for name, module in model.named_modules() if GRIDS.on(module)}


class Branches(nn.Module):
    """Equal layers, of which one has a large input and one a large say in the output."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.quiet, self.fed, self.heard, self.faint = (nn.Linear(32, 32, bias=False) for _ in range(4))

    def forward(self, x):
        return self.quiet(x) + self.fed(8 * x) + 8 * self.heard(x) + self.faint(x) / 8


def calibrated(model):
    wb = Workbench(model)
    wb.calibrate(torch.randn(4, 16, 32, generator=torch.Generator().manual_seed(1)).unbind())
    return wb


@pytest.mark.parametrize("seed", range(5))
def test_the_choice_is_the_best_of_all_that_meet_the_budget(seed):
    generator, widths = np.random.default_rng(seed), np.array([2, 3, 4, 8])
    costs = np.outer(generator.integers(1, 50, 5), widths)
    losses = generator.lognormal(0, 2, (5, 1)) * generator.uniform(0.5, 1, (5, 4)) / 4.0**widths
    most = int(generator.integers(costs[:, 0].sum(), costs[:, -1].sum()))
    rows = np.arange(5)
    best = min(losses[rows, p].sum() for p in itertools.product(range(4), repeat=5) if costs[rows, p].sum() <= most)
    picks = budget.least_damage(costs, losses, most)
    assert costs[rows, picks].sum() <= most
    assert losses[rows, picks].sum() == pytest.approx(best)


def test_a_thinned_search_still_meets_the_budget_and_nearly_spends_it(monkeypatch):
    generator, widths, rows = np.random.default_rng(0), np.arange(2, 9), np.arange(40)
    costs = np.outer(generator.integers(1000, 9000, 40), widths)
    losses, most = generator.lognormal(0, 1, (40, 1)) / 4.0**widths, int(costs[:, 2].sum())
    monkeypatch.setattr(budget, "_MOST_STATES", 256)
    picks = budget.least_damage(costs, losses, most)
    assert 0.98 * most < costs[rows, picks].sum() <= most
    assert losses[rows, picks].sum() < losses[:, 2].sum()


def test_bits_go_where_an_error_would_show_and_beat_the_uniform_choice():
    original, x = Branches(), torch.randn(64, 32)
    spread, uniform = calibrated(Branches()), calibrated(Branches())
    spread.quantize(average_bits=5, method="round")
    uniform.quantize(bits=5, method="round")
    bits = bits_of(spread.model)
    assert sum(bits.values()) == 20
    assert min(bits["fed"], bits["heard"]) > bits["quiet"] > bits["faint"]
    errors = [(wb.model(x) - original(x)).norm() for wb in (spread, uniform)]
    assert errors[0] < 0.5 * errors[1]


@pytest.mark.parametrize("average", [2, 3.3, 4.5, 8])
def test_the_budget_is_never_passed_and_no_layer_could_have_another_bit(average):
    wb = Workbench(ROWS["Llama"].model(), ROWS["Llama"].inputs())
    wb.quantize(average_bits=average)
    sizes = {name: wb.model.get_submodule(name).weight.numel() for name in bits_of(wb.model)}
    spare = average * sum(sizes.values()) - sum(sizes[name] * bits for name, bits in bits_of(wb.model).items())
    assert len(sizes) == 14
    assert spare >= 0
    assert all(bits == 8 or sizes[name] > spare for name, bits in bits_of(wb.model).items())


def test_a_recipe_repeats_the_bits_without_the_data():
    wb = calibrated(Branches())
    wb.quantize(average_bits=4.5, method="round")
    other = Workbench(Branches())
    other.apply(wb.recipe)
    assert bits_of(other.model) == bits_of(wb.model)
    assert len(set(bits_of(wb.model).values())) > 1
    assert all(torch.equal(a, b) for a, b in zip(other.model.parameters(), wb.model.parameters(), strict=True))


def test_the_generated_code_gives_the_same_bits():
    wb, names = calibrated(Branches()), {"model": Branches()}
    wb.quantize(average_bits=4.5, method="round")
    exec(wb.code(), names)
    assert bits_of(names["model"]) == bits_of(wb.model)


def test_without_any_data_it_says_what_it_went_by():
    wb = Workbench(Branches())
    with torch.no_grad():
        wb.model.quiet.weight[:, 0] = 3  # an outlier in each row stretches its grid
    report = wb.quantize(average_bits=4.25)
    bits = bits_of(wb.model)
    assert max(bits, key=bits.get) == "quiet"
    assert "own rounding error" in str(report)


def test_a_model_that_is_still_in_its_checkpoint_gets_the_same_bits(tmp_path):
    loaded = Workbench(Branches())
    torch.save(loaded.model.state_dict(), tmp_path / "model.pt")
    planned = Workbench(Branches().to("meta"), weights=tmp_path / "model.pt")
    for wb in (loaded, planned):
        wb.quantize(average_bits=4.5)
    assert planned.layers()["bits"].tolist() == loaded.layers()["bits"].tolist()


def test_a_layer_that_never_runs_is_not_taken_for_harmless():
    model = Branches()
    model.spare = nn.Linear(32, 32)
    report = calibrated(model).quantize(average_bits=5.5, method="round")
    assert bits_of(model)["spare"] == 5
    assert "'spare.weight' could not be measured" in str(report)


def test_with_the_widths_of_vllm_what_it_fuses_has_one_width():
    wb = Workbench(ROWS["Llama"].model(), ROWS["Llama"].inputs())
    wb.quantize(bits=[4, 8], average_bits=5.2)
    bits = bits_of(wb.model)
    assert set(bits.values()) == {4, 8}
    for block in ("model.layers.0", "model.layers.1"):
        assert len({bits[f"{block}.self_attn.{each}_proj"] for each in "qkv"}) == 1
        assert bits[f"{block}.mlp.gate_proj"] == bits[f"{block}.mlp.up_proj"]


def test_fused_experts_get_one_width_since_transformers_reads_them_so():
    wb = Workbench(mixtures.language_model("mixtral"), mixtures.tokens())
    bits = wb.quantize(average_bits=4.5).result["budget"]["bits"]
    assert len(widths := [count for name, count in bits.items() if "experts" in name]) == 4
    assert len(set(widths)) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"average_bits": 1.5}, "average_bits must be a number from 2 to 8"),
        ({"average_bits": 5, "bits": 4}, "from 2 to 4"),
        ({"average_bits": 3, "bits": [4, 8]}, "from 4 to 8"),
        ({"average_bits": 4, "bits": {"fed": 4}}, "not both"),
        ({"bits": [4, 8]}, "bits must be"),
    ],
)
def test_a_budget_that_cannot_be_met_changes_nothing(options, message):
    wb = Workbench(Branches())
    before = copy.deepcopy(wb.model.state_dict())
    with pytest.raises(WorkbenchError, match=message):
        wb.quantize(**options)
    assert all(torch.equal(before[name], each) for name, each in wb.model.state_dict().items())
