import pytest
import timm
import torch
import torchvision
from timm.models import adapt_input_conv
from torch import nn

from workbench import WorkbenchError, save_shapes
from workbench.surgery.loading import edit
from workbench.surgery.loading.building import build_model
from workbench.surgery.loading.pretrained import load_pretrained
from workbench.surgery.slimming.edit import slim


class Net(nn.Module):
    def __init__(self, num_classes=5, in_chans=3, img_size=None, width=8):
        super().__init__()
        self.img_size = img_size
        self.a, self.b = nn.Conv2d(in_chans, width, 3), nn.Conv2d(in_chans, width, 1)
        self.main, self.side = nn.Linear(width, num_classes), nn.Linear(width, num_classes)


@pytest.fixture
def saved(tmp_path):
    model = Net(11)
    torch.save(model.state_dict(), tmp_path / "w.pth")
    config = {"file": tmp_path / "w.pth", "first_conv": ("a", "b"), "classifier": ("main", "side"), "num_classes": 10}
    return model, config | {"label_offset": 1, "input_size": (3, 32, 24)}


def test_a_config_with_several_stems_and_heads_loads_as_it_does_in_timm(saved):
    ours, theirs = Net(10, 4), Net(10, 4)
    load_pretrained(ours, saved[1], strict=True)
    timm.models.load_pretrained(theirs, saved[1] | {"file": str(saved[1]["file"])}, num_classes=10, in_chans=4)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert len(load_pretrained(Net(3), saved[1], num_classes=3).skipped) == 4
    assert len(load_pretrained(Net(10), saved[1], label_offset=0).skipped) == 4


def test_file_then_url_then_hub_unless_source_picks_one(site, tmp_path, monkeypatch):
    def weights(value, path):
        torch.save({"weight": torch.full((1, 1), value)}, path)
        return path

    on_hub, read, model = weights(3.0, tmp_path / "hub.pth"), edit.read_checkpoint, nn.Linear(1, 1, bias=False)
    monkeypatch.setattr(edit, "read_checkpoint", lambda s, **o: read(on_hub if s == "hf://o/n/f@v" else s, **o))
    weights(2.0, site.folder / "w.pth")
    config = {
        "file": weights(1.0, tmp_path / "w.pth"),
        "url": f"{site.url}/w.pth",
        "hf_hub_id": "o/n@v",
        "hf_hub_filename": "f",
    }
    for overrides, expected in [
        ({}, 1),
        ({"file": None}, 2),
        ({"file": None, "url": ""}, 3),
        ({"source": "url"}, 2),
        ({"source": "hf-hub"}, 3),
    ]:
        load_pretrained(model, config, **overrides)
        assert model.weight.item() == expected
    assert "came from the hub" in repr(load_pretrained(model, config | {"file": None, "url": f"{site.url}/gone"}))
    with pytest.raises(WorkbenchError, match="404"):
        load_pretrained(model, config, file=None, url=f"{site.url}/gone")
    with pytest.raises(WorkbenchError, match="no weights to load"):
        load_pretrained(model, {"num_classes": 3})


def test_a_stem_that_cannot_be_adapted_is_skipped_and_reported(saved):
    model = Net(10)
    model.a = nn.Conv2d(1, 8, 5)
    with pytest.warns(UserWarning, match="Skipped"):
        report = load_pretrained(model, saved[1], min_share=0.1)
    assert report.skipped == ["a.weight"]
    assert "stem cannot be adapted" in report.reasons["a.weight"]


def test_custom_load_functions(saved):
    class Own(Net):
        def load_pretrained(self, path):
            self.a.bias.copy_(torch.load(path)["b.bias"])

    for model, options in (Own(), {"custom_load": True}), (Net(), {"load_fn": Own.load_pretrained}):
        assert load_pretrained(model, saved[1], min_share=0, **options).loaded == ["a.bias"]
        assert torch.equal(model.a.bias, saved[0].b.bias)


