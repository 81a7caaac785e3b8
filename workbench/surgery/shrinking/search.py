"""Builds the model for one share of the budget: cuts it, repairs it and measures it."""

import math
from contextlib import suppress
from typing import NamedTuple

import torch

from workbench.analysis.calibration.block_change import blocks_among
from workbench.analysis.channels.listing import analyze
from workbench.analysis.channels.planning import CutPlan, groups_for, plan
from workbench.analysis.channels.uniform import UniformWidths
from workbench.analysis.measure.calibration_data import require_calibration
from workbench.analysis.measure.held_out import samples_of
from workbench.analysis.measure.latency import Timing, time_beside
from workbench.analysis.measure.metric import metric_or_drift
from workbench.base.errors import WorkbenchError, quoted
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.running.observing import observing
from workbench.model.running.snapshot import Snapshot
from workbench.model.structure.reordering import LISTS
from workbench.model.structure.selection import Spec
from workbench.model.structure.tree import Layer
from workbench.surgery.depth.removing import Remove
from workbench.surgery.repair.repairer import Repairer
from workbench.surgery.report import Report
from workbench.surgery.shrinking.planner import Choice, Planner
from workbench.surgery.shrinking.report import Point
from workbench.surgery.slimming.committing import make_cut, require_described
from workbench.surgery.slimming.report import SlimReport, skipped_notes
from workbench.tensors.chunks import total_elements

_TIGHTENINGS = 4


class Design(NamedTuple):
    """A proved plan, with the share of the budget's measure that it really keeps."""

    plan: CutPlan
    blocks: tuple[Layer, ...]
    share: float
    asked: float


class Built(NamedTuple):
    point: Point
    slimmed: SlimReport
    removed: Report | None
    refitted: list[str]
    distilled: Report | None = None


