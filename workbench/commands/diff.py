"""Show how two checkpoints differ: what was added, removed, renamed, reshaped and changed, and by how much."""

import argparse
from typing import Any

from workbench.base.errors import WorkbenchError, quoted
from workbench.checkpoints.compare import Comparison, compare
from workbench.views import terminal
from workbench.views.diff_outline import DiffOutline

_JSON_VERSION = 1
_DIFFERENT = 3  # 1 is for errors, and 2 for wrong options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a file, a folder, a URL or hf://org/name[/file][@revision]")
    parser.add_argument("b", metavar="B", help="the one to compare with it")
    parser.add_argument("--ema", action="store_true", help="prefer the averaged weights of each")
    parser.add_argument(
        "--rename", nargs=2, action="append", default=[], metavar=("OLD", "NEW"), help="a rule for the names of A"
    )
    parser.add_argument("--exit-code", action="store_true", help=f"exit with {_DIFFERENT} if they differ")
    terminal.add_output_options(parser)


def run(options: argparse.Namespace) -> int:
    difference = compare(options.a, options.b, ema=options.ema, rename=dict(options.rename))
    if options.json:
        terminal.write_json(_as_data(difference))
    else:
        terminal.write(DiffOutline(difference).listing(options.depth).text())
    if options.exit_code and difference.unreadable and not _differ(difference):
        raise WorkbenchError(
            f"It is not known whether they differ, since {quoted(difference.unreadable)} cannot be read."
        )
    return _DIFFERENT if options.exit_code and not difference.identical else 0


def _differ(difference: Comparison) -> bool:
    return any((difference.added, difference.removed, difference.renamed, difference.reshaped, difference.changed))


def _as_data(difference: Comparison) -> dict[str, Any]:
    fields = ("a", "b", "identical", "added", "removed", "renamed", "reshaped", "changed", "unchanged", "rules")
    return {
        "version": _JSON_VERSION,
        **{name: getattr(difference, name) for name in (*fields, "unreadable", "is_ema", "notes")},
        "most_moved": difference.most_moved(),
        "tensors": [entry.record() for entry in difference._entries],
    }
