"""The one door for edits: it applies them, records them, and tells whoever follows the model."""

import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from workbench.base.errors import WorkbenchError
from workbench.base.formatting import counted
from workbench.base.interrupts import interrupt_safe, raise_pending_interrupt, uninterrupted
from workbench.editing import provenance
from workbench.editing.autosave import Autosave
from workbench.editing.history import DEFAULT_BUDGET, Entry, History, TrainedSince
from workbench.editing.recipe import Recipe, Step, naming_step
from workbench.editing.script import entry_code, script
from workbench.model.journal import Journal, wrapping
from workbench.model.journal.changes import Change, SetAttribute
from workbench.model.journal.journal import editing_mode
from workbench.model.journal.sharing import check_sizes_are_own
from workbench.model.running.context import ModelContext
from workbench.model.running.example import Example
from workbench.model.running.renumbering import numbering_of, restated
from workbench.model.structure.tree import unchanging, unwrap
from workbench.surgery.distilling.teacher import EarlierEdits
from workbench.surgery.edit import EDITS, Callables, Edit, effects_of, perform
from workbench.surgery.lineage import lineage_of
from workbench.surgery.report import Report
from workbench.surgery.use_checks import check_use
from workbench.training.attached_optimizers import AttachedOptimizers
from workbench.training.ema_follower import EmaFollower


class EditorEvent(NamedTuple):
    """What listeners are told. `code` is the Python that changed the model, if an edit, an undo or a redo did."""

    kind: Literal["model", "closed"]
    code: str = ""


class _RollBack(Exception):
    pass


def _leaves_structure_alone(step: Step) -> bool:
    """Even on trial. An edit that can be streamed runs none of the model's code."""
    edit = EDITS[step.edit]
    return not (edit.changes_structure or edit.needs_calibration(step.request) or edit.why_not_streamed(step.request))


