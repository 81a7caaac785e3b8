"""The grids that `quantize` chooses, against slow and obvious computations."""

import copy
import itertools

import pytest
import torch
import transformers
from torch import nn

from tests.models import snapshot
from workbench import Workbench, WorkbenchError, surgery
from workbench.analysis.calibration.products import MatmulLayout
from workbench.analysis.solvers.gptq import gptq
from workbench.model.state.grid import Grid, Scheme
from workbench.model.state.grids import GRIDS
from workbench.model.structure.tree import Tree


def grids(model):
    return GRIDS.by_name(Tree(model))


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 48), nn.ReLU(), nn.Linear(48, 8))


def correlated(*shape):
    generator = torch.Generator().manual_seed(1)
    noise, shared = torch.randn(shape, generator=generator), torch.randn(shape[0], 1, *shape[2:], generator=generator)
    return 0.3 * noise + shared


def language_model(family):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
    more = {} if family == "gpt2" else {"intermediate_size": 32, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes, **more, bos_token_id=0, eos_token_id=0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize(("bits", "size"), list(itertools.product([2, 3, 4, 8], [None, 8])))
def test_rounding_is_that_of_pytorchs_fake_quantizer(bits, size):
    model = mlp()
    groups = model[0].weight.detach().clone().view(-1, size or 32)
    surgery.quantize(model, "0", bits, group_size=size, symmetric=False)
    low, high = groups.amin(1).clamp_max(0), groups.amax(1).clamp_min(0)
    scales = (high - low) / (2**bits - 1)
    expected = torch.fake_quantize_per_channel_affine(groups, scales, (-low / scales).round().int(), 0, 0, 2**bits - 1)
    torch.testing.assert_close(model[0].weight.detach().view_as(groups), expected)
    assert list(grids(model)) == ["0.weight"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(("bits", "symmetric"), list(itertools.product([2, 5, 8], [True, False])))
def test_codes_and_scales_give_the_weights_exactly_in_their_dtype(dtype, bits, symmetric):
    torch.manual_seed(0)
    layer = nn.Linear(256, 256).to(dtype)
    with torch.no_grad():
        layer.weight.normal_().mul_(torch.logspace(-7, 3, 256)[:, None].to(dtype))
        layer.weight[1], layer.weight[200] = 0, layer.weight[200].abs()
    surgery.quantize(layer, bits=bits, group_size=16, symmetric=symmetric)
    grid, exact = grids(layer)["weight"], torch.float32 if dtype == torch.float64 else dtype
    steps = grid.codes(layer.weight).view(256, 16, 16).int() - grid.zero_points[..., None]
    assert torch.equal((steps.to(exact) * grid.scales[..., None].to(exact)).flatten(1).to(dtype), layer.weight)
    assert grid.holds(layer.weight)
    assert not layer.weight[1].any()


@pytest.mark.parametrize(
    ("layer", "as_groups"),
    [
        (nn.Conv2d(16, 4, 3), lambda w: w.reshape(8, -1)),
        (nn.ConvTranspose1d(16, 4, 3), lambda w: w.transpose(0, 1).reshape(8, -1)),
        (transformers.Conv1D(4, 16), lambda w: w.T.reshape(8, -1)),
    ],
)
def test_groups_run_along_the_inputs(layer, as_groups):
    surgery.quantize(layer, bits=2, group_size=8)
    assert all(len(group.unique()) <= 4 for group in as_groups(layer.weight))
    assert len(layer.weight.unique()) > 16


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_embeddings_heads_and_routers_are_taken_only_by_name(family):
    model, ids = language_model(family), torch.arange(48).view(4, 12)
    wb = Workbench(model, ids)
    wb.calibrate([ids], augment=False)
    report = wb.quantize(bits=4, group_size=16)
    assert len(report.changed) == (4 if family == "gpt2" else 6)
    assert not any("Only rounded" in note for note in report.notes)
    assert all(grid.holds(model.get_parameter(name)) for name, grid in grids(model).items())
    assert GRIDS.of(Tree(model), model.lm_head.weight) is None
    wb.quantize("lm_head")
    assert GRIDS.of(Tree(model), model.lm_head.weight).scales.shape == (50, 1)
    assert "GPTQ" in report.summary
    assert "GPTQ" not in wb.quantize("kind:embedding").summary  # tables are rounded


def test_bits_by_layer():
    surgery.quantize(model := mlp(), bits={"*": 8, "2": 3})
    assert {name: grid.scheme.bits for name, grid in grids(model).items()} == {"0.weight": 8, "2.weight": 3}


def test_gptq_is_optimal_brain_quantization_in_the_order_of_the_activations():
    torch.manual_seed(0)
    weight, inputs = torch.randn(6, 80, dtype=torch.float64), correlated(300, 80).double() * torch.rand(80)
    hessian, grid = inputs.T @ inputs, Scheme(3, 16).fit(weight)
    found = gptq(weight, grid, MatmulLayout((6, 80), 1), hessian[None], None)
    damped, expected = hessian + 0.01 * hessian.diag().mean() * torch.eye(80), weight.clone()
    order = hessian.diag().argsort(descending=True)
    for place, column in enumerate(order):
        inverse = torch.linalg.inv(damped[order[place:]][:, order[place:]])
        error = (expected - grid.rounded(expected))[:, column]
        expected[:, order[place:]] -= error[:, None] * inverse[0] / inverse[0, 0]
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("is_conv", [False, True])
def test_calibration_lowers_the_error_on_unseen_inputs_and_keeps_2_of_4(is_conv):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(32, 16, 3, groups=2)) if is_conv else mlp()
    seen, unseen = correlated(512, 32, *[4, 4] * is_conv).split(256)
    surgery.prune(model, pattern="2:4")
    rounded, solved = copy.deepcopy(model), copy.deepcopy(model)
    surgery.quantize(rounded, bits=3, group_size=16)
    surgery.quantize(solved, bits=3, group_size=16, batches=[seen])
    errors = [(each(unseen) - model(unseen)).square().mean() for each in (rounded, solved)]
    assert errors[1] < 0.5 * errors[0]
    for each in (rounded, solved):
        assert not each[0].weight[model[0].weight == 0].any()


def test_int8_inputs_are_rounded_by_token_and_pass_gradients():
    layer, inputs = mlp()[0], correlated(3, 5, 32).requires_grad_()
    wb = Workbench(layer)
    wb.quantize(activations=True)
    scales = inputs.detach().abs().amax(-1).flatten() / 127.5
    rounded = (inputs.detach().view(15, 32) / scales[:, None]).round().clamp(-128, 127) * scales[:, None]
    torch.testing.assert_close(layer(input=inputs).view(15, 48), rounded @ layer.weight.T + layer.bias)
    layer(inputs).sum().backward()
    torch.testing.assert_close(inputs.grad[0, 0], layer.weight.sum(0))
    wb.finalize()
    assert not layer._forward_pre_hooks


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_int8_inputs_survive_the_fast_path_of_pytorchs_encoder():
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1).eval()
    inputs, padding = correlated(2, 3, 16), torch.tensor([[False] * 3, [False, False, True]])
    assert "stay floats" in str(surgery.quantize(model, activations=True))
    expected = model(inputs, src_key_padding_mask=padding)
    with torch.no_grad():
        torch.testing.assert_close(model(inputs, src_key_padding_mask=padding)[~padding], expected[~padding])


