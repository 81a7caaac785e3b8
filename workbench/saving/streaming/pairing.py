"""Pairing a model on the meta device with the checkpoint that holds its values."""

import torch

from workbench.base.errors import WorkbenchError, quoted
from workbench.checkpoints.reader import CheckpointReader, Source, read_checkpoint, weights_for
from workbench.checkpoints.sharded.files import InFile
from workbench.integrations.key_conversions import never_saved
from workbench.model.running.context import ModelContext
from workbench.model.state.constraints import stored_constraints
from workbench.model.structure.tree import is_saved
from workbench.surgery.loading.adaptations import Adaptations
from workbench.surgery.loading.checks import check_ties, keep_together
from workbench.surgery.loading.fusing import groups_in_checkpoint
from workbench.surgery.loading.places import places_of
from workbench.surgery.loading.plan import FILLED, make_plan
from workbench.surgery.loading.report import describe, proposal_text
from workbench.surgery.streaming import Stream
from workbench.tensors.deferred import DEFERRED, Given, deferred_of


class Pairing:
    """An attachment of the context. `unused` are the checkpoint's tensors that the model has no place for."""

    def __init__(self) -> None:
        self.checkpoint: CheckpointReader | None = None
        self.unused: list[str] = []


def pair(context: ModelContext, source: Source) -> None:
    """Match names and shapes as a load would, and read nothing but tensors that the model already has room for."""
    tree = context.tree()
    if not any(parameter.is_meta for parameter in tree.parameters.values()):
        raise WorkbenchError(
            "weights= is for a model on the meta device, and this one has its own values. Load the checkpoint with "
            "wb.load(path), or build the model inside `with torch.device('meta'):`."
        )
    checkpoint = read_checkpoint(source)
    places = places_of(tree, None)
    saved, companions = weights_for(checkpoint, places)
    plan = make_plan(
        saved,
        places,
        tree,
        checkpoint.name,
        adaptations=Adaptations(enabled=False),
        saved_groups=groups_in_checkpoint(checkpoint),
    )
    keep_together(plan, companions)
    left_out = never_saved(tree)
    needed = [step for name, step in plan.steps.items() if name not in left_out]
    if problems := describe([*needed, *plan.leftovers], ("unreadable", "skipped", "missing")):
        advice = f" A load with {proposal_text(plan.proposals)} would match more." if plan.proposals else ""
        raise WorkbenchError(
            f"'{checkpoint.name}' does not hold this model's weights. {' '.join(problems)}{advice} "
            "Build the architecture that it was saved from, or rename its tensors with convert_checkpoint."
        )
    check_ties(plan, places, {}, checkpoint.name)
    for step in plan.steps.values():
        if step.status in FILLED and step.stored is not None:
            tensor, stored = tree.tensors[step.name].tensor, step.stored
            if tensor.is_meta:
                DEFERRED[tensor] = InFile(stored)
            else:
                tensor.detach().copy_(stored.values().view(tensor.shape))
    pairing = context.attachment(Pairing)
    pairing.checkpoint, pairing.unused = checkpoint, plan.unused


def is_paired(context: ModelContext) -> bool:
    """Whether some values are still in the checkpoint, and have not been loaded since."""
    paired = context.attachment(Pairing).checkpoint is not None
    return paired and any(slot.tensor.is_meta and is_saved(slot) for slot in context.tree().tensors.values())


def stream_of(context: ModelContext) -> Stream:
    """The paired model as it now is. A tied tensor goes under its first name."""
    tree, stream, unknown = context.tree(), Stream(), []
    for slots in tree.aliases.values():
        for slot in [slot for slot in slots if is_saved(slot)][:1]:
            tensor = slot.tensor
            if slot.key == "num_batches_tracked" and tensor.is_meta and not deferred_of(tensor):  # older files lack it
                tensor = torch.zeros_like(tensor, device="cpu")
            if values := deferred_of(tensor) if tensor.is_meta else Given(tensor):
                stream.tensors[slot.name] = values
            else:
                unknown.append(slot.name)
    if unknown := sorted(set(unknown) - never_saved(tree), key=unknown.index):
        raise WorkbenchError(
            f"The values of {quoted(unknown)} cannot be worked out from the checkpoint one tensor at a time. "
            "Undo the edit that made them, and apply it when the model is in memory."
        )
    stream.frozen = {name for name, parameter in tree.parameters.items() if not parameter.requires_grad}
    stream.constraints = stored_constraints(tree)
    if unused := context.attachment(Pairing).unused:
        stream.notes.append(f"Left out {quoted(unused)}, which the model does not use.")
    return stream
