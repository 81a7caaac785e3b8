"""Devices and seeds."""

import random

import numpy as np
import torch
from torch import nn

from workbench.base import arguments
from workbench.base.errors import WorkbenchError
from workbench.model.structure.tree import device_of


def default_device() -> torch.device:
    """The current accelerator (CUDA, MPS, XPU and so on) if one is available, and otherwise the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def model_device(model: nn.Module) -> torch.device:
    """The device of the model's first parameter or buffer. A model that has neither counts as being on the CPU."""
    if not isinstance(model, nn.Module):
        raise WorkbenchError(f"The model must be a torch.nn.Module, but it is a {type(model).__name__}.")
    return device_of(model) or torch.device("cpu")


def seed_everything(seed: int | None = None, *, deterministic: bool = False) -> int:
    """Seed Python, NumPy and PyTorch on every device, and return the seed. With no seed, a new one is drawn.

    `deterministic=True` also makes PyTorch use only algorithms that repeat exactly, which can be slower.
    """
    chosen = arguments.seed_or_new(seed)
    if chosen >= 2**32:
        raise WorkbenchError(f"seed must be below 2**32, which is NumPy's limit, but it is {chosen}.")
    if arguments.flag("deterministic", deterministic):
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = False
    random.seed(chosen)
    np.random.seed(chosen)
    torch.manual_seed(chosen)
    return chosen
