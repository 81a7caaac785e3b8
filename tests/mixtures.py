"""Tiny mixtures of experts, in each of the ways that people store them."""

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


def language_model(family, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family][0])
    return transformers.AutoModelForCausalLM.from_config(config, **options).eval()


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
