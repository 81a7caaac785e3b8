"""The new values that pruning one layer, or slimming one group, would give some tensors."""

import copy
from collections import ChainMap, defaultdict
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from workbench.analysis.calibration.sweep import Sweep
from workbench.analysis.calibration.use_tracing import trace_weight_uses
from workbench.analysis.channels import choosing
from workbench.analysis.channels.computed_weights import silenced
from workbench.analysis.channels.grouping import CoupledGroup
from workbench.analysis.channels.listing import analyze, as_target
from workbench.analysis.channels.planning import groups_for
from workbench.analysis.channels.ranking import EXAMPLE, rank
from workbench.analysis.channels.scores import magnitudes
from workbench.analysis.channels.tracing.fields import Indices
from workbench.analysis.measure.calibration_data import calibration_of, require_calibration
from workbench.analysis.measure.held_out import Samples
from workbench.analysis.solvers.regression import REFIT_RIDGE, Regression
from workbench.analysis.solvers.sparse import SparsityTarget
from workbench.base.errors import WorkbenchError
from workbench.model.running.context import ModelContext
from workbench.model.running.snapshot import Snapshot
from workbench.model.structure.targets import Target
from workbench.surgery.output_change import samples_fitted_to
from workbench.surgery.pruning.choosing import choose
from workbench.surgery.pruning.gradient_scores import gradient_scores
from workbench.surgery.pruning.methods import METHODS, FromGradients, FromInputs, FromWeights, Task, Weight
from workbench.surgery.pruning.weight_norm import as_computed, gains_of, stored_as
from workbench.surgery.pruning.weights import axes_of, weights_to_prune
from workbench.surgery.repair.repairer import Repairer

TensorWrites = list[tuple[Tensor, Tensor]]


class Trial(NamedTuple):
    row: str
    amount: float
    values: TensorWrites | None  # None if no legal cut is near that amount


@dataclass
class Row:
    target: str  # as `prune` or `slim` takes it
    locked: str | None = None


class Trials(Protocol):
    rows: dict[str, Row]
    fitting: Samples  # what the trials are fitted to

    def each(self, rows: Sequence[str], amounts: Sequence[float]) -> Generator[Trial]: ...


class LayerTrials:
    def __init__(self, context: ModelContext, target: Target | None, method: str) -> None:
        self._context, self._name, self._method = context, method, METHODS[method]
        selection = context.select(target)
        self._slots = {slot.name.removesuffix(".weight"): slot for slot in weights_to_prune(selection, [])}
        self._axes = axes_of(selection, self._slots.values(), None)
        self._gains = gains_of(selection, list(self._slots.values()))
        self.rows = {name: Row(slot.name) for name, slot in self._slots.items()}
        self.fitting = samples_fitted_to(context, calibration=not isinstance(self._method, FromWeights), example=False)
        if not isinstance(self._method, FromWeights):
            self._calibration = require_calibration(context, f"A scan with method={method!r}")

    def each(self, rows: Sequence[str], amounts: Sequence[float]) -> Generator[Trial]:
        method, slots = self._method, {name: self._slots[name] for name in rows}
        if isinstance(method, FromInputs):
            for trial in self._from_inputs(method, rows, amounts):
                slots.pop(trial.row, None)
                yield trial
        weights = [Weight(s.name, s.tensor.detach(), None, self._axes[s.name]) for s in slots.values()]
        weights = [as_computed(weight, self._gains) for weight in weights]
        ranked: Iterator[Tensor] = (
            method.score(weight, 0) if isinstance(method, FromWeights) else weight.values for weight in weights
        )
        if isinstance(method, FromGradients):
            every = list(slots.values())
            ranked = gradient_scores(self._context.model, every, weights, method, self._calibration, [], at_once=False)
        for (name, slot), weight, score in zip(slots.items(), weights, ranked, strict=False):
            for amount in amounts:
                [mask], _ = choose([weight], [score], amount, None)
                pruned = weight.values.masked_fill(mask.dense(score.device), 0)
                yield Trial(name, amount, stored_as(slot, pruned, self._gains))

    def _from_inputs(self, method: FromInputs, rows: Sequence[str], amounts: Sequence[float]) -> Generator[Trial]:
        snapshot = Snapshot(self._context.model)
        execution = trace_weight_uses(snapshot, {name: self._slots[name].tensor for name in rows}, self._calibration)
        sweep = Sweep(snapshot, execution, self._calibration, [])
        with sweep.uses(None) as uses:
            for use in uses:
                moments, weight = sweep.moments(use, gram=method.needs_gram), use.weight.detach()
                for amount in amounts:
                    count, zeros_goi = round(amount * weight.numel()), use.layout.matrices(weight == 0)
                    sparsity = SparsityTarget(count, None, zeros_goi, use.layout.is_stack)
                    zeros_goi, values = method.solve(Task(use, copy.deepcopy(moments), sparsity, None))
                    (_, new), *others = values or [(use.weight, weight)]
                    new = new.masked_fill(use.layout.weight(zeros_goi), 0)
                    yield Trial(use.name, amount, [(use.weight, new), *others])


