"""The one kind of error that a user can cause."""

import difflib
from collections.abc import Iterable


class WorkbenchError(Exception):
    """Names the layer or file, the cause, and what to do. The model is left as it was."""


def quoted(names: Iterable[object], limit: int = 4, last: str = "and") -> str:
    """A list for a message: "'a', 'b' and 3 more"."""
    shown = ["the model" if name == "" else repr(name) for name in names]  # the empty path
    if len(shown) > limit:
        shown[limit - 1 :] = [f"{len(shown) - limit + 1:,} more"]
    return "".join(shown) if len(shown) < 2 else f"{', '.join(shown[:-1])} {last} {shown[-1]}"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence, with its leading space, that offers the nearest known names. Empty when none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=3, cutoff=0.5)
    return f" Did you mean {quoted(nearest, last='or')}?" if nearest else ""


def describe_error(error: BaseException) -> str:
    """Someone else's exception, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
