import peft
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from tests import mixtures
from workbench import surgery
from workbench.model.running.context import ModelContext


def described(model, inputs=None):
    weights = ModelContext(model, inputs).weights()
    return {name: weights[name] for name in weights.tree.tensors}


def with_role(infos, role):
    return [name for name, info in infos.items() if info.role == role]


@pytest.mark.parametrize("runs", [False, True])
@pytest.mark.parametrize("family", mixtures.FAMILIES)
def test_fused_experts_and_their_routers_are_known(family, runs):
    model = mixtures.language_model(family)
    infos = described(model, mixtures.tokens() if runs else None)
    stacks = [name for name, weight in model.named_parameters() if weight.ndim == 3]
    assert with_role(infos, "experts") == stacks
    axis = mixtures.FAMILIES[family][1]
    assert {(infos[name].input_axis, infos[name].output_axis) for name in stacks} == {(axis, 3 - axis)}
    assert with_role(infos, "router") == [name for name in infos if name.endswith(("gate.weight", "router.weight"))]


@pytest.mark.parametrize(("equation", "axes"), [("ti,eio->teo", (1, 2)), ("ti,eoi->teo", (2, 1))])
def test_a_run_shows_what_no_name_says(equation, axes):
    infos = described(mixtures.Handwritten(equation), torch.randn(5, 8))
    assert (infos["bank"].role, infos["bank"].input_axis, infos["bank"].output_axis) == ("experts", *axes)
    assert with_role(infos, "router") == ["pick.weight"]


def test_a_router_of_listed_experts_is_told_from_a_head_of_the_same_width():
    assert with_role(described(mixtures.Listed(), torch.randn(5, 8)), "router") == ["pick.weight"]


GAUSSIAN = torch.exp(-torch.arange(-2.0, 3).square() / 3)
WAVES = torch.fft.fft(torch.eye(16))[:9] * torch.hann_window(16)


@pytest.mark.parametrize(
    "values",
    [
        torch.arange(16.0).view(1, 16, 1, 1),
        torch.linspace(-1, 1, 7).view(1, 7, 1, 1),
        torch.tensor([[1.0, 0, -1], [2, 0, -2], [1, 0, -1]]).view(1, 1, 3, 3) / 6,
        GAUSSIAN.outer(GAUSSIAN).expand(3, 1, 5, 5),
        (torch.eye(3) / 0.229).view(3, 3, 1, 1),
        torch.cat([WAVES.real, WAVES.imag]).view(18, 1, 1, 16),
    ],
    ids=["bins", "centered bins", "sobel", "blur", "scaling", "fourier"],
)
def test_frozen_values_that_follow_a_rule_are_constants(values):
    conv = nn.Conv2d(values.shape[1], len(values), values.shape[2:])
    conv.weight.data.copy_(values)
    assert described(conv)["weight"].role == "matrix"
    assert described(conv.requires_grad_(False))["weight"].role == "constant"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layer_that_is_only_frozen_is_no_constant(dtype):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 1, 3), nn.Conv2d(16, 1, 1), nn.Linear(2, 2), nn.Linear(99, 99))
    assert len(with_role(described(model.to(dtype).requires_grad_(False)), "matrix")) == 4


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("wrap", "key", "computed"),
    [
        (parametrizations.weight_norm, "parametrizations.weight.original1", "weight norm"),
        (nn.utils.weight_norm, "weight_v", "weight norm"),
        (parametrizations.spectral_norm, "parametrizations.weight.original", "spectral norm"),
        (nn.utils.spectral_norm, "weight_orig", "spectral norm"),
        (parametrizations.orthogonal, "parametrizations.weight.original", "a parametrization"),
        (lambda layer: prune.identity(layer, "weight"), "weight_orig", "a pruning mask"),
    ],
)
def test_the_tensor_behind_a_computed_weight_is_known(wrap, key, computed):
    weights = ModelContext(wrap(nn.ConvTranspose1d(4, 6, 3))).weights()
    info = weights.of_layer(weights.tree.root)
    assert (info.slot.name, info.role, info.input_axis, info.computed) == (key, "matrix", 0, computed)


def test_codes_are_packed():
    layer = nn.Linear(8, 8)
    layer.weight = nn.Parameter(torch.ones(32, 1, dtype=torch.uint8), requires_grad=False)
    assert [name for name, info in described(layer).items() if info.packed] == ["weight"]


def test_our_adapters_and_pefts_are_known():
    ours = nn.Sequential(nn.Linear(8, 8))
    surgery.add_lora(ours, "0", rank=2)
    theirs = peft.get_peft_model(nn.Sequential(nn.Linear(8, 8)), peft.LoraConfig(target_modules=["0"], use_dora=True))
    for model in (ours, theirs):
        infos = described(model)
        assert with_role(infos, "adapter") == [name for name in infos if "lora" in name]
        assert len(with_role(infos, "matrix")) == 1
