"""Weights that PyTorch computes from other tensors: pruning masks, weight norm, spectral norm, parametrizations."""

import re
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from workbench.base.errors import WorkbenchError
from workbench.checkpoints.companions.group import Group, present, split_name
from workbench.checkpoints.stored import StoredTensor, Tensors
from workbench.tensors.casting import widened

_PARAMETRIZED = re.compile(r"(.*\.|)parametrizations\.([^.]+)\..+")
_CONVERGED = 0.9  # the cosine between u and W v, once power iteration has run


class MaskedTensor(Group):
    """`weight_orig` and `weight_mask`, as torch.nn.utils.prune saves them."""

    __slots__ = ("mask",)

    def __init__(self, name: str, parts: Tensors) -> None:
        super().__init__("pruning mask", name, parts, torch.mul)
        self.mask = parts[f"{name}_mask"]


def find_reparametrized(tensors: Tensors) -> Iterator[Group]:
    parametrized: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if "parametrizations." in name and (found := _PARAMETRIZED.fullmatch(name)):
            parametrized[found[1] + found[2]][name] = tensor
        elif name.endswith(("_orig", "_g")) and (plain := name.rpartition("_")[0]) not in tensors:
            mask = tensors.get(f"{plain}_mask")
            if name.endswith("_orig") and mask is not None and mask.shape == tensor.shape:
                yield MaskedTensor(plain, present(tensors, name, f"{plain}_mask"))
            elif name.endswith("_orig"):
                yield from _spectral_norm(plain, tensors)
            elif "weight" in split_name(name)[1]:  # RWKV's `time_mix_g` and `time_mix_v` are no pair
                yield from _weight_norm(plain, tensors)
    for plain, parts in parametrized.items():
        known = next(_weight_norm(plain, parts), None) or next(_spectral_norm(plain, parts), None)
        yield known if known and len(known.parts) == len(parts) else _unknown(plain, parts)


def _in_both_forms(plain: str, as_hook: tuple[str, ...], as_parametrization: tuple[str, ...]) -> list[list[str]]:
    layer, leaf = split_name(plain)
    return [
        [plain + suffix for suffix in as_hook],
        [f"{layer}parametrizations.{leaf}.{key}" for key in as_parametrization],
    ]


def _spelled(group: Group, forms: list[list[str]]) -> Group:
    group.spellings = [dict(zip(group.parts, names, strict=True)) for names in forms]
    return group


def _weight_norm(plain: str, tensors: Tensors) -> Iterator[Group]:
    forms = _in_both_forms(plain, ("_v", "_g"), ("original1", "original0"))
    for names in forms:
        if len(parts := present(tensors, *names)) == 2:
            v, g = (part.shape for part in parts.values())
            kept = [axis for axis, size in enumerate(g) if size != 1]
            if len(g) in (0, len(v)) and len(kept) < 2 and all(g[axis] == v[axis] for axis in kept):
                yield _spelled(Group("weight norm", plain, parts, _normalized), forms)


def _normalized(v: Tensor, g: Tensor) -> Tensor:
    axis = next((axis for axis, size in enumerate(g.shape) if size != 1), -1)
    return widened(v) * (widened(g) / torch.norm_except_dim(widened(v), 2, axis))


def _spectral_norm(plain: str, tensors: Tensors) -> Iterator[Group]:
    forms = _in_both_forms(plain, ("_orig", "_u", "_v"), ("original", "0._u", "0._v"))
    for names in forms:
        if len(parts := present(tensors, *names)) == 3:
            weight, u, v = parts.values()
            if u.numel in weight.shape and u.numel * v.numel == weight.numel:
                yield _spelled(Group("spectral norm", plain, parts, _over_sigma), forms)


def _over_sigma(weight: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """The weight in eval mode. A transposed convolution has its outputs on axis 1, which only `u` and `v` can show."""
    weight, u, v = widened(weight), widened(u), widened(v)
    axes = [axis for axis, size in enumerate(weight.shape) if size == len(u)]
    products = [weight.movedim(axis, 0).reshape(len(u), -1) @ v for axis in axes]
    best = max(products, key=lambda product: float(u @ product))
    if functional.cosine_similarity(u, best, dim=0) > _CONVERGED:
        return weight / (u @ best)
    if weight.ndim > 2 and axes[:2] == [0, 1]:
        raise WorkbenchError(
            "A convolution under spectral norm was saved before any training pass, so the checkpoint does not show "
            "whether it is transposed. Load it into a model that has the same spectral norm."
        )
    return weight / (u @ products[0])


def _unknown(plain: str, parts: Tensors) -> Group:
    problem = (
        "it is computed by a parametrization whose code is not in the checkpoint. Register the same one on the model, "
        "or save the weights after torch.nn.utils.parametrize.remove_parametrizations"
    )
    return Group("parametrization", plain, parts, problem)