def test_the_models_own_save_pretrained_does_not_lose_int8_inputs_unnoticed(tmp_path):
    wb = Workbench(model := language_model("llama"), torch.arange(48).view(4, 12))
    wb.quantize(activations=True)
    assert wb.slim("*.mlp", 0.5, scores="magnitude").result["from_pretrained"]
    with pytest.warns(UserWarning, match="wb.save_pretrained"):
        model.save_pretrained(tmp_path)
    wb.release_grids()
    assert "save_pretrained" not in vars(model)


def _with_nan(model):
    model[2].weight.data[0, 0] = torch.nan


def _packed(model):
    model[2].weight = nn.Parameter(torch.zeros(8, 6, dtype=torch.int32), requires_grad=False)


@pytest.mark.parametrize(
    ("options", "spoil", "message"),
    [
        *(({"bits": bits}, None, "from 2 to 8") for bits in (1, 9, 4.5, True, None, "four", {}, {"0": 16})),
        ({"group_size": 32}, None, r"does not divide the 48 inputs of '2.weight'. Use group_size=16"),
        ({"group_size": 0}, None, "group_size must be"),
        ({"method": "gptq"}, None, "calibrate"),
        ({"target": "1"}, None, "no weight of a linear layer"),
        ({"target": "0", "bits": {"2": 4}}, None, "no weight of the target"),
        ({}, _with_nan, "'2.weight' holds NaN"),
        ({}, _packed, "'2.weight' is already packed"),
    ],
)
def test_bad_requests_change_nothing(options, spoil, message):
    model = mlp()
    spoil(model) if spoil else None
    before = snapshot(model)
    with pytest.raises(WorkbenchError, match=message):
        Workbench(model).quantize(**options)
    assert snapshot(model) == before


def test_a_damaged_grid_is_not_read():
    grid = Scheme(4, 8).fit(torch.randn(4, 16))
    assert Grid.decode(grid.encoded, (4, 16)).scheme == grid.scheme
    assert Grid.decode(grid.encoded, (4, 32)) is None
    for place in (0, 12, 35, -1):  # the bits, an axis, a scale, a zero point
        assert Grid.decode(grid.encoded.index_fill(0, torch.tensor(place), 200), (4, 16)) is None
