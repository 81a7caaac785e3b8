"""`replace_head(n)` gives what the model's own library builds for n classes."""

import copy
import math

import pytest
import torch
import torchvision
import transformers
from torch import nn
from torchvision.models import detection, segmentation
from torchvision.models.detection import ssdlite

import workbench
from tests.integrations.configs.models import SIZES, TOKENS, assert_reloads
from workbench import Workbench, WorkbenchError, surgery
from workbench.model.structure.tree import Tree
from workbench.surgery.rates.depths import find_depths

IMAGE = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
BOXES = [
    {"class_labels": torch.tensor([2, 0]), "boxes": torch.tensor([[0.5, 0.5, 0.2, 0.3], [0.3, 0.3, 0.1, 0.1]])}
] * 2
ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}


def detr(name, stages=(4,), **options):
    def make(count):
        sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
        backbone = transformers.ResNetConfig(**RESNET, out_indices=list(stages))
        config = transformers.AutoConfig.for_model(
            name, backbone_config=backbone, num_queries=6, num_labels=count, **sizes | options
        )
        return transformers.AutoModelForObjectDetection.from_config(config)

    return make, {"pixel_values": IMAGE}, {"labels": BOXES}


def yolos(count):
    config = transformers.YolosConfig(**ENCODER, image_size=[64, 64], num_detection_tokens=5, num_labels=count)
    return transformers.YolosForObjectDetection(config)


def upernet(count):
    backbone = transformers.ResNetConfig(**RESNET, out_indices=[1, 2, 3, 4])
    sizes = {"hidden_size": 8, "auxiliary_in_channels": 16, "auxiliary_channels": 8}
    config = transformers.UperNetConfig(backbone_config=backbone, num_labels=count, **sizes)
    return transformers.UperNetForSemanticSegmentation(config)


def mask2former(count):
    sizes = dict.fromkeys(["feature_size", "mask_feature_size", "hidden_dim", "dim_feedforward"], 32)
    sizes |= {"encoder_feedforward_dim": 16, "encoder_layers": 1, "decoder_layers": 2, "train_num_points": 16}
    backbone = transformers.ResNetConfig(**RESNET, out_indices=[1, 2, 3, 4])
    config = transformers.Mask2FormerConfig(backbone_config=backbone, num_queries=4, num_labels=count, **sizes)
    return transformers.Mask2FormerForUniversalSegmentation(config)


def ctc(count, **options):
    sizes = {"conv_dim": (8,), "conv_stride": (5,), "conv_kernel": (10,), "num_conv_pos_embedding_groups": 2}
    return transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**ENCODER, **sizes, vocab_size=count, **options))


def language(name, auto, **options):
    def make(count):
        config = transformers.AutoConfig.for_model(name, **SIZES | {"vocab_size": count * 20} | options)
        return getattr(transformers, auto).from_config(config)

    return make, {"input_ids": TOKENS}, {"labels": TOKENS + 20}