class Editor:
    """A context with its history and its listeners. `revision` counts changes of the model."""

    def __init__(self, context: ModelContext, *, budget: int = DEFAULT_BUDGET, autosave: Path | None = None) -> None:
        self._context: ModelContext | None = context
        self.history = History(budget)
        lineage_of(context.model)  # it takes its baseline now, before any edit
        self._keeps_empty_steps = True
        self.revision = 0
        self.optimizers = AttachedOptimizers()
        self.ema: EmaFollower | None = None
        self.listeners: list[Callable[[EditorEvent], None]] = []
        self.guard: Callable[[Editor, str], None] | None = None  # may refuse a kind of edit, and its undo
        self.lock = threading.RLock()  # a kernel may handle widget messages on another thread than cells
        self.autosave_path = autosave
        self._autosave = None if autosave is None else Autosave(autosave)
        self._open: tuple[Journal, list[Step]] | None = None
        self._followed = 0  # how many of the open journal's changes the followers have been told of
        context.attachment(EarlierEdits).rewound = weakref.WeakMethod(self._unedited)

    @property
    def context(self) -> ModelContext:
        if self._context is None:
            raise WorkbenchError("This workbench is closed. Make a new one with Workbench(model).")
        return self._context

    @property
    def is_closed(self) -> bool:
        return self._context is None

    @property
    def in_transaction(self) -> bool:
        return self._open is not None

    # Edits

    def apply(self, edit: Edit, *, dry_run: bool = False) -> Report:
        """Apply an edit, wholly or not at all, as a step of undo or as part of the open transaction."""
        if dry_run:
            with self.lock:
                journal = Journal(self.context.model)
                return perform(edit, self.context, journal, dry_run=True, check=not self.in_transaction)[1]
        return self._apply(edit)

    def replay(self, step: Step, callables: Callables) -> Report:
        """Apply a recipe's step, with the weights that it had. It refuses if those cannot be had."""
        callables = {**step._callables, **callables}
        edit = provenance.replayed(step.edit, step.request, step.result, step.weights, callables, self.context)
        report = self._apply(edit, step)
        report.notes += provenance.unrecorded(step.request, step.result, step.weights)
        return report

    def _apply(self, edit: Edit, replayed: Step | None = None) -> Report:
        if self.guard is not None:
            self.guard(self, edit.kind)
        alone = not self.in_transaction
        with self._scope(check=False) as (journal, steps):
            weights, given = provenance.record(edit, self.context, lambda: [step.weights for step in self.recipe()])
            if replayed is not None:
                weights = provenance.checked(replayed.request, replayed.weights, weights)
            start = len(journal.changes)
            resolved, report = perform(edit, self.context, journal, check=alone, measure=replayed is None)
            steps.append(Step(resolved.kind, resolved.request(), report.result, resolved.callables() | given, weights))
            report.code = steps[-1].code
            if effects_of(steps[-1]).replaces_base:
                lineage_of(self.context.model).note_base(steps[-1], set(report.changed), self.context.tree())
            self._follow(journal.changes[start:])
        return report

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._scope(check=True):
            yield

    @contextmanager
    def without_empty_steps(self) -> Iterator[None]:
        """An edit in this block that changes nothing is no step: Undo would seem broken, and Redo would be lost."""
        before, self._keeps_empty_steps = self._keeps_empty_steps, False
        try:
            yield
        finally:
            self._keeps_empty_steps = before

    @contextmanager
    def _scope(self, *, check: bool) -> Iterator[tuple[Journal, list[Step]]]:
        with interrupt_safe(), self.lock, editing_mode(self.context.model):
            outermost = self._open is None
            journal, steps = self._open = self._open or (Journal(self.context.model), [])
            first_change, first_step = len(journal.changes), len(steps)
            self._followed = 0 if outermost else self._followed
            try:
                yield journal, steps
                if outermost and check and any(EDITS[step.edit].changes_structure for step in steps):
                    check_use(self.context, journal)
                raise_pending_interrupt()
            except BaseException:
                with uninterrupted():
                    followed = journal.changes[first_change : self._followed]
                    journal.roll_back(first_change)
                    del steps[first_step:]
                    self._followed = min(self._followed, first_change)
                    wrapping.follow(self.context.model, followed)
                    self._tell_followers(followed[::-1])
                raise
            finally:
                if outermost:
                    self._open = None
            if outermost and steps and (journal.changes or self._keeps_empty_steps):
                with uninterrupted():
                    self.history.add(Entry(steps, journal.changes, self.context.model))
                    lineage_of(self.context.model).extend(steps)
                    self._changed(entry_code(steps))

    def _follow(self, changes: Sequence[Change]) -> None:
        with uninterrupted():
            self._followed += len(changes)
            self._tell_followers(changes)

    def _tell_followers(self, changes: Sequence[Change]) -> None:
        for follower in (self.optimizers, self.ema):
            if follower:
                follower.follow(self.context, changes)

    def apply_recipe(self, recipe: Recipe, callables: Callables, *, dry_run: bool = False) -> Report:
        reports: list[Report] = []
        with suppress(_RollBack), self.transaction():
            tree = None
            for number, step in enumerate(recipe, 1):
                with naming_step(number, step, recipe, self.model_name):
                    # One walk of the model serves a run of such steps, or a step for each block would be quadratic.
                    tree = (tree or self.context.tree()) if _leaves_structure_alone(step) else None
                    with unchanging(tree):
                        reports.append(self.replay(step, callables))
            whole = Report(
                f"Applied {counted(len(reports), 'step')}." if reports else "Nothing changed: the recipe has no steps.",
                list(dict.fromkeys(name for report in reports for name in report.changed)),
                [" ".join([report.summary, *report.notes]) for report in reports],
                code="\n".join(report.code for report in reports),
                dry_run=dry_run,
            )
            if dry_run:
                if self._open and any(EDITS[step.edit].changes_structure for step in recipe):
                    check_use(self.context, self._open[0])
                raise _RollBack
        return whole

    # History

    def step(self, *, back: bool, force: bool = False) -> Report:
        """Undo, or redo."""
        with interrupt_safe(), self.lock, editing_mode(self.context.model):
            context = self.context
            if self.in_transaction:
                raise WorkbenchError(
                    "Undo and redo are not possible inside a transaction. Raise an error to cancel it."
                )
            with uninterrupted():
                entry, changes = self._step_if_wrappers_allow(back, force)
                lineage = lineage_of(context.model)
                (lineage.retract if back else lineage.extend)(entry.steps)
                self._tell_followers(changes)
                what = entry.steps[0].code if len(entry.steps) == 1 else counted(len(entry.steps), "edit")
                code = f"wb.{'undo' if back else 'redo'}({'force=True' if force else ''})"
                context.forget_trace()
                self._changed(code)
            return Report(f"{'Undid' if back else 'Redid'} {what}", code=code)

    @contextmanager
    def _unedited(self, journal: Journal) -> Iterator[Sequence[Change]]:
        """For an edit that is under way: inside, all changes are taken back, those of the open transaction too."""
        journals = list(dict.fromkeys([journal, self._open[0] if self._open else journal]))
        with ExitStack() as stack:
            for each in journals:
                stack.enter_context(each.as_before(0))
            try:
                stack.enter_context(self.history.rewound(0, self.context.model))
            except TrainedSince:
                raise WorkbenchError(
                    "Training or another change has moved the edited weights, so the history cannot give the unedited "
                    "model back. Pass a copy of it as teacher=."
                ) from None
            made: list[Entry | Journal] = [*self.history.done, *journals]
            yield [change for each in made for change in each.changes]

    def _step_if_wrappers_allow(self, back: bool, force: bool) -> tuple[Entry, list[Change]]:
        model = self.context.model
        for entry in (self.history.done if back else self.history.undone)[-1:]:
            if self.guard is not None:
                for step in entry.steps:
                    self.guard(self, step.edit)
            wrapping.before_stepping(model, entry.changes, entry.made_on_shards)
        entry, changes = self.history.step(back=back, force=force)
        try:
            wrapping.check_synchronized(model, changes)
            check_sizes_are_own(model, changes)
        except WorkbenchError:
            self.history.step(back=not back, force=True)
            raise
        finally:
            wrapping.follow(model, changes)
        return entry, changes

    @property
    def model_name(self) -> str:
        return type(unwrap(self.context.model)).__name__

    def recipe(self) -> Recipe:
        steps = [step for entry in self.history.done for step in entry.steps] + (self._open[1] if self._open else [])
        return Recipe(tuple(steps), self.model_name)

    def code(self) -> str:
        # The script starts from the model as it was, so it needs the inputs from before any edit adapted them.
        settings = (each for entry in self.history.done for each in entry.changes if isinstance(each, SetAttribute))
        earlier = (each.other for each in settings if each.owner is self.context and each.name == "example")
        example = next(earlier, None)
        if example is None and (example := self.context.example) is not None:  # it may have come after a trim
            example = Example(restated(example.inputs, numbering_of(self.context), ()), example.forward)
        return script([entry.steps for entry in self.history.done], example)

    def history_lines(self) -> tuple[list[str], list[str]]:
        """The code of each step that is done, and of each that can be redone."""
        done, undone = (
            [entry_code(entry.steps) + (entry.note and f"  # {entry.note}") for entry in stack]
            for stack in (self.history.done, self.history.undone)
        )
        return done, undone[::-1]

    def _changed(self, code: str) -> None:
        self.history.keep_to_budget()
        if self._autosave is not None:
            try:
                self._autosave.follow(self.history.done, self.model_name)
            except WorkbenchError as error:  # the edit itself has succeeded
                warnings.warn(f"The recipe was not saved. {error}", stacklevel=2)
        self.announce(code)

    def announce(self, code: str = "") -> None:
        """Tell the listeners that the model is not what they last saw."""
        self.revision += 1
        self._notify(EditorEvent("model", code))

    def _notify(self, event: EditorEvent) -> None:
        for listener in list(self.listeners):
            listener(event)

    # Followers

    def attach(self, optimizers: Any, schedulers: Any, ema: Any) -> None:
        with self.lock:
            context, before = self.context, set(self.optimizers)
            attached = self.optimizers.replaced_by(optimizers, schedulers, context)
            self.ema = self.ema if ema is None else EmaFollower(ema, context)
            self.optimizers = attached
            attached.adopt()
            if set(attached) - before:
                context.rates = attached.own_plan(context)
            self._tell_followers(())
            self.announce()

    def detach(self) -> None:
        self.optimizers, self.ema = AttachedOptimizers(), None
        self.announce()

    def close(self) -> None:
        with self.lock:
            self._notify(EditorEvent("closed"))
            self._context = self.ema = None
            self.optimizers = AttachedOptimizers()
            self.history = History()
            self.listeners.clear()
