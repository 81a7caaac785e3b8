"""What lies beside a checkpoint's weights: the config, which follows the edits, and files that are only copied."""

import copy
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from workbench.base.errors import WorkbenchError, quoted
from workbench.base.files import as_path
from workbench.checkpoints.datafile import DataFile, reading
from workbench.checkpoints.formats.paths import INDEX_NAME, WEIGHT_SUFFIXES, usual_choice
from workbench.checkpoints.formats.shards import read_json, read_settings
from workbench.checkpoints.hub import NotCached
from workbench.checkpoints.reader import CheckpointReader
from workbench.checkpoints.stored import StoredTensor
from workbench.editing.recipe import Recipe, naming_step
from workbench.integrations import configs
from workbench.integrations.configs.token_ids import renumbered
from workbench.integrations.tokenizing.source import is_tokenizer_file
from workbench.surgery.edit import EDITS, effects_of

CONFIG, _GENERATION = "config.json", "generation_config.json"
_MODULES, _CHAT_TEMPLATES = "modules.json", "additional_chat_templates"
_OTHER_WEIGHTS = (*WEIGHT_SUFFIXES, ".h5", ".msgpack", ".ot", ".onnx", ".onnx_data", ".gguf", ".tflite", ".distcp")
_LARGEST_COPY = 100 << 20  # a tokenizer is smaller, and anything larger is probably weights in another format


def fetch_from_hub(checkpoint: CheckpointReader) -> list[str]:
    """Opening an hf:// address downloads only the weights. This puts the other files beside them, and gives notes."""
    if (hub := checkpoint._hub) is None or not _is_the_folders_model(checkpoint):
        return []
    try:
        absent = hub.fetch_small(filter(_is_side_file, hub.names()), _LARGEST_COPY)
        for subfolder in _subfolders(checkpoint.files[0].parent):
            absent += hub.fetch_small(hub.names(subfolder), _LARGEST_COPY)
        missing = quoted(absent, 8)
    except NotCached:
        missing = "the files that are not in its cache, such as a tokenizer"
    return [f"The hub cannot be reached, so the result lacks {missing}."] if missing else []


def _is_side_file(name: str) -> bool:
    return not (name.startswith(".") or name.endswith(_OTHER_WEIGHTS) or INDEX_NAME.fullmatch(name))


def _subfolders(folder: Path) -> list[str]:
    """Those that loaders read: the further modules of sentence-transformers, such as pooling, and chat templates."""
    modules = None
    if (folder / _MODULES).is_file():
        with reading(folder / _MODULES):
            modules = read_json(DataFile.at(folder / _MODULES))
    paths = [each.get("path") for each in modules if isinstance(each, dict)] if isinstance(modules, list) else []
    return [_CHAT_TEMPLATES, *(path for path in paths if isinstance(path, str) and re.fullmatch(r"\w[\w.-]*", path))]


def _is_the_folders_model(checkpoint: CheckpointReader) -> bool:
    hub = checkpoint._hub
    is_folder = as_path(checkpoint.name).is_dir() if hub is None else hub.folder == hub.path
    return is_folder or usual_choice([checkpoint.files[0].name]) is not None


def model_folder(checkpoint: CheckpointReader) -> Path | None:
    """The folder, if the checkpoint is its model and not just one file among others."""
    if not checkpoint.files or not (checkpoint.files[0].parent / CONFIG).is_file():
        return None
    return checkpoint.files[0].parent if _is_the_folders_model(checkpoint) else None


def read_config(checkpoint: CheckpointReader) -> dict[str, Any] | None:
    if (folder := model_folder(checkpoint)) is None:
        return None
    with reading(folder / CONFIG):
        config = read_json(DataFile.at(folder / CONFIG))
    if not isinstance(config, dict):
        raise WorkbenchError(f"'{folder / CONFIG}' is not a mapping of settings. Download or copy it again.")
    return config


def files_to_copy(checkpoint: CheckpointReader, recipe: Recipe) -> dict[str, Path]:
    """By relative path: the tokenizer, unless the token ids change, the generation settings, the license and so on."""
    if (folder := model_folder(checkpoint)) is None:
        return {}
    files = [
        file
        for file in folder.iterdir()
        if _is_side_file(file.name) and not (is_tokenizer_file(file) and _renumbers_tokens(recipe))
    ]
    files += [file for name in _subfolders(folder) for file in (folder / name).glob("[!.]*")]
    return {
        file.relative_to(folder).as_posix(): file
        for file in sorted(files)
        if file.is_file() and file not in checkpoint.files and file.stat().st_size <= _LARGEST_COPY
    }


def _renumbers_tokens(recipe: Recipe) -> bool:
    return any(effects_of(step).kept_tokens for step in recipe)


def tokenizer_notes(recipe: Recipe) -> list[str]:
    note = "The token ids have changed, so the result has no tokenizer. Save trim_vocabulary's new one there."
    return [note] if _renumbers_tokens(recipe) else []


def updated_generation_config(checkpoint: CheckpointReader, recipe: Recipe) -> dict[str, str]:
    """By file name, its new text if the steps change it, as when token ids move."""
    if (folder := model_folder(checkpoint)) is None or not (folder / _GENERATION).is_file():
        return {}
    before = read_settings(folder / _GENERATION)
    after = copy.deepcopy(before)
    for step in recipe:
        configs.follow_in_generation_json(after, step.result)
        if (effects := effects_of(step)).kept_tokens:
            new_ids = {old: new for new, old in enumerate(effects.kept_tokens)}
            after |= renumbered(after, new_ids, effects.old_vocabulary_size)
    return {} if after == before else {_GENERATION: json.dumps(after, indent=2) + "\n"}


def updated_config(
    checkpoint: CheckpointReader, recipe: Recipe, tensors: Mapping[str, StoredTensor], was_cast: bool
) -> dict[str, Any] | None:
    if (config := read_config(checkpoint)) is None:
        return None
    for number, step in enumerate(recipe, 1):
        with naming_step(number, step, recipe, recipe.model):
            configs.follow_in_json(config, step.result, effects_of(step).num_classes)
    floats = [tensor for tensor in tensors.values() if tensor.dtype.is_floating_point]
    if was_cast and floats:
        configs.set_json_dtype(config, max(floats, key=lambda tensor: tensor.numel).dtype)
    return config


def config_notes(config: dict[str, Any] | None, recipe: Recipe) -> list[str]:
    advice = "Load the result with workbench.restore(folder, original_architecture)."
    if config is None:
        changed = any(step.result.get("config") for step in recipe)
        return [f"The source has no {CONFIG} beside it to bring up to date. {advice}"] if changed else []
    reshaping = [step for step in recipe if EDITS[step.edit].changes_structure and step.result.get("expects")]
    if reshaping and not reshaping[-1].result.get("from_pretrained"):
        return [f"{CONFIG} cannot describe the edited model. {advice}"]
    return []
