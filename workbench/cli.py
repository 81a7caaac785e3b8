"""The `workbench` command. Each module of `workbench.commands` is a subcommand."""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence

from workbench import commands
from workbench.base.errors import WorkbenchError


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="workbench", description="Operate on PyTorch models and checkpoints.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        subparser = subparsers.add_parser(found.name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    options, extra = parser.parse_known_args(argv)
    if extra and "passed_on" not in options:
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    options.passed_on = extra
    try:
        return int(options.run(options) or 0)
    except WorkbenchError as error:
        print(f"workbench: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
