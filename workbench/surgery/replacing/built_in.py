"""The replacements that come with the package."""

from collections.abc import Mapping
from typing import Literal

import torch
from torch import nn

from workbench.base import arguments
from workbench.base.errors import WorkbenchError
from workbench.base.torch_private import BatchNorm, DropoutNd
from workbench.integrations import configs
from workbench.model.state.frozen_batch_norm import FrozenBatchNorm
from workbench.model.state.parameter_constraints import parameter_constraints
from workbench.model.structure import kinds
from workbench.surgery.parts import copied
from workbench.surgery.replacing.initializing import initialize
from workbench.surgery.replacing.registry import register_replacement


@register_replacement("activation", applies_to=kinds.is_activation)
def activation(
    old: nn.Module,
    to: Literal[
        "GELU", "ReLU", "SiLU", "Mish", "LeakyReLU", "ELU", "ReLU6", "Hardswish", "Softplus", "Tanh", "Sigmoid"
    ] = "GELU",
) -> nn.Module:
    """Another activation function."""
    new: nn.Module = getattr(nn, to)()
    return new


@register_replacement("group_norm", applies_to=lambda module: isinstance(module, BatchNorm | FrozenBatchNorm))
def group_norm(old: BatchNorm, groups: int = 32) -> nn.Module:
    """GroupNorm for BatchNorm, with its scale and shift. It takes the most groups, up to `groups`, that fit."""
    limit = min(arguments.whole_number("groups", groups, low=1), old.num_features)
    count = max(each for each in range(1, limit + 1) if old.num_features % each == 0)
    return _taking_over(old, nn.GroupNorm(count, old.num_features, old.eps, old.affine))


@register_replacement("frozen_batch_norm", applies_to=BatchNorm)
def frozen_batch_norm(old: BatchNorm) -> nn.Module:
    """BatchNorm fixed at its present statistics, scale and shift."""
    if old.running_mean is None:
        raise WorkbenchError("it keeps no running statistics to freeze.")
    dims = next((n for n in (1, 2, 3) if isinstance(old, getattr(nn, f"BatchNorm{n}d"))), None)
    return _taking_over(old, FrozenBatchNorm(old.num_features, old.eps, old.affine, dims))


def _taking_over(old: nn.Module, new: nn.Module) -> nn.Module:
    """`new` with the values of `old`, followed by any dropout and activation that were fused into `old`."""
    values = old.state_dict()
    new.load_state_dict({key: values[key].clone() for key in new.state_dict() if key in values}, False, assign=True)
    return nn.Sequential(new, *old.children()) if old._modules else new


@register_replacement("dropout", applies_to=DropoutNd)
def dropout(old: DropoutNd, p: float = 0.1) -> nn.Module:
    """Another dropout rate."""
    new = _clean_copy(old)
    new.p = arguments.share("p", p)  # type: ignore[assignment]
    return new


@register_replacement("identity")
def identity(old: nn.Module) -> nn.Module:
    """A layer that passes its input on."""
    return nn.Identity()


@register_replacement("fresh_weights")
def fresh_weights(old: nn.Module) -> nn.Module:
    """The same layer, initialized again as PyTorch would."""
    return initialized_copy(old, {})


def initialized_copy(old: nn.Module, known: Mapping[str, torch.Tensor]) -> nn.Module:
    new = _clean_copy(old)
    initialize(new, known)
    return new


def _clean_copy(old: nn.Module) -> nn.Module:
    """A copy with free parameters, which shares the original's config objects as its siblings do."""
    new = copied(old, configs.shared_configs(old))
    for each in new.modules():
        for kind in parameter_constraints():
            kind.put(each, {})
    return new
