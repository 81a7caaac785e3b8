"""Show what a checkpoint holds, without running any code from it."""

import argparse
import math
from typing import Any

from workbench.base.errors import WorkbenchError
from workbench.base.progress import progress
from workbench.checkpoints.extras import Extras
from workbench.checkpoints.reader import read_checkpoint
from workbench.views import terminal
from workbench.views.checkpoint_outline import READ_UNASKED, CheckpointOutline

_JSON_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="FILE", help="a file, a folder, a URL or hf://org/name[/file][@revision]")
    parser.add_argument("--ema", action="store_true", help="prefer the averaged weights")
    parser.add_argument("--key", help="the entry that holds the weights, when it is not a usual one")
    parser.add_argument(
        "--values",
        action=argparse.BooleanOptionalAction,
        help="read the values, to count zeros, NaN and Inf (default: up to 1 GB)",
    )
    terminal.add_output_options(parser)


def run(options: argparse.Namespace) -> None:
    checkpoint = read_checkpoint(options.source, ema=options.ema, key=options.key)
    outline = CheckpointOutline(checkpoint)
    is_read = checkpoint.nbytes <= READ_UNASKED if options.values is None else options.values
    if is_read:
        with progress("Reading", checkpoint.nbytes, unit="B") as advance:
            outline.read(range(len(outline.names)), advance)
        outline.read_the_rest(math.inf if options.values else READ_UNASKED)
    if options.json:
        terminal.write_json(_as_data(outline, is_read))
    else:
        hint = "" if is_read or options.values is False else "\nTo count zeros, NaN and Inf, add --values."
        terminal.write(outline.listing(options.depth).text() + hint)
    if outline.failures:
        raise WorkbenchError(outline.failure_text())


def _as_data(outline: CheckpointOutline, is_read: bool) -> dict[str, Any]:
    checkpoint = outline.checkpoint
    return {
        "version": _JSON_VERSION,
        "source": checkpoint.name,
        "format": checkpoint.format,
        "files": [str(path) for path in checkpoint.files],
        "key": checkpoint.key,
        "other_keys": checkpoint.other_keys,
        "is_ema": checkpoint.is_ema,
        "unreadable": outline.unreadable,
        "notes": outline.notes(),
        "values": outline.numel,
        "bytes": checkpoint.nbytes,
        "values_read": is_read,
        "metadata": Extras(checkpoint.metadata, checkpoint.name).as_data(),
        "extras": checkpoint.extras.as_data(),
        "shared": checkpoint.shared,
        "tensors": [outline.record(item) for item in range(len(outline.names))],
    }
