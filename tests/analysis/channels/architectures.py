"""Builders for the sweep: small versions of many real architectures, with seeded random weights."""

from functools import partial

import torch

from tests import zoo

TOKENS = {"vocab_size": 500, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ENCODER = {"hidden_size": 128, "intermediate_size": 320, "num_hidden_layers": 2, "num_attention_heads": 8}
TEXT = {**TOKENS, **ENCODER, "max_position_embeddings": 72}
GROUPED = {**TEXT, "num_key_value_heads": 4}
EXPERTS = {**GROUPED, "num_experts_per_tok": 2}
IMAGE = {**ENCODER, "image_size": 32, "patch_size": 8}
SEQUENCES = {
    **TOKENS,
    **{"d_model": 128, "decoder_start_token_id": 1, "max_position_embeddings": 72},
    **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in [("layers", 2), ("ffn_dim", 320)]},
    **{"encoder_attention_heads": 8, "decoder_attention_heads": 8},
}
T5 = {**TOKENS, "d_model": 128, "d_kv": 16, "d_ff": 320, "num_layers": 2, "num_heads": 8, "decoder_start_token_id": 0}
GPT = {**TOKENS, "n_embd": 128, "n_layer": 2, "n_head": 8, "n_positions": 72}
AUDIO = {
    **ENCODER,
    **{"vocab_size": 32, "conv_dim": (32, 32), "conv_stride": (5, 4), "conv_kernel": (10, 4)},
    **{"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4},
}
QUERY_WEIGHTS = (
    *(f".{name}.weight" for name in ("q", "q_proj", "q_lin", "query", "qkv", "qkv_proj", "c_attn")),
    *(f".{name}.weight" for name in ("q_b_proj", "in_proj_qkvz")),
    ".in_proj_weight",
)
BOTH = "input_ids decoder_input_ids"

# The class, the inputs that it takes, and its config.
TRANSFORMERS = {
    "albert": ("AlbertForSequenceClassification", "input_ids", {**TEXT, "embedding_size": 32}),
    "bart": ("BartForConditionalGeneration", BOTH, SEQUENCES),
    "beit": ("BeitForImageClassification", "pixel_values", {**IMAGE, "use_relative_position_bias": True}),
    "bloom": ("BloomForCausalLM", "input_ids", {**TOKENS, "hidden_size": 128, "n_layer": 2, "n_head": 8}),
    "codegen": ("CodeGenForCausalLM", "input_ids", {**GPT, "rotary_dim": 8}),
    "cohere": ("CohereForCausalLM", "input_ids", GROUPED),
    "convnext": ("ConvNextForImageClassification", "pixel_values", {"hidden_sizes": [16, 32, 48, 64]}),
    "deberta_v2": (
        "DebertaV2ForSequenceClassification",
        "input_ids",
        {**TEXT, "pooler_hidden_size": 128, "relative_attention": True, "pos_att_type": ["c2p", "p2c"]},
    ),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        "input_ids",
        {**EXPERTS, "num_key_value_heads": 8, "first_k_dense_replace": 1, "moe_intermediate_size": 96}
        | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "kv_lora_rank": 32, "q_lora_rank": 48}
        | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16},
    ),
    "deit": ("DeiTForImageClassificationWithTeacher", "pixel_values", IMAGE),
    "dinov2": ("Dinov2ForImageClassification", "pixel_values", IMAGE),
    "electra": ("ElectraForPreTraining", "input_ids", {**TEXT, "embedding_size": 64}),
    "falcon": (
        "FalconForCausalLM",
        "input_ids",
        {**TOKENS, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 8},
    ),
    "gemma": ("GemmaForCausalLM", "input_ids", {**GROUPED, "head_dim": 16}),
    "gemma2": ("Gemma2ForCausalLM", "input_ids", {**GROUPED, "head_dim": 16}),
    "gemma3": ("Gemma3ForCausalLM", "input_ids", {**GROUPED, "head_dim": 16}),
    "gpt_bigcode": ("GPTBigCodeForCausalLM", "input_ids", GPT),
    "gpt_neo": (
        "GPTNeoForCausalLM",
        "input_ids",
        {**TEXT, "num_layers": 2, "num_heads": 8, "attention_types": [[["global", "local"], 1]]},
    ),
    "gpt_neox": ("GPTNeoXForCausalLM", "input_ids", TEXT),
    "gptj": ("GPTJForCausalLM", "input_ids", {**GPT, "rotary_dim": 8}),
    "granite": ("GraniteForCausalLM", "input_ids", GROUPED),
    "hubert": ("HubertForCTC", "input_values", AUDIO),
    "llama": ("LlamaForCausalLM", "input_ids", GROUPED),
    "mamba": ("MambaForCausalLM", "input_ids", {**TOKENS, "hidden_size": 64, "num_hidden_layers": 2}),
    "marian": ("MarianMTModel", BOTH, SEQUENCES),
    "mistral": ("MistralForCausalLM", "input_ids", GROUPED),
    "mixtral": ("MixtralForCausalLM", "input_ids", {**EXPERTS, "num_local_experts": 4}),
    "mobilebert": (
        "MobileBertForSequenceClassification",
        "input_ids",
        {**TEXT, "embedding_size": 32, "intra_bottleneck_size": 64},
    ),
    "modernbert": ("ModernBertForSequenceClassification", "input_ids", {**TEXT, "cls_token_id": 1, "sep_token_id": 2}),
    "mpnet": ("MPNetForSequenceClassification", "input_ids", TEXT),
    "mpt": ("MptForCausalLM", "input_ids", {**TOKENS, "d_model": 128, "n_heads": 8, "n_layers": 2, "max_seq_len": 72}),
    "mt5": ("MT5ForConditionalGeneration", BOTH, {**T5, "num_decoder_layers": 2}),
    "olmo2": ("Olmo2ForCausalLM", "input_ids", GROUPED),
    "opt": ("OPTForCausalLM", "input_ids", {**TEXT, "ffn_dim": 320, "word_embed_proj_dim": 128}),
    "pegasus": ("PegasusForConditionalGeneration", BOTH, SEQUENCES),
    "phi": ("PhiForCausalLM", "input_ids", TEXT),
    "qwen2": ("Qwen2ForCausalLM", "input_ids", GROUPED),
    "qwen3": ("Qwen3ForCausalLM", "input_ids", {**GROUPED, "head_dim": 32}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", "input_ids", {**EXPERTS, "num_experts": 4, "moe_intermediate_size": 96}),
    "qwen3_next": (
        "Qwen3NextForCausalLM",
        "input_ids",
        {**EXPERTS, "head_dim": 16, "layer_types": ["linear_attention", "full_attention"], "num_experts": 4}
        | {"moe_intermediate_size": 96, "shared_expert_intermediate_size": 96}
        | {f"linear_{side}_head_dim": 8 for side in ("key", "value")}
        | {"linear_num_key_heads": 4, "linear_num_value_heads": 8},
    ),
    "roberta": ("RobertaForMaskedLM", "input_ids", TEXT),
    "roformer": ("RoFormerForSequenceClassification", "input_ids", {**TEXT, "embedding_size": 128}),
    "segformer": ("SegformerForSemanticSegmentation", "pixel_values", {}),
    "siglip": ("SiglipModel", "input_ids pixel_values", {"text_config": TEXT, "vision_config": IMAGE}),
    "stablelm": ("StableLmForCausalLM", "input_ids", GROUPED),
    "starcoder2": ("Starcoder2ForCausalLM", "input_ids", GROUPED),
    "swin": (
        "SwinForImageClassification",
        "pixel_values",
        {"image_size": 32, "patch_size": 2, "embed_dim": 32, "depths": [2, 2], "num_heads": [4, 8], "window_size": 4},
    ),
    "wav2vec2": ("Wav2Vec2ForCTC", "input_values", AUDIO),
    "xlnet": ("XLNetLMHeadModel", "input_ids", {**TOKENS, "d_model": 128, "n_layer": 2, "n_head": 8, "d_inner": 320}),
}


