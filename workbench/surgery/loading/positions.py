"""Position embeddings of images: which grid they are for, and resampling them to another."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from workbench.base.errors import WorkbenchError
from workbench.checkpoints.stored import Shape
from workbench.model.structure.tree import Layer, Slot, Tree

PatchGrid = tuple[int, int]
_NAME = re.compile(r"(?i)(pos(ition(al)?)?_?(emb|enc)\w*|position_bias_table)(\.weight)?$")
_TOKEN = re.compile(r"(?i)(cls|class|dist|distillation|reg|register)_?(tokens?|embedding)$")
_MOST_PREFIX_TOKENS = 16


@dataclass(frozen=True)
class Positions:
    """What the model says about one of its position embeddings."""

    grid: PatchGrid | None = None
    patch: PatchGrid | None = None


def as_grid(value: Any) -> PatchGrid | None:
    sides = (value, value) if isinstance(value, int) else value
    if isinstance(sides, list | tuple) and len(sides) == 2 and all(type(side) is int and side > 0 for side in sides):
        return sides[0], sides[1]
    return None


def positions_of(slot: Slot, tree: Tree) -> Positions | None:
    """None unless the tensor is a position embedding over two dimensions."""
    if not _NAME.search(slot.name) or not 2 <= slot.tensor.ndim <= 4:
        return None
    if slot.name.endswith("bias_table"):
        window = as_grid(getattr(slot.module, "window_size", None))
        return Positions(window and (2 * window[0] - 1, 2 * window[1] - 1))
    scope: Layer | None = tree.layers[slot.path]
    while scope is not None:
        beside = [child.module for child in scope.children if child.module is not slot.module]
        if any(isinstance(one, nn.Embedding) and one.embedding_dim == slot.tensor.shape[-1] for one in beside):
            return None  # beside a table of words, positions run along one line
        modules = [layer.module for layer in scope.walk()]
        patch = next(filter(None, (as_grid(getattr(one, "patch_size", None)) for one in modules)), None)
        if patch or any(isinstance(one, nn.Conv2d) or hasattr(one, "grid_size") for one in modules):
            grids = (grid for one in modules for grid in _stated_grids(one, patch))
            return Positions(next((grid for grid in grids if _fits(grid, tuple(slot.tensor.shape))), None), patch)
        scope = scope.parent
    return Positions() if slot.tensor.ndim > 2 else None


def _stated_grids(module: nn.Module, patch: PatchGrid | None) -> list[PatchGrid]:
    grids = [as_grid(getattr(module, name, None)) for name in ("grid_size", "patches_resolution", "grid")]
    grids += [grid_for(as_grid(getattr(module, name, None)), patch) for name in ("image_size", "img_size")]
    return [grid for grid in grids if grid]


def grid_for(image: PatchGrid | None, patch: PatchGrid | None) -> PatchGrid | None:
    return as_grid((image[0] // patch[0], image[1] // patch[1])) if image and patch else None


def _fits(grid: PatchGrid, shape: Shape) -> bool:
    return 0 <= shape[-2] - math.prod(grid) <= _MOST_PREFIX_TOKENS


def prefix_counts(name: str, shapes: Iterable[tuple[str, Shape]]) -> list[int]:
    """How many class, distillation and register tokens may lead the embedding `name`, by the tensors around it."""
    tokens = {
        other: math.prod(shape[:-1])
        for other, shape in shapes
        if _TOKEN.search(other) and name.startswith(other.rpartition(".")[0])
    }
    registers = sum(count for other, count in tokens.items() if "reg" in other.rpartition(".")[2])
    total = sum(tokens.values())
    return [total, total - registers, 0] if tokens and not name.endswith("bias_table") else [0, 1, 2]


def square_grid(tokens: int, prefixes: Iterable[int]) -> PatchGrid | None:
    for prefix in prefixes:
        side = math.isqrt(max(tokens - prefix, 0))
        if side and side * side == tokens - prefix:
            return side, side
    return None


def checked_grid(name: str, option: str, given: PatchGrid | None, shape: Shape, prefixes: list[int]) -> PatchGrid:
    """The given grid if it fits, or else the square one. Only the user can know any other."""
    if given is not None and _fits(given, shape):
        return given
    if given is None and (square := square_grid(shape[-2], prefixes)):
        return square
    side = "the checkpoint" if option == "grid" else "the model"
    cause = f"which does not fit {option}={given}" if given else "which is no square grid"
    raise WorkbenchError(
        f"{name!r} has {shape[-2]} positions in {side}, {cause}. To resample it, give its grid of patches as "
        f"{option}=(rows, columns); to leave it out, use drop=."
    )


def resize_grid(values: Tensor, grid: PatchGrid) -> Tensor:
    """Resample (batch, features, height, width) with timm's settings."""
    exact = values if values.dtype == torch.float64 else values.float()
    return functional.interpolate(exact, size=grid, mode="bicubic", antialias=True).to(values.dtype)


def resample_tokens(old: PatchGrid, new: PatchGrid, saved: Tensor, present: Tensor) -> Tensor:
    """Embeddings (..., prefix + rows × columns, features) for the grid `new`, in the shape of `present`.

    Prefix tokens are copied. Those that only the model has keep their present values.
    """
    result = torch.zeros_like(present, device="cpu") if present.is_meta else present.detach().to("cpu", copy=True)
    tokens, result = saved.flatten(0, -2), result.flatten(0, -2)
    old_prefix, new_prefix = len(tokens) - math.prod(old), len(result) - math.prod(new)
    shared = min(old_prefix, new_prefix)
    result[:shared] = tokens[:shared]
    image = tokens[old_prefix:].reshape(1, *old, -1).permute(0, 3, 1, 2)
    result[new_prefix:] = (image if old == new else resize_grid(image, new)).permute(0, 2, 3, 1).flatten(0, 2)
    return result.reshape(present.shape)