REAL_TIME = {"encoder_in_channels": [8, 16, 16], "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
TWO_STAGE = {"two_stage": True, "with_box_refine": True, "two_stage_num_proposals": 4}
MASKS = {"mask_labels": [torch.ones(1, 64, 64)] * 2, "class_labels": [torch.tensor([2])] * 2}
TRANSFORMERS = {
    "detr": detr("detr", auxiliary_loss=True),
    "conditional_detr": detr("conditional_detr"),
    "deformable_detr": detr("deformable_detr", num_feature_levels=1),
    "two_stage": detr("deformable_detr", num_feature_levels=1, **TWO_STAGE),
    "dab_detr": detr("dab-detr", hidden_size=32),
    "rt_detr": detr("rt_detr", (2, 3, 4), **REAL_TIME),
    "yolos": (yolos, {"pixel_values": IMAGE}, {"labels": BOXES}),
    "upernet": (upernet, {"pixel_values": IMAGE}, {"labels": torch.full((2, 64, 64), 2)}),
    "mask2former": (mask2former, {"pixel_values": IMAGE}, MASKS),
    "ctc": (ctc, {"input_values": IMAGE.flatten(1)[:, :400]}, {"labels": torch.tensor([[1, 2], [2, 1]])}),
    "llama": language("llama", "AutoModelForCausalLM", tie_word_embeddings=True),
    "bert": language("bert", "AutoModelForMaskedLM"),
}  # fmt: skip


def outline(model):
    counts = ("num_classes", "num_labels", "num_columns", "vocab_size", "padding_idx")
    found = {(path, name): vars(each).get(name) for path, each in model.named_modules() for name in counts}
    return found | {name: tensor.shape for name, tensor in (*model.state_dict().items(), *model.named_buffers())}


def assert_like_fresh(model, fresh, original):
    """What depends on the count is drawn as in the fresh model, and all else is as it was."""
    assert outline(model) == outline(fresh)
    before, expected = original.state_dict(), fresh.state_dict()
    for name, tensor in model.state_dict().items():
        if tensor.shape == before[name].shape:
            assert torch.equal(tensor, before[name]), name
        elif expected[name].unique().numel() <= 2:  # a prior, or a loss's class weights
            assert torch.equal(tensor, expected[name]), name
        elif tensor.ndim > 1:
            assert 0.6 < tensor.std() / expected[name].std() < 1.6, name


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers_gives_what_its_constructor_does(name, tmp_path):
    make, inputs, labels = TRANSFORMERS[name]
    torch.manual_seed(0)
    model, count = make(7).eval(), 60 if "input_ids" in inputs else 3
    original, wb = copy.deepcopy(model), Workbench(model, inputs)
    report = wb.replace_head(count, seed=0)
    assert "from_pretrained" not in str(report)
    assert_like_fresh(model, make(3), original)
    assert_reloads(model, inputs, tmp_path / "theirs")
    copy.deepcopy(model).train()(**inputs, **labels).loss.backward()

    wb.save(tmp_path / "ours")
    restored = workbench.restore(tmp_path / "ours", copy.deepcopy(original))
    blind = copy.deepcopy(original)
    surgery.replace_head(blind, count, seed=0)
    for other in (restored, blind):
        torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert (outline(other), other.config) == (outline(model), model.config)
    wb.undo()
    assert (outline(model), model.config) == (outline(original), original.config)


def torchvision_detector(name, count):
    backbone = nn.Sequential(nn.Conv2d(3, 32, 3, 8))
    backbone.out_channels = 32
    anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,) if name == "FCOS" else (0.5, 1.0, 2.0),))
    if name.startswith("SSD"):
        backbone.out_channels = [32]
        head = ssdlite.SSDLiteHead([32], [4], count, nn.BatchNorm2d) if name == "SSDLite" else None
        return detection.ssd.SSD(
            backbone, detection.anchor_utils.DefaultBoxGenerator([[2]]), (64, 64), count, head=head
        )
    options = {"anchor_generator": anchors}
    if name.endswith("RCNN"):
        pool = torchvision.ops.MultiScaleRoIAlign(["0"], 2, 2)
        options = {"rpn_anchor_generator": anchors, "box_roi_pool": pool, "box_detections_per_img": 2}
        options |= {"mask_roi_pool": pool} if name == "MaskRCNN" else {}
    return getattr(detection, name)(backbone, num_classes=count, min_size=64, max_size=64, **options)


@pytest.mark.parametrize("name", ["FasterRCNN", "MaskRCNN", "RetinaNet", "FCOS", "SSD", "SSDLite"])
def test_a_torchvision_detector_gets_what_its_constructor_gives(name, tmp_path):
    torch.manual_seed(0)
    model = torchvision_detector(name, 7).eval()
    original, wb = copy.deepcopy(model), Workbench(model, [IMAGE[0]])
    wb.replace_head(3)
    assert_like_fresh(model, torchvision_detector(name, 3), original)
    wb.save(tmp_path)
    assert outline(workbench.restore(tmp_path, copy.deepcopy(original))) == outline(model)
    surgery.replace_head(nn.ModuleDict({"detector": original}), 3)
    assert outline(original) == outline(model)
    target = {"boxes": torch.tensor([[8.0, 8, 30, 30]]), "labels": torch.tensor([2]), "masks": torch.ones(1, 64, 64)}
    sum(model.train()(list(IMAGE), [target] * 2).values()).backward()


@pytest.mark.parametrize("name", ["fcn_resnet50", "deeplabv3_mobilenet_v3_large", "lraspp_mobilenet_v3_large"])
def test_a_torchvision_segmenter_gets_all_its_classifiers(name):
    options = {} if name.startswith("lraspp") else {"aux_loss": True}
    with torch.device("meta"):
        model, fresh = (getattr(segmentation, name)(weights_backbone=None, num_classes=n, **options) for n in (21, 3))
    surgery.replace_head(model, 3)
    assert outline(model) == outline(fresh)


def test_the_same_count_gives_new_weights_and_keeps_the_labels():
    model = yolos(3)
    model.config.id2label, old = {0: "cat", 1: "dog", 2: "bird"}, model.class_labels_classifier.layers[2].weight
    assert surgery.replace_head(model, 3).changed == ["class_labels_classifier.layers.2"]
    assert not torch.equal(model.class_labels_classifier.layers[2].weight, old)
    assert model.config.id2label[0] == "cat"


