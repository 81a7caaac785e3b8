"""Runs the trials of a sensitivity scan. What an interrupted scan had measured is not measured again."""

import math
from collections.abc import Hashable, Iterable
from contextlib import closing
from dataclasses import dataclass, field

from torch import Tensor

from workbench.analysis.measure.calibration_data import ACTIVATION_BUDGET, calibration_of
from workbench.analysis.measure.metric import Metric, fingerprint, metric_of, metric_or_drift
from workbench.base import arguments
from workbench.base.errors import WorkbenchError
from workbench.base.interrupts import interrupt_safe
from workbench.base.progress import progress
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.structure.targets import Target
from workbench.surgery.pruning.methods import METHODS
from workbench.surgery.sensitivity.reuse import Reuse
from workbench.surgery.sensitivity.trials import Row, TensorWrites, trials_for

AMOUNTS = (0.25, 0.5, 0.75)


@dataclass
class Scan:
    """`values` has the metric for each row and amount, and `baseline` that of the model as it was."""

    by: str
    method: str
    repair: bool | None
    metric: str
    baseline: float
    model: Hashable  # its fingerprint
    data: tuple[object, ...] = ()  # the example inputs, the calibration and the user's metric
    rows: dict[str, Row] = field(default_factory=dict)
    amounts: tuple[float, ...] = ()
    values: dict[tuple[str, float], float] = field(default_factory=dict)


class _KeptScan:
    scan: Scan | None = None
    conditions: tuple[object, ...] = ()


def last_scan(context: ModelContext) -> Scan | None:
    return context.attachment(_KeptScan).scan


@interrupt_safe()
def scan(
    context: ModelContext,
    target: Target | None = None,
    amounts: Iterable[float] | float = AMOUNTS,
    *,
    by: str | None = None,
    method: str | None = None,
    repair: bool | None = None,
) -> Scan:
    if by is None:
        by = "group" if method is None and context.example is not None else "layer"
    by = arguments.choice("by", by, ("group", "layer"))
    if (method if by == "group" else repair) is not None:
        raise WorkbenchError("method is for by='layer', which prunes, and repair for by='group', which slims.")
    method = arguments.choice("method", "magnitude" if method is None else method, METHODS)
    repair = None if repair is None else arguments.flag("repair", repair)
    given = amounts if isinstance(amounts, Iterable) else [amounts]
    if not (shares := tuple(sorted({arguments.share("amount", amount) for amount in given}))):
        raise WorkbenchError("amounts is empty. Give shares to try, such as [0.25, 0.5].")
    trials = trials_for(context, target, by, method, repair)
    metric = metric_or_drift(context, trials.fitting)

    kept, calibration, model = context.attachment(_KeptScan), calibration_of(context), fingerprint(context)
    data = (context.example, calibration, metric_of(context))
    conditions = (model, by, METHODS[method], repair, *data)
    if kept.scan is None or kept.conditions != conditions:
        kept.scan = Scan(by, method, repair, metric.name, metric(context.model), model, data)
        kept.conditions = conditions
    found = kept.scan
    found.rows, found.amounts = trials.rows, shares
    open_rows = [name for name, row in trials.rows.items() if not row.locked]
    # Ranks make their statistics together, so they cannot each skip what they happen to have.
    resumes = calibration is None or not calibration.is_distributed
    missing = [name for name in open_rows if not (resumes and all((name, share) in found.values for share in shares))]
    if missing:
        tester = _Tester(context, metric, found.baseline)
        with closing(trials.each(missing, shares)) as each, progress("Scanning", len(missing) * len(shares)) as step:
            for row, amount, values in each:
                if (row, amount) not in found.values:
                    found.values[row, amount] = math.nan if values is None else tester.measure(values)
                step()
    return found


class _Tester:
    def __init__(self, context: ModelContext, metric: Metric, baseline: float) -> None:
        self._model, self._metric = context.model, metric
        calibration = calibration_of(context)
        self._reuse: Reuse | None = Reuse(
            self._model, calibration.activation_budget if calibration else ACTIVATION_BUDGET
        )
        # Remember nearly the whole model and recall it. If that shows in the metric, layers have side effects.
        last = [parameter for parameter in self._model.parameters() if parameter.ndim > 1][-1:]
        try:
            agrees = all(math.isclose(self._run(last), baseline, rel_tol=1e-4, abs_tol=1e-5) for _ in range(2))
        except WorkbenchError:
            agrees = False
        self._reuse = self._reuse if agrees else None

    def measure(self, values: TensorWrites) -> float:
        journal = Journal(self._model)
        with journal.trial():
            for tensor, new in values:
                journal.write(tensor, new)
            return self._run([tensor for tensor, _ in values])

    def _run(self, changed: Iterable[Tensor]) -> float:
        if self._reuse is not None:
            value = self._metric(self._model, within=self._reuse.before(changed))
            if self._reuse.saw_changes:
                return value
        return self._metric(self._model)
