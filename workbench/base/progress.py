"""Progress of long work. It shows only once the work has taken a moment, and leaves nothing behind."""

import itertools
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_QUIET_SECONDS = 2
Listener = Callable[[float, str], None]  # told the share that is done, and a sentence
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def reporting_to(listener: Listener) -> Iterator[None]:
    """Inside, progress goes to the listener, and no bar is printed."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def progress(label: str | None, total: int) -> Iterator[Callable[[], object]]:
    """Gives a function to call after each of `total` steps. With no label, nothing is shown."""
    if label is not None and (listener := _listener.get()) is not None:
        steps = itertools.count(1)
        yield lambda: listener((done := next(steps)) / total, f"{label}: {done} of {total}.")
    elif label is None or os.environ.get("TQDM_DISABLE"):  # tqdm's notebook bar ignores that variable
        yield lambda: None
    else:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about a notebook without widgets, where it prints text instead
            from tqdm.auto import tqdm

        with tqdm(desc=label, total=total, leave=False, delay=_QUIET_SECONDS) as bar:
            yield bar.update