def test_a_head_that_an_edit_has_narrowed_keeps_its_input_and_gets_the_prior():
    model = TRANSFORMERS["dab_detr"][0](7)
    model.class_embed = nn.Sequential(nn.Linear(32, 12), nn.ReLU(), nn.Linear(12, 7))
    surgery.replace_head(model, 3)
    assert model.class_embed[2].weight.shape == (3, 12)
    torch.testing.assert_close(model.class_embed[2].bias.data, torch.full((3,), -math.log(3)))


def test_the_copy_that_peft_trains_is_replaced_too():
    import peft

    inner = transformers.RobertaForSequenceClassification(transformers.RobertaConfig(**SIZES))
    model = peft.get_peft_model(inner, peft.LoraConfig(task_type="SEQ_CLS"))
    Workbench(model, TOKENS).replace_head(5)
    model(TOKENS, labels=torch.tensor([4, 0])).loss.backward()
    assert inner.classifier.modules_to_save.default.out_proj.weight.grad.shape == (5, 32)
    assert not inner.classifier.original_module.out_proj.weight.requires_grad


def test_a_target_that_is_the_whole_head_means_classes_and_a_part_means_outputs():
    model = yolos(7)
    surgery.replace_head(model, 3, target="class_labels_classifier")
    assert (model(IMAGE).logits.shape[-1], model.config.num_labels) == (4, 3)
    model = TRANSFORMERS["llama"][0](3)
    surgery.replace_head(model, 2, target="lm_head")
    assert (model(TOKENS).logits.shape[-1], len(model.model.embed_tokens.weight)) == (2, 60)


def test_the_blank_token_of_ctc_is_not_cut_off():
    with pytest.raises(WorkbenchError, match="pad_token_id is 6"):
        surgery.replace_head(ctc(7, pad_token_id=6), 3)


def test_a_detector_that_no_library_describes_is_refused():
    model = nn.ModuleDict({"class_embed": nn.Linear(8, 92), "bbox_embed": nn.Linear(8, 4)})
    with pytest.raises(WorkbenchError, match="target='class_embed'"):
        surgery.replace_head(model, 3)
    model = torchvision_detector("FasterRCNN", 7)
    model.roi_heads.box_predictor = nn.Linear(1024, 35)
    with pytest.raises(WorkbenchError, match="not as torchvision builds it"):
        surgery.replace_head(model, 3)


class DeeplySupervised(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.gate, self.side, self.fc = nn.Linear(4, 8), nn.Linear(8, 5), nn.Linear(5, 5), nn.Linear(8, 5)

    def forward(self, x):
        hidden = self.body(x)
        return (self.fc(hidden), self.side(self.gate(hidden))) if self.training else self.fc(hidden)


@pytest.mark.parametrize("inputs", [None, torch.ones(2, 4)])
def test_a_head_that_runs_only_in_training_is_found_by_a_run(inputs):
    model = DeeplySupervised()
    assert surgery.replace_head(model, 3, inputs=inputs).changed == ["fc", "side"]


def test_a_step_from_before_libraries_were_asked_draws_the_weights_that_it_did():
    from workbench.surgery.edit import perform_once
    from workbench.surgery.replacing.head import ReplaceHead

    model = transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES))
    plain = nn.ModuleDict({"classifier": nn.Linear(32, 2)})
    recorded = surgery.replace_head(plain, 5, seed=1).result["layers"]
    perform_once(ReplaceHead.from_step({"num_classes": 5, "seed": 1}, {"layers": recorded}, {}), model)
    assert torch.equal(model.classifier.weight, plain.classifier.weight)
    assert model.config.num_labels == 5


def test_a_box_head_trains_at_the_rate_of_the_head():
    depths = find_depths(Tree(TRANSFORMERS["detr"][0](3)))
    assert {depths[name] for name in depths if not name.startswith("model.")} == {
        depths["class_labels_classifier.bias"]
    }
    assert depths["bbox_predictor.layers.0.weight"].depth == depths["bbox_predictor.layers.0.weight"].top


def test_a_model_of_transformers_that_has_no_classes_is_refused():
    with pytest.raises(WorkbenchError, match="Nothing in a BertForMultipleChoice depends"):
        surgery.replace_head(transformers.BertForMultipleChoice(transformers.BertConfig(**SIZES)), 3)


def test_a_masked_language_model_is_left_with_no_idle_bias(tmp_path):
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=20, **ENCODER)).eval()
    tokens = torch.tensor([[3, 4, 5]])
    assert "predictions.bias" not in " ".join(Workbench(model, tokens).replace_head(24).notes)
    model(tokens, labels=tokens).loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    nn.init.normal_(model.cls.predictions.bias)
    model.save_pretrained(tmp_path)
    assert torch.equal(type(model).from_pretrained(tmp_path)(tokens).logits, model(tokens).logits)
