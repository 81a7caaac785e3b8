"""Restoring a model from a folder of shards that was written as a stream."""

import json
from pathlib import Path
from typing import Any

from workbench.base.errors import WorkbenchError, describe_error, quoted
from workbench.checkpoints.sharded.output import INDEX, MANIFEST
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.surgery.edit import perform
from workbench.surgery.loading.edit import Load
from workbench.tensors.bitmask import BitMask

VERSION = 1


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["version"] != VERSION:
            raise WorkbenchError(
                f"'{folder}' has format version {manifest['version']!r}, and this release reads version {VERSION}. "
                "Upgrade model-surgery-workbench."
            )
        return {key: set(manifest[key]) for key in ("masked", "frozen", "held_norms")}
    except (OSError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise WorkbenchError(f"'{folder / MANIFEST}' is damaged ({describe_error(error)}).") from error


def load_streamed(folder: Path, manifest: dict[str, Any], context: ModelContext, journal: Journal) -> None:
    """Into a model that has the right structure already. The zeros of pruned tensors become their masks."""
    report: Any = perform(Load(folder / INDEX, adapt=False), context, journal)[1]
    if report.missing or report.skipped:
        raise WorkbenchError(
            f"'{folder}' does not fit this model, at {quoted([*report.missing, *report.skipped])}. "
            "Pass the architecture as it was before the first edit. Nothing was changed."
        )
    tree = context.tree()
    for name, slot in tree.tensors.items():
        if name in manifest["masked"]:
            journal.set_mask(slot.tensor, BitMask.from_dense(slot.tensor.detach() == 0))
        if name in manifest["frozen"]:
            journal.set_trainable(slot.tensor, False)
    for path in manifest["held_norms"] & tree.layers.keys():
        journal.hold_statistics(tree.layers[path].module, True)
