"""Fits the layers of a cut model, in the order in which they run, to the activations of the uncut teacher."""

from collections.abc import Mapping

from torch import Tensor

from workbench.analysis.calibration.sweep import Sweep
from workbench.analysis.calibration.teacher import Teacher
from workbench.analysis.calibration.use_tracing import trace_weight_uses
from workbench.analysis.measure.calibration_data import Calibration
from workbench.analysis.solvers.gptq import gptq
from workbench.analysis.solvers.regression import REFIT_RIDGE, Regression, finite
from workbench.model.journal import Journal
from workbench.model.running.snapshot import Snapshot
from workbench.model.state.grid import Grid
from workbench.model.state.grids import GRIDS
from workbench.model.structure.tree import Tree

REPAIRING = "Repairing"


def refit(
    weights: Mapping[str, Tensor],
    teacher: Teacher,
    calibration: Calibration,
    journal: Journal,
    notes: list[str],
) -> list[str]:
    """Returns the names of the tensors that were written."""
    tree, student = Tree(journal.model), Snapshot(journal.model)
    present = {tree.first_name(tensor): tensor for tensor in weights.values() if id(tensor) in tree.aliases}
    execution = trace_weight_uses(student, present, calibration)
    execution.uses = [use for use in execution.uses if not use.has_other_readers]
    sweep, written = Sweep(student, execution, calibration, notes, teacher), []
    with sweep.uses(REPAIRING) as uses:
        for use in uses:
            regression = Regression(use, sweep.moments(use), REFIT_RIDGE)
            mask = journal.mask(use.weight)
            zeros_goi = None if mask is None else use.layout.matrices(mask.dense(use.weight.device))
            scaled_goi = regression.solve(zeros_goi)
            grid = journal.grid(use.weight)
            if grid is not None:
                grid, rounded = _on_grid(regression, scaled_goi, grid, zeros_goi)
                scaled_goi = use.layout.matrices(rounded) * regression.scale_gi[:, None]
                journal.constrain(GRIDS, use.weight, grid)
            for tensor, values in regression.tensors(scaled_goi):
                values = rounded if grid is not None and tensor is use.weight else values
                sweep.write(use, tensor, finite(use, tensor, values), journal)
                written.append(tree.first_name(tensor))
            del regression
    return list(dict.fromkeys(written))


def _on_grid(regression: Regression, scaled_goi: Tensor, grid: Grid, zeros_goi: Tensor | None) -> tuple[Grid, Tensor]:
    """Rounding to the nearest would undo most of a fit, so GPTQ carries it onto the grid."""
    use, scale_gi = regression.use, regression.scale_gi
    weight = finite(use, use.weight, use.layout.weight(scaled_goi / scale_gi[:, None]))
    grid = grid.refitted(weight)
    if regression.hessian_gii is None:
        return grid, grid.rounded(weight)
    gram_gii = regression.hessian_gii * scale_gi[:, None] * scale_gi[:, :, None]
    return grid, gptq(weight, grid, use.layout, gram_gii, None if zeros_goi is None else use.layout.weight(zeros_goi))
