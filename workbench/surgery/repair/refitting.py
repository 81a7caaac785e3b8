"""Fits the layers of a cut model, in the order in which they run, to the activations of the uncut teacher."""

from collections.abc import Mapping

from torch import Tensor

from workbench.analysis.calibration.sweep import Sweep
from workbench.analysis.calibration.teacher import Teacher
from workbench.analysis.calibration.use_tracing import trace_weight_uses
from workbench.analysis.measure.calibration_data import Calibration
from workbench.analysis.solvers.regression import REFIT_RIDGE, Regression, finite
from workbench.model.journal import Journal
from workbench.model.running.snapshot import Snapshot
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
            for tensor, values in regression.tensors(regression.solve(zeros_goi)):
                sweep.write(use, tensor, finite(use, tensor, values), journal)
                written.append(tree.first_name(tensor))
            del regression
    return list(dict.fromkeys(written))
