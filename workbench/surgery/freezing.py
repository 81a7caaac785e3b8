"""Freezing and unfreezing: parameters, and the running statistics of normalization layers."""

import dataclasses
from typing import Self

from torch import Tensor, nn

from workbench.base import arguments
from workbench.base.errors import quoted
from workbench.base.formatting import counted
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.state import held_norms
from workbench.model.state.held_norms import FROZEN_STATISTICS
from workbench.model.state.held_rows import FROZEN_ROWS
from workbench.model.structure import kinds
from workbench.model.structure.selection import Selection
from workbench.model.structure.targets import Target
from workbench.surgery.edit import Data, Edit, perform_once
from workbench.surgery.effects import Effects
from workbench.surgery.report import Report
from workbench.surgery.streaming import Stream
from workbench.tensors.chunks import element_count


@dataclasses.dataclass(frozen=True, eq=False)
class Freeze(Edit):
    kind = "freeze"
    is_steerable = True
    target: Target | None = None
    statistics: bool = True

    def resolve(self, context: ModelContext) -> Self:
        arguments.flag("statistics", self.statistics)
        return super().resolve(context)

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        return _set_frozen(context.select(self.target), journal, frozen=True, hold=self.statistics)

    @classmethod
    def stream(cls, request: Data, result: Data, stream: Stream) -> None:
        stream.frozen.update(result.get("parameters", ()))
        stream.constrain(FROZEN_STATISTICS, result.get("norms", ()), True if request.get("statistics", True) else None)

    @classmethod
    def effects(cls, request: Data, result: Data) -> Effects:
        held = Effects(statistics_move=dict.fromkeys(result.get("norms", ()), False))
        effects = held if request.get("statistics", False) else Unfreeze.effects(request, result)
        return dataclasses.replace(effects, froze=result.get("parameters", ()))


@dataclasses.dataclass(frozen=True, eq=False)
class Unfreeze(Edit):
    kind = "unfreeze"
    is_steerable = unfreezes = True
    target: Target | None = None

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        return _set_frozen(context.select(self.target), journal, frozen=False, hold=False)

    @classmethod
    def stream(cls, request: Data, result: Data, stream: Stream) -> None:
        stream.frozen.difference_update(result.get("parameters", ()))
        stream.constrain(FROZEN_STATISTICS, result.get("norms", ()), None)

    @classmethod
    def effects(cls, request: Data, result: Data) -> Effects:
        layers = (name.rpartition(".")[0] for name in result.get("parameters", ()))
        return Effects(statistics_move=dict.fromkeys([*result.get("norms", ()), *layers], True))


def freeze(model: nn.Module, target: Target | None = None, *, statistics: bool = True, dry_run: bool = False) -> Report:
    """Stop the target from training. Its running statistics stop too, unless `statistics=False`."""
    return perform_once(Freeze(target, statistics), model, dry_run=dry_run)


def unfreeze(model: nn.Module, target: Target | None = None, *, dry_run: bool = False) -> Report:
    """Let the target's parameters train and its running statistics move."""
    return perform_once(Unfreeze(target), model, dry_run=dry_run)


def _set_frozen(selection: Selection, journal: Journal, *, frozen: bool, hold: bool) -> Report:
    parameters = {
        name: parameter
        for name, parameter in selection.parameters.items()
        if (parameter.requires_grad == frozen or FROZEN_ROWS.of(selection._tree, parameter) is not None)
        and (parameter.is_floating_point() or parameter.is_complex())
    }
    for parameter in parameters.values():
        journal.set_trainable(parameter, not frozen)
        journal.hold_rows(parameter, None)
    norms = []
    for layer in selection._layers():
        if kinds.has_running_statistics(layer.module) and held_norms.is_held(layer.module) != hold:
            journal.hold_statistics(layer.module, hold)
            norms.append(layer.path)

    state = "frozen" if frozen else "trainable"
    sentences = []
    if parameters:
        size = counted(sum(map(element_count, parameters.values())), "parameter")
        sentences.append(f"{'Froze' if frozen else 'Unfroze'} {size} in {counted(len(parameters), 'tensor')}.")
    if norms:
        sentences.append(f"The running statistics of {counted(len(norms), 'norm')} {'stop' if hold else 'move again'}.")
    why_not = f"the target is already {state}" if selection.parameters else "the target has no parameters"
    return Report(
        " ".join(sentences) or f"Nothing changed: {why_not}.",
        changed=[*parameters, *norms],
        notes=tie_notes(selection, parameters, state),
        result={"parameters": list(parameters), "norms": norms},
    )


def tie_notes(selection: Selection, tensors: dict[str, Tensor], state: str) -> list[str]:
    """A note for each tensor that also has a name outside the selection."""
    notes = []
    for name, tensor in tensors.items():
        if others := [slot.name for slot in selection._tree.aliases[id(tensor)] if slot.name not in selection]:
            verb = "is" if len(others) == 1 else "are"
            notes.append(f"{quoted(others)} {verb} {state} too, being tied to {name!r}.")
    return notes if len(notes) <= 5 else [*notes[:4], f"{len(notes) - 4} more tied tensors are {state} too."]
