"""Progress of long work. It shows only once the work has taken a moment, and leaves nothing behind."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_QUIET_SECONDS = 2


@contextmanager
def progress(label: str | None, total: int) -> Iterator[Callable[[], object]]:
    """Gives a function to call after each of `total` steps. With no label, nothing is shown."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about a notebook without widgets, where it prints text instead
        from tqdm.auto import tqdm

    with tqdm(desc=label, total=total, leave=False, delay=_QUIET_SECONDS, disable=None if label else True) as bar:
        yield bar.update
