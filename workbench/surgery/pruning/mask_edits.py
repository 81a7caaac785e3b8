"""Adopting, releasing, reading and comparing masks."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from workbench.base.errors import WorkbenchError
from workbench.base.formatting import counted
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.state.masks import MASKS
from workbench.model.structure.targets import Target
from workbench.surgery.edit import Data, Edit, perform_once
from workbench.surgery.pruning.deferred import Remasked
from workbench.surgery.pruning.weights import weights_to_prune
from workbench.surgery.report import Report
from workbench.surgery.streaming import Stream
from workbench.tensors.bitmask import BitMask
from workbench.tensors.chunks import require_values
from workbench.tensors.deferred import deferred_of
from workbench.tensors.shards import local


@dataclasses.dataclass(frozen=True, eq=False)
class AdoptMasks(Edit):
    kind = "adopt_masks"
    target: Target | None = None

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        notes: list[str] = []
        held = {}
        for slot in weights_to_prune(context.select(self.target), notes):
            require_values(slot.name, shard := local(slot.tensor).detach())
            mask, old = BitMask.joined(BitMask.from_dense(shard == 0), slot.tensor), journal.mask(slot.tensor)
            if mask != old and (mask.count() or old):
                journal.set_mask(slot.tensor, mask if mask.count() else None)
                held[slot.name] = mask.count()
        if not held:
            return Report("Nothing changed: the target has no zeros that lack a mask.", notes=notes)
        summary = f"Masks now hold {counted(sum(held.values()), 'zero')} in {counted(len(held), 'tensor')}."
        return Report(summary, list(held), notes, {"zeros": held})

    @classmethod
    def stream(cls, request: Data, result: Data, stream: Stream) -> None:
        stream.derive(result.get("zeros", ()), lambda tensor: Remasked(tensor, mask_zeros=True))


@dataclasses.dataclass(frozen=True, eq=False)
class ReleaseMasks(Edit):
    kind = "release_masks"
    target: Target | None = None

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        masked = []
        for name, parameter in context.select(self.target).parameters.items():
            if (planned := deferred_of(parameter)) and planned.has_mask:
                journal.defer(parameter, Remasked(planned))
                masked.append(name)
            elif journal.mask(parameter):
                journal.set_mask(parameter, None)
                masked.append(name)
        if not masked:
            return Report("Nothing changed: the target has no masks.")
        summary = f"Released the masks of {counted(len(masked), 'tensor')}. Their zeros stay until training moves them."
        return Report(summary, list(masked), result={"released": list(masked)})

    @classmethod
    def stream(cls, request: Data, result: Data, stream: Stream) -> None:
        stream.derive(result.get("released", ()), Remasked)


def adopt_masks(model: nn.Module, target: Target | None = None, *, dry_run: bool = False) -> Report:
    """Make the zeros that the target's weights already have hold in training."""
    return perform_once(AdoptMasks(target), model, dry_run=dry_run)


def release_masks(model: nn.Module, target: Target | None = None, *, dry_run: bool = False) -> Report:
    """Let the target's pruned weights train again, from zero."""
    return perform_once(ReleaseMasks(target), model, dry_run=dry_run)


def get_masks(model: nn.Module, target: Target | None = None) -> dict[str, Tensor]:
    """A boolean tensor for each masked parameter, True where the weight is kept, as in `torch.nn.utils.prune`."""
    selection = ModelContext(model).select(target)
    masks = {name: (MASKS.of(selection._tree, p), p.device) for name, p in selection.parameters.items()}
    return {name: ~mask.dense(device) for name, (mask, device) in masks.items() if mask}


class MaskChange(NamedTuple):
    """Boolean tensors of the positions that were newly masked and newly unmasked."""

    masked: Tensor
    unmasked: Tensor


MaskSource = nn.Module | Mapping[str, Tensor]


def compare_masks(before: MaskSource, after: MaskSource) -> dict[str, MaskChange]:
    """How the masks differ, for each parameter where they do. Each side is a model, or what `get_masks` returned."""
    old, new = (get_masks(side) if isinstance(side, nn.Module) else side for side in (before, after))
    if not isinstance(old, Mapping) or not isinstance(new, Mapping):
        raise WorkbenchError(
            "compare_masks takes two models, or two mappings from name to mask such as get_masks gives."
        )
    old, new = ({name: torch.as_tensor(mask, device="cpu") for name, mask in side.items()} for side in (old, new))
    differences = {}
    for name, either in {**old, **new}.items():
        kept_before, kept_after = (
            side.get(name, torch.ones_like(either)).to(either.device) != 0 for side in (old, new)
        )
        if kept_before.shape != kept_after.shape:
            raise WorkbenchError(
                f"The masks of '{name}' differ in shape: {tuple(kept_before.shape)} became {tuple(kept_after.shape)}."
            )
        if not torch.equal(kept_before, kept_after):
            differences[name] = MaskChange(kept_before & ~kept_after, ~kept_before & kept_after)
    return differences
