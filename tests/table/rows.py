"""The rows of the table: tiny versions of the models that people use, with seeded random weights."""

import functools
import warnings
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.utils import parametrizations

from tests import mixtures, zoo


@dataclass(frozen=True)
class Row:
    make: Callable[[], nn.Module]
    draw: Callable[[], object]  # example inputs
    labels: Callable[[object], dict] | None = None  # for the model's own loss. Ids 0 and 1 survive every edit.

    def model(self, seed=0):
        torch.manual_seed(seed)
        model = self.make().eval()
        with torch.no_grad():  # zero biases, gates and LoRA factors would hide a layer from every comparison
            for tensor in model.state_dict().values():
                if tensor.is_floating_point() and tensor.min() == tensor.max():
                    tensor.add_(0.05 * torch.randn_like(tensor))
        return model

    def inputs(self, seed=0):
        torch.manual_seed(seed)
        return self.draw()

    def loss(self, model):
        inputs = self.inputs(9)
        if self.labels is None:
            return sum((each - 1).square().mean() for each in zoo.outputs(zoo.call(model, inputs)))
        output = (
            model(**inputs, **self.labels(inputs))
            if isinstance(inputs, dict)
            else model(*inputs, **self.labels(inputs))
        )
        return output["loss"] if "loss" in output else sum(output.values())


def _text():
    return {"input_ids": torch.randint(3, 60, (2, 12))}


def _images(size=16):
    return torch.randn(2, 3, size, size)


def _next_tokens(inputs):
    return {"labels": inputs.get("decoder_input_ids", inputs.get("input_ids"))}


def _zeros(*shape):
    return lambda inputs: {"labels": torch.zeros(shape, dtype=torch.long)}


def _transformers(cls, draw=_text, labels=_next_tokens, **sizes):
    def make():
        import transformers

        model_class = getattr(transformers, cls)
        settings = {key: dict(value) if isinstance(value, dict) else value for key, value in sizes.items()}
        return model_class(model_class.config_class(**settings))

    return Row(make, draw, labels)


def _diffusers(cls, draw, **sizes):
    def make():
        import diffusers

        return getattr(diffusers, cls)(**sizes)

    return Row(make, draw)


def _timm(name, size, **sizes):
    def make():
        import timm

        return timm.create_model(name, num_classes=5, **sizes)

    return Row(make, lambda: (_images(size),))


def _peft():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(ROWS["Llama"].make(), config)


def _backbone():
    from torchvision.models.resnet import BasicBlock

    stem = {"conv1": nn.Conv2d(3, 16, 4, 4, bias=False), "bn1": nn.BatchNorm2d(16), "relu": nn.ReLU()}
    backbone = nn.Sequential(OrderedDict(**stem, layer1=nn.Sequential(BasicBlock(16, 16), BasicBlock(16, 16))))
    backbone.out_channels = 16
    return backbone


def _detector(make):
    def with_options():
        from torchvision.models import detection

        anchors = detection.anchor_utils.AnchorGenerator(((8, 12),), ((1.0,),))
        return make(detection, anchors, {"min_size": 32, "max_size": 32})

    def targets(inputs):
        return {"targets": [{"boxes": torch.tensor([[4.0, 4, 14, 16]]), "labels": torch.tensor([1])}] * 2}

    return Row(with_options, lambda: (list(torch.rand(2, 3, 32, 32)),), targets)


def _faster_rcnn(detection, anchors, options):
    from torchvision.ops import MultiScaleRoIAlign

    return detection.FasterRCNN(
        _backbone(),
        rpn_anchor_generator=anchors,
        rpn_post_nms_top_n_test=8,
        rpn_post_nms_top_n_train=8,
        box_roi_pool=MultiScaleRoIAlign(["0"], 2, 1),
        box_head=detection.faster_rcnn.TwoMLPHead(64, 32),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(32, 5),
        box_detections_per_img=4,
        **options,
    )


def _retinanet(detection, anchors, options):
    options |= {"score_thresh": 0, "topk_candidates": 20, "detections_per_img": 4}
    return detection.RetinaNet(_backbone(), 5, anchor_generator=anchors, **options)