class GroupTrials:
    """A unit is silenced where it is read, which for an exact group is the same as removing it."""

    def __init__(self, context: ModelContext, target: Target | None, repair: bool) -> None:
        tree = context.tree()
        self._analysis = analyze(context, tree, check=True)
        # A scan only compares groups, which is not worth the time of synthetic batches.
        self._calibration = replace(require_calibration(context, "repair=True"), augment=False) if repair else None
        self._groups = {g.name: g for g in groups_for(self._analysis, tree, context.spec(as_target(target)))}
        if not self._groups:
            raise WorkbenchError("The target makes no channels of its own. To scan its weights, use by='layer'.")
        cuttable = [group for group in self._groups.values() if not group.lock]
        self._ranking = None if repair else rank(self._analysis, cuttable, context)
        by_example = self._ranking is not None and EXAMPLE in self._ranking.sources
        self.fitting = samples_fitted_to(context, calibration=repair, example=by_example)
        self.rows = {
            name: Row(name, group.lock or (group.inexact and f"{group.inexact}: it is inexact"))
            for name, group in self._groups.items()
        }

    def each(self, rows: Sequence[str], amounts: Sequence[float]) -> Generator[Trial]:
        groups = [self._groups[name] for name in rows]
        scores = self._ranking.scores if self._ranking else magnitudes(self._analysis, groups)
        repairer = Repairer(self._analysis, groups, self._calibration, []) if self._calibration else None
        scores |= repairer.unit_costs() if repairer else {}
        cuts = {g: {amount: choosing.lowest(g, scores[g], g.size * amount) for amount in amounts} for g in groups}
        waiting = dict.fromkeys(groups)
        if repairer is not None:
            for group, refitted in self._refitted(repairer, cuts):
                del waiting[group]
                yield from self._trials(group, cuts[group], refitted)
        for group in waiting:
            yield from self._trials(group, cuts[group], {})

    def _refitted(
        self, repairer: Repairer, cuts: dict[CoupledGroup, dict[float, Indices]]
    ) -> Generator[tuple[CoupledGroup, dict[float, TensorWrites]]]:
        """Each group as soon as the last layer that reads it has been passed."""
        readers = [use for use in repairer.execution.uses if use in repairer.readers and not use.has_other_readers]
        readers = [use for use in readers if use.name not in repairer.gains]  # a trial writes the stored tensors
        last = {group: use for use in readers for group, _ in repairer.readers[use]}
        found: dict[CoupledGroup, dict[float, TensorWrites]] = defaultdict(lambda: defaultdict(list))
        sweep = repairer.sweep(readers)
        with sweep.uses(None) as uses:
            for use in uses:
                regression = Regression(use, sweep.moments(use), REFIT_RIDGE)
                for group, axis in repairer.readers[use]:
                    owners = repairer.column_owners(use, group, axis)
                    for amount, gone in cuts[group].items():
                        columns = torch.from_numpy(np.flatnonzero(~np.isin(owners, gone))).to(use.weight.device)
                        found[group][amount] += regression.tensors(regression.solve_with(columns))
                del regression
                yield from ((group, found.pop(group)) for group, _ in repairer.readers[use] if last[group] is use)

    def _trials(
        self, group: CoupledGroup, cuts: dict[float, Indices], refitted: dict[float, TensorWrites]
    ) -> Generator[Trial]:
        for amount, positions in cuts.items():
            values = {id(tensor): (tensor, new) for tensor, new in refitted.get(amount, [])}
            gone = self._analysis.gone({group: positions})
            runnable = self._analysis.runnable
            for axis in group.readers:
                device = runnable.tensors[axis.tensor].device
                indices = torch.from_numpy(np.flatnonzero(gone[axis.start : axis.stop])).to(device)
                present = ChainMap({runnable.names[key]: new for key, (_, new) in values.items()}, runnable.tensors)
                for name, new in silenced(runnable.weights, axis.tensor, axis.dim, indices, present).items():
                    values[id(runnable.tensors[name])] = (runnable.tensors[name], new)
            yield Trial(group.name, amount, list(values.values()) if len(positions) or not amount else None)


def trials_for(context: ModelContext, target: Target | None, by: str, method: str, repair: bool | None) -> Trials:
    if by == "layer":
        return LayerTrials(context, target, method)
    return GroupTrials(context, target, calibration_of(context) is not None if repair is None else repair)
