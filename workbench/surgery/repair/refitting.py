"""Fits the layers of a cut model, in the order in which they run, to the activations of the uncut teacher."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from workbench.analysis.calibration.fisher import OutputFisher
from workbench.analysis.calibration.sweep import Sweep, Teacher, Visit
from workbench.analysis.calibration.use_tracing import trace_weight_uses
from workbench.analysis.calibration.weight_uses import WeightUse
from workbench.analysis.measure.calibration_data import Calibration
from workbench.analysis.solvers.regression import REFIT_RIDGE, Regression, finite
from workbench.base.formatting import counted
from workbench.model.journal import Journal
from workbench.model.running.snapshot import Snapshot
from workbench.model.structure.tree import Tree
from workbench.surgery.repair.lookahead import Lookahead, residual_uses
from workbench.surgery.repair.values import ValueFit, attentions_to_fit


@dataclass(frozen=True)
class Refitted:
    names: list[str] = field(default_factory=list)  # of the tensors
    attentions: int = 0  # whose values were fitted
    looked_ahead: bool = False

    def __str__(self) -> str:
        steps = [f"with the value projections of {counted(self.attentions, 'attention layer')}"] * bool(self.attentions)
        steps += ["looking ahead in a second pass"] * self.looked_ahead
        return counted(len(self.names), "tensor") + (f" ({', '.join(steps)})" if steps else "")


class Refit:
    def __init__(
        self,
        weights: Mapping[str, Tensor],
        teacher: Teacher,
        calibration: Calibration,
        fisher: OutputFisher,
        journal: Journal,
        notes: list[str],
    ) -> None:
        self._tree = tree = Tree(journal.model)
        present = {tree.first_name(tensor): tensor for tensor in weights.values() if id(tensor) in tree.aliases}
        execution = trace_weight_uses(Snapshot(journal.model), present, calibration)
        execution.uses = [use for use in execution.uses if not use.has_other_readers]
        self._journal = journal
        self._sweep_of = partial(
            Sweep, execution=execution, calibration=calibration, notes=notes, teacher=teacher, fisher=fisher
        )
        self._attentions = {each.reader: each for each in attentions_to_fit(execution.uses, calibration, journal)}
        self._lookahead = Lookahead(residual_uses(execution, calibration, notes))

    def run(self) -> Refitted:
        if self._lookahead.uses:
            with self._journal.trial():  # the second pass, too, is damped towards the weights as they were
                self._pass("Recording residual errors", records=True)
            self._lookahead.look_ahead()
        return self._pass("Repairing", records=False)

    def _pass(self, label: str, *, records: bool) -> Refitted:
        sweep, written, attentions = self._sweep_of(Snapshot(self._journal.model)), list[Tensor](), 0
        at_values: dict[WeightUse, list[Visit]] = {each.values: [] for each in self._attentions.values()}
        with sweep.uses(label) as uses:
            for use in uses:
                attention, is_recorded = self._attentions.get(use), records and use in self._lookahead.uses
                visits: Iterable[Visit] = sweep.visits(use, record_attention=attention is not None)
                if not records:
                    visits = map(partial(self._lookahead.adjusted, use), visits)
                if attention or is_recorded or use in at_values:
                    visits = list(visits)
                written += self._fit(sweep, use, visits)
                if use in at_values:
                    at_values[use] = [visit.without_target() for visit in visits]
                if attention:
                    fit = ValueFit(attention, sweep, at_values.pop(attention.values, []), list(visits))
                    if fit.is_possible:
                        written += fit.write(self._journal) + self._fit(sweep, use, visits)
                        attentions += 1
                    del fit
                for visit in visits if is_recorded else ():
                    self._lookahead.record(use, visit, sweep.error(use, visit))
        names = dict.fromkeys(map(self._tree.first_name, written))
        return Refitted(list(names), attentions, bool(self._lookahead.uses))

    def _fit(self, sweep: Sweep, use: WeightUse, visits: Iterable[Visit]) -> list[Tensor]:
        regression = Regression(use, sweep.moments(use, visits=visits), REFIT_RIDGE)
        mask = self._journal.mask(use.weight)
        zeros_goi = None if mask is None else use.layout.matrices(mask.dense(use.weight.device))
        found = regression.tensors(regression.solve(zeros_goi))
        for tensor, values in found:
            sweep.write(use, tensor, finite(use, tensor, values), self._journal)
        return [tensor for tensor, _ in found]
