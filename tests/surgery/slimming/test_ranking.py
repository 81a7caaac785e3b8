"""Which units slim takes without calibration data."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import workbench
from workbench import surgery
from workbench.analysis.measure.stand_ins import is_placeholder
from workbench.model.running.example import Example


def picture(seed=0):
    coarse = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(seed))
    return F.interpolate(coarse, 16, mode="bilinear")


def convolutions():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 4, 3)).eval()
    model[0].bias.data[:2] = -50  # the largest parameters, on channels that never fire
    return model


def lowest(scores, count):
    return sorted(scores.argsort()[:count].tolist())


def by_weight_norm(model, count):
    first, _, last = model
    return lowest(
        first.weight.square().sum((1, 2, 3)) + first.bias.square() + last.weight.square().sum((0, 2, 3)), count
    )


def test_real_inputs_rank_by_activation_norm_times_outgoing_weight_norm():
    model, x = convolutions(), picture()
    expected = lowest(model[:2](x).square().sum((0, 2, 3)) * model[2].weight.square().sum((0, 2, 3)), 8)
    assert {0, 1} <= set(expected) - set(by_weight_norm(model, 8))
    report = surgery.slim(model, x, amount=0.5)
    assert report.removed == {"0": expected}
    assert "Ranked by activations on the example inputs." in report.notes
    assert "An edit was fitted to the example inputs" in report.drift_text


@pytest.mark.parametrize("make", [torch.randn, torch.rand, torch.zeros, torch.ones])
def test_placeholder_inputs_rank_by_weight_norm_unless_activations_are_asked_for(make):
    model, x = convolutions(), make(2, 3, 16, 16)
    insisted = surgery.slim(model, x, amount=0.125, scores="activations", dry_run=True)
    assert "Ranked by activations on the example inputs." in insisted.notes
    assert not model[:2](x)[:, insisted.removed["0"]].any()
    expected, report = by_weight_norm(model, 8), surgery.slim(model, x, amount=0.5)
    assert report.removed == {"0": expected}
    assert "Ranked by weight norm, since the example inputs look random" in repr(report)


def test_rows_of_features_are_told_from_random_draws():
    torch.manual_seed(0)
    assert is_placeholder(Example(torch.randn(64, 10)))
    assert not is_placeholder(Example(torch.randn(64, 10) * torch.arange(10) + 3))


def test_magnitude_can_be_chosen():
    model = convolutions()
    expected = by_weight_norm(model, 8)
    assert surgery.slim(model, picture(), amount=0.5, scores="magnitude").removed == {"0": expected}


def test_padding_does_not_count():
    class Masked(nn.Sequential):
        def forward(self, x, attention_mask):
            return super().forward(x)

    torch.manual_seed(0)
    model, x = Masked(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 3)), torch.randn(2, 20, 6).cumsum(1)
    mask = (torch.arange(20) < 12).expand(2, 20)
    x[~mask] = 100
    expected = lowest(model[0](x[mask]).relu().square().sum(0) * model[2].weight.square().sum(0), 16)
    assert surgery.slim(model, {"x": x, "attention_mask": mask}, amount=0.5).removed == {"0": expected}


@pytest.mark.parametrize("scope", ["group", "global"])
def test_a_recipe_cuts_the_same_units_whatever_the_example_inputs(scope):
    wb = workbench.Workbench(convolutions(), picture())
    wb.slim(amount=0.5, scope=scope)
    again = workbench.Workbench(convolutions(), torch.randn(1, 3, 16, 16))
    again.apply(workbench.Recipe.from_dict(wb.recipe.to_dict()))
    torch.testing.assert_close(again.model.state_dict(), wb.model.state_dict(), rtol=0, atol=0)
    assert "# Define these first: inputs" in wb.code()


def test_a_recipe_ranks_other_weights_afresh():
    wb = workbench.Workbench(convolutions(), picture())
    wb.slim(amount=0.25)
    other = convolutions()
    other[0].bias.data[:2], other[0].bias.data[-4:] = 1, -50
    expected = other[0].weight[:-4].clone()
    workbench.Workbench(other, picture()).apply(wb.recipe)
    assert torch.equal(other[0].weight, expected)


def test_a_step_from_before_rankings_were_recorded_goes_by_weight_norm():
    wb = workbench.Workbench(convolutions(), picture())
    wb.slim(amount=0.5, scores="magnitude")
    old = wb.recipe.to_dict()
    old["steps"][0]["request"]["scores"] = None
    del old["steps"][0]["result"]["ranking"]
    again = workbench.Workbench(convolutions(), picture())
    again.apply(workbench.Recipe.from_dict(old))
    torch.testing.assert_close(again.model.state_dict(), wb.model.state_dict(), rtol=0, atol=0)


def test_sensitivity_tries_the_units_that_slim_would_take():
    wb = workbench.Workbench(convolutions(), picture())
    scanned = wb.sensitivity(amounts=[0.5]).loc["0", 0.5]
    assert scanned == pytest.approx(wb.slim(amount=0.5).drift, rel=1e-4)


def test_a_causal_lm_is_ranked_on_its_own_text_when_the_token_ids_are_random():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, initializer_range=0.2, **sizes)).eval()
    mlp = model.model.layers[0].mlp
    mlp.gate_proj.weight.data[:8] *= 10  # large weights, whose product with nothing is nothing
    mlp.up_proj.weight.data[:8] = 0
    random_state = torch.get_rng_state(), np.random.get_state()[1].tolist()
    for ids in (torch.tensor([[5, 41, 9, 60, 33, 17]]), torch.ones(1, 4, dtype=torch.long)):
        report = surgery.slim(cut := copy.deepcopy(model), ids, amount=0.25, only="MLP units")
        assert list(report.removed.values()) == [list(range(8))]
        assert "Ranked by activations on text sampled from the model." in report.notes
        assert all(parameter.grad is None for parameter in cut.parameters())
    assert torch.equal(torch.get_rng_state(), random_state[0])
    assert np.random.get_state()[1].tolist() == random_state[1]
