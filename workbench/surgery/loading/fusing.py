"""Splitting a checkpoint's fused projections for a model that has separate ones, and the other way round."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from workbench.checkpoints.reader import CheckpointReader
from workbench.checkpoints.stored import Shape, StoredTensor
from workbench.integrations.fused_projections import PARTS, groups_by_config, groups_in_model, split_name
from workbench.model.structure.tree import Tree, is_within, join

GroupCount = Callable[[str], int | None]  # for a fused tensor's name, as `groups_by_config` gives it


class Rearranged(NamedTuple):
    """`tensor` is None if the order of the fused rows is not known."""

    sources: list[str]
    name: str
    tensor: StoredTensor | None


def groups_in_checkpoint(checkpoint: CheckpointReader) -> GroupCount:
    """By the source itself if it is a model, and otherwise by the config.json beside it."""
    source = checkpoint._contents.root
    if isinstance(source, nn.Module):
        return partial(groups_in_model, tree=Tree(source))
    return lambda name: groups_by_config(name, checkpoint._side_config("config.json"))


def refit_projections(
    saved: Mapping[str, StoredTensor],
    shapes: Mapping[str, Shape],
    prefix_changes: Iterable[tuple[str, str]],
    saved_groups: GroupCount,
    model_groups: GroupCount,
) -> Iterator[Rearranged]:
    """`saved` and `shapes` are what has no partner yet. Paths may differ by one of the `prefix_changes`."""
    changes = {("", ""), *prefix_changes}
    saved_shapes = {name: tensor.shape for name, tensor in saved.items()}
    for fused, parts in _counterparts(saved_shapes, shapes, changes):
        sizes = [shapes[part][0] for part in parts]
        groups = _dividing(saved_groups(fused), sizes)
        for index, part in enumerate(parts):
            read = partial(_split, saved[fused], sizes, groups, index)
            yield Rearranged([fused], part, StoredTensor(shapes[part], saved[fused].dtype, read) if groups else None)
    for fused, parts in _counterparts(shapes, saved_shapes, {change[::-1] for change in changes}):
        groups = _dividing(model_groups(fused), [saved_shapes[part][0] for part in parts])
        read = partial(_joined, [saved[part] for part in parts], groups)
        yield Rearranged(parts, fused, StoredTensor(shapes[fused], saved[parts[0]].dtype, read) if groups else None)


def _counterparts(
    fused: Mapping[str, Shape], separate: Mapping[str, Shape], changes: set[tuple[str, str]]
) -> Iterator[tuple[str, list[str]]]:
    for name, shape in fused.items():
        parent, layer, leaf = split_name(name)
        if layer not in PARTS or not shape:
            continue
        paths = {f"{new}.{parent[len(old) :].lstrip('.')}".strip(".") for old, new in changes if is_within(parent, old)}
        found = [
            parts
            for parts in ([join(path, f"{part}.{leaf}") for part in names] for path in paths for names in PARTS[layer])
            if all(separate.get(part) and separate[part][1:] == shape[1:] for part in parts)
            and sum(separate[part][0] for part in parts) == shape[0]
        ]
        if len(found) == 1:
            yield name, found[0]


def _dividing(groups: int | None, sizes: list[int]) -> int:
    return groups if groups and not any(size % groups for size in sizes) else 0


def _split(fused: StoredTensor, sizes: list[int], groups: int, index: int) -> Tensor:
    parts: tuple[Tensor, ...] = (
        fused.values().unflatten(0, (groups, -1)).split([size // groups for size in sizes], dim=1)
    )
    return parts[index].flatten(0, 1)


def _joined(parts: list[StoredTensor], groups: int) -> Tensor:
    return torch.cat([part.values().unflatten(0, (groups, -1)) for part in parts], dim=1).flatten(0, 1)
