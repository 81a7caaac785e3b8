"""Putting weights that are in memory on their grids: by rounding, or by GPTQ in the order of the run."""

from collections.abc import Mapping

from torch import Tensor

from workbench.analysis.calibration.moments import bytes_needed
from workbench.analysis.calibration.sweep import Sweep
from workbench.analysis.calibration.use_tracing import trace_weight_uses
from workbench.analysis.measure.calibration_data import Calibration
from workbench.analysis.solvers.gptq import clipped_grid, gptq
from workbench.analysis.solvers.regression import finite
from workbench.base.errors import quoted
from workbench.model.journal import Journal
from workbench.model.running.snapshot import Snapshot
from workbench.model.state.grids import GRIDS
from workbench.model.structure import kinds
from workbench.model.structure.tree import Slot
from workbench.surgery.quantizing.planning import Schemes


def round_to_nearest(slots: Mapping[str, Slot], schemes: Schemes, journal: Journal) -> None:
    for name, slot in slots.items():
        zeros = _zeros(slot.tensor, journal)
        values = slot.tensor.detach() if zeros is None else slot.tensor.detach().masked_fill(zeros, 0)
        old = journal.grid(slot.tensor)
        grid = old.refitted(values) if old and old.scheme == schemes[name] else schemes[name].fit(values)
        journal.write(slot.tensor, grid.rounded(values))
        journal.constrain(GRIDS, slot.tensor, grid)


def round_in_order(
    slots: Mapping[str, Slot], schemes: Schemes, calibration: Calibration, journal: Journal, notes: list[str]
) -> None:
    """Each layer sees the inputs that the quantized layers before it give. Embeddings are rounded, first."""
    tables = {name: slot for name, slot in slots.items() if is_table(slot, journal)}
    round_to_nearest(tables, schemes, journal)
    if not (left := {name: slot for name, slot in slots.items() if name not in tables}):
        return
    model = Snapshot(journal.model)
    execution = trace_weight_uses(model, {name: slot.tensor for name, slot in left.items()}, calibration)
    needs = {use.name: bytes_needed(use.layout, use.weight) for use in execution.uses}
    large = {name: size for name, size in needs.items() if size > calibration.statistics_budget}
    execution.uses = [use for use in execution.uses if use.name not in large]
    sweep = Sweep(model, execution, calibration, notes)
    with sweep.uses("Quantizing") as uses:
        for use in uses:
            moments = sweep.moments(use)
            grid = clipped_grid(schemes[use.name], use.weight, use.layout, moments.squares_gi)
            gram_gii = moments.gram_gii()
            assert gram_gii is not None
            del moments, left[use.name]
            values = gptq(use.weight, grid, use.layout, gram_gii, _zeros(use.weight, journal))
            sweep.write(use, use.weight, finite(use, use.weight, values), journal)
            journal.constrain(GRIDS, use.weight, grid)
    round_to_nearest(left, schemes, journal)
    if large:
        notes.append(f"Only rounded {quoted(large)}. For GPTQ, calibrate with statistics_budget={max(large.values())}.")
    if unseen := [name for name in left if name not in large]:
        notes.append(f"Only rounded {quoted(unseen)}: on the calibration data, nothing is seen to multiply by them.")


def is_table(slot: Slot, journal: Journal) -> bool:
    return any(kinds.is_embedding(owner.module) for owner in journal._slots(slot.tensor))


def _zeros(weight: Tensor, journal: Journal) -> Tensor | None:
    mask = journal.mask(weight)
    return None if mask is None else mask.dense(weight.device)
