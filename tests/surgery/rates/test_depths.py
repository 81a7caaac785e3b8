import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

from tests.models import Block, convnet, gpt2, mlp
from workbench import Workbench, WorkbenchError, surgery

TIMM = ["resnet18", "vit_tiny_patch16_224", "convnext_atto", "efficientnet_b0", "swin_tiny_patch4_window7_224"]


@pytest.mark.parametrize("name", TIMM)
def test_depths_and_matchers_equal_timms(name):
    model = timm.create_model(name, device="meta")
    assert surgery.layer_depths(model) == timm.models.group_parameters(model, model.group_matcher(), reverse=True)
    for coarse in (False, True):
        matcher = model.group_matcher(coarse=coarse)
        for function in ("group_parameters", "group_modules"):
            for reverse in (False, True):
                expected = getattr(timm.models, function)(model, matcher, reverse=reverse)
                assert getattr(surgery, function)(model, matcher, reverse=reverse) == expected


@pytest.mark.parametrize(
    "matcher",
    [
        lambda name: len(name.split(".")),
        {"stem": "^stem", "blocks": [(r"^blocks\.(\d+)", None), ("^fc", surgery.JOIN_PREVIOUS)]},
        {"late": r"^blocks\.(\d+)\.conv(\d)", "early": "^stem"},
    ],
)
def test_a_users_matcher_equals_timms(matcher):
    assert surgery.group_parameters(convnet(), matcher) == timm.models.group_parameters(convnet(), matcher)


def test_a_broken_matcher_says_what_one_looks_like():
    with pytest.raises(WorkbenchError, match="capture only numbers"):
        Workbench(convnet()).set_rates(layer_decay=0.5, matcher={"blocks": r"^(blocks)"})


def depths_under(model, *paths):
    depths = surgery.layer_depths(model)
    return [sorted({depth for name, depth in depths.items() if f"{name}.".startswith(f"{path}.")}) for path in paths]


def test_inferred_depths_are_stem_blocks_head():
    assert depths_under(convnet(), "stem", "blocks.0", "blocks.2", "fc") == [[0], [1], [3], [4]]
    assert depths_under(mlp(), "0", "2", "4") == [[0], [1], [2]]
    paths = ("transformer.wte", "transformer.wpe", "transformer.h.0", "transformer.h.1", "transformer.ln_f")
    assert depths_under(gpt2(), *paths) == [[0], [0], [1], [2], [3]]


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_torchvision_resnets_get_the_depths_of_timms(name):
    with torch.device("meta"):
        ours, theirs = surgery.layer_depths(torchvision.models.get_model(name)), timm.create_model(name)
    assert ours == timm.models.group_parameters(theirs, theirs.group_matcher(), reverse=True)


def test_two_towers_with_unusual_names():
    def tower(list_name, depth):
        return nn.ModuleDict({"entry": nn.Conv2d(3, 8, 1), list_name: nn.ModuleList(Block(8) for _ in range(depth))})

    model = nn.ModuleDict({"eyes": tower("rungs", 4), "ears": tower("floors", 2)})
    assert depths_under(model, *(f"eyes.rungs.{n}" for n in range(4))) == [[1], [2], [3], [4]]
    assert depths_under(model, "ears.entry", "ears.floors.0", "ears.floors.1") == [[0], [1], [2]]
    groups = surgery.param_groups(model, 1.0, layer_decay=0.5)
    rates = {id(parameter): group["lr"] for group in groups for parameter in group["params"]}
    assert rates[id(model.eyes.rungs[3].conv1.weight)] == rates[id(model.ears.floors[1].conv1.weight)] == 0.5


def test_an_encoder_and_a_decoder_are_towers():
    config = transformers.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=2, num_heads=2)
    model = transformers.T5ForConditionalGeneration(config)
    blocks = [f"{tower}.block.{n}" for tower in ("encoder", "decoder") for n in range(2)]
    first, second, third, fourth = depths_under(model, *blocks)
    assert second == [first[0] + 1]
    assert fourth == [third[0] + 1]
    assert third[0] <= first[0]


def test_a_front_end_is_below_the_encoder_and_an_odd_block_stays_whole():
    with torch.device("meta"):
        speech = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(num_hidden_layers=2))
        inception = torchvision.models.inception_v3(init_weights=False)
    front, first, last = depths_under(speech, "wav2vec2.feature_extractor", "wav2vec2.encoder.layers.0", "lm_head")
    assert max(front) < first[0] < last[0]
    assert all(len(depths) == 1 for depths in depths_under(inception, "Mixed_6a", "Mixed_7a", "Mixed_7b"))
