"""Apply a recipe to a checkpoint, one tensor at a time, and write sharded safetensors."""

import argparse
from typing import Any

from workbench.base.errors import WorkbenchError
from workbench.saving.streaming.applying import apply_to_checkpoint
from workbench.saving.streaming.writing import SHARD_SIZE
from workbench.views.terminal import write


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a YAML or JSON file, as wb.recipe.save() writes")
    parser.add_argument("source", metavar="SOURCE", help="a checkpoint's file or folder, which is only read")
    parser.add_argument("out", metavar="OUT", help="a folder; if a run is cut short, the same command carries on")
    rule = {"action": "append", "default": [], "metavar": "OLD=NEW"}
    parser.add_argument("--rename", help="turn the source's names into the recipe's; repeatable", **rule)  # type: ignore[arg-type]
    parser.add_argument("--rename-output", help="rename the result's tensors; repeatable", **rule)  # type: ignore[arg-type]
    add_output_arguments(parser)


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", help="cast the result's floating-point tensors, as in bfloat16")
    parser.add_argument("--shard-size", default=SHARD_SIZE, metavar="SIZE", help="as in 500MB (default: 2GB)")
    parser.add_argument("--overwrite", action="store_true", help="replace files in OUT that workbench did not write")
    parser.add_argument("--dry-run", action="store_true", help="check names, shapes and the disk, and write nothing")
    parser.add_argument("--quiet", action="store_true", help="show no progress")


def run(options: argparse.Namespace) -> None:
    report = apply_to_checkpoint(
        options.recipe,
        options.source,
        options.out,
        rename=rules_from(options.rename),
        rename_output=rules_from(options.rename_output),
        **output_options(options),
    )
    write(repr(report))


def output_options(options: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(options, name) for name in ("dtype", "shard_size", "overwrite", "dry_run")}
    return given | {"progress": not options.quiet}


def rules_from(texts: list[str]) -> dict[str, str]:
    for text in texts:
        if "=" not in text:
            raise WorkbenchError(f"{text!r} is not a renaming. Write OLD=NEW, as in backbone=encoder.")
    return {text.rpartition("=")[0]: text.rpartition("=")[2] for text in texts}
