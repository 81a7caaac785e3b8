"""A config.json or generation_config.json beside a checkpoint that is edited with no model in memory."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from workbench.base.errors import WorkbenchError, describe_error
from workbench.integrations.configs.backbones import OUT_INDICES, stage_fields
from workbench.integrations.configs.fields import GENERATION, PER_LAYER, default_labels
from workbench.integrations.configs.recorded import checked, is_numeric

Json = dict[str, Any]


def follow_in_json(config: Json, result: Mapping[str, Any], num_classes: int | None) -> None:
    """Make the changes that a recipe's step made to the model's own config. `num_classes` is that of a new head."""
    if num_classes is not None and "architectures" in config:
        labels = default_labels(num_classes)
        if "config" not in result and len(config.get("id2label", "01")) != len(labels):  # or other fields count
            config["id2label"] = {str(index): label for index, label in labels.items()}
            config["label2id"] = {label: index for index, label in labels.items()}
        config["tie_word_embeddings"] = False
    if not (changes := {n: v for n, v in _changes(result).items() if not n.startswith(f"{GENERATION}.")}):
        return
    for name, size in checked({"": result.get("expects", {}).get("config", {})})[""].items():
        holder, last = _holder(config, name)
        if holder.get(last) is None and type(size) is int:
            holder[last] = size
    for name, value in changes.items():
        _set(config, name, value)
    for alias, name in result.get("aliases", {}).items():  # a file may have a field under an older name
        holder, last = _holder(config, alias)
        if last in holder and name in changes:
            _set(config, alias, changes[name])
    for name, value in changes.items():
        holder, last = _holder(config, name)
        if last == OUT_INDICES and "out_features" in holder:
            holder |= stage_fields(holder["num_hidden_layers"], value)


def follow_in_generation_json(settings: Json, result: Mapping[str, Any]) -> None:
    for name, value in _changes(result).items():
        if name.startswith(f"{GENERATION}."):
            _set(settings, name.partition(".")[2], value)


def _changes(result: Mapping[str, Any]) -> Json:
    return checked(result.get("config", {})).get("", {})


def _holder(config: Json, name: str) -> tuple[Json, str]:
    *route, last = name.split(".")
    for part in route:
        config = config.setdefault(part, {})
    return config, last


def _set(config: Json, name: str, value: Any) -> None:
    holder, last = _holder(config, name)
    present = holder.get(last)
    if last == PER_LAYER:
        if not isinstance(present, dict):
            return  # the library derives it from other fields
        present = [{}, *present.values()]
    for item in value if isinstance(value, list) else ():
        known = item in present if isinstance(present, list) else re.fullmatch(r"\w*", str(item))
        if not known and not is_numeric(item):
            raise WorkbenchError(f"It puts {item!r} into {name!r} of the config, which does not have it there.")
    holder[last] = {str(index): item for index, item in enumerate(value) if item} if last == PER_LAYER else value


def set_json_dtype(config: Json, dtype: torch.dtype) -> None:
    for name, value in config.items():
        if name in ("dtype", "torch_dtype") and isinstance(value, str):
            config[name] = str(dtype).removeprefix("torch.")
        elif name.endswith("_config") and name != "quantization_config" and isinstance(value, dict):
            set_json_dtype(value, dtype)


def model_from_json(config: Json | None) -> nn.Module:
    """The model that a transformers config describes, on the meta device. No remote code runs."""
    names = (config or {}).get("architectures")
    if config is None or not isinstance(names, list) or not names:
        raise WorkbenchError("No config.json beside the checkpoint names a transformers architecture.")
    try:
        import transformers

        kind = getattr(transformers, names[0])
        if not issubclass(kind, transformers.PreTrainedModel):
            raise TypeError("it is not a model")
        # Keys about attention can name a kernel to download.
        settings = {key: value for key, value in config.items() if "implementation" not in key}
        with torch.device("meta"):
            model: nn.Module = kind(kind.config_class.from_dict(copy.deepcopy(settings))).eval()
    except Exception as error:
        raise WorkbenchError(f"transformers cannot build {names[0]!r} ({describe_error(error)}).") from error
    return model
