"""Reading the two layouts of format version 1: a save from memory, and a stream. Neither has checksums."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from workbench.base.errors import WorkbenchError
from workbench.checkpoints.datafile import reading
from workbench.checkpoints.sharded.output import INDEX
from workbench.checkpoints.sharded.writer import KIND
from workbench.checkpoints.stored import StoredTensor, in_memory
from workbench.editing.recipe import Recipe
from workbench.model.state.held_norms import FROZEN_STATISTICS
from workbench.model.state.held_rows import FROZEN_ROWS
from workbench.model.state.masks import MASKS
from workbench.saving.manifest import (
    BUFFERS,
    EXTRAS,
    MANIFEST,
    RECIPE,
    WEIGHTS,
    Manifest,
    SavedModel,
    in_sections,
    read_tensors,
    require_files,
    require_version,
)

STAMP = "workbench_save"  # in the metadata of both tensor files
_SECTIONS = {"buffer": BUFFERS, "mask": MASKS.name, "rows": FROZEN_ROWS.name}


def read_saved(folder: Path) -> SavedModel:
    weights, weights_metadata = read_tensors(folder / WEIGHTS) if (folder / WEIGHTS).is_file() else ({}, {})
    is_later = KIND in weights_metadata or (not weights and (folder / INDEX).exists())
    require_files(folder, [MANIFEST] if is_later else [WEIGHTS, EXTRAS, RECIPE])
    extras, metadata = read_tensors(folder / EXTRAS)
    if weights_metadata.get(STAMP, metadata.get(STAMP)) != metadata.get(STAMP):
        raise WorkbenchError(f"The files in '{folder}' are from different saves. Save the model again.")
    recipe = Recipe.load(folder / RECIPE)
    with reading(folder / EXTRAS):
        state = json.loads(metadata["workbench"])
        require_version(state["version"], 1, folder)
        manifest = Manifest(
            frozen=list(state["frozen"]),
            steps=[*state.get("earlier", {}).get("steps", ()), *range(len(recipe))],
            layers={"stateless": dict(state.get("stateless", {}))},
            ties=dict(state["ties"]),
            base={name: [int(rows), digest] for name, (rows, digest) in dict(state.get("base", {})).items()},
        )
        sections = {_SECTIONS[name]: tensors for name, tensors in in_sections(extras).items()}
        return SavedModel(folder, manifest, recipe, weights, sections | _statistics(state))


def read_streamed(folder: Path, fields: Mapping[str, Any]) -> SavedModel:
    require_files(folder, (INDEX, RECIPE))
    recipe, weights = Recipe.load(folder / RECIPE), read_tensors(folder / INDEX)[0]
    with reading(folder / MANIFEST):
        manifest = Manifest(frozen=list(fields["frozen"]), masked=list(fields["masked"]), job=fields.get("job") or "1")
        manifest.steps = list(range(len(recipe)))
        return SavedModel(folder, manifest, recipe, weights, _statistics(fields))


def _statistics(state: Mapping[str, Any]) -> dict[str, dict[str, StoredTensor]]:
    return {FROZEN_STATISTICS.name: dict.fromkeys(state["held_norms"], in_memory(FROZEN_STATISTICS.encode(True)))}
