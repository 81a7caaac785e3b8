"""The edit that frees weights from their grids."""

import dataclasses
from collections.abc import Collection, Mapping

from torch import Tensor, nn

from workbench.base.formatting import counted
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.state.grids import GRIDS
from workbench.model.state.lora_layer import LoRA
from workbench.model.structure.targets import Target
from workbench.surgery.edit import Data, Edit, perform_once
from workbench.surgery.library_saving import follow_int8_inputs
from workbench.surgery.quantizing.deferred import Released, rounding_of
from workbench.surgery.report import Report
from workbench.surgery.streaming import Stream
from workbench.tensors.deferred import deferred_of


@dataclasses.dataclass(frozen=True, eq=False)
class ReleaseGrids(Edit):
    kind = "release_grids"
    target: Target | None = None

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        rounding = [each for each in context.model.modules() if isinstance(each, LoRA) and each.grid]
        if not (freed := release(context.select(self.target).parameters, journal)):
            return Report("Nothing changed: the target is not quantized.")
        follow_int8_inputs(context.tree(), journal)
        notes = [GRIDS.when_stripped]
        if not all(each.grid for each in rounding):
            notes.append("LoRA's update is no longer rounded, so the output moves. merge_lora() first keeps it.")
        return Report(f"Released {counted(len(freed), 'grid')}.", freed, notes, {"released": freed})

    @classmethod
    def stream(cls, request: Data, result: Data, stream: Stream) -> None:
        stream.derive(result.get("released", ()), Released)


def release(parameters: Mapping[str, Tensor], journal: Journal, but: Collection[int] = ()) -> list[str]:
    """Returns the names of those that had a grid, or were to get one when read. `but` has the ids of grids to keep."""
    freed = []
    for name, parameter in parameters.items():
        if (grid := journal.grid(parameter)) is not None and id(grid) not in but:
            journal.constrain(GRIDS, parameter, None)
            freed.append(name)
        elif (later := deferred_of(parameter)) is not None and rounding_of(later):
            journal.defer(parameter, Released(later))
            freed.append(name)
    return freed


def release_grids(model: nn.Module, target: Target | None = None, *, dry_run: bool = False) -> Report:
    """Make the target's quantized weights ordinary floats again. They keep their rounded values."""
    return perform_once(ReleaseGrids(target), model, dry_run=dry_run)
