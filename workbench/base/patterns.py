"""The grammar of patterns for names: a glob, in which `*` crosses dots, or "re:" and a regular expression."""

import fnmatch
import re
from collections.abc import Callable

from workbench.base.errors import WorkbenchError

REGEX = "re:"
REGEX_ERRORS = (re.error, RecursionError, OverflowError, ValueError)  # the others for deep nesting and huge counts


def regular_expression(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern.removeprefix(REGEX))
    except REGEX_ERRORS as error:
        raise WorkbenchError(f"{pattern!r:.200} is not a valid regular expression: {error}.") from None


def name_matcher(pattern: str, *, anywhere: bool = False) -> Callable[[str], object]:
    """A test of a name. A glob must match all of it, and a regular expression its start, or `anywhere` any part."""
    if not pattern.startswith(REGEX):
        return re.compile(fnmatch.translate(pattern)).match
    expression = regular_expression(pattern)
    return expression.search if anywhere else expression.match
