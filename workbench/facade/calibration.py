"""`Workbench` methods that calibrate, measure quality and shrink."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from workbench.analysis.calibration.block_change import block_changes
from workbench.analysis.measure import calibration_data
from workbench.analysis.measure import metric as metrics
from workbench.base import arguments
from workbench.base.errors import WorkbenchError
from workbench.base.formatting import counted
from workbench.editing.quality import Monitor, monitor_of
from workbench.facade.base import Facade
from workbench.model.running.renumbering import TrimHistory
from workbench.model.structure.targets import Target
from workbench.surgery.plain_data import callable_name
from workbench.surgery.repair.norms import ReestimateNorms
from workbench.surgery.report import Report
from workbench.surgery.sensitivity.scan import AMOUNTS, last_scan, scan
from workbench.surgery.shrinking.edit import POINTS, Shrink
from workbench.surgery.shrinking.report import ShrinkReport, last_curve
from workbench.views.loss_curve import drawn_in_cell

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame


class CalibrationMethods(Facade):
    def calibrate(
        self,
        batches: Iterable[Any],
        *,
        unpack: Callable[[Any], Any] | None = None,
        mask: Callable[[Any], Tensor] | None = None,
        loss: calibration_data.Loss | None = None,
        max_samples: int = calibration_data.MAX_SAMPLES,
        statistics_budget: int = calibration_data.STATISTICS_BUDGET,
        activation_budget: int = calibration_data.ACTIVATION_BUDGET,
        across_ranks: bool = True,
        augment: bool = True,
        held_out: Iterable[Any] | None = None,
    ) -> Report:
        """Keep a few batches, from a list or a DataLoader, for calibrated pruning, repair, `sensitivity` and `shrink`.

        Each batch has the form of `inputs`, or `unpack(batch)` gives that. Padding is found from the usual masks, or
        `mask(batch)` is zero there. `loss(model, batch)` is for Taylor and Fisher scores. The budgets are in bytes.
        Under torch.distributed, every rank must make the same calls, unless `across_ranks=False`.
        With `augment`, a causal LM's repair adds synthetic text when there are too few tokens for its widest layer.
        `held_out` batches have the same form. No edit is fitted to them, and drift is measured on them.
        """
        if loss is not None and not callable(loss):
            raise WorkbenchError(f"loss must be a function of the model and a batch, but it is {loss!r}.")
        editor, context, notes = self._editor, self._editor.context, list[str]()
        settings = (
            arguments.whole_number("statistics_budget", statistics_budget),
            arguments.whole_number("activation_budget", activation_budget),
            arguments.flag("across_ranks", across_ranks),
            arguments.flag("augment", augment),
        )
        with editor.lock:
            kept = calibration_data.read_batches(
                context, batches, notes, unpack=unpack, mask=mask, max_samples=max_samples
            )
            unseen: tuple[calibration_data.Batch, ...] = ()
            if held_out is not None:
                try:
                    unseen = calibration_data.read_batches(
                        context, held_out, [], unpack=unpack, mask=mask, max_samples=max_samples
                    )
                except WorkbenchError as error:
                    raise WorkbenchError(f"In held_out: {error}") from error
            if context.example is None:
                context.set_example(kept[0].example.inputs, None)
                notes.append("The first batch now also serves as the example inputs.")
            calibration_data.set_calibration(context, calibration_data.Calibration(kept, loss, *settings, unseen))
            monitor_of(editor).forget_reference()
            if metrics.metric_of(context) is None:
                try:
                    monitor_of(editor).start(editor, None)
                except WorkbenchError as error:  # a model whose outputs cannot be compared can still be pruned
                    notes.append(f"The drift of the outputs is not followed. {error}")
            editor.announce()
        samples, padding = sum(batch.samples for batch in kept), sum(batch.padding.count for batch in kept)
        ignored = f", ignoring {counted(padding, 'position')} of padding" if padding else ""
        return Report(
            f"Calibrated on {counted(samples, 'sample')} in {counted(len(kept), 'batch', 'batches')}{ignored}.",
            notes=notes,
        )

    def set_metric(
        self, metric: Callable[[Any], Any] | None, *, name: str | None = None, higher_is_better: bool | None = None
    ) -> Report:
        """Measure the model with `metric(model)` now and after each edit. It runs in eval mode, with no gradients.

        With None, the drift of the outputs is followed instead. `higher_is_better` is inferred if it is left out.
        """
        if metric is not None and not callable(metric):
            raise WorkbenchError(f"The metric must be a function of the model, but it is {metric!r}.")
        editor, chosen = self._editor, None
        if metric is not None:
            own = callable_name(getattr(metric, "func", metric)).replace("my_function", "metric")
            direction = None if higher_is_better is None else arguments.flag("higher_is_better", higher_is_better)
            trims = editor.context.attachment(TrimHistory)
            chosen = metrics.Metric(metric, own if name is None else str(name), direction, trims.numbering, trims)
        with editor.lock:
            monitor_of(editor).start(editor, chosen)
            metrics.set_metric(editor.context, chosen)
            editor.announce()
            return Report(f"Following {monitor_of(editor).headline(editor)}.")

    def drift(self) -> float:
        """How far the outputs are from those before the edits, on data that no edit was fitted to.

        For class or token logits it is the total variation distance of the softmax, and otherwise the relative error.
        If there is only data that an edit was fitted to, it warns.
        """
        editor = self._editor
        if calibration_data.calibration_of(editor.context) is None and monitor_of(editor).metric is None:
            monitor_of(editor).forget_reference()  # the example inputs may have changed
        monitor_of(editor).follow_example(editor)
        reference = monitor_of(editor).reference(editor)
        if caveat := reference.caveat(editor.context):
            warnings.warn(caveat, stacklevel=2)
        return reference.drift(editor.context.model)

    def _monitor(self) -> tuple[Monitor, str]:
        monitor = monitor_of(self._editor)
        if monitor.metric is None:
            self.set_metric(None)
        assert monitor.metric is not None
        return monitor, monitor.name(self._editor)

    def metric_history(self) -> "DataFrame":
        """The metric, or else the drift, at the start and after each step: `edit`, `value` and `change`."""
        from workbench.views.quality import history_table

        monitor, name = self._monitor()
        return history_table(monitor.readings(self._editor), name)

    def plot_metric(self, *, ax: "Axes | None" = None) -> "Figure":
        """A line through `metric_history()`."""
        from workbench.views.quality import plot_history

        monitor, name = self._monitor()
        return plot_history(monitor.readings(self._editor), name, ax)

    def reestimate_norms(self, target: Target | None = None, *, dry_run: bool = False) -> Report:
        """Re-estimate the running mean and variance of the target's BatchNorm layers on the calibration data."""
        return self._editor.apply(ReestimateNorms(target), dry_run=dry_run)

    def block_scores(self, target: Target | None = None) -> "DataFrame":
        """The repeated blocks by path, those that change their input least first. They are the ones to `remove`.

        `score` is one minus the cosine similarity of input and output, and `change` the relative norm of the residual.
        """
        from workbench.views.quality import block_table

        context = self._editor.context
        with self._editor.lock:
            return block_table(block_changes(context, context.select(target)))

    def sensitivity(
        self,
        target: Target | None = None,
        amounts: Iterable[float] | float = AMOUNTS,
        *,
        by: str | None = None,
        method: str | None = None,
        repair: bool | None = None,
    ) -> "DataFrame":
        """The metric, or else the drift, when one group alone is slimmed or one layer alone is pruned by each amount.

        `by` is "group", with `repair` as in `slim`, or "layer", with a `method` of `prune`. There is a column for each
        amount, and `locked` says why a row is empty. The model is left as it was. After an interrupt, the same call
        goes on from where it stopped.
        """
        from workbench.views.quality import sensitivity_table

        with self._editor.lock:
            found = scan(self._editor.context, target, amounts, by=by, method=method, repair=repair)
            self._editor.announce()
        return sensitivity_table(found)

    def plot_sensitivity(self, *, ax: "Axes | None" = None) -> "Figure":
        """The latest `sensitivity()` as a heat map."""
        from workbench.views.quality import plot_sensitivity

        if (found := last_scan(self._editor.context)) is None:
            raise WorkbenchError("There is no scan to plot. Run wb.sensitivity() first.")
        return plot_sensitivity(found, ax)

    def shrink(
        self,
        target: Target | None = None,
        *,
        keep_flops: float | None = None,
        keep_params: float | None = None,
        keep_latency: float | None = None,
        max_drop: float | None = None,
        multiple_of: int | None = None,
        blocks: bool = True,
        inexact: bool = False,
        points: int = POINTS,
        distill: int | Mapping[str, Any] | None = None,
        uniform: bool = False,
        dry_run: bool = False,
    ) -> ShrinkReport:
        """Remove the units and blocks that matter least until the model keeps a share of its cost, and repair it.

        The share is of the whole model as it is now, on the example inputs. If it is out of reach, or the metric gets
        worse by more than `max_drop`, the error says how far it can get. `max_drop` alone goes as far as that allows.
        Widths are rounded to suit the device, or to `multiple_of`. `points` more sizes are built for the curve.
        `distill` is a number of steps, or a dict of options for `distill`, with which it finishes.
        `uniform=True` keeps to widths that the model's config can express, so that `save_pretrained` pads nothing.
        """
        options = (multiple_of, blocks, inexact, points, distill, uniform)
        edit = Shrink(target, keep_flops, keep_params, keep_latency, max_drop, *options)
        with drawn_in_cell(self._editor.context):
            report = self._editor.apply(edit, dry_run=dry_run)
        if dry_run:
            self._editor.announce()  # there is a new curve to show
        assert isinstance(report, ShrinkReport)
        return report

    def plot_tradeoff(self, *, ax: "Axes | None" = None) -> "Figure":
        """The curve of the latest `shrink()`, even of a dry run or of one that `max_drop` refused."""
        from workbench.views.quality import plot_tradeoff

        if (curve := last_curve(self._editor.context)) is None or not curve.points:
            raise WorkbenchError("There is no curve to plot. Run wb.shrink(keep_flops=0.5, dry_run=True) first.")
        return plot_tradeoff(curve, ax)
