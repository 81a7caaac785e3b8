import copy
import pickle

import pytest
import torch
from torch import nn

from tests.surgery.models import build, state
from tests.zoo import ZOO
from workbench import Workbench, WorkbenchError


class Branching(nn.Module):
    """Symbolic tracing fails on it, and its last layer must never be reached."""

    def __init__(self):
        super().__init__()
        self.first, self.relu, self.second = nn.Linear(4, 6), nn.ReLU(inplace=True), nn.Linear(6, 2)
        self.finished = 0

    def forward(self, x):
        x = self.relu(self.first(x))
        x = self.second(x if x.sum() > 0 else -x)
        self.finished += 1
        return x


@pytest.mark.parametrize(
    ("name", "options"),
    [("resnet10t", {}), ("test_efficientnet", {}), ("test_convnext", {}), ("test_vit", {"img_size": 64})],
)
def test_stages_equal_those_of_timm(name, options):
    import timm

    model, images = timm.create_model(name, **options).eval(), torch.randn(1, 3, 64, 64)
    ours = Workbench(model, images).features()
    expected = model.forward_intermediates(images, intermediates_only=True)
    if name == "test_vit":
        ours_as_maps = [tokens[:, 1:].transpose(1, 2).unflatten(2, (4, 4)) for tokens in ours(images)]
    torch.testing.assert_close(ours_as_maps if name == "test_vit" else ours(images), list(expected))
    assert ours.channels == [each.shape[1] for each in expected]
    assert ours.strides == [64 // each.shape[2] for each in expected]


def test_stages_of_a_model_that_states_none_equal_what_torchvision_extracts():
    from torchvision.models.feature_extraction import create_feature_extractor

    model, _ = build("net")
    images, before = torch.randn(1, 3, 21, 21), state(model)  # a size that no stride divides
    features = Workbench(model, images).features(as_dict=True)
    assert (features.paths, features.channels, features.strides) == (["layer1", "layer2"], [8, 16], [2, 4])
    torch.testing.assert_close(features(images), dict(create_feature_extractor(model, features.paths)(images)))
    assert state(model) == before


def test_an_untraceable_model_is_tapped_before_an_in_place_layer_and_stops_early():
    model, inputs = Branching(), torch.randn(3, 4)
    features = Workbench(model, inputs).features({"after": "relu", "before": "first"})
    finished = features.model.finished
    for each in (features, copy.deepcopy(features), pickle.loads(pickle.dumps(features))):
        torch.testing.assert_close(each(inputs), {"after": model.first(inputs).relu(), "before": model.first(inputs)})
        assert each.model.finished == finished
    assert [name for name, _ in features.named_parameters()] == ["model.first.weight", "model.first.bias"]


def test_blocks_of_a_language_model_give_its_hidden_states():
    model, inputs = build("llama")
    features = Workbench(model, inputs).features(["model.embed_tokens", 0])
    torch.testing.assert_close(features(**inputs), list(model(**inputs, output_hidden_states=True).hidden_states[:2]))
    assert (features.channels, features.strides) == ([16, 16], [None, None])


@pytest.mark.parametrize(
    ("name", "strides"), [("hf_whisper", [2, 2, None, None]), ("hf_clip", [None, None, None, 8, 8, 8])]
)
def test_a_tower_of_text_beside_one_of_pictures_or_sound_has_no_stride(name, strides):
    assert Workbench(*ZOO[name]()).features(share=True).strides == strides


@pytest.mark.parametrize("share", [False, True])
def test_gradients_reach_the_original_only_if_shared(share):
    model, inputs = build("net")
    Workbench(model, inputs).features(-1, share=share)(*inputs)[0].sum().backward()
    assert (model.stem[0].weight.grad is not None) == share


def test_features_export():
    model, inputs = build("net")
    features = Workbench(model, inputs).features(["stem", "layer1.0.conv2"])
    torch.testing.assert_close(torch.export.export(features, inputs).module()(*inputs), features(*inputs))


def test_checkpointed_blocks_can_be_tapped_inside():
    model, inputs = build("net")
    wb, gradients = Workbench(model, inputs), []
    for _ in range(2):
        features = wb.features(["layer1.0.conv1", "layer2.0.bn1"])
        sum(each.square().sum() for each in features(*inputs)).backward()
        gradients.append(features.model.stem[0].weight.grad)
        wb.checkpoint_activations()
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("target", "message"), [(7, "no stage 7. The 2 stages"), ("layer3", "No layer matches"), ("fc.bias", "is a tensor")]
)
def test_a_wrong_tap_is_named(target, message):
    with pytest.raises(WorkbenchError, match=message):
        Workbench(*build("net")).features(target)


def test_activations_count_zeros_and_dead_channels():
    model, (images,) = build("net")
    model.stem[1].bias.data[[2, 5]] = -100
    wb, before = Workbench(model, images), state(model)
    row, expected = wb.activations("stem").loc["stem.2"], model.stem(images).detach()
    assert (row["dead_channels"], row["channels"], row["shape"]) == ([2, 5], 8, (2, 8, 8, 8))
    assert row["zeros"] == pytest.approx((expected == 0).float().mean().item())
    assert row["mean"] == pytest.approx(expected.mean().item())
    assert wb.plot_activations("stem").axes[0].patches[0].get_data().values.sum() == expected.count_nonzero()
    assert state(model) == before
    with pytest.raises(WorkbenchError, match="needs example inputs"):
        Workbench(model).activations()
