"""The one kind of error that a user can cause."""

import difflib
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


class WorkbenchError(Exception):
    """Names the layer or file, the cause, and what to do. The model is left as it was."""

    @property
    def _render_traceback_(self) -> Callable[[], list[str]]:
        """IPython's hook for a short form. `%tb` asks once the error is over, finds no hook, and shows it all."""
        if sys.exc_info()[1] is not self:
            raise AttributeError("_render_traceback_")
        return self._short_traceback

    def _short_traceback(self) -> list[str]:
        frames = traceback.extract_tb(self.__traceback__)[1:]  # the first is IPython's
        callers = [each for each in frames if not Path(each.filename).is_relative_to(_PACKAGE)]
        callers = [each for each in callers if each is frames[0] or not _is_library(each.filename)]
        lines = [f"Line {each.lineno}{_place(each)}: {each.line}" for each in callers[:1] + callers[1:][-2:]]
        lines += [f"\x1b[31m{type(self).__name__}\x1b[0m: {self}", *getattr(self, "__notes__", ())]
        return [*lines, "Run %tb for the full traceback."]


def _is_library(filename: str) -> bool:
    return "-packages" in filename or filename.startswith((str(Path(traceback.__file__).parent), "<frozen"))


def _place(frame: traceback.FrameSummary) -> str:
    return "" if frame.name.startswith(("<module", "<cell")) else f", in {frame.name}"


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
