"""The run that a workbench's screen shows: when to redraw it, and the moments at which clicks may steer it."""

import asyncio
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Protocol

from torch.optim import Optimizer

from workbench.base.errors import WorkbenchError
from workbench.base.pacing import Pacer
from workbench.editing.editor import Editor
from workbench.model.running.context import structure_signature
from workbench.surgery.edit import EDITS
from workbench.surgery.rates.groups import build_groups
from workbench.training.attached_optimizers import AttachedOptimizers
from workbench.training.optimizers import parameter_ids
from workbench.training.updates import LayerUpdate
from workbench.training.watching import Steered, Watcher

# Shares of a run's time. The samples have their own.
REFRESH_SHARE, COUNT_SHARE, MESSAGE_SHARE = 0.003, 0.001, 0.002
_COUNT_EVERY, _PAUSED_POLL = 1.0, 0.03  # seconds
_TURNS = 8  # of the event loop, which a kernel needs to get a message from its socket to a widget
# The edits that change no weight and no layer, so that the loop's own variables stay valid.


class RunScreen(Protocol):
    """What a run asks of `ScreenState`."""

    editor: Editor

    def poll(self) -> None: ...
    def refresh(self) -> None: ...
    def steer(self) -> None: ...
    def note_loop(self) -> None: ...


