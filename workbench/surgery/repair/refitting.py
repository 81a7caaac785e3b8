"""Fits the layers of a cut model, in the order in which they run, to the activations of the model before the cut."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from workbench.analysis.calibration.influence import Influence
from workbench.analysis.calibration.sweep import Sweep, Teacher, Visit
from workbench.analysis.calibration.use_tracing import find_sites
from workbench.analysis.calibration.weight_uses import WeightUse
from workbench.analysis.measure.calibration_data import Calibration
from workbench.analysis.solvers.regression import REFIT_CAUTION, Regression, finite
from workbench.base.formatting import counted
from workbench.model.journal import Journal
from workbench.model.running.snapshot import Snapshot
from workbench.model.structure.tree import Tree
from workbench.surgery.repair.foresight import Foresight, streaming_sites
from workbench.surgery.repair.values import ValueFit, attentions_to_fit


@dataclass(frozen=True)
class Refitted:
    names: list[str] = field(default_factory=list)  # of the tensors
    attentions: int = 0  # whose values were fitted
    looked_ahead: bool = False

    def __str__(self) -> str:
        steps = [f"with the values of {counted(self.attentions, 'attention')}"] * bool(self.attentions)
        steps += ["looking ahead in a second pass"] * self.looked_ahead
        return counted(len(self.names), "tensor") + (f" ({', '.join(steps)})" if steps else "")


class Refit:
    def __init__(
        self,
        weights: Mapping[str, Tensor],
        teacher: Teacher,
        calibration: Calibration,
        influence: Influence,
        journal: Journal,
        notes: list[str],
    ) -> None:
        self._tree = tree = Tree(journal.model)
        present = {tree.first_name(tensor): tensor for tensor in weights.values() if id(tensor) in tree.aliases}
        route = find_sites(Snapshot(journal.model), present, calibration)
        route.sites = [site for site in route.sites if not site.is_foreign]
        self._journal = journal
        self._sweep_of = partial(
            Sweep, route=route, calibration=calibration, notes=notes, teacher=teacher, influence=influence
        )
        self._attentions = {each.reader: each for each in attentions_to_fit(route.sites, calibration, journal)}
        self._foresight = Foresight(streaming_sites(route, calibration, notes))

    def run(self) -> Refitted:
        if self._foresight.sites:
            with self._journal.trial():  # the second pass, too, is damped towards the weights as they were
                self._pass("Trying a repair", records=True)
            self._foresight.look_ahead()
        return self._pass("Repairing", records=False)

    def _pass(self, label: str, *, records: bool) -> Refitted:
        sweep, written, attentions = self._sweep_of(Snapshot(self._journal.model)), list[Tensor](), 0
        at_values: dict[WeightUse, list[Visit]] = {each.values: [] for each in self._attentions.values()}
        with sweep.sites(label) as sites:
            for site in sites:
                attention, is_recorded = self._attentions.get(site), records and site in self._foresight.sites
                visits: Iterable[Visit] = sweep.visits(site, listen=attention is not None)
                if not records:
                    visits = map(partial(self._foresight.adjusted, site), visits)
                if attention or is_recorded or site in at_values:
                    visits = list(visits)
                written += self._fit(sweep, site, visits)
                if site in at_values:
                    at_values[site] = [visit.without_target() for visit in visits]
                if attention:
                    fit = ValueFit(attention, sweep, at_values.pop(attention.values, []), list(visits))
                    if fit.is_possible:
                        written += fit.write(self._journal) + self._fit(sweep, site, visits)
                        attentions += 1
                    del fit
                for visit in visits if is_recorded else ():
                    self._foresight.record(site, visit, sweep.error(site, visit))
        names = dict.fromkeys(map(self._tree.first_name, written))
        return Refitted(list(names), attentions, bool(self._foresight.sites))

    def _fit(self, sweep: Sweep, site: WeightUse, visits: Iterable[Visit]) -> list[Tensor]:
        regression = Regression(site, sweep.moments(site, visits=visits), REFIT_CAUTION)
        mask = self._journal.mask(site.weight)
        zeros_goi = None if mask is None else site.layout.matrices(mask.dense(site.weight.device))
        found = regression.tensors(regression.solve(zeros_goi))
        for tensor, values in found:
            sweep.write(site, tensor, finite(site, tensor, values), self._journal)
        return [tensor for tensor, _ in found]
