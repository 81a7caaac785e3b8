"""What lies beside a checkpoint's weights: the config, which follows the edits, and files that are only copied."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import torch
from torch import nn

from workbench.base.errors import WorkbenchError
from workbench.checkpoints.datafile import DataFile, reading
from workbench.checkpoints.downloads import HUB_ADDRESS, HubRepository
from workbench.checkpoints.formats.paths import WEIGHT_SUFFIXES, usual_choice
from workbench.checkpoints.formats.shards import read_json
from workbench.checkpoints.reader import CheckpointReader
from workbench.checkpoints.stored import StoredTensor
from workbench.editing.recipe import Recipe, naming_step
from workbench.integrations import configs

CONFIG = "config.json"
_OTHER_WEIGHTS = (*WEIGHT_SUFFIXES, ".index.json", ".h5", ".msgpack", ".ot", ".onnx", ".gguf", ".tflite", ".distcp")
_USUAL_FILES: tuple[str, ...] = (CONFIG, "generation_config.json", "preprocessor_config.json", "chat_template.jinja")
_USUAL_FILES += ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
_LARGEST_COPY = 100 << 20  # a tokenizer is smaller, and anything larger is probably weights in another format


def fetch_from_hub(checkpoint: CheckpointReader) -> None:
    """Opening an hf:// address downloads only the weights. This puts the usual other files beside them."""
    if (address := HUB_ADDRESS.fullmatch(checkpoint.name)) and not address["file"]:
        repository = HubRepository(address["repo"], address["revision"] and unquote(address["revision"]), None)
        for name in _USUAL_FILES:
            repository.get(name)


def model_folder(checkpoint: CheckpointReader) -> Path | None:
    """The folder, if the checkpoint is its model and not just one file among others."""
    main = checkpoint.files[0] if checkpoint.files else None
    if main is None or not (main.parent / CONFIG).is_file():
        return None
    return main.parent if usual_choice([main.name]) or Path(checkpoint.name).expanduser().is_dir() else None


def read_config(checkpoint: CheckpointReader) -> dict[str, Any] | None:
    if (folder := model_folder(checkpoint)) is None:
        return None
    with reading(folder / CONFIG):
        config = read_json(DataFile.at(folder / CONFIG))
    if not isinstance(config, dict):
        raise WorkbenchError(f"'{folder / CONFIG}' is not a mapping of settings. Download or copy it again.")
    return config


def files_to_copy(checkpoint: CheckpointReader) -> list[Path]:
    """The tokenizer, the generation settings, the licence and so on."""
    folder = model_folder(checkpoint)
    return [
        file
        for file in (sorted(folder.iterdir()) if folder else ())
        if file.is_file() and not file.name.startswith(".") and not file.name.endswith(_OTHER_WEIGHTS)
        if file not in checkpoint.files and file.stat().st_size <= _LARGEST_COPY
    ]


def weightless_model(config: dict[str, Any] | None) -> nn.Module | None:
    """The model that a transformers config describes, if that library is here and has it. No remote code runs."""
    names = (config or {}).get("architectures")
    if config is None or not isinstance(names, list) or not names:
        return None
    try:
        import transformers

        kind = getattr(transformers, names[0])
        if not issubclass(kind, transformers.PreTrainedModel):
            return None
        # Keys about attention can name a kernel to download.
        settings = {key: value for key, value in config.items() if "implementation" not in key}
        with torch.device("meta"):
            model: nn.Module = kind(kind.config_class.from_dict(json.loads(json.dumps(settings)))).eval()
    except Exception:  # the caller has its own error, which says what to do
        return None
    return model


def updated_config(
    checkpoint: CheckpointReader, recipe: Recipe, tensors: Mapping[str, StoredTensor], was_cast: bool
) -> dict[str, Any] | None:
    if (config := read_config(checkpoint)) is None:
        return None
    for number, step in enumerate(recipe, 1):
        with naming_step(number, step, recipe, recipe.model):
            configs.follow_in_json(config, step.edit, step.request, step.result)
    floats = [tensor for tensor in tensors.values() if tensor.dtype.is_floating_point]
    if was_cast and floats:
        configs.set_json_dtype(config, max(floats, key=lambda tensor: tensor.numel).dtype)
    return config


def config_notes(config: dict[str, Any] | None, recipe: Recipe) -> list[str]:
    advice = "Load the result with workbench.restore(folder, original_architecture)."
    if config is None:
        changed = any(step.result.get("config") for step in recipe)
        return [f"The source has no {CONFIG} beside it to bring up to date. {advice}"] if changed else []
    reshaping = [step for step in recipe if step.edit in ("slim", "remove") and step.result.get("expects")]
    if reshaping and not reshaping[-1].result.get("from_pretrained"):
        return [f"{CONFIG} cannot describe the edited model. {advice}"]
    return []
