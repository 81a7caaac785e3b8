"""Merge checkpoints, one tensor at a time, and write sharded safetensors."""

import argparse
from typing import Any

from workbench.base.errors import WorkbenchError
from workbench.commands.apply import add_output_arguments, output_options, rules_from
from workbench.saving.streaming.merging import merge_checkpoints
from workbench.surgery.merging.settings import METHODS
from workbench.views.terminal import write


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources", nargs="+", metavar="SOURCE", help="checkpoints or peft adapters, which are only read"
    )
    parser.add_argument("out", metavar="OUT", help="a folder; if a run is cut short, the same command carries on")
    parser.add_argument("--method", choices=METHODS, default="linear", help="(default: linear)")
    parser.add_argument("--base", help="what the sources were trained from; adapters and the last four methods need it")
    for option, what in (
        ("weights", "one for each source, as in 0.7,0.3 or --weights=-1,2"),
        ("density", "the share that is kept"),
    ):
        text = f"{what}; 0:1 in the place of a number follows depth; repeat it with TARGET= for some layers"
        parser.add_argument(f"--{option}", action="append", default=[], metavar="[TARGET=]NUMBERS", help=text)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the merged change (default: 1)")
    parser.add_argument("--target", action="append", help="merge only these layers; repeatable")
    parser.add_argument("--seed", type=int, default=0, help="of DARE (default: 0)")
    parser.add_argument("--ema", action="store_true", help="use each checkpoint's averaged weights")
    parser.add_argument("--rename", action="append", default=[], metavar="OLD=NEW", help="for the sources; repeatable")
    add_output_arguments(parser)


def run(options: argparse.Namespace) -> None:
    report = merge_checkpoints(
        options.sources,
        options.out,
        weights=_by_target(options.weights, single=False),
        density=_by_target(options.density, single=True),
        rename=rules_from(options.rename),
        **{name: getattr(options, name) for name in ("method", "base", "scale", "target", "seed", "ema")},
        **output_options(options),
    )
    write(repr(report))


def _by_target(texts: list[str], *, single: bool) -> Any:
    """With `single`, one number alone serves all the sources."""
    found: dict[str, Any] = {}
    for text in texts:
        target, _, numbers = text.rpartition("=")
        try:
            row = [[*map(float, each.split(":"))] if ":" in each else float(each) for each in numbers.split(",")]
        except ValueError:
            raise WorkbenchError(f"{text!r} is not a list of numbers. Write 0.7,0.3 or '*.mlp=1:0,0:1'.") from None
        found[target] = row[0] if single and len(row) == 1 and isinstance(row[0], float) else row
    if "" in found:  # those for all the layers come first, so that the others override them
        found = {"": found[""]} | found
    return found if found.keys() - {""} else found.get("")