def test_tags_come_from_configs_or_from_timm(saved, tmp_path):
    assert load_pretrained(Net(10), "mine", configs={"mine": saved[1]}).share == 1
    source, model = timm.create_model("test_resnet"), timm.create_model("test_resnet", in_chans=1)
    torch.save(source.state_dict(), tmp_path / "timm.pth")
    for tag in ("r160_in1k", "test_resnet.r160_in1k", None):
        assert load_pretrained(model, tag, file=tmp_path / "timm.pth").adapted == ["conv1.0.weight"]
    with pytest.raises(WorkbenchError, match=r"Did you mean 'test_resnet\.r160_in1k'"):
        load_pretrained(model, "r160_in1")
    with pytest.raises(WorkbenchError, match="Did you mean 'label_offset'"):
        load_pretrained(model, {"file": tmp_path / "timm.pth", "label_ofset": 1})
    with pytest.raises(WorkbenchError, match="no option 'strikt'"):
        load_pretrained(model, source, strikt=True)


def test_the_builder_turns_the_config_into_arguments(saved):
    model = build_model(Net, saved[1] | {"fixed_input_size": True})
    assert (model.main.out_features, model.img_size, model.pretrained_cfg["num_classes"]) == (10, (32, 24), 10)
    assert torch.equal(model.side.bias, saved[0].side.bias[1:])
    gray = build_model(Net, saved[1], in_chans=1, num_classes=2)
    assert gray.img_size is None
    assert torch.equal(gray.b.weight, adapt_input_conv(1, saved[0].b.weight))
    with pytest.warns(UserWarning, match=r"Missing from the checkpoint: 'b\.weight'"):
        build_model(Net, saved[1], load_options={"drop": "b"})
    assert build_model(torchvision.models.squeezenet1_1, saved[1], pretrained=False).num_classes == 10


def test_the_builder_narrows_the_model_to_a_shape_file_before_it_loads(tmp_path):
    source, image = timm.create_model("test_resnet").eval(), torch.randn(1, 3, 64, 64)
    slim(source, image, amount=0.25)
    torch.save(source.state_dict(), tmp_path / "w.pth")
    config = {"file": tmp_path / "w.pth", "input_size": (3, 64, 64), "num_classes": 1000}
    constructor, shapes = timm.models.resnet.test_resnet, save_shapes(source, tmp_path / "shapes.txt")
    assert torch.equal(build_model(constructor, config, shape_file=shapes).eval()(image), source(image))
    other = build_model(constructor, config, shape_file=shapes, num_classes=3, in_chans=1).eval()
    assert other(image[:, :1]).shape == (1, 3)
    assert torch.equal(other.layer4[0].conv1.weight, source.layer4[0].conv1.weight)


def test_the_builder_makes_the_feature_extractor_that_timm_does(tmp_path):
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "w.pth")
    options, file = {"features_only": True, "out_indices": (1, 3), "in_chans": 1}, {"file": str(tmp_path / "w.pth")}
    theirs = timm.create_model("test_resnet", True, pretrained_cfg_overlay=file, **options).eval()
    ours = build_model(timm.models.resnet.test_resnet, "r160_in1k", overrides=file, **options).eval()
    image = torch.randn(1, 1, 64, 64)
    torch.testing.assert_close(ours(image), theirs(image), rtol=0, atol=0)
    assert (ours.channels, ours.strides) == (theirs.feature_info.channels(), theirs.feature_info.reduction())
    assert not any("fc" in name for name in ours.state_dict())


@pytest.mark.hub
def test_resnet18_from_the_hub_equals_timms_own_loading():
    ours = timm.create_model("resnet18", in_chans=1, num_classes=7)
    theirs = timm.create_model("resnet18.a1_in1k", pretrained=True, in_chans=1, num_classes=7)
    report = load_pretrained(ours, "a1_in1k", source="hf-hub")
    assert (report.adapted, report.skipped) == (["conv1.weight"], ["fc.weight", "fc.bias"])
    image = torch.randn(1, 1, 64, 64)
    assert torch.equal(ours.eval().forward_features(image), theirs.eval().forward_features(image))
