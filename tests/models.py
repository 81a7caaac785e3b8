"""Small models for the tests, a training step, and a snapshot of everything that an undo must bring back."""

import copy

import torch
from torch import nn

from workbench import surgery
from workbench.model.state.grids import GRIDS
from workbench.model.structure.tree import Tree


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.bn, self.act = nn.Conv2d(width, 12, 3, padding=1), nn.BatchNorm2d(12), nn.ReLU()
        self.conv2 = nn.Conv2d(12, width, 1)

    def forward(self, x):
        return x + self.conv2(self.act(self.bn(self.conv1(x))))


class ConvNet(nn.Module):
    def __init__(self, classes=5, depth=3):
        super().__init__()
        self.num_classes = classes
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        self.blocks = nn.Sequential(*(Block(8) for _ in range(depth)))
        self.drop = nn.Dropout(0.1)
        self.fc = nn.Linear(8, classes)

    def forward(self, x):
        return self.fc(self.drop(self.blocks(self.stem(x)).mean((2, 3))))


def convnet(seed=0, **options):
    torch.manual_seed(seed)
    return ConvNet(**options)


def images():
    return torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(1))


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))


def rows():
    return torch.randn(6, 8, generator=torch.Generator().manual_seed(1))


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()


def tokens():
    return torch.randint(50, (2, 7), generator=torch.Generator().manual_seed(1))


def train(model, inputs, optimizer, steps=1):
    def closure():
        optimizer.zero_grad()
        output = model(inputs)
        loss = (getattr(output, "logits", output) - 1).square().mean()
        loss.backward()
        return loss

    return [optimizer.step(closure) for _ in range(steps)][-1]


def snapshot(model):
    def bits(tensor):
        return tensor.dtype, tuple(tensor.shape), tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes()

    def settings(module):
        plain = (bool, int, float, str, tuple, type(None))
        found = {key: value for key, value in vars(module).items() if isinstance(value, plain)}
        hooks = len(module._forward_hooks), len(module._forward_pre_hooks)
        return type(module), found, "train" in vars(module), "forward" in vars(module), hooks

    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    first_names, config = {}, getattr(model, "config", None)
    return {
        "keys": list(model.state_dict()),
        "tensors": {name: (bits(tensor), tensor.requires_grad) for name, tensor in tensors},
        "ties": {name: first_names.setdefault(id(tensor), name) for name, tensor in tensors},
        "modules": {path: settings(module) for path, module in model.named_modules(remove_duplicate=False)},
        "masks": {name: bits(mask) for name, mask in surgery.get_masks(model).items()},
        "grids": {name: bits(grid.encoded) for name, grid in GRIDS.by_name(Tree(model)).items()},
        "config": copy.deepcopy(config.to_dict() if hasattr(config, "to_dict") else config and dict(config)),
    }
