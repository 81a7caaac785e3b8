"""Progress of long work. It shows only once the work has taken a moment, and leaves nothing behind."""

import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

from workbench.base.formatting import bytes_text

_QUIET_SECONDS = 2
Listener = Callable[[float | None, str], None]  # told the share that is done, if known, and a sentence
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def reporting_to(listener: Listener) -> Iterator[None]:
    """Inside, progress goes to the listener, and no bar is printed."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


class Advance(Protocol):
    def __call__(self, count: int = 1, /) -> object: ...


@contextmanager
def progress(label: str | None, total: int | None, *, unit: str = "it", done: int = 0) -> Iterator[Advance]:
    """Gives a function to call with each count of steps, or with `unit="B"` of bytes. No label shows nothing."""
    if label is not None and (listener := _listener.get()) is not None:
        text = bytes_text if unit == "B" else str

        def advance(count: int = 1) -> None:
            nonlocal done
            done += count
            listener(done / total if total else None, f"{label}: {text(done)}{f' of {text(total)}' if total else ''}.")

        yield advance
    elif label is None or os.environ.get("TQDM_DISABLE"):  # tqdm's notebook bar ignores that variable
        yield lambda count=1: None
    else:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about a notebook without widgets, where it prints text instead
            from tqdm.auto import tqdm

        shown = tqdm(
            desc=label, total=total, initial=done, unit=unit, unit_scale=unit == "B", leave=False, delay=_QUIET_SECONDS
        )
        with shown as bar, _in_a_passing_output(bar) as show:
            yield lambda count=1: (bar.update(count), show())


@contextmanager
def _in_a_passing_output(bar: Any) -> Iterator[Callable[[], None]]:
    """Shows a notebook's bar in an output that is emptied at the end. A closed widget would be saved as an error."""
    is_widget, outputs, start = hasattr(bar, "container"), [], time.monotonic()
    bar.displayed = True

    def show() -> None:
        if is_widget and not outputs and time.monotonic() - start >= _QUIET_SECONDS:
            from IPython.display import display

            outputs.append(display(bar.container, display_id=True))

    try:
        yield show
    finally:
        for output in filter(None, outputs):
            output.update({"text/plain": ""}, raw=True)
