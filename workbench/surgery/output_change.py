"""How far one lossy edit moves the model's output, for its report."""

from workbench.analysis.measure.calibration_data import calibration_of
from workbench.analysis.measure.drift import DriftBaseline
from workbench.analysis.measure.held_out import Samples, samples_of
from workbench.analysis.measure.stand_ins import example_batch
from workbench.base.errors import WorkbenchError, describe_error
from workbench.base.formatting import percent
from workbench.model.running.context import ModelContext
from workbench.surgery.report import Report
from workbench.tensors.chunks import has_values
from workbench.tensors.shards import is_sharded


def samples_fitted_to(context: ModelContext, *, calibration: bool, example: bool) -> Samples:
    batches = list(found.batches) if calibration and (found := calibration_of(context)) else []
    return samples_of([*batches, example_batch(context, "Fitting")] if example and context.example else batches)


class OutputChange:
    """Make it before the edit. It costs one run on one batch then and one afterwards, and it fails no edit."""

    def __init__(self, context: ModelContext, fitting: Samples) -> None:
        self._context, self._problem = context, ""
        self._before: DriftBaseline | None = None
        # A sharded model runs only if all ranks do, which an edit must not demand.
        runs = all(has_values(each) and not is_sharded(each) for each in context.model.parameters())
        if runs and (context.example is not None or calibration_of(context) is not None):
            try:
                self._before = DriftBaseline(context, fitting, most_batches=1)
            except Exception as error:
                self._problem = _reason(error)

    def add_to(self, report: Report) -> None:
        if not report.changed:
            return
        if self._before is not None:
            try:
                drift = self._before.drift(self._context.model)
            except Exception as error:
                self._problem = _reason(error)
            else:
                report.drift, report.drift_text = drift, _text(drift, self._before, self._context)
        if self._problem:
            report.drift_text = f"How far the output moved was not measured. {self._problem}"


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, WorkbenchError) else f"The run fails ({describe_error(error)})."


def _text(drift: float, before: DriftBaseline, context: ModelContext) -> str:
    if drift != drift:
        return f"The output on {before.source} holds NaN or has another shape, so it cannot be compared."
    source = f"one batch of {before.source}" if before.is_first_batch else before.source  # the header takes more
    figure = f"The output moved by {percent(drift, 1)} ({before.measure}) on {source}."
    return f"{figure} {before.caveat(context)}".rstrip()
