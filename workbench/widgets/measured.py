"""A slow result that a panel keeps, and whether it still holds."""

import copy
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

from workbench.analysis.measure.calibration_data import calibration_of
from workbench.analysis.measure.metric import fingerprint, metric_of
from workbench.base.errors import WorkbenchError
from workbench.views.outline import Outline
from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.panel import Panel

T = TypeVar("T")

_FINGERPRINTS: "weakref.WeakKeyDictionary[Outline, Hashable]" = weakref.WeakKeyDictionary()


class Measured(Generic[T]):
    """Make it right after measuring. It holds for that model, pick, data and metric, and again after an undo.

    `again` is the label of the button that measures. `form` names the panel's traits that the result depends on, and
    `also` gives any other condition, such as the frozen flags.
    For a result from earlier, `model` is the fingerprint of that time, and `data` its inputs, calibration and metric.
    """

    def __init__(
        self,
        panel: Panel,
        value: T,
        again: str,
        *,
        form: Sequence[str] = (),
        pick: bool = True,
        also: Callable[[], object] = tuple,
        model: Hashable = None,
        data: Sequence[object] = (),
    ) -> None:
        self.value, self._panel, self._again = value, panel, again
        self._form, self._pick, self._also = form, pick, also
        self._then = self._conditions(fingerprint(panel.live.editor.context) if model is None else model, data)

    def _conditions(self, model: Hashable, data: Sequence[object] = ()) -> dict[str, object]:
        panel, context = self._panel, self._panel.live.editor.context
        inputs, calibration, metric = map(
            _identity, data or (context.example, calibration_of(context), metric_of(context))
        )
        return {
            "model has": model,
            "example inputs have": inputs,
            "calibration data has": calibration,
            "metric has": metric,
            "pick has": list(panel.live.screen.selected_roots) if self._pick else None,
            "settings have": ([copy.deepcopy(getattr(panel, name)) for name in self._form], self._also()),
        }

    def _problem(self, model: Hashable) -> str:
        changed = next((what for what, now in self._conditions(model).items() if now != self._then[what]), None)
        return f"Out of date: the {changed} changed since this was measured. Click “{self._again}”." if changed else ""

    @property
    def problem(self) -> str:
        """Why it no longer holds, or nothing. It is quick enough for `draw`."""
        return self._problem(drawn_fingerprint(self._panel.outline))

    def warning(self) -> Block | None:
        """Draw this above the result."""
        return blocks.text(problem, "warning") if (problem := self.problem) else None

    def current(self) -> T:
        """The result, for an action to apply. It is refused if it is out of date."""
        if problem := self._problem(fingerprint(self._panel.live.editor.context)):
            raise WorkbenchError(problem)
        return self.value


def drawn_fingerprint(outline: Outline) -> Hashable:
    """Of the model as it is drawn. The weights are read once for all panels."""
    if outline not in _FINGERPRINTS:
        _FINGERPRINTS[outline] = fingerprint(outline.context)
    return _FINGERPRINTS[outline]


def _identity(thing: object) -> object:
    """Equal only for the same object, which it does not keep alive."""
    return None if thing is None else weakref.ref(thing)
