"""Merges on trial: the curve between two checkpoints, and the greedy soup of Wortsman et al. (2022)."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from torch import nn

from workbench.analysis.measure.calibration_data import Calibration, calibration_of
from workbench.analysis.measure.drift import DriftBaseline
from workbench.analysis.measure.metric import Metric, metric_of, value_text
from workbench.base import arguments
from workbench.base.errors import WorkbenchError, quoted
from workbench.base.progress import progress
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.surgery.edit import perform
from workbench.surgery.merging.edit import Merge
from workbench.surgery.report import Report

if TYPE_CHECKING:
    from pandas import DataFrame


def score_of(context: ModelContext) -> Metric | None:
    """The user's metric, or else the loss on the held-out or the calibration data, if there is one."""
    if (metric := metric_of(context)) is not None or (data := calibration_of(context)) is None:
        return metric
    if not data.has_loss:
        return None
    return Metric(lambda model: _mean_loss(model, data), "loss", higher_is_better=False)


def _mean_loss(model: nn.Module, data: Calibration) -> float:
    batches, total = data.held_out or data.batches, 0.0
    for batch in batches:
        total += batch.samples * float(data.loss_of(model, batch))
    return data.averaged(total / sum(batch.samples for batch in batches))


@contextmanager
def _on_trial(edit: Merge, context: ModelContext) -> Iterator[Journal]:
    journal = Journal(context.model)
    with journal.atomic(), journal.trial():
        perform(edit, context, journal)
        yield journal


def curve(context: ModelContext, edit: Merge, points: int) -> dict[float, dict[str, float]]:
    """By `t`, the measures of the edit with `weights=[1 - t, t]`."""
    count = arguments.whole_number("points", points, low=2)
    edits = {
        (t := round(step / (count - 1), 6)): dataclasses.replace(edit, weights=[round(1 - t, 6), t])
        for step in range(count)
    }
    if (score := score_of(context)) is not None:
        measures = [score]
    elif context.example is None and calibration_of(context) is None:
        raise WorkbenchError("A curve needs something to measure. Use wb.set_metric(fn) or wb.calibrate(batches).")
    else:
        measures = []
        for name, t in (("a", 0), ("b", 1)):
            with _on_trial(edits[t], context):
                measures.append(Metric(DriftBaseline(context).drift, f"drift from {name}", higher_is_better=False))
    found = {}
    with progress("Measuring merges", count) as advance:
        for t, each in edits.items():
            with _on_trial(each, context):
                found[t] = {measure.name: measure(context.model) for measure in measures}
            advance()
    return found


class Candidate(NamedTuple):
    number: int  # its place among the sources
    source: str
    alone: float
    in_soup: float  # of the better ones that were kept, with this one
    kept: bool


@dataclasses.dataclass(repr=False)
class SoupReport(Report):
    """`kept` are places in the list of sources, and `score` is the soup's. `candidates` are in the order of trial."""

    kept: list[int] = dataclasses.field(default_factory=list)
    score: float = math.nan
    candidates: list[Candidate] = dataclasses.field(default_factory=list)

    def table(self) -> "DataFrame":
        """Each source, from the best: its score `alone`, that of the soup with it, and whether it was `kept`."""
        import pandas as pd

        return pd.DataFrame(self.candidates).set_index("number")


def greedy_soup(context: ModelContext, edit: Merge) -> tuple[Merge, SoupReport]:
    """The edit with only the sources that help. The model is left as it was."""
    edit = edit.resolve(context)
    if (score := score_of(context)) is None:
        raise WorkbenchError(
            "A greedy soup needs a score, on data that the sources were not trained on. Use wb.set_metric(fn), or "
            "wb.calibrate(batches, loss=fn)."
        )
    names = [reader.name for reader in edit.open(context.model)[0]]

    def of(numbers: Sequence[int]) -> Merge:
        return dataclasses.replace(edit, sources=[edit.sources[number] for number in sorted(numbers)])

    with progress("Trying soups", 2 * len(names) - 1) as advance:

        def measured(numbers: Sequence[int]) -> float:
            with _on_trial(of(numbers), context):
                value = score(context.model)
            advance()
            return value

        alone = [measured([number]) for number in range(len(names))]
        if not (ranked := [number for number, value in enumerate(alone) if not math.isnan(value)]):
            raise WorkbenchError(f"The {score.name} is NaN for every source, so there is no soup.")
        sign = 1 if _higher_is_better(score, of(ranked[:1]), alone[ranked[0]], context) else -1
        first, *others = sorted(ranked, key=lambda number: -sign * alone[number])
        report = SoupReport(kept=[first], score=alone[first])
        report.candidates = [Candidate(first, names[first], alone[first], alone[first], True)]
        for number in others:
            value = measured([*report.kept, number])
            if helps := sign * value >= sign * report.score:
                report.kept, report.score = sorted([*report.kept, number]), value
            report.candidates.append(Candidate(number, names[number], alone[number], value, helps))
    report.candidates += [
        Candidate(n, names[n], math.nan, math.nan, False) for n in range(len(names)) if n not in ranked
    ]
    report.summary = (
        f"The soup keeps {len(report.kept)} of {len(names)}: {quoted(names[number] for number in report.kept)}. Its "
        f"{score.name} is {value_text(score.name, report.score)}, and that of the best source "
        f"{value_text(score.name, alone[first])} ({'higher' if sign > 0 else 'lower'} is better)."
    )
    return of(report.kept), report


def _higher_is_better(score: Metric, source: Merge, value: float, context: ModelContext) -> bool:
    """If the user did not say, worse is the way that the score moves when a source's weights are shuffled."""
    if score.higher_is_better is not None:
        return score.higher_is_better
    with _on_trial(source, context) as journal:
        for weight in context.tree().parameters.values():
            if weight.ndim > 1:
                journal.write(weight, weight.detach().flip(0).roll(1, 1))
        shuffled = score(context.model)
    if not abs(shuffled - value) > 0:
        raise WorkbenchError(f"Is a higher {score.name} better? Say so with wb.set_metric(fn, higher_is_better=...).")
    return shuffled < value
