"""Follows the metric, or else the drift of the outputs, through a workbench's history."""

import math
import warnings
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from workbench.analysis.measure.drift import DriftBaseline
from workbench.analysis.measure.held_out import drift_data, fitted_samples
from workbench.analysis.measure.metric import DRIFT, FITTED_DRIFT, Metric, fingerprint, metric_of, value_text
from workbench.base.errors import WorkbenchError
from workbench.base.interrupts import interrupt_safe, unless_interrupted
from workbench.editing.editor import Editor
from workbench.editing.history import Entry, TrainedSince
from workbench.model.running.example import Example
from workbench.model.running.quick_products import remembering_products
from workbench.model.running.renumbering import as_given, numbering_of

_REMEMBERED = 256  # values by fingerprint, which make undo and redo free
_INTERRUPTED = "Measuring was interrupted."


class Reading(NamedTuple):
    edit: str
    value: float


class Monitor:
    """Once started, it takes a reading after each edit. Steps from before that are measured by going back to them."""

    def __init__(self) -> None:
        self.metric: Metric | None = None
        self.problem = ""
        self._reference: DriftBaseline | None = None
        self._example: Example | None = None  # when the reference was made
        self._is_from_midway = False  # the reference, since training had moved the weights
        self._start = math.nan
        self.unedited = math.nan  # the metric before any edit, if that could be measured
        self._readings: weakref.WeakKeyDictionary[Entry, float] = weakref.WeakKeyDictionary()
        self._earlier: weakref.WeakSet[Entry] = weakref.WeakSet()  # steps from before the start
        self._known: dict[Hashable, tuple[float, str]] = {}
        self._latest = (-1, math.nan)  # the editor's revision, and the value then
        self._listening = False

    def start(self, editor: Editor, metric: Metric | None) -> None:
        """Follow this metric, or the drift. If it fails on the model as it is, all stays as it was."""
        with interrupt_safe(), remembering_products():  # of an unedited model, the first reading repeats the reference
            followed = metric or Metric(self.reference(editor).drift, DRIFT, higher_is_better=False)
            start = value = followed(editor.context.model)
        if metric is not None and math.isnan(value):
            raise WorkbenchError(f"The metric {metric.name!r} gives NaN on the model as it is.")
        unedited = math.nan if editor.history.done else value
        if metric is not None and metric.numbering:
            warnings.warn("The unedited model reads other token ids, so changes count from now.", stacklevel=3)
        elif editor.history.done and metric is not None:
            try:
                with suppress(TrainedSince), rewound(editor, 0):
                    start = unedited = followed(editor.context.model)
            except WorkbenchError as error:
                warnings.warn(
                    f"The metric fails on the unedited model, so changes count from now. {error}", stacklevel=3
                )
        self.metric, self._start, self.problem = followed, start if metric else 0.0, ""
        self.unedited = unedited
        self._readings.clear()
        self._earlier = weakref.WeakSet([*editor.history.done, *editor.history.undone])
        self._known = {fingerprint(editor.context): (value, "")}
        if not self._listening:
            self._listening = True
            editor.listeners.insert(0, lambda event: self._changed(editor) if event.kind == "model" else None)

    def reference(self, editor: Editor) -> DriftBaseline:
        """The outputs of the model before its edits, or as it is now if training has made that unknowable."""
        if self._reference is None:
            fitted, self._example = fitted_samples(editor.context), as_given(editor.context)
            # Text that is sampled from the untrimmed model would hold tokens that are gone.
            chosen = (drift_data(editor.context, fitted), ids) if (ids := numbering_of(editor.context)) else None
            with suppress(TrainedSince), rewound(editor, 0):
                self._reference = DriftBaseline(editor.context, fitted, chosen=chosen)
            self._is_from_midway = self._reference is None
        self._reference = self._reference or DriftBaseline(editor.context)
        return self._reference

    def forget_reference(self) -> None:
        self._reference = None

    def follow_example(self, editor: Editor) -> None:
        """Choose the data for drift again if there are new example inputs, which may be the first held-out ones."""
        if self._reference is not None and (
            self._reference.has_lost_tokens or self._example is not as_given(editor.context)
        ):
            earlier, self._reference = self._reference, None
            try:
                if self.metric is not None and metric_of(editor.context) is None:
                    self.start(editor, None)
            except WorkbenchError:
                self._reference = earlier
                raise

    def _changed(self, editor: Editor) -> None:
        if self._reference is not None and self._reference.has_lost_tokens:
            with suppress(WorkbenchError):  # the reading below then says why
                unless_interrupted(lambda: self.follow_example(editor))
            if self._reference is not None and self._is_from_midway:
                warnings.warn(
                    "The text that drift was measured on has lost tokens, so drift counts from now.", stacklevel=2
                )
        value, done = unless_interrupted(lambda: self.now(editor)), editor.history.done
        if value is None:  # the screen must not start it again
            self._latest, self.problem = (editor.revision, math.nan), _INTERRUPTED
            warnings.warn(f"{_INTERRUPTED} The change before it stands.", stacklevel=2)
            return
        # An announcement or an undo also comes here, and training may have gone on since the last step.
        if done and not editor.in_transaction and done[-1] not in self._earlier:
            self._readings.setdefault(done[-1], value)

    def now(self, editor: Editor) -> float:
        """NaN if the metric fails, with the reason in `problem`: the edit before it has succeeded all the same."""
        value, self.problem = self._measure(editor)
        self._latest = (editor.revision, value)
        return value

    def _on_screen(self, editor: Editor) -> float:
        """While a widget is shown, the revision also counts changes by hand."""
        return self._latest[1] if self._latest[0] == editor.revision else self.now(editor)

    def _measure(self, editor: Editor) -> tuple[float, str]:
        assert self.metric is not None
        if (key := fingerprint(editor.context)) not in self._known:
            if len(self._known) >= _REMEMBERED:
                del self._known[next(iter(self._known))]
            try:
                self._known[key] = (self.metric(editor.context.model), "")
            except WorkbenchError as error:
                self._known[key] = (math.nan, str(error))
        return self._known[key]

    def name(self, editor: Editor) -> str:
        """Drift goes by another name while an edit that was fitted to its data is in force."""
        assert self.metric is not None
        is_drift = metric_of(editor.context) is None
        is_fitted = is_drift and self._reference is not None and self._reference.is_fitted(editor.context)
        return FITTED_DRIFT if is_fitted else self.metric.name

    def headline(self, editor: Editor) -> str:
        if self.metric is None:
            return ""
        name, value = self.name(editor), self._on_screen(editor)
        if self.problem:
            return f"{name} {'not measured' if self.problem == _INTERRUPTED or self.metric.has_other_ids else 'fails'}"
        text = f"{name} {value_text(name, value)}"
        if metric_of(editor.context) is None or math.isnan(change := value - self._start):
            return text
        return f"{text} ({value_text(name, float(f'{change:.2g}'), signed=True)})" if change else text

    def has_gaps(self, editor: Editor) -> bool:
        return any(entry not in self._readings for entry in editor.history.done)

    def readings(self, editor: Editor, *, go_back: bool = True) -> list[Reading]:
        """The start, each step of the history, and the present if the model has changed since the last step."""
        found, present = [Reading("start", self._start)], self.now(editor) if go_back else self._on_screen(editor)
        for position, (entry, code) in enumerate(zip(editor.history.done, editor.history_lines()[0], strict=True), 1):
            if go_back and entry not in self._readings:
                value = math.nan
                with suppress(TrainedSince), rewound(editor, position):
                    value = self._measure(editor)[0]
                self._readings[entry] = value
            found.append(Reading(code, self._readings.get(entry, math.nan)))
        if present != found[-1].value and not math.isnan(present):
            found.append(Reading("now", present))
        return found


def monitor_of(editor: Editor) -> Monitor:
    return editor.context.attachment(Monitor)


@contextmanager
def rewound(editor: Editor, steps: int) -> Iterator[None]:
    """Inside, the model is as it was after this many steps. Nobody is told, since it all comes back."""
    if editor.in_transaction:
        raise TrainedSince("The history cannot be rewound inside a transaction.")
    with editor.lock, editor.history.rewound(steps, editor.context.model):
        yield
