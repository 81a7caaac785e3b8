"""Progress of long work. It shows only once the work has taken a moment, and leaves nothing behind."""

import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Protocol

from workbench.base.formatting import bytes_text

_QUIET_SECONDS = 2
_JOINED = "{l_bar}{bar}| {remaining} left"
Listener = Callable[[float | None, str], None]  # told the share that is done, if known, and a sentence
_StageListener = Callable[[str, float | None, str], None]  # told the label of the work first
_listener: ContextVar[_StageListener | None] = ContextVar("listener", default=None)


def reporting_to(listener: Listener) -> AbstractContextManager[None]:
    """Inside, progress goes to the listener, and no bar is printed."""
    return _listening(lambda _, share, text: listener(share, text))


@contextmanager
def _listening(listener: _StageListener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def is_reported() -> bool:
    """Whether someone listens, and shows the progress in a place of their own."""
    return _listener.get() is not None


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
            of_total = f" of {text(total)}" if total else ""
            listener(label, done / total if total else None, f"{label}: {text(done)}{of_total}.")

        yield advance
    elif label is None:
        yield lambda count=1: None
    else:
        with _bar(desc=label, total=total, initial=done, unit=unit, unit_scale=unit == "B") as add:
            yield lambda count=1: add(count)


@contextmanager
def one_bar(label: str, stages: Sequence[tuple[str, float]]) -> Iterator[None]:
    """Joins the progress of the work inside. `stages` has the label and the cost of each part, in their order.

    A stage that is skipped counts as done, and other work leaves the bar where it is.
    """
    total, outer = sum(cost for _, cost in stages), _listener.get()
    place, share = 0, 0.0

    def follow(stage: str, done: float | None, text: str) -> None:
        nonlocal place, share
        ahead, before = (at for at in range(place, len(stages)) if stages[at][0] == stage), share
        if done is not None and (at := next(ahead, None)) is not None:
            share = (sum(cost for _, cost in stages[:at]) + done * stages[at][1]) / total
            place = at + (done == 1)
        if outer is not None:
            outer(stage, share, text)
        elif add is not None:
            add(share - before)

    shown = nullcontext() if outer else _bar(desc=label, total=1, smoothing=0, bar_format=_JOINED)
    with shown as add, _listening(follow):
        yield


@contextmanager
def _bar(**options: Any) -> Iterator[Callable[[float], object]]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about a notebook without widgets, where it prints text instead
        from tqdm.auto import tqdm

    if os.environ.get("TQDM_DISABLE"):  # tqdm's notebook bar ignores that variable
        yield lambda count: None
        return
    # With disable=None, it is off unless the output is a terminal or a notebook.
    with tqdm(leave=False, delay=_QUIET_SECONDS, disable=None, **options) as bar, _in_a_passing_output(bar) as show:
        yield lambda count: (bar.update(count), show())


@contextmanager
def _in_a_passing_output(bar: Any) -> Iterator[Callable[[], None]]:
    """Shows a notebook's bar in an output that is emptied at the end. A closed widget would be saved as an error."""
    is_widget, outputs, start = hasattr(bar, "container"), list[Any](), time.monotonic()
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