class WatchedRun:
    """A workbench's latest watcher, and the listeners to tell of each sample."""

    def __init__(self, screen: RunScreen) -> None:
        self.watcher: Watcher | None = None
        self.listeners: list[Callable[[], None]] = []
        self.is_looping = False  # the optimizer has stepped in this cell
        self.is_steered = False  # and the loop has called `steer`
        self.is_paused = False
        self.is_between_steps = False  # `steer` is letting clicks act
        self.next_look = 0.0
        self._screen = weakref.ref(screen)  # the optimizer's hooks must not keep a workbench alive
        self._measured: Watcher | None = None
        self._structure: Hashable = None
        self._refreshes = Pacer(REFRESH_SHARE)
        self._counts = Pacer(COUNT_SHARE, at_least=_COUNT_EVERY)
        self._messages = Pacer(MESSAGE_SHARE, patience=0.25)

    def start(self, optimizers: Sequence[Optimizer], p: float, every: int | None) -> Watcher:
        screen = self._screen()
        assert screen is not None
        watcher = Watcher(screen.editor.context.model, optimizers, p, every, self)
        previous, self.watcher = self.watcher, watcher
        self._refreshes.wake()
        if previous is not None:
            previous.stop()
        _take_over(screen.editor, watcher.optimizers)
        self.show_layers(watcher)
        return watcher

    @property
    def optimizers(self) -> list[Optimizer]:
        """Those that the screen edits: the ones in the charts, unless others were attached after the watch ended."""
        screen, watcher = self._screen(), self.watcher
        attached = [each.optimizer for each in screen.editor.optimizers] if screen else []
        watched = watcher.optimizers if watcher and (watcher.is_running or not attached) else []
        return watched or [each for each in attached if isinstance(each, Optimizer)]

    def headline(self) -> str:
        if self.watcher is None or not self.watcher.is_running or not self.watcher.samples:
            return ""
        return f"{'paused after ' if self.is_paused else ''}step {self.watcher.steps:,}"

    def close(self) -> None:
        self.listeners.clear()
        if self.watcher is not None:
            self.watcher.stop()

    def tell_listeners(self) -> None:
        for listener in list(self.listeners):
            listener()

    # What trains

    @property
    def layers(self) -> dict[str, LayerUpdate]:
        """From the watched run or from trial steps, whichever came last."""
        return self._measured.layers if self._measured else {}

    @property
    def norm_order(self) -> float:
        return self._measured.p if self._measured else 2.0

    @property
    def layers_source(self) -> str:
        step = self._measured.samples[-1].step if self._measured and self._measured.samples else 0
        return f"up to step {step:,}{'' if self._measured is self.watcher else ' of a trial'}"

    def show_layers(self, measured: Watcher) -> None:
        self._measured, self.next_look = measured, 0.0
        self._note_structure()
        self.tell_listeners()

    def note_edit(self, code: str) -> None:
        if self._measured is not None and self._note_structure():  # a path may now be another layer's
            for each in filter(None, (self._measured, self.watcher)):
                each.forget_layers()
        if (step := self.record(code)) and (screen := self._screen()) and not code.startswith("wb.undo("):
            screen.editor.history.done[-1].note = f"before step {step:,}"

    def _note_structure(self) -> bool:
        screen, before = self._screen(), self._structure
        self._structure = structure_signature(screen.editor.context.tree()) if screen else None
        return self._structure != before

    # The loop

    def before_step(self) -> None:
        """Poll at every step. Count, and refresh the whole screen, as often as time allows."""
        if (screen := self._screen()) is None:
            return
        self._measured = self.watcher
        if not self.is_steered:  # which does the same, and more
            screen.poll()
        if not self.is_looping:
            self.is_looping = True
            screen.note_loop()
        for pacer, work in ((self._refreshes, screen.refresh), (self._counts, self.tell_listeners)):
            if pacer.is_due:
                started = time.perf_counter()
                work()
                pacer.spent(time.perf_counter() - started)
        self.next_look = min(self._refreshes.due, self._counts.due) if self.is_steered else 0.0

    def cell_ended(self) -> None:
        self.next_look = 0.0
        was_looping, self.is_looping, self.is_steered = self.is_looping, False, False
        if was_looping and (screen := self._screen()):
            screen.note_loop()

    async def steer(self, watcher: Watcher) -> None:
        screen = self._screen() if watcher is self.watcher and watcher.is_running else None
        if screen is not None and not self.is_steered:
            self.is_looping = self.is_steered = True
            screen.note_loop()
        # Even with no screen: in a cell that awaits, an interrupt too arrives by the event loop.
        if self._messages.is_due:
            started = time.perf_counter()
            for _ in range(_TURNS):
                await asyncio.sleep(0)
            self._messages.spent(time.perf_counter() - started)
        if screen is None:
            return
        try:
            self._take_clicks(screen)
            while self.is_paused and watcher.is_running:
                await asyncio.sleep(_PAUSED_POLL)
                self._take_clicks(screen)
        finally:
            self.is_paused = False

    def _take_clicks(self, screen: RunScreen) -> None:
        try:
            self.is_between_steps, screen.editor.guard = True, self._refuse_unsafe
            screen.steer()
        finally:
            self.is_between_steps, screen.editor.guard = False, None

    def _refuse_unsafe(self, editor: Editor, kind: str) -> None:
        edit = EDITS[kind]
        if not (edit.changes_rates or edit.is_steerable):
            raise WorkbenchError(
                f"The loop is running, and '{kind}' would change the model under it, so nothing was done. Only rates "
                "and freezing can be steered. Do this once the cell has ended."
            )
        if set(self.optimizers) <= {each.optimizer for each in editor.optimizers}:
            return
        held = parameter_ids(self.optimizers)
        lacks = any(not each.requires_grad and id(each) not in held for each in editor.context.model.parameters())
        if edit.changes_rates or (edit.unfreezes and lacks):
            raise WorkbenchError(
                "The watched optimizer is not attached, so this would not reach it, and nothing was done. Call "
                "wb.attach(optimizer) before the loop. Its own rates can be typed under Train."
            )

    def pause(self, is_paused: bool) -> None:
        """Hold the loop at its call of `steer`, or let it go on."""
        if not self.is_between_steps:
            raise WorkbenchError("The loop has ended, so there is nothing to pause.")
        if is_paused != self.is_paused and (screen := self._screen()):
            self.is_paused = is_paused
            self.record("# Paused" if is_paused else "# Resumed")
            screen.note_loop()

    def record(self, code: str) -> int | None:
        """Note a click's change, if it is made in mid-run. Returns the first step that will have it."""
        if not self.is_between_steps or self.watcher is None:
            return None
        self.watcher.steered.append(Steered(step := self.watcher.steps + 1, code))
        return step


def _take_over(editor: Editor, watched: list[Optimizer]) -> None:
    """Edits must not go on reaching an optimizer that a new one has replaced, as when a training cell runs again.

    Watching changes no group, so the new one is attached only if that leaves its rates as they are.
    """
    attached = [each.optimizer for each in editor.optimizers]
    if not (new := [each for each in watched if each not in attached]):
        return
    kept = [each for each in attached if parameter_ids([each]).isdisjoint(parameter_ids(new))]
    context, is_replacing = editor.context, len(kept) < len(attached)
    planned = {
        id(p): group.name for group in build_groups(context.tree(), context.rates) for p in group.parameters.values()
    }
    groups = (group for each in kept + new for group in each.param_groups)
    is_planned = planned == {id(p): group.get("name") for group in groups for p in group["params"]}
    if is_planned or (is_replacing and not context.rates.chosen):
        with suppress(WorkbenchError):  # one that cannot be attached can still be watched
            return editor.attach(kept + new, None, None)
    if is_replacing:
        editor.optimizers = AttachedOptimizers()  # an averaged copy goes on following
        editor.attach(kept, None, None) if kept else editor.announce()