class ShrinkSearch:
    def __init__(
        self,
        context: ModelContext,
        journal: Journal,
        target: Spec,
        *,
        by_parameters: bool,
        multiple_of: int | None,
        blocks: bool,
        inexact: bool,
        uniform: bool,
    ) -> None:
        self._context, self._journal, self._measure = context, journal, 0 if by_parameters else 1
        self._calibration = require_calibration(context, "Shrinking")
        self._example = context.require_example("Shrinking")
        self.notes: list[str] = []
        self.metric = metric_or_drift(context, samples_of(self._calibration.batches))
        self.baseline = self.quality()
        if not math.isfinite(self.baseline):
            raise WorkbenchError(f"The {self.metric.name} is {self.baseline} before any cut, so it cannot guide one.")
        self.size = self._size()
        if not self.size[self._measure]:
            raise WorkbenchError("The model has nothing to save: no multiply-adds were counted on the example inputs.")

        tree = context.tree()
        self._analysis = analyze(context, tree, check=True)
        targeted = groups_for(self._analysis, tree, target)
        groups = [group for group in targeted if not group.lock and (inexact or not group.inexact)]
        waiting = [group for group in targeted if not group.lock and group not in groups]
        locked = {group: group.lock for group in targeted if group.lock and "model's output" not in group.lock}
        self.notes += skipped_notes(waiting, locked, [])
        candidates = self._candidates(target) if blocks else []
        self._repairer = Repairer(self._analysis, groups, self._calibration, self.notes, [b.module for b in candidates])
        costs = self._repairer.unit_costs(for_refit=True) if groups else {}
        if unseen := [group.name for group in groups if group not in costs]:
            self.notes.append(f"Left {quoted(unseen)} alone: no plain layer reads them on the calibration data.")
        known = self._repairer.fisher.blocks if groups else {}
        damage = {block: float(known[block.module]) for block in candidates if block.module in known}
        self._widths = widths = UniformWidths(self._analysis, costs) if uniform else None
        self.notes += widths.note() if widths else []
        families = widths.families if widths else [(group,) for group in costs]
        self._planner = Planner(
            self._analysis,
            costs,
            families,
            damage,
            by_parameters=by_parameters,
            multiple_of=multiple_of,
            for_hand_off=uniform,
        )
        self._removable: set[Layer] = set()
        self._original = Snapshot(context.model, faithful=True)

    def _candidates(self, target: Spec) -> list[Layer]:
        traced = self._context.trace()
        assert traced is not None
        with suppress(WorkbenchError):  # the target names channel groups, not layers
            return [
                block
                for block in blocks_among(self._context.select(target))
                if block.parent and isinstance(block.parent.module, LISTS)
                if block.path in traced.run_order
            ]
        return []

    def design(self, share: float) -> Design:
        """The mildest design within the share, or the smallest there is. The estimate is checked by a real count."""
        aim = share
        for _ in range(_TIGHTENINGS):
            choice, proved = self._proved(aim)
            with self._journal.trial():
                self._cut(Design(proved, choice.blocks, 0, share))
                found = Design(proved, choice.blocks, self._size()[self._measure] / self.size[self._measure], share)
            if found.share <= share or choice.share > aim:
                break
            aim = min(aim, choice.share) * share / found.share
        return found

    def _proved(self, share: float) -> tuple[Choice, CutPlan]:
        """Groups and blocks that turn out not to work are dropped, and the others make up for them."""
        planner = self._planner
        while True:
            choice = planner.choose(share)
            if stuck := [block for block in choice.blocks if not self._can_remove(block)]:
                for block in stuck:
                    del planner.blocks[block]
                continue
            if self._widths and (rejected := self._widths.rejected(choice.shares)):
                planner.rule_out(rejected)
                continue
            with observing(self._context.model):
                proved = plan(self._analysis, choice.removal, lambda gs, c=choice: {g: c.removal[g] for g in gs})  # type: ignore[misc]
            if not proved.failed:
                return choice, proved
            planner.leave_out(proved.failed)

    def _can_remove(self, block: Layer) -> bool:
        if block not in self._removable:
            try:
                with self._journal.trial():
                    removed = Remove(block.path).apply(self._context, self._journal)
                if self._widths and removed.result.get("from_pretrained") is False:
                    raise WorkbenchError("The config cannot describe the model without it.")
                self._removable.add(block)
            except WorkbenchError as error:
                self.notes.append(f"Kept the block {block.path!r}, and cut elsewhere. {error}")
        return block in self._removable

    def _cut(self, design: Design) -> tuple[SlimReport, Report | None]:
        slimmed = make_cut(self._analysis, design.plan, self._context, self._journal)
        paths = [block.path for block in design.blocks]
        removed = Remove(paths).apply(self._context, self._journal) if paths else None
        if self._widths:
            require_described(removed or slimmed)
        return slimmed, removed

    def build(self, design: Design) -> Built:
        """Make the design in the model itself. Use it inside a trial, unless it is the one to keep."""
        teacher = self._repairer.teacher(design.plan.proof.kept if design.plan.proof else {})
        slimmed, removed = self._cut(design)
        weights = {name: w for name, w in self._repairer.weights.items() if removed or name in slimmed.kept}
        refitted = self._repairer.refit(teacher, weights, self._journal) if weights else []
        size, timing = self._size(), self._timing()
        point = Point(
            size[1] / max(1, self.size[1]), size[0] / self.size[0], timing.share, timing.after, self.quality()
        )
        return Built(point, slimmed, removed, refitted)

    def latency_of(self, design: Design) -> float:
        """As a share. Repair changes no shape, so it is left out."""
        with self._journal.trial():
            self._cut(design)
            return self._timing().share

    def higher_is_better(self) -> bool:
        """If the user did not say, worse is the way that the metric moves when the weights are shuffled."""
        if self.metric.higher_is_better is not None:
            return self.metric.higher_is_better
        with self._journal.trial():
            for weight in self._repairer.weights.values():
                self._journal.write(weight, weight.detach().flip(0).roll(1, 1))
            return self.quality() <= self.baseline

    def quality(self) -> float:
        return self._calibration.averaged(self.metric(self._context.model))

    def _size(self) -> tuple[int, int]:
        tree = self._context.tree()
        traced = self._context.trace(tree, again=True)
        assert traced is not None
        return total_elements(tree.parameters.values()), traced.multiply_adds[""]

    def _timing(self) -> Timing:
        with torch.inference_mode(False):
            timing = time_beside(self._original, Snapshot(self._context.model, faithful=True), self._example)
        return Timing(*map(self._calibration.averaged, timing))