def from_transformers(name, **changes):
    kind, feeds, config = TRANSFORMERS[name]
    return zoo._build(zoo._hf, kind, feeds, **config | changes)


def _at_a_size_that_runs(make, channels, sides, *, fixed=False):
    """Small images keep the sweep quick. A model with a `fixed` size is built for the one that is tried."""
    model = None if fixed else make().eval()
    for side in sides:
        try:
            model = (make() if side == sides[-1] else make(img_size=side)).eval() if fixed else model
            with torch.no_grad():
                model(torch.zeros(1, channels, side, side))
        except Exception:
            if side == sides[-1]:
                raise
        else:
            return model, (torch.randn(2 if side < 100 else 1, channels, side, side),)


def from_timm(name):
    import timm

    config = timm.models.get_pretrained_cfg(name, allow_unregistered=True)
    channels, _, side = config.input_size if config else (3, 224, 224)
    fixed = bool(config and config.fixed_input_size)
    sides = [64, side] if fixed else [64, 84, 96, 128, side]
    make = partial(timm.create_model, name, num_classes=10)
    return zoo._build(_at_a_size_that_runs, make, channels, sides, fixed=fixed)


def from_torchvision(name):
    from torchvision.models import get_model

    options = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    options |= {"image_size": 64} if name.startswith("vit") else {}
    sides = [299] if name == "inception_v3" else [64, 224]
    return zoo._build(_at_a_size_that_runs, partial(get_model, name, num_classes=10, **options), 3, sides)


def build(name):
    """`name` is a library and a model, such as "timm/resnet18"."""
    library, model = name.split("/")
    return {"timm": from_timm, "torchvision": from_torchvision, "transformers": from_transformers}[library](model)