def _fcn():
    from torchvision.models._utils import IntermediateLayerGetter
    from torchvision.models.segmentation import fcn

    backbone = IntermediateLayerGetter(_backbone(), {"relu": "aux", "layer1": "out"})
    return fcn.FCN(backbone, fcn.FCNHead(16, 5), fcn.FCNHead(16, 5))


class Residual(nn.Module):
    def __init__(self, normed):
        super().__init__()
        self.act, self.conv1, self.conv2 = (
            nn.LeakyReLU(0.1),
            normed(nn.Conv1d(8, 16, 3, padding=1)),
            normed(nn.Conv1d(16, 8, 1)),
        )

    def forward(self, x):
        return x + self.conv2(self.act(self.conv1(self.act(x))))


class Vocoder(nn.Module):
    """HiFi-GAN's layout: every convolution is weight-normalized, and one is transposed."""

    def __init__(self, normed):
        super().__init__()
        with warnings.catch_warnings(action="ignore"):  # the hook is deprecated, and most vocoders still use it
            self.conv_pre = normed(nn.Conv1d(4, 16, 3, padding=1))
            self.up = normed(nn.ConvTranspose1d(16, 8, 4, 2, padding=1))
            self.blocks = nn.Sequential(Residual(normed), Residual(normed))
            self.conv_post = normed(nn.Conv1d(8, 1, 3, padding=1))

    def forward(self, mel):
        return self.conv_post(self.blocks(self.up(self.conv_pre(mel).relu()))).tanh()


def _vocoder(normed):
    return Row(functools.partial(Vocoder, normed), lambda: (torch.randn(2, 4, 16),))


def _image_and_text():
    ids = _text()["input_ids"]
    ids[:, 1:5] = 63
    return {"input_ids": ids, "pixel_values": _images()}


def _detr_labels(inputs):
    return {"labels": [{"class_labels": torch.tensor([1]), "boxes": torch.tensor([[0.5, 0.5, 0.2, 0.3]])}] * 2}


def _noisy(**more):
    return {"timestep": torch.tensor([3, 500]), **more}


_TOKENS = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_ENCODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER = {**_TOKENS, **_ENCODER, "num_key_value_heads": 2, "head_dim": 8}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_BOTH = {"d_model": 32} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
}
_RESNET = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [16], "depths": [1], "layer_type": "basic"}

