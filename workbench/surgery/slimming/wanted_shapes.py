"""The shape that each tensor of a model must take in order to match a narrower source."""

import os
from collections.abc import Mapping
from typing import Any

from workbench.base.errors import WorkbenchError, quoted
from workbench.base.files import as_path
from workbench.base.torch_private import ConvNd
from workbench.checkpoints.reader import read_checkpoint
from workbench.model.structure.heads import find_heads
from workbench.model.structure.tree import Layer, Slot, Tree
from workbench.model.structure.wrappers import without_wrappers
from workbench.surgery.slimming import shape_files
from workbench.tensors.chunks import Shape

_FOLLOW_THE_WEIGHT = ("bias", "running_mean", "running_var")


def wanted_shapes(tree: Tree, source: Any) -> dict[str, Shape]:
    """Only the tensors that must shrink, each under its first name."""
    shapes, name, is_shape_file = _read(source)
    known = {key: shape for key, shape in shapes.items() if key in tree.tensors}
    if shapes and not known:
        raise WorkbenchError(
            f"No tensor of {name} is in this model: it has {quoted(shapes, 3)}, and the model has "
            f"{quoted(tree.tensors, 3)}. Build the architecture that it was pruned from."
        )
    outer = _outer_axes(tree)
    wanted = {}
    for key, shape in known.items():
        slot = tree.tensors[key]
        present = tuple(slot.tensor.shape)
        if shape == present:
            continue
        if len(shape) != len(present) or 0 in shape or (_is_kernel(slot) and shape[2:] != present[2:]):
            raise WorkbenchError(
                f"{key!r} has the shape {shape} in {name} and {present} in the model, which differ in more than "
                "width. Build the architecture that it was pruned from."
            )
        sizes = list(shape)
        for dim, size in enumerate(shape):
            if (id(slot.tensor), dim) in outer and (is_shape_file or size > present[dim]):
                sizes[dim] = present[dim]
            elif size > present[dim]:
                raise WorkbenchError(
                    f"{key!r} is wider in {name}, {shape}, than in the model, {present}. resize_to only narrows: "
                    "build the architecture that it was pruned from."
                )
        wanted[tree.first_name(slot.tensor)] = tuple(sizes)
    for key, shape in list(wanted.items()):
        slot = tree.tensors[key]
        for sibling in tree.layers[slot.path].tensors if slot.key == "weight" else []:
            # timm's files list only weights, and their entries for the rest are not always kept up to date.
            if sibling.key in _FOLLOW_THE_WEIGHT and (is_shape_file or sibling.name not in known):
                wanted[tree.first_name(sibling.tensor)] = _following(sibling, slot, shape)
    return {key: shape for key, shape in wanted.items() if shape != tree.tensors[key].tensor.shape}


def _read(source: Any) -> tuple[dict[str, Shape], str, bool]:
    """The shapes, what to call their source, and whether it is a shape file."""
    if isinstance(source, dict) and all(isinstance(shape, list | tuple) for shape in source.values()):
        if not all(isinstance(key, str) and all(type(n) is int and n >= 0 for n in v) for key, v in source.items()):
            raise WorkbenchError("Shapes must map each tensor's name to a list of whole numbers.")
        return {key: tuple(shape) for key, shape in source.items()}, "the given shapes", False
    if isinstance(source, str) and shape_files.is_shape_text(source):
        return _unwrapped(shape_files.parse_shapes(source, "the shape text")), "the shape text", True
    if isinstance(source, str | os.PathLike) and shape_files.is_shape_file(path := as_path(source)):
        return _unwrapped(shape_files.read_shapes(path)), f"'{path}'", True
    checkpoint = read_checkpoint(source)
    if not checkpoint:
        raise WorkbenchError(f"'{checkpoint.name}' has no weights, so it gives no widths. Use another file.")
    return {key: tuple(shape) for key, shape in checkpoint.shapes.items()}, f"'{checkpoint.name}'", False


def _unwrapped(shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    return {short: shapes[name] for name, short in without_wrappers(shapes).items()}


def _is_kernel(slot: Slot) -> bool:
    return slot.key == "weight" and isinstance(slot.module, ConvNd)


def _outer_axes(tree: Tree) -> set[tuple[int, int]]:
    """The classifier's outputs and the first convolution's inputs, which belong to the task and not to the pruning."""
    axes = {(id(slot.tensor), 0) for head in find_heads(tree) for slot in head.tensors}
    weighted: list[Layer] = [layer for layer in tree.layers.values() if "weight" in layer.module._parameters]
    if weighted and isinstance(first := weighted[0].module, ConvNd) and first.in_channels <= 16:
        axes.add((id(first.weight), 1))
    return axes


def _following(sibling: Slot, weight: Slot, shape: Shape) -> Shape:
    """The shape of a bias or a statistic whose weight takes `shape`."""
    own, before = tuple(sibling.tensor.shape), tuple(weight.tensor.shape)
    if own == before:
        return shape
    if isinstance(conv := weight.module, ConvNd) and conv.transposed:
        return (shape[0] if conv.groups == conv.in_channels == own[0] > 1 else shape[1] * conv.groups,)
    axes = [dim for dim, size in enumerate(before[:2]) if own == (size,)]
    return (shape[axes[-1] if hasattr(weight.module, "nf") else axes[0]],) if axes else own
