"""Holding back Ctrl-C while the model or PyTorch is between two valid states."""

import _thread
import itertools
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

# The first three also run the generator of a @contextmanager. In the last, Python would discard the interrupt.
_TRANSITIONS = frozenset(["__enter__", "__exit__", "enter_context", "__del__"])
_RETRY_SECONDS = 0.002
_PATIENCE_SECONDS = 3  # so that a context manager that hangs can still be interrupted


def _handler() -> Callable[[int, FrameType | None], Any] | None:
    """None where an interrupt raises nothing: on another thread, or while it is ignored."""
    handler = signal.getsignal(signal.SIGINT)
    return handler if callable(handler) and threading.current_thread() is threading.main_thread() else None


@contextmanager
def uninterrupted() -> Iterator[None]:
    """An interrupt that arrives in this block is delivered at its end."""
    if (handler := _handler()) is None:
        yield
        return
    pending: list[Any] = []
    signal.signal(signal.SIGINT, lambda *received: pending.append(received))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pending:
            handler(signal.SIGINT, sys._getframe(2))  # the frame of the `with` statement


@contextmanager
def interrupt_safe() -> Iterator[None]:
    """Inside, an interrupt waits while any context manager is being entered or left, ours or a library's.

    Python alone may raise KeyboardInterrupt after a manager's setup and before its block, or on the first line of its
    `__exit__`, and then the cleanup never runs. The manager that enters this first is itself covered.
    """
    if (handler := _handler()) is None or isinstance(handler, _Gate):
        yield
        return
    signal.signal(signal.SIGINT, gate := _Gate(handler))
    try:
        yield
    finally:
        gate.stop_retrying()
        if signal.getsignal(signal.SIGINT) is gate:
            signal.signal(signal.SIGINT, handler)
        gate.deliver()


def unless_interrupted(work: Callable[[], T]) -> T | None:
    """Long work within an `uninterrupted` block that can be given up. An interrupt ends it, and then waits as usual."""
    if (handler := _handler()) is None:
        return work()
    gate = _Gate(signal.default_int_handler, below=sys._getframe())
    try:
        try:
            signal.signal(signal.SIGINT, gate)
            return work()
        finally:
            gate.stop_retrying()
            signal.signal(signal.SIGINT, handler)
            gate.deliver()
    except KeyboardInterrupt:
        gate.stop_retrying()
        signal.signal(signal.SIGINT, handler)
        handler(signal.SIGINT, sys._getframe())
        return None


def raise_pending_interrupt() -> None:
    """Deliver an interrupt that is still waiting. Call it at the last moment at which work can be rolled back."""
    if isinstance(gate := _handler(), _Gate):
        gate.deliver()


class _Gate:
    """A handler of SIGINT that passes the signal on, or sends it again a moment later."""

    def __init__(self, handler: Callable[[int, FrameType | None], Any], below: FrameType | None = None) -> None:
        self._handler, self._below = handler, below  # only calls that this frame has made count as transitions
        self._waiting_since: float | None = None
        self._timer: threading.Timer | None = None
        self._retries = True
        self._signals = 0

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._waiting_since = self._waiting_since or time.monotonic()
        self._signals += 1
        if not self._retries:
            return
        stack = itertools.takewhile(lambda each: each[0] is not self._below, traceback.walk_stack(frame))
        in_transition = any(each.f_code.co_name in _TRANSITIONS for each, _ in stack)
        if not in_transition or time.monotonic() - self._waiting_since > _PATIENCE_SECONDS:
            self.deliver()
            return
        self.stop_retrying()
        signals = self._signals
        self._timer = threading.Timer(_RETRY_SECONDS, _thread.interrupt_main)
        self._timer.start()
        self._retries = True
        if self._signals != signals:  # the timer fired while it was being started, and was only noted
            self(number, frame)

    def stop_retrying(self) -> None:
        """From here on signals are only noted, and none of our own is on its way."""
        self._retries = False
        if self._timer is not None:
            self._timer.cancel()
            self._timer.join()

    def deliver(self) -> None:
        if self._waiting_since is not None:
            self.stop_retrying()
            self._waiting_since, self._timer, self._retries = None, None, True
            self._handler(signal.SIGINT, None)