ROWS = {
    "Llama": _transformers("LlamaForCausalLM", **_DECODER),
    "GPT-2": _transformers("GPT2LMHeadModel", **_TOKENS, n_embd=32, n_layer=2, n_head=4, n_positions=32),
    "Gemma 3": _transformers(
        "Gemma3ForCausalLM", **_DECODER, sliding_window=4, layer_types=["sliding_attention", "full_attention"]
    ),
    "Mixtral": _transformers("MixtralForCausalLM", **mixtures.SIZES, num_local_experts=4),
    "Qwen3-MoE": _transformers("Qwen3MoeForCausalLM", **_DECODER, **_EXPERTS, num_experts=4),
    "DeepSeek-V3": _transformers(
        "DeepseekV3ForCausalLM",
        **_TOKENS | _ENCODER | _EXPERTS | {"num_hidden_layers": 3, "num_key_value_heads": 4},
        **{"first_k_dense_replace": 1, "n_routed_experts": 4, "n_group": 2, "topk_group": 1},
        **{"q_lora_rank": 16, "kv_lora_rank": 12, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8},
    ),
    "GPT-OSS": _transformers("GptOssForCausalLM", **mixtures.SIZES | mixtures.FAMILIES["gpt_oss"][0]),
    "Mamba": _transformers("MambaForCausalLM", **_TOKENS, hidden_size=16, state_size=4, num_hidden_layers=2),
    "Llama with peft": Row(_peft, _text, _next_tokens),
    "BERT": _transformers(
        "BertForSequenceClassification",
        _text,
        _zeros(2),
        **_TOKENS,
        **_ENCODER,
        max_position_embeddings=32,
        num_labels=5,
    ),
    "T5": _transformers(
        "T5ForConditionalGeneration",
        lambda: _text() | {"decoder_input_ids": torch.randint(3, 60, (2, 6))},
        **_TOKENS,
        **{"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0},
    ),
    "Whisper": _transformers(
        "WhisperForConditionalGeneration",
        lambda: {"input_features": torch.randn(2, 8, 20), "decoder_input_ids": torch.randint(3, 60, (2, 6))},
        **_TOKENS | _BOTH,
        **{"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 32},
        **{"decoder_start_token_id": 1, "begin_suppress_tokens": None},
    ),
    "LLaVA": _transformers(
        "LlavaForConditionalGeneration",
        _image_and_text,
        text_config={"model_type": "llama", **_DECODER},
        vision_config={"model_type": "clip_vision_model", **_ENCODER, "image_size": 16, "patch_size": 8},
        image_token_index=63,
        image_seq_length=4,
    ),
    "Wav2Vec2 CTC": _transformers(
        "Wav2Vec2ForCTC",
        lambda: {"input_values": torch.randn(2, 200)},
        lambda inputs: {"labels": torch.ones(2, 1, dtype=torch.long)},
        **_TOKENS | _ENCODER | {"vocab_size": 12, "mask_time_length": 2, "layerdrop": 0.0},
        **{"conv_dim": [16, 16], "conv_stride": [4, 3], "conv_kernel": [8, 4]},
        **{"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
    ),
    "DETR": _transformers(
        "DetrForObjectDetection",
        lambda: {"pixel_values": _images()},
        _detr_labels,
        **_BOTH,
        backbone_config=_RESNET,
        num_queries=6,
        num_labels=5,
    ),
    "Faster R-CNN": _detector(_faster_rcnn),
    "RetinaNet": _detector(_retinanet),
    "FCN": Row(_fcn, lambda: (_images(),)),
    "SegFormer": _transformers(
        "SegformerForSemanticSegmentation",
        lambda: {"pixel_values": _images()},
        _zeros(2, 16, 16),
        **{"num_encoder_blocks": 2, "depths": [1, 2], "sr_ratios": [2, 1], "hidden_sizes": [8, 16]},
        **{"patch_sizes": [7, 3], "strides": [4, 2], "num_attention_heads": [1, 2], "mlp_ratios": [2, 2]},
        **{"decoder_hidden_size": 16, "num_labels": 5},
    ),
    "UNet": _diffusers(
        "UNet2DConditionModel",
        lambda: _noisy(sample=torch.randn(2, 4, 4, 4), encoder_hidden_states=torch.randn(2, 3, 12)),
        **{"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 2},
        **{"down_block_types": ("DownBlock2D", "DownBlock2D"), "up_block_types": ("UpBlock2D", "UpBlock2D")},
        **{"cross_attention_dim": 12, "attention_head_dim": 2, "sample_size": 4},
    ),
    "DiT": _diffusers(
        "DiTTransformer2DModel",
        lambda: _noisy(hidden_states=torch.randn(2, 4, 4, 4), class_labels=torch.tensor([0, 1])),
        **{"num_attention_heads": 4, "attention_head_dim": 4, "num_layers": 2, "sample_size": 4},
        num_embeds_ada_norm=10,
    ),
    "Vocoder": _vocoder(parametrizations.weight_norm),
    "Vocoder with hooks": _vocoder(nn.utils.weight_norm),
    "timm ViT": _timm(
        "vit_tiny_patch16_224", 16, img_size=16, patch_size=4, embed_dim=32, depth=2, num_heads=4, mlp_ratio=2
    ),
    "timm ResNet": _timm("resnet18", 32, layers=(2, 1, 1, 1), channels=(8, 16, 16, 16), stem_type="deep", stem_width=4),
    "timm ConvNeXt": _timm("convnext_atto", 32, depths=(1, 1, 2, 1), dims=(8, 8, 16, 16)),
}
