"""Finds what each unit of a group is worth, and refits the layers around a cut."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from workbench.analysis.calibration.augmentation import augmented
from workbench.analysis.calibration.fisher import ESTIMATING, OutputFisher, estimate_fisher
from workbench.analysis.calibration.moments import Moments
from workbench.analysis.calibration.sweep import Sweep
from workbench.analysis.calibration.teacher import Teacher, TeacherRecord
from workbench.analysis.calibration.use_tracing import trace_weight_uses
from workbench.analysis.calibration.weight_uses import ExecutionOrder, WeightUse
from workbench.analysis.channels.analysis import Analysis, Kept
from workbench.analysis.channels.grouping import CoupledGroup
from workbench.analysis.channels.scores import Scores
from workbench.analysis.channels.tracing.ledger import Axis
from workbench.analysis.measure.calibration_data import Calibration
from workbench.analysis.measure.continuation import GENERATING
from workbench.analysis.solvers.regression import Regression
from workbench.analysis.solvers.units import OptimalBrainSurgeon
from workbench.model.journal import Journal
from workbench.model.running.snapshot import Snapshot
from workbench.model.structure.tree import Tree
from workbench.model.structure.weights import Weights
from workbench.surgery.pruning.weight_norm import as_plain_layers, gains_among
from workbench.surgery.repair.refitting import REPAIRING, refit

_SCORING = "Scoring units"
_MAX_EMPHASIS = 4
_RECORDING_SHARE = 0.25  # of the activation budget


def repair_stages(refits: int) -> list[tuple[str, float]]:
    """For `one_bar`."""
    return [(ESTIMATING, 1), (GENERATING, 1), (_SCORING, 3), *[(REPAIRING, 3)] * refits]


def _emphasis(damage_2u: Tensor) -> Tensor | None:
    """Some units fire just where the output is sensitive to them. One probe is noisy, so its square root is taken."""
    ratios = (damage_2u[0] / damage_2u[1]).sqrt()
    if not (known := ratios.isfinite() & (ratios > 0)).any():
        return None
    return (ratios / ratios[known].median()).where(known, 1).clamp(1 / _MAX_EMPHASIS, _MAX_EMPHASIS)


class Repairer:
    """Make it, and take a `teacher`, before the model is cut."""

    def __init__(
        self,
        analysis: Analysis,
        groups: Iterable[CoupledGroup],
        calibration: Calibration,
        notes: list[str],
        blocks: Collection[nn.Module] = (),
    ) -> None:
        self.analysis, self.groups, self._given = analysis, list(groups), calibration
        self._notes, self._blocks = notes, blocks
        tensors = analysis.runnable.tensors
        names = dict.fromkeys(axis.tensor for group in self.groups for axis in group.members)
        self.weights = {
            name: tensors[name]
            for name in names
            if tensors[name].ndim > 1 and analysis.runnable.weights[name].role != "constant"
        }
        self.gains = gains_among(analysis.runnable.weights, self.weights.values())
        self.snapshot = self._snapshot()
        self.execution = trace_weight_uses(self.snapshot, self.weights, calibration)
        self.readers = self._find_readers()
        self._recording: TeacherRecord | None = None

    @contextmanager
    def _as_plain_layers(self) -> Iterator[None]:
        """Weight norm hides a layer's product from the tracer, and its scale from the regression."""
        runnable = self.analysis.runnable
        journal = Journal(runnable.model)
        with journal.trial(), as_plain_layers(runnable.weights, self.gains, journal):
            yield

    def _snapshot(self) -> Snapshot:
        with self._as_plain_layers():
            snapshot = Snapshot(self.analysis.runnable.model)
            for name in self.gains:
                snapshot.unshare(self.analysis.runnable.tensors[name])
        return snapshot

    @functools.cached_property
    def calibration(self) -> Calibration:
        return augmented(self.analysis.runnable.model, self.execution, self._given, self._notes)

    @functools.cached_property
    def fisher(self) -> OutputFisher:
        uses, blocks = self.execution.uses, self._blocks
        if not uses:
            return OutputFisher()
        return estimate_fisher(self.snapshot, uses, self._given, self._notes, blocks, self.readers)

    def _find_readers(self) -> dict[WeightUse, list[tuple[CoupledGroup, Axis]]]:
        uses = {use.name: use for use in self.execution.uses}
        found = defaultdict(list)
        for group in self.groups:
            for axis in group.readers:
                use = uses.get(axis.tensor)
                if use and axis.dim == use.layout.axes.inputs and axis.stop - axis.start == use.layout.channels:
                    found[use].append((group, axis))
        return dict(found)

    def sweep(self, uses: Collection[WeightUse], record: TeacherRecord | None = None) -> Sweep:
        execution = ExecutionOrder([use for use in self.execution.uses if use in uses], self.execution.order)
        return Sweep(self.snapshot, execution, self.calibration, self._notes, record=record)

    def unit_costs(self, *, for_refit: bool = False) -> dict[CoupledGroup, Scores]:
        """The damage to the output of removing each unit, in one currency for all groups.

        A group is left out if some of its units are read by no layer that the calibration data reaches.
        `for_refit` keeps the teacher's outputs from this pass, which spares each refit a run of it.
        """
        costs = {group: np.zeros(group.size) for group in self.groups}
        covered = {group: np.zeros(group.size, bool) for group in self.groups}
        self.fisher  # noqa: B018  # its backward pass cannot run inside the sweep
        self._recording = TeacherRecord(_RECORDING_SHARE * self._given.activation_budget) if for_refit else None
        sweep = self.sweep(self.readers, self._recording)
        with self._as_plain_layers(), sweep.uses(_SCORING) as uses:
            for use in uses:
                for group, positions, own in self._costs_at(use, sweep.moments(use)):
                    costs[group][positions] += own
                    covered[group][positions] = True
        return {group: own for group, own in costs.items() if covered[group].all()}

    def _costs_at(self, use: WeightUse, moments: Moments) -> list[tuple[CoupledGroup, np.ndarray, Scores]]:
        regression = Regression(use, moments)
        weights_goi = self.fisher.whitener(use)(regression.present_goi)
        surgeon, found = OptimalBrainSurgeon(weights_goi, regression.hessian_gii), []
        damage_2i = self._damage_of_columns(use, moments, weights_goi / regression.scale_gi[:, None])
        for group, axis in self.readers[use]:
            owners = self.column_owners(use, group, axis)
            spans = np.bincount(owners[owners >= 0], minlength=group.size)
            for span in np.unique(spans[spans > 0]):
                columns = np.flatnonzero((owners >= 0) & (spans[owners] == span))
                by_unit = columns[np.argsort(owners[columns], kind="stable")].reshape(-1, span)
                columns_us = torch.from_numpy(by_unit)
                costs = surgeon.costs(columns_us, _emphasis(damage_2i[:, columns_us].sum(2)))
                found.append((group, np.flatnonzero(spans == span), costs))
        return found

    def _damage_of_columns(self, use: WeightUse, moments: Moments, weights_goi: Tensor) -> Tensor:
        """Of holding each input at its mean: as the backward pass measured it, and as the regression assumes it."""
        layout = use.layout
        if (sums := self.fisher.inputs.get(id(use.weight))) is None:
            return torch.zeros(2, layout.inputs, device="cpu")
        assumed_i = (weights_goi.square().sum(1) * moments.variance_gi).sum(0)
        plain, once, twice = sums.view(3, layout.groups, layout.channels)
        mean_gc = moments.mean_gi.view(layout.groups, -1, layout.channels).mean(1)
        measured_c = (twice - 2 * once * mean_gc + plain * mean_gc.square()).clamp_min(0).sum(0)
        return torch.stack([measured_c.repeat(layout.inputs // layout.channels), assumed_i]).cpu()

    def column_owners(self, use: WeightUse, group: CoupledGroup, axis: Axis) -> np.ndarray:
        """For each column of the weight's matrices, the position in the group of the unit that it reads, or -1."""
        positions = np.full(self.analysis.units.count, -1)
        positions[group.units] = np.arange(group.size)
        return np.tile(positions[self.analysis.units_along(axis)], use.layout.inputs // use.layout.channels)

    def teacher(self, kept: Kept) -> Teacher:
        tensors = self.analysis.runnable.tensors
        self.calibration  # noqa: B018  # synthetic text comes from the uncut model
        by_id = {id(tensors[name]): {d: torch.from_numpy(i) for d, i in axes.items()} for name, axes in kept.items()}
        return Teacher(self._snapshot(), by_id, self._recording)

    def refit(self, teacher: Teacher, weights: Mapping[str, Tensor], journal: Journal) -> list[str]:
        """Fit those of these weights that read a group, and are still there, to the teacher's activations."""
        readers = {axis.tensor for group in self.groups for axis in group.readers}
        weights = {name: weight for name, weight in weights.items() if name in readers}
        present = Weights(Tree(journal.model))
        with as_plain_layers(present, gains_among(present, weights.values()), journal):
            return refit(weights, teacher, self.calibration, journal, self._notes)
