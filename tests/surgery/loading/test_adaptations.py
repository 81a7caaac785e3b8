"""Adapted tensors equal timm's, or keep the function that the saved layer computed."""

import copy

import pytest
import timm
import torch
from timm.layers import SpaceToDepth, resample_abs_pos_embed
from timm.models import adapt_input_conv
from torch import nn
from torch.testing import assert_close

from tests.table.rows import ROWS
from tests.zoo import ZOO, call, outputs
from workbench import Workbench, WorkbenchError, restore, surgery


def stem_net(channels, *before):
    return nn.Sequential(*before, nn.Conv2d(channels, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("channels", [1, 2, 4, 6, 7])
def test_a_first_conv_is_adapted_as_timm_does_on_load_and_on_a_live_model(channels, dtype):
    saved, model = stem_net(3).to(dtype), stem_net(channels).to(dtype)
    expected = adapt_input_conv(channels, saved[0].weight.detach().clone())
    assert Workbench(model).load(saved, strict=True).adapted == ["0.weight"]
    Workbench(saved).set_input_channels(channels)
    assert torch.equal(model[0].weight, expected)
    assert torch.equal(saved[0].weight, expected)


def test_only_first_convs_are_adapted():
    class Towers(nn.Module):
        def __init__(self, channels, width):
            super().__init__()
            self.a, self.inner, self.b = nn.Conv2d(channels, 8, 3), nn.Conv2d(width, 8, 3), nn.Conv2d(channels, 4, 5)

    report = Workbench(Towers(1, 8)).load(Towers(3, 16))
    assert (report.adapted, report.skipped) == (["a.weight", "b.weight"], ["inner.weight"])
    assert Workbench(Towers(1, 8)).load(Towers(3, 8), adapt=False).skipped == ["a.weight", "b.weight"]


@pytest.mark.parametrize(("packer", "blocks"), [(SpaceToDepth(), 16), (nn.PixelUnshuffle(2), 4)])
def test_space_to_depth_stems_keep_their_function(packer, blocks):
    saved, gray, color = stem_net(3 * blocks, packer), torch.randn(1, 1, 16, 16), torch.randn(1, 3, 16, 16)
    for image, original in (gray, gray.expand(1, 3, 16, 16)), (color.repeat(1, 2, 1, 1), color):
        loaded, live = stem_net(image.shape[1] * blocks, packer), copy.deepcopy(saved)
        Workbench(loaded).load(saved, strict=True)
        Workbench(live).set_input_channels(image.shape[1])
        assert_close(loaded(image), saved(original))
        assert_close(live(image), saved(original))


def test_a_packed_stem_is_known_by_its_shapes_unless_the_inputs_say_otherwise():
    saved, model = stem_net(48), stem_net(16)
    Workbench(model).load(saved)
    assert torch.equal(model[0].weight, adapt_input_conv(1, saved[0].weight.detach()))
    Workbench(model, torch.ones(1, 16, 4, 4)).load(saved)
    assert torch.equal(model[0].weight, saved[0].weight[:, :16] * 3)


@pytest.mark.parametrize("name", ["tv_resnet18", "tv_vit", "timm_repvgg_a0", "hf_vit", "hf_clip"])
def test_set_input_channels_keeps_the_output_for_gray_images_and_is_undone(name):
    model, inputs = ZOO[name]()

    def with_images(change):
        if isinstance(inputs, dict):
            return inputs | {"pixel_values": change(inputs["pixel_values"])}
        return (change(inputs[0]),)

    gray, as_color = with_images(lambda x: x[:, :1]), with_images(lambda x: x[:, :1].repeat(1, 3, 1, 1))
    expected, wb = outputs(call(model, as_color))[0], Workbench(model, inputs)
    wb.set_input_channels(1)
    assert_close(outputs(call(model, gray))[0], expected, rtol=1e-3, atol=1e-3)
    assert "already takes 1 channel" in repr(wb.set_input_channels(1, dry_run=True))
    wb.undo()
    assert torch.equal(outputs(call(model, as_color))[0], expected)


def test_set_input_channels_composes_with_masks_optimizers_and_restore(tmp_path):
    wb = Workbench(stem_net(3), torch.ones(1, 3, 5, 5))
    optimizer = torch.optim.Adam(wb.model.parameters())
    wb.attach(optimizer)
    wb.prune("0", amount=0.5)

    def step(channels):
        wb.model(torch.randn(2, channels, 5, 5)).sum().backward()
        optimizer.step()

    step(3)
    wb.set_input_channels(6)
    step(6)
    assert (wb.model[0].weight == 0).float().mean() == 0.5
    wb.save(tmp_path / "saved")
    assert_close(restore(tmp_path / "saved", stem_net(3)).state_dict(), wb.model.state_dict())


def test_set_input_channels_refuses_what_it_cannot_do():
    for model, inputs, message in [
        (nn.Linear(2, 2), None, "no convolution"),
        (nn.Sequential(nn.Conv2d(3, 6, 1, groups=3)), None, "one group"),
        (stem_net(3, nn.BatchNorm2d(3)), torch.ones(1, 3, 4, 4), "fails on the example inputs"),
    ]:
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(WorkbenchError, match=message):
            Workbench(model, inputs).set_input_channels(1)
        assert_close(model.state_dict(), before)


def classifier(head):
    return nn.ModuleDict({"body": nn.Conv2d(3, 6, 3), "head": head})


def test_background_classes_are_dropped_only_on_request():
    saved, model = classifier(nn.Conv2d(6, 11, 1)), classifier(nn.Linear(6, 10))
    assert "label_offset=1" in repr(Workbench(model).load(saved))
    assert Workbench(model).load(saved, label_offset=1, strict=True).adapted == ["head.weight", "head.bias"]
    features = torch.randn(2, 6)
    assert_close(model.head(features), saved.head(features[..., None, None])[:, 1:, 0, 0])


def test_linear_and_pointwise_conv_load_into_each_other():
    linear, conv, again = nn.Linear(6, 4), nn.Conv2d(6, 4, 1), nn.Linear(6, 4)
    Workbench(conv).load(linear, strict=True)
    Workbench(again).load(conv, strict=True)
    features = torch.randn(2, 6)
    assert_close(conv(features[..., None, None]).flatten(1), linear(features))
    assert torch.equal(again.weight, linear.weight)


def vit(size, name="vit_tiny_patch16_224", **options):
    model = timm.create_model(name, img_size=size, patch_size=4, embed_dim=12, depth=1, num_classes=2, **options)
    nn.init.normal_(model.pos_embed)
    return model


@pytest.mark.parametrize(
    ("name", "options", "prefix"),
    [
        ("vit_tiny_patch16_224", {}, 1),
        ("deit_tiny_distilled_patch16_224", {}, 2),
        ("vit_tiny_patch16_224", {"reg_tokens": 4}, 5),
        ("vit_tiny_patch16_224", {"no_embed_class": True}, 0),
    ],
)
def test_position_embeddings_are_resampled_as_timm_does(name, options, prefix):
    saved, model = vit(16, name, **options), vit((24, 12), name, **options)
    assert Workbench(model).load(saved, strict=True).adapted == ["pos_embed"]
    assert torch.equal(model.pos_embed, resample_abs_pos_embed(saved.pos_embed, (6, 3), (4, 4), prefix))


def test_a_grid_that_is_not_square_has_to_be_given():
    wide, model = vit((8, 32)), vit(16)
    Workbench(model).load(wide, grid=(2, 8))
    assert torch.equal(model.pos_embed, resample_abs_pos_embed(wide.pos_embed, (4, 4), (2, 8)))
    with pytest.raises(WorkbenchError, match=r"13 positions.*grid=\(rows, columns\)"):
        Workbench(model).load(vit((8, 24)))
    with pytest.raises(WorkbenchError, match=r"does not fit grid=\(5, 5\)"):
        Workbench(model).load(wide, grid=(5, 5))


def test_a_distilled_checkpoint_loads_into_a_plain_vit_and_back():
    distilled, plain = vit(16, "deit_tiny_distilled_patch16_224"), vit(16)
    before = distilled.pos_embed.detach().clone()
    Workbench(plain).load(distilled)
    assert torch.equal(plain.pos_embed, before[:, [0, *range(2, 18)]])
    Workbench(distilled).load(plain)
    assert torch.equal(distilled.pos_embed, before)


def test_positions_of_text_are_not_taken_for_a_grid():
    def text(length):
        return nn.ModuleDict({"words": nn.Embedding(9, 4), "position_embeddings": nn.Embedding(length, 4)})

    assert Workbench(text(64)).load(text(16)).skipped == ["position_embeddings.weight"]


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_embeddings_with_two_spatial_axes(order):
    saved = torch.randn(1, 12, 3, 5)
    model = nn.ParameterDict({"pos_embed": torch.zeros(1, 12, 6, 4).permute(order)})
    Workbench(model).load({"pos_embed": saved.permute(order)})
    expected = nn.functional.interpolate(saved, (6, 4), mode="bicubic", antialias=True)
    assert_close(model.pos_embed.data, expected.permute(order))


@pytest.mark.parametrize("name", ["Vocoder", "Vocoder with hooks", "RetinaNet"])
def test_repeated_input_channels_give_the_same_output_behind_weight_norm_or_a_normalization(name):
    model, (inputs,) = ROWS[name].model(), ROWS[name].inputs()
    inputs = torch.stack(list(inputs))
    expected = outputs(model(inputs))
    surgery.set_input_channels(model, 2 * inputs.shape[1])
    torch.testing.assert_close(outputs(model(torch.cat([inputs, inputs], 1))), expected)
