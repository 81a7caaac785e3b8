"""Small transformers models for loading their own saved folders: those of the slimming sweep, and more."""

import copy

import torch

from tests.analysis.channels.architectures import ENCODER, EXPERTS, IMAGE, TRANSFORMERS

_RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 1, 1]}
_DETR = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
_RT_DETR = {**_DETR, "encoder_hidden_dim": 32, "encoder_in_channels": [16, 24, 32], "decoder_in_channels": [32] * 3}
_MOE = {**EXPERTS, "num_experts": 12, "moe_intermediate_size": 48}
_LOCAL_MOE = {**EXPERTS, "num_local_experts": 12}


def _backbone(*stages, kind="resnet"):
    return {"backbone_config": {"model_type": kind, **_RESNET, "out_features": [f"stage{n}" for n in stages]}}


# The class, and its config.
MODELS = {name: (kind, config) for name, (kind, _, config) in TRANSFORMERS.items()} | {
    "qwen2_moe": ("Qwen2MoeForCausalLM", {**_MOE, "shared_expert_intermediate_size": 64}),
    "olmoe": ("OlmoeForCausalLM", {**EXPERTS, "num_experts": 12}),
    "phimoe": ("PhimoeForCausalLM", _LOCAL_MOE),
    "granitemoe": ("GraniteMoeForCausalLM", _LOCAL_MOE),
    "gpt_oss": ("GptOssForCausalLM", {**_LOCAL_MOE, "head_dim": 16}),
    "jamba": ("JambaForCausalLM", {**EXPERTS, "num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1}),
    "detr": ("DetrForObjectDetection", _DETR | _backbone(4)),
    "conditional_detr": ("ConditionalDetrForObjectDetection", _DETR | _backbone(4)),
    "deformable_detr": ("DeformableDetrForObjectDetection", _DETR | _backbone(2, 3, 4)),
    "rt_detr": ("RTDetrForObjectDetection", _RT_DETR | _backbone(2, 3, 4, kind="rt_detr_resnet")),
    "rt_detr_v2": ("RTDetrV2ForObjectDetection", _RT_DETR | _backbone(2, 3, 4, kind="rt_detr_resnet")),
    "table_transformer": ("TableTransformerForObjectDetection", _DETR | _backbone(4)),
    "yolos": ("YolosForObjectDetection", {**ENCODER, "image_size": [32, 32], "patch_size": 8}),
    "dinov2_swiglu": ("Dinov2Model", {**IMAGE, "use_swiglu_ffn": True}),
    "vit": ("ViTForImageClassification", IMAGE),
}
# Experts, a split tensor, renamings within a backbone, ties, and tensors that are never saved.
QUICK = ("qwen2_moe", "mixtral", "dinov2_swiglu", "detr", "rt_detr", "vit", "marian", "wav2vec2")


def build(name, seed, **changes):
    """Every tensor that the model saves is random, so that none can be right by chance."""
    import transformers

    kind, config = MODELS[name]
    kind = getattr(transformers, kind)
    model = kind(kind.config_class(**copy.deepcopy(config) | changes)).eval()
    return randomized(model, seed, but=model._keys_to_ignore_on_save)


def randomized(model, seed, but=()):
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and name not in but:
            tensor.uniform_(0.01, 0.1, generator=generator)
    return model
