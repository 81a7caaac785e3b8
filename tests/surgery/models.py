"""Small models, each built the same every time, and ways to compare them."""

import copy
import functools

import torch
from torch import nn

from tests.zoo import _build, _hf, call, outputs


class Block(nn.Module):
    def __init__(self, inputs, width, stride=1):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        self.down = nn.Conv2d(inputs, width, 1, stride) if stride > 1 else None

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += x if self.down is None else self.down(x)
        return self.relu(y)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
        self.layer1 = nn.Sequential(Block(8, 8), Block(8, 8))
        self.layer2 = nn.Sequential(Block(8, 16, 2), Block(16, 16))
        self.pool, self.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(16, 5)

    def forward(self, x):
        return self.fc(self.pool(self.layer2(self.layer1(self.stem(x)))).flatten(1))


def _encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1, batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(layer, 2), nn.Linear(16, 3)), (torch.randn(2, 5, 16),)


_TOKENS = {"vocab_size": 500, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LAYERS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_MAKERS = {
    "net": lambda: (Net(), (torch.randn(2, 3, 16, 16),)),
    "encoder": _encoder,
    "gpt2": lambda: _hf("GPT2LMHeadModel", "input_ids", **_TOKENS, n_embd=16, n_layer=2, n_head=2, n_positions=32),
    "llama": lambda: _hf("LlamaForCausalLM", "input_ids", **_TOKENS, **_LAYERS),
    "qwen3": lambda: _hf("Qwen3ForCausalLM", "input_ids", **_TOKENS, **_LAYERS, num_key_value_heads=1, head_dim=8),
    "bert": lambda: _hf("BertForMaskedLM", "input_ids", **_TOKENS, **_LAYERS, max_position_embeddings=32),
}


@functools.cache
def _built(name):
    return _build(_MAKERS[name])


def build(name):
    """A model in eval mode, and its inputs."""
    return copy.deepcopy(_built(name))


@torch.no_grad()
def run(model, inputs):
    return outputs(call(model, inputs))[0]


def train(model, inputs, optimizer=None, steps=2):
    optimizer = optimizer or torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2)
    model.train()
    for _ in range(steps):
        optimizer.zero_grad()
        outputs(call(model, inputs))[0].sin().mean().backward()
        optimizer.step()
    model.eval()


def state(model):
    """All that an exact undo must bring back."""
    return {
        "values": [(name, tensor.shape, tensor.numpy().tobytes()) for name, tensor in model.state_dict().items()],
        "trainable": [(name, p.requires_grad) for name, p in model.named_parameters()],
        "layers": [
            (name, type(each), each.training, sorted(vars(each)), len(each._forward_hooks), each.extra_repr())
            for name, each in model.named_modules()
        ],
        "config": model.config.to_dict() if hasattr(model, "config") else None,
    }
