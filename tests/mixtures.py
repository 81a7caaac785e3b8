"""Tiny mixtures of experts, in each of the ways that people store them."""

import re

import torch
import transformers
from torch import nn

SIZES = {
    **{"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    "num_experts_per_tok": 2,
}
# The family, its own sizes, and the axis of a stack along which the inputs run.
FAMILIES = {
    "mixtral": ({"num_local_experts": 4}, 2),
    "qwen2_moe": ({"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 4}, 2),
    "gpt_oss": ({"num_local_experts": 4, "intermediate_size": 32}, 1),
    "llama4_text": ({"num_local_experts": 4, "intermediate_size_mlp": 48}, 1),
}
# Those with 8 experts, which leaves room to remove some.
EIGHT_EXPERTS = {
    "mixtral": {"num_local_experts": 8},
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 16},
    "deepseek_v3": {
        **{"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "num_hidden_layers": 3},
        **{"moe_intermediate_size": 8, "num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 12},
        **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
    },
    "gpt_oss": {"num_local_experts": 8, "intermediate_size": 32},
    "llama4_text": {"num_local_experts": 8, "intermediate_size_mlp": 48},
}


def language_model(family, sizes=None, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | (sizes or FAMILIES[family][0]))
    return transformers.AutoModelForCausalLM.from_config(config, **options).eval()


def with_eight_experts(family, **options):
    """The experts weigh on the output, and no bias is zero, so a wrong cut shows."""
    model = language_model(family, EIGHT_EXPERTS[family], **options)
    for name, tensor in model.state_dict().items():
        if re.search(r"experts|gate|router", name) and not tensor.is_meta:
            tensor.normal_(0, 0.2)
    return model


def tokens(rows=2, seed=0):
    return torch.randint(3, 60, (rows, 12), generator=torch.Generator().manual_seed(seed))


class Handwritten(nn.Module):
    """No name says what anything is, and the matrices are square."""

    def __init__(self, equation="ti,eio->teo"):
        super().__init__()
        torch.manual_seed(0)
        self.equation, self.pick, self.last = equation, nn.Linear(8, 4), nn.Linear(8, 4)
        self.bank = nn.Parameter(torch.randn(4, 8, 8))

    def forward(self, x):
        shares = self.pick(x).softmax(-1)
        return self.last((torch.einsum(self.equation, x, self.bank) * shares[..., None]).sum(1)).softmax(-1)


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.pick, self.last = nn.Linear(8, 4), nn.Linear(8, 4)
        self.paths = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        chosen = self.pick(x).argmax(-1, keepdim=True)
        return self.last(sum(path(x) * (chosen == number) for number, path in enumerate(self.paths))).softmax(-1)


class TopTwo(nn.Module):
    """A list of experts as people write it, with a count under a name that does not say so."""

    def __init__(self):
        super().__init__()
        self.n, self.gate, self.shared = 6, nn.Linear(8, 6), nn.Sequential(nn.Linear(8, 6), nn.Linear(6, 8))
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(8, 6), nn.GELU(), nn.Linear(6, 8)) for _ in range(6))
        self.register_buffer("gain", torch.rand(6) + 0.5)

    def forward(self, x):
        weights, chosen = self.gate(x).softmax(-1).topk(2)
        weights, output = weights * self.gain[chosen], x + self.shared(x)
        for number in range(self.n):
            rows, slots = torch.where(chosen == number)
            output = output.index_add(0, rows, self.experts[number](x[rows]) * weights[rows, slots, None])
        return output


def top_two(block=TopTwo):
    torch.manual_seed(0)
    return nn.Sequential(block(), block(), nn.Linear(8, 6)).eval()
