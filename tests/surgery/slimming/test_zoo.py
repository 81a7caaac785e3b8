"""Real architectures: the whole zoo, and a quick, varied part of the sweep."""

import copy

import pytest
import torch

from tests.analysis.channels import architectures, oracle
from tests.zoo import ZOO
from workbench.surgery.slimming.edit import slim

ATTENTION = [name for name in ZOO if name.startswith("hf_") or name in ("tv_vit", "timm_vit_tiny_patch16_224")]
SWEEP = [
    *(f"timm/{name}" for name in ("edgenext_xx_small", "fasternet_t0", "inception_next_atto", "regnetx_002")),
    *(f"timm/{name}" for name in ("resnest14d", "mixnet_s")),
    *(f"transformers/{name}" for name in ("bart", "deberta_v2", "gpt_neox", "mamba", "mixtral", "wav2vec2")),
    *(f"transformers/{name}" for name in ("deepseek_v3", "qwen3_next")),
    "torchvision/squeezenet1_1",
]


@pytest.mark.parametrize("name", [*ZOO, *SWEEP])
def test_a_model_loses_a_tenth_and_equals_the_zeroed_model(name):
    model, inputs = ZOO[name]() if name in ZOO else architectures.build(name)
    original, fresh = copy.deepcopy(model), oracle.other_inputs(inputs)
    report = slim(model, inputs, amount=0.25)
    assert report.checks == ["zeroing"]
    assert report.parameters == (oracle.size(original), oracle.size(model))
    assert oracle.size(model) <= 0.9 * oracle.size(original)
    reference = oracle.zeroed(original, report.kept)
    assert oracle.distance(model, reference, fresh) < 1e-4
    if oracle.size(model) < 5e6:
        oracle.train_one_step(model, fresh)
    if getattr(model, "can_generate", bool)():
        prompt = fresh[model.main_input_name]
        torch.testing.assert_close(*(oracle.generated(m, prompt) for m in (model, reference)), atol=1e-4, rtol=1e-4)
    if name in ATTENTION or name.endswith(("deepseek_v3", "qwen3_next")):
        queries = [n for n, _ in model.named_parameters() if n.endswith(architectures.QUERY_WEIGHTS)]
        assert queries
        assert set(queries) <= set(report.kept), "every attention layer loses heads"


def rebuilt_at(name, width):
    """The same architecture from its own constructor, at the sizes that a quarter's cut leaves."""
    from torchvision.models import VisionTransformer, convnext

    if name == "tv_convnext_tiny":
        stages = [(width, 2 * width, 3), (2 * width, 4 * width, 3), (4 * width, 8 * width, 9), (8 * width, None, 3)]
        return convnext.ConvNeXt([convnext.CNBlockConfig(*stage) for stage in stages], num_classes=10)
    if name == "tv_vit":
        return VisionTransformer(64, 16, num_layers=3, num_heads=6, hidden_dim=width, mlp_dim=240, num_classes=10)
    model, _ = ZOO[name]()
    sizes = {"hidden_size": width, "intermediate_size": 240, "num_attention_heads": 6, "num_key_value_heads": 3}
    model.config.update(sizes)
    return type(model)(model.config)


@pytest.mark.parametrize(
    ("name", "width"), [("tv_convnext_tiny", 72), ("tv_vit", 96), ("hf_vit", 96), ("hf_bert", 96), ("hf_llama", 96)]
)
def test_an_inexact_cut_gives_the_architecture_at_a_narrower_width(name, width):
    model, inputs = ZOO[name]()
    assert "permutation" in slim(model, inputs, amount=0.25, inexact=True).checks
    twin = rebuilt_at(name, width).eval()
    twin.load_state_dict(model.state_dict())
    assert oracle.distance(model, twin, oracle.other_inputs(inputs)) < 1e-5
    assert not any(type(module).__module__.startswith("workbench") for module in model.modules())
