"""Fitting uneven widths into a config. Padding is a cut in reverse, so channel analysis says where the zeros go."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from workbench.analysis.channels.analysis import Analysis, Kept
from workbench.analysis.channels.uniform import Shares, UniformWidths
from workbench.base.formatting import percent, short_number
from workbench.integrations.configs.widths import Shapes
from workbench.model.running.context import ModelContext
from workbench.model.running.observing import observing
from workbench.model.running.runnable import RunnableModel
from workbench.model.structure.tree import Tree
from workbench.saving.pretrained.obstacles import Inexpressible
from workbench.surgery.slimming.resizing import removal_that_gives


class PaddingPlan(NamedTuple):
    values: dict[str, Any]  # for the config
    placed: Kept  # by tensor and axis, where the model's own values go


def plan_padding(context: ModelContext, shapes: Shapes) -> PaddingPlan:
    """The narrowest config that has room for these shapes. The context has the model that the config builds now."""
    tree = context.tree()
    wanted = {tree.first_name(tree.tensors[name].tensor): shape for name, shape in shapes.items()}
    with observing(context.model):
        analysis = Analysis(RunnableModel.of(context, tree, "Padding"))
    removal = removal_that_gives(analysis, wanted) or {}
    ours = analysis.kept(analysis.gone(removal))
    for name, shape in wanted.items():
        built = tuple(tree.tensors[name].tensor.shape)
        if shape != tuple(len(ours.get(name, {}).get(dim, range(size))) for dim, size in enumerate(built)):
            cause = f"{name!r} has the shape {shape}, where it builds {built}, and zeros cannot make up for that."
            raise Inexpressible(cause, name, is_width=True)
    kinds = {group.kind for group in removal}
    uniform = UniformWidths(analysis, [group for group in analysis.groups if not group.lock and group.kind in kinds])
    widest = {family: min(len(removal.get(g, ())) / g.size for g in family) for family in uniform.families}
    shares: Shares = uniform.nearest({family: share for family, share in widest.items() if share}, at_most=True)
    if (placed := _positions(ours, uniform.kept(shares))) is None:
        shares, placed = {}, ours
    lost = {group: round(share * group.size) for family, share in shares.items() for group in family}
    for group, units in removal.items():
        if group.inexact and len(units) > lost.get(group, 0):
            cause = f"{group.name!r} would need padding, but {group.inexact}, so zeros would change the output."
            raise Inexpressible(cause, group.members[0].tensor, is_width=True)
    aliases = {slot.name: axes for name, axes in placed.items() for slot in tree.aliases[id(tree.tensors[name].tensor)]}
    return PaddingPlan((uniform.values(shares) or {}).get("", {}), aliases)


def _positions(ours: Kept, room: Kept) -> Kept | None:
    """Where the indices of one cut are among those of a milder one. None if they are not all there."""
    placed: Kept = {}
    for name, axes in ours.items():
        for dim, indices in axes.items():
            wider = room.get(name, {}).get(dim)
            if wider is not None and not np.isin(indices, wider).all():
                return None
            placed.setdefault(name, {})[dim] = indices if wider is None else np.searchsorted(wider, indices)
    return placed


def padded(tensor: Tensor, shape: torch.Size, placed: Mapping[int, Any] | None = None) -> Tensor:
    """Along an axis that `placed` does not name, the zeros come last."""
    for dim, size in enumerate(shape):
        if tensor.shape[dim] != size:
            indices = torch.as_tensor((placed or {}).get(dim, np.arange(tensor.shape[dim])), device=tensor.device)
            wider = tensor.new_zeros(*tensor.shape[:dim], size, *tensor.shape[dim + 1 :])
            tensor = wider.index_copy_(dim, indices, tensor.detach())
    return tensor


def cost_note(model: nn.Module, shapes: Shapes) -> list[str]:
    """`shapes` are those of the model's tensors without their padding."""
    tensors = {slots[0].name: slots[0].tensor for slots in Tree(model).aliases.values() if slots[0].is_parameter}
    total = sum(tensor.numel() for tensor in tensors.values())
    own = sum(math.prod(shapes.get(name, tensor.shape)) for name, tensor in tensors.items())
    added = percent(total / own - 1, None) if total < 1.9 * own else f"{total / own - 1:.0%}"
    if own == total:
        return []
    return [
        f"The config cannot hold these widths, so they are padded with zeros: {short_number(own)} → "
        f"{short_number(total)} parameters (+{added}). "
        "The zeros cost memory and time, and do not train. With uniform=True, slim and shrink need no padding."
    ]
