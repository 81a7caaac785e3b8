"""Follow a run through its checkpoints: its metrics, which layers moved most, and where NaN first appeared."""

import argparse

from workbench.training.timeline.history import RunHistory
from workbench.views import terminal, timeline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", metavar="RUN", nargs="+", help="a run's folder, or its checkpoints in their order")
    parser.add_argument("--ema", action="store_true", help="prefer the averaged weights")
    parser.add_argument("--key", metavar="NAME", help="the entry that holds the weights")
    parser.add_argument("--csv", action="store_true", help="print a row for each layer of each checkpoint")


def run(options: argparse.Namespace) -> None:
    history = RunHistory(options.paths if options.paths[1:] else options.paths[0], ema=options.ema, key=options.key)
    if options.csv:
        terminal.write(timeline.layer_table(history, None).to_csv(lineterminator="\n").rstrip())
    else:
        terminal.write(timeline.listing(history, len(history.steps)).text())
