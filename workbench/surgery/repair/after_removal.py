"""Refits the layers that follow removed blocks."""

from collections.abc import Collection

from workbench.analysis.calibration.augmentation import augmented
from workbench.analysis.calibration.teacher import Teacher
from workbench.analysis.calibration.use_tracing import trace_weight_uses
from workbench.analysis.calibration.weight_uses import ExecutionOrder
from workbench.analysis.measure.calibration_data import require_calibration
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.running.snapshot import Snapshot
from workbench.model.structure.tree import Layer
from workbench.surgery.repair.refitting import refit


class RemovalRepairer:
    """Make it before the blocks are removed. It takes every weight matrix that runs after the first of them."""

    def __init__(self, context: ModelContext, blocks: Collection[Layer], notes: list[str]) -> None:
        calibration, tree, self._notes = require_calibration(context, "repair=True"), context.tree(), notes
        weights, self._teacher = context.weights(tree), Teacher(Snapshot(context.model))
        inside = {part.module for block in blocks for part in block.walk()}
        matrices = {
            name: each
            for name, each in tree.parameters.items()
            if weights[name].role == "matrix" and not weights[name].obstacle
            if tree.tensors[name].module not in inside
            if each.numel() * 8 <= calibration.statistics_budget  # not the head of a large vocabulary
        }
        execution = trace_weight_uses(self._teacher.snapshot, matrices, calibration)
        order = execution.order
        first = min((order[module] for module in inside if module in order), default=len(order))
        following = [use for use in execution.uses if order[use.module] > first]
        self._weights = {use.name: use.weight for use in following}
        self._calibration = augmented(context.model, ExecutionOrder(following, order), calibration, notes)

    def refit(self, journal: Journal) -> list[str]:
        """Returns the names that the written tensors have now."""
        return refit(self._weights, self._teacher, self._calibration, journal, self._notes) if self._weights else []
