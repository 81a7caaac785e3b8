"""Fine-tuned copies of a model, and what a merge wrote."""

import copy

import torch

import workbench

METHODS = ("linear", "slerp", "task_arithmetic", "ties", "dare", "dare_ties")


def tuned(model, seed, step=0.05):
    other, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in other.parameters():
            parameter += step * torch.randn(parameter.shape, generator=generator, dtype=parameter.dtype)
        for name, buffer in other.named_buffers():
            if "running_" in name:
                buffer.copy_(0.1 + torch.rand(buffer.shape, generator=generator))
            elif "num_batches" in name:
                buffer += seed
    return other


def same_bits(a, b):
    a, b = (each.state_dict() if isinstance(each, torch.nn.Module) else each for each in (a, b))
    return a.keys() == b.keys() and all(a[name].dtype == b[name].dtype and torch.equal(a[name], b[name]) for name in a)


def written(folder):
    return dict(workbench.open_checkpoint(folder))
