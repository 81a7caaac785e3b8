import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune as torch_prune

from tests.models import convnet, gpt2, mlp, snapshot, tokens
from workbench import Workbench, WorkbenchError, surgery


def weight_layers(model):
    return [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.Linear)]


@pytest.mark.parametrize("amount", [0.0, 0.13, 0.5, 0.97, 1.0])
@pytest.mark.parametrize("scope", ["layer", "global"])
def test_magnitude_pruning_equals_pytorchs(scope, amount):
    ours, theirs = convnet(), convnet()
    surgery.prune(ours, amount=amount, scope=scope)
    pairs = [(layer, "weight") for layer in weight_layers(theirs)]
    for ranked in [pairs] if scope == "global" else [[pair] for pair in pairs]:
        torch_prune.global_unstructured(ranked, torch_prune.L1Unstructured, amount=amount)
    for a, b in zip(weight_layers(ours), weight_layers(theirs), strict=True):
        assert torch.equal(a.weight, b.weight)
        assert torch.equal(a.bias, b.bias)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("method", ["magnitude", "random"])
def test_counts_are_exact_among_ties(dtype, method):
    layer = nn.Linear(37, 11).to(dtype)
    nn.init.constant_(layer.weight, 0.5)
    surgery.prune(layer, amount=0.3, method=method)
    assert (layer.weight == 0).sum() == round(0.3 * 37 * 11)
    assert layer.weight.dtype == dtype


def test_random_pruning_repeats_with_its_recorded_seed_and_leaves_the_global_generator():
    wb, other = Workbench(mlp()), mlp().half()
    state = torch.get_rng_state()
    wb.prune(amount=0.5, method="random", seed=3)
    assert torch.equal(torch.get_rng_state(), state)
    wb.undo()
    wb.prune(amount=0.5, method="random")
    surgery.prune(other, amount=0.5, method="random", seed=wb.recipe.steps[0].request["seed"])
    assert surgery.compare_masks(wb.model, other) == {}


@pytest.mark.parametrize("make", [lambda: nn.Linear(8, 6), lambda: nn.Conv2d(8, 6, 3)])
def test_two_of_every_four_inputs_stay(make):
    layer = make()
    groups = layer.weight.detach().clone().movedim(1, -1).reshape(-1, 4)
    surgery.prune(layer, pattern="2:4")
    expected = groups.scatter(1, groups.abs().argsort(1)[:, :2], 0)
    assert torch.equal(layer.weight.movedim(1, -1).reshape(-1, 4), expected)


def test_a_pattern_runs_along_the_inputs_of_conv1d():
    model = gpt2()
    surgery.prune(model, pattern="1:4")
    assert ((model.transformer.h[0].mlp.c_fc.weight.T.reshape(-1, 4) != 0).sum(1) == 1).all()


def test_the_weakest_blocks_go_whole():
    layer = nn.Linear(12, 8)
    tiles = lambda: layer.weight.detach().reshape(4, 2, 3, 4).transpose(1, 2).reshape(12, 8)  # noqa: E731
    before = tiles().clone()
    surgery.prune(layer, amount=0.25, pattern="2x4")
    before[before.abs().mean(1).argsort()[:3]] = 0
    assert torch.equal(tiles(), before)


def test_by_default_it_takes_weight_matrices_only():
    layers = {"embed": nn.Embedding(9, 8), "rnn": nn.LSTM(8, 8), "norm": nn.LayerNorm(8)}
    model = nn.ModuleDict({**layers, "attention": nn.MultiheadAttention(8, 2), "up": nn.ConvTranspose1d(4, 4, 3)})
    assert surgery.prune(model, amount=0.5).changed == [
        "rnn.weight_ih_l0",
        "rnn.weight_hh_l0",
        "attention.in_proj_weight",
        "attention.out_proj.weight",
        "up.weight",
    ]
    assert surgery.prune(model, "embed", 0.5).changed == ["embed.weight"]


def test_pruned_gpt2_reloads_with_plain_transformers(tmp_path):
    model = gpt2()
    embedding = model.transformer.wte.weight.clone()
    surgery.prune(model, amount=0.5)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert torch.equal(loaded(tokens()).logits, model(tokens()).logits)
    assert (loaded.transformer.h[1].mlp.c_fc.weight == 0).float().mean() == 0.5
    assert torch.equal(loaded.lm_head.weight, embedding)


def test_a_shared_weight_is_ranked_once():
    shared, other = nn.Linear(10, 10), nn.Linear(10, 10)
    surgery.prune(nn.Sequential(shared, shared, shared, other), amount=0.3, scope="global")
    assert (shared.weight == 0).sum() + (other.weight == 0).sum() == 60


def test_a_lower_amount_says_that_nothing_changed():
    model = mlp()
    surgery.prune(model, amount=0.5)
    before = snapshot(model)
    assert "Nothing changed" in surgery.prune(model, amount=0.2).summary
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"amount": 50}, "amount"),
        ({"amount": -0.1}, "amount"),
        ({"amount": float("nan")}, "amount"),
        ({"amount": "half"}, "amount"),
        ({}, "how much"),
        ({"amount": 0.5, "method": "magnitud"}, "magnitude"),
        ({"amount": 0.5, "scope": "all"}, "global"),
        ({"pattern": "4:2"}, "N below M"),
        ({"pattern": "2:4", "amount": 0.9}, "zeroes 50%"),
        ({"pattern": "2:5"}, "does not divide"),
        ({"target": "1", "amount": 0.5}, "no weight matrix"),
    ],
)
def test_bad_options_change_nothing(options, message):
    model = mlp()
    with pytest.raises(WorkbenchError, match=message):
        surgery.prune(model, **options)
    assert snapshot(model) == snapshot(mlp())


@pytest.mark.parametrize("options", [{"amount": 0.5}, {"amount": 0.5, "method": "random"}, {"pattern": "2:4"}])
def test_nan_in_a_late_layer_leaves_the_early_ones(options):
    model = mlp()
    model[4].weight.data[1, 1] = torch.nan
    before = snapshot(copy.deepcopy(model))
    with pytest.raises(WorkbenchError, match=r"'4.weight' holds NaN"):
        surgery.prune(model, **options)
    assert snapshot(model) == before


@pytest.mark.parametrize(("layer", "word"), [(nn.LazyLinear(3), "lazy"), (nn.Linear(3, 3, device="meta"), "meta")])
def test_weights_without_values_are_refused(layer, word):
    with pytest.raises(WorkbenchError, match=word):
        surgery.prune(layer, amount=0.5)


def test_the_report_names_large_matrices_of_custom_layers():
    model = mlp()
    model.tables = nn.ParameterDict({"up": torch.randn(4, 16, 16)})
    assert "Left out 1,024 weights in 'tables.up'" in repr(surgery.prune(model, amount=0.5))
    assert surgery.prune(model, "*up", 0.5).changed == ["tables.up"]


@pytest.mark.parametrize("options", [{}, {"scope": "global"}, {"pattern": "2:4"}, {"pattern": "2x2"}])
def test_8_bit_floats_are_pruned_and_come_back(options):
    weights = torch.arange(1.0, 17).view(4, 4).to(torch.float8_e4m3fn)
    wb = Workbench(nn.Linear(4, 4).to(weights.dtype))
    wb.model.weight.data.copy_(weights)
    wb.prune(amount=0.5, **options)
    assert int((wb.model.weight == 0).sum()) == 8
    wb.undo()
    assert torch.equal(wb.model.weight.float(), weights.float())
