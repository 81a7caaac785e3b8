"""What widgets need from the kernel: when cells start and end, and a turn on its main thread.

JupyterLab may deliver widget messages on another thread while a cell runs. Looking at a model that is training is not
safe there, and an interrupt does not reach it, so every handler waits in one queue for the main thread.
"""

import functools
import signal
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from IPython.core.getipython import get_ipython

_BEFORE_IDLE, _BETWEEN_STEPS = 0.05, 0.001  # seconds


class CellWatcher(Protocol):
    def cell_started(self) -> None: ...
    def cell_ended(self) -> None: ...


class _Turn(NamedTuple):
    work: Callable[[], None]
    owner: object


class Kernel:
    def __init__(self) -> None:
        self.watchers: weakref.WeakSet[CellWatcher] = weakref.WeakSet()
        self.busy = False
        self._jobs: deque[Callable[[], None]] = deque()
        self._turns: deque[_Turn] = deque()  # the first stays here while it runs
        self._draining = False
        self._cells = 0
        self._cell_request: Any = None
        self._outputs: dict[str, list[Callable[[], None]]] = {}
        self._shell: Any = get_ipython()
        if self._shell is not None:
            self._shell.events.register("pre_run_cell", self._cell_started)
            self._shell.events.register("post_run_cell", self._cell_ended)

    def submit(self, work: Callable[[], None], *, edits: bool = False, owner: object = None) -> None:
        """Run this on the main thread. Work that `edits` keeps its order, and waits for the running cell to end."""
        if edits:
            self._turns.append(_Turn(work, owner))
        else:
            self._jobs.append(work)
        if self._loop is None or _on_main_thread():
            self.drain()
        else:
            self._loop.add_callback(self.drain)

    @property
    def _loop(self) -> Any:
        return getattr(getattr(self._shell, "kernel", None), "io_loop", None)

    def when_idle(self, steps: Iterator[None]) -> bool:
        """Take these steps between messages, until the next cell starts. False if there is no event loop."""
        loop, cell = self._loop, self._cells

        def step() -> None:
            if cell == self._cells and next(steps, False) is None:
                loop.call_later(_BETWEEN_STEPS, step)

        if loop is not None:
            loop.call_later(_BEFORE_IDLE, step)
        return loop is not None

    def after(self, seconds: float, work: Callable[[], None]) -> None:
        """Call this between messages once the time has passed, or now if there is no event loop."""
        if (loop := self._loop) is None:
            work()
        else:
            loop.add_callback(loop.call_later, seconds, work)

    def acknowledge_update(self) -> None:
        """ipywidgets sends a widget's next update only once the kernel has gone idle after the last.

        ipykernel handles a message that comes while a cell awaits, but reports no status, so none would follow.
        """
        running: Any = getattr(self._shell, "kernel", None)
        if not (self.busy and _on_main_thread() and hasattr(running, "iopub_socket")):
            return
        if (update := running.get_parent("shell")).get("msg_type") == "comm_msg":
            for state, parent in (("idle", update), ("busy", self._cell_request)):
                running.session.send(running.iopub_socket, "status", {"execution_state": state}, parent=parent)

    def has_edits(self, owner: object = None) -> bool:
        """Whether work that edits, of this owner or of any, is waiting or running."""
        return any(owner is None or turn.owner is owner for turn in self._turns.copy())

    def drain(self, *, edits: bool = False) -> None:
        """Run what is waiting. With `edits`, the running cell is at a point where the model may be changed."""
        if self._draining or not (self._jobs or self._turns):
            return
        with _interruptible():
            try:
                self._draining = True
                while self._run_next(edits or not self.busy):
                    pass
            finally:
                self._draining = False

    def _run_next(self, may_edit: bool) -> bool:
        try:
            self.run_jobs()
            if not (may_edit and self._turns):
                return False
            try:
                self._turns[0].work()
            finally:
                self._turns.popleft()
        except KeyboardInterrupt:
            if self.busy:
                raise  # it was meant for the cell
        return True

    def run_jobs(self) -> None:
        """Run the waiting work that does not edit. Only for the main thread."""
        while self._jobs:
            self._jobs.popleft()()

    @property
    def is_asked_by_jupyterlab(self) -> bool:
        """Whether the running cell is in JupyterLab or Notebook 7, which alone say what cells were deleted."""
        request = getattr(self._shell, "parent_header", None) or {}
        return "deletedCells" in (request.get("metadata") or {})

    def when_output_goes(self, shown: object, release: Callable[[], None]) -> None:
        """Call `release` when the cell that is showing something runs again, and drop IPython's hold on `shown`."""
        request = getattr(self._shell, "parent_header", None)
        if not request or "code" not in request["content"]:
            return
        count, held = self._shell.displayhook.prompt_count, weakref.ref(shown)

        def forget() -> None:
            release()
            for cache, key in ((self._shell.history_manager.output_hist, count), (self._shell.user_ns, f"_{count}")):
                if key in cache and cache[key] is held():
                    del cache[key]
                    self._shell.user_ns_hidden.pop(key, None)

        cell = (request.get("metadata") or {}).get("cellId") or request["content"]["code"]
        self._outputs.setdefault(cell, []).append(forget)

    def _cell_started(self, info: Any) -> None:
        for forget in self._outputs.pop(info.cell_id or info.raw_cell, []):
            forget()
        self._cells += 1
        self.busy, self._cell_request = True, getattr(self._shell, "parent_header", None)
        for watcher in list(self.watchers):
            watcher.cell_started()

    def _cell_ended(self, result: Any) -> None:
        self.busy = False
        for watcher in list(self.watchers):
            watcher.cell_ended()
        self.drain()


@functools.cache
def kernel() -> Kernel:
    return Kernel()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def _interruptible() -> Iterator[None]:
    """An idle kernel ignores interrupts."""
    if not _on_main_thread() or signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        yield
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
