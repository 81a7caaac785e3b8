"""`Workbench` methods that find the learning rate and set it."""

from collections.abc import Hashable, Iterable
from typing import Any

from workbench.analysis.measure.metric import fingerprint
from workbench.editing.editor import Editor
from workbench.facade.base import Facade
from workbench.surgery.rates.groups import build_groups
from workbench.surgery.rates.scaling import ScaleRates
from workbench.surgery.report import Report
from workbench.training.rate_finder.curve import RateCurve
from workbench.training.rate_finder.range_test import range_test
from workbench.training.trial import Loss
from workbench.views.found_rate import FoundRate


class LatestCurve:
    """The curve that the Rates tool shows, and what it was measured for."""

    curve: RateCurve | None = None

    def keep(self, curve: RateCurve, editor: Editor) -> None:
        self.curve, self._then = curve, _conditions(editor, fingerprint(editor.context))

    def changed(self, editor: Editor, model: Hashable) -> str:
        """What is no longer as it was, if anything. `model` is the present fingerprint."""
        return next((what for what, now in _conditions(editor, model).items() if now != self._then[what]), "")


def _conditions(editor: Editor, model: Hashable) -> dict[str, object]:
    tree, plan = editor.context.tree(), editor.context.rates
    groups = build_groups(tree, plan)
    return {
        "the model has": model,
        "the frozen layers have": {name for group in groups for name in group.parameters},
        "the optimizer has": [type(each.optimizer).__name__ for each in editor.optimizers] or ["AdamW"],
        "the ratios between the groups have": {
            name: f"{group.lr / (plan.lr or 1):.4g}" for group in groups for name in group.parameters
        },
    }


class RateFindingMethods(Facade):
    def find_rate(
        self, batches: Iterable[Any], *, loss: Loss, start: float = 1e-7, end: float = 10.0, steps: int = 100
    ) -> FoundRate:
        """The learning-rate range test: train while the base rate grows from `start` to `end`, or the loss diverges.

        `loss(model, batch)` returns one number. The groups keep their ratios. It uses fresh optimizers like the
        attached ones, or else AdamW. Afterwards the model, the optimizers and the random state are as they were.
        """
        editor = self._editor
        with editor.lock:
            found = FoundRate(*range_test(editor.context, editor.optimizers, batches, loss, start, end, steps))
            editor.context.attachment(LatestCurve).keep(found, editor)
            editor.announce()
        return found

    def scale_rates(self, to: float, *, dry_run: bool = False) -> Report:
        """Move the base rate to this value, and every other rate by the same factor, also those set by hand."""
        return self._editor.apply(ScaleRates(to), dry_run=dry_run)
