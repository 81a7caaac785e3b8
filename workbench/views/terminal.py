"""What the commands share: options for the depth of a tree, and output that any terminal or pipe takes."""

import argparse
import json
import os
import sys
from typing import Any

from workbench.views.json_data import as_json_data

_EVERY_LEVEL = 1000


def add_output_options(parser: argparse.ArgumentParser) -> None:
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--depth", type=_depth, metavar="N", help="show N levels of the tree (default: as many as fit)")
    form.add_argument("--all", dest="depth", action="store_const", const=_EVERY_LEVEL, help="show every tensor")
    parser.add_argument("--json", action="store_true", help="print every tensor as JSON")


def _depth(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"it must be a whole number of 1 or more, but it is {text!r}")
    return int(text)


def write(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        text.encode(encoding)
    except UnicodeEncodeError:
        text = text.translate(str.maketrans({"×": "x", "·": "|", "→": "->", "…": "..."}))
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # as after `| head`. Python would complain again when it closes the stream.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def write_json(data: Any) -> None:
    write(json.dumps(as_json_data(data), indent=2, allow_nan=False))
