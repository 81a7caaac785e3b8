"""Norms of gradients, for each layer and overall."""

import math
import numbers
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from workbench.base.errors import WorkbenchError
from workbench.model.structure.tree import Tree
from workbench.tensors.devices import as_float64
from workbench.tensors.shards import whole


def gradient_norm(source: nn.Module | Tensor | Iterable[Tensor], p: float = 2.0) -> float:
    """The p-norm of all the gradients of a model or of some parameters, as one vector. `p` may be `math.inf`.

    A tied parameter counts once, and one with no gradient counts as zero.
    """
    if isinstance(source, nn.Module):
        source = source.parameters()
    given = list(source) if isinstance(source, Iterable) and not isinstance(source, Tensor) else [source]
    if not all(isinstance(each, Tensor) for each in given):
        raise WorkbenchError("gradient_norm needs a model, a parameter or a list of parameters.")
    gradients = {id(each): each.grad for each in given if each.grad is not None}
    return combined(tensor_norms(gradients.values(), checked_order(p)), p)


def layer_gradient_norms(model: nn.Module, p: float = 2.0) -> dict[str, float]:
    """The p-norm of the gradients of each layer's own parameters, by path. Layers with no gradient are left out."""
    tree = Tree(model)
    gradients = {name: each.grad for name, each in tree.parameters.items() if each.grad is not None}
    by_layer: dict[str, list[float]] = {}
    for name, norm in zip(gradients, tensor_norms(gradients.values(), checked_order(p)), strict=True):
        by_layer.setdefault(tree.tensors[name].path, []).append(norm)
    return {path: combined(norms, p) for path, norms in by_layer.items()}


def checked_order(p: object) -> float:
    if isinstance(p, numbers.Real) and not isinstance(p, bool) and float(p) > 0:
        return float(p)
    raise WorkbenchError(f"p must be a number above 0, or math.inf, but it is {p!r}.")


def combined(norms: Sequence[float], p: float) -> float:
    """The norm of several vectors joined, from their own norms."""
    largest = math.nan if any(map(math.isnan, norms)) else max(norms, default=0.0)
    if math.isinf(p) or not 0 < largest < math.inf:
        return largest
    return float(largest * math.fsum((norm / largest) ** p for norm in norms) ** (1 / p))


def tensor_norms(tensors: Iterable[Tensor], p: float) -> list[float]:
    norms = []
    for tensor in tensors:
        values = tensor.detach().coalesce().values() if tensor.is_sparse else tensor.detach()
        if values.element_size() < 4:  # squares overflow in half precision
            values = values.float()
        if p > 2 and math.isfinite(p) and not values.is_complex():  # and high powers underflow in single
            values = as_float64(values)
        if math.isinf(p):  # a rank's shard may be empty, and then has no largest value
            values = whole(values)
        norms.append(whole(torch.linalg.vector_norm(values, p)) if values.numel() else values.new_zeros(()))
    return [float(norm) for norm in norms]  # only now, so that an accelerator is waited for once
