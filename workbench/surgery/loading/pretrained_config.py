"""Pretrained configs in timm's form: finding one, and finding the weights that it points to."""

import dataclasses
import difflib
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from workbench.base.errors import WorkbenchError, describe_error, did_you_mean, quoted
from workbench.checkpoints.formats.paths import WEIGHT_SUFFIXES
from workbench.checkpoints.reader import CheckpointReader, Source

Config = dict[str, Any]
LOCATIONS = ("state_dict", "file", "url", "hf_hub_id")
CONFIG_KEYS = (
    *LOCATIONS,
    *("hf_hub_filename", "source", "custom_load", "sha256", "architecture", "tag"),
    *("first_conv", "classifier", "num_classes", "label_offset", "input_size", "fixed_input_size", "global_pool"),
)
_NOT_WEIGHTS = ("state_dict", "mean", "std")  # the entries of a config that may hold arrays
_SOURCES = {
    **{name: name for name in LOCATIONS},
    **dict.fromkeys(("hf-hub", "hf_hub", "hub", "hf"), "hf_hub_id"),
    "local-dir": "file",
}


def resolve_config(
    given: object, overrides: Mapping[str, Any], architecture: str | None, configs: Mapping[str, Any] | None
) -> Config:
    """A config from a dict, a dataclass, a tag or a plain source, with the overrides on top."""
    config = _as_config(given, architecture, configs or {})
    for key in {*config, *overrides} - set(CONFIG_KEYS):  # a config may hold more, but not a slip of the pen
        if near := difflib.get_close_matches(str(key), CONFIG_KEYS, 1, cutoff=0.9):
            raise WorkbenchError(f"A pretrained config has no {key!r}. Did you mean {near[0]!r}?")
    if any(overrides.get(key) for key in LOCATIONS):
        # These describe the config's own weights, not the caller's.
        stale = ["source", "custom_load", "sha256", *["hf_hub_filename"] * bool(overrides.get("hf_hub_id"))]
        config = {key: value for key, value in config.items() if key not in stale}
    return config | dict(overrides)


def _holds_tensors(value: object) -> bool:
    if isinstance(value, CheckpointReader | Tensor | np.ndarray | nn.Module):
        return True
    return isinstance(value, Mapping) and any(map(_holds_tensors, value.values()))


def _as_config(given: Any, architecture: str | None, configs: Mapping[str, Any]) -> Config:
    if given is None:
        return {}
    if dataclasses.is_dataclass(given) and not isinstance(given, nn.Module):
        return {field.name: getattr(given, field.name) for field in dataclasses.fields(given)}
    is_dict = isinstance(given, Mapping) and not isinstance(given, CheckpointReader)
    if is_dict and not any(_holds_tensors(value) for key, value in given.items() if key not in _NOT_WEIGHTS):
        return dict(given)
    if not isinstance(given, str | os.PathLike):
        return {"state_dict": given}
    text = os.fspath(given)
    if text in configs:
        return _as_config(configs[text], architecture, {})
    if text.startswith(("hf-hub:", "hf_hub:")):
        return {"hf_hub_id": text[7:]}
    is_tag = isinstance(given, str) and not ("/" in text or "\\" in text or text.endswith(WEIGHT_SUFFIXES))
    return _from_timm(text, architecture, configs) if is_tag and not os.path.exists(text) else {"file": text}


def _from_timm(tag: str, architecture: str | None, configs: Mapping[str, Any]) -> Config:
    unknown = f"{tag!r} is neither a file nor a known pretrained tag."
    if configs:
        raise WorkbenchError(f"{unknown} configs= has {quoted(configs, 10)}.")
    try:
        from timm.models import get_pretrained_cfg, list_pretrained
    except ImportError as error:
        raise WorkbenchError(
            f"{unknown} Tags are looked up in configs= and in timm ({describe_error(error)}). Pass a dict instead."
        ) from None
    for name in (f"{architecture}.{tag}", tag) if architecture else (tag,):
        try:
            found = get_pretrained_cfg(name)
        except RuntimeError:  # a known architecture with an unknown tag
            continue
        if found is not None:
            return _as_config(found, None, {})
    near = did_you_mean(f"{architecture}.{tag}" if architecture and "." not in tag else tag, list_pretrained())
    raise WorkbenchError(unknown + near)


def locations(config: Config) -> list[Source]:
    """Where the weights are, best first. More than one only when a URL has the hub as its mirror."""
    picked = config.get("source") or None
    if picked not in (*_SOURCES, "timm", None):
        raise WorkbenchError(f"source must be 'file', 'url' or 'hf-hub', but it is {picked!r}.")
    keys = [key for key in ((_SOURCES[picked],) if picked in _SOURCES else LOCATIONS) if _is_set(config.get(key))]
    if not keys:
        wanted = repr(_SOURCES[picked]) if picked in _SOURCES else "'file', 'url' or 'hf_hub_id'"
        raise WorkbenchError(
            f"The pretrained config of {config.get('architecture') or 'this model'} has no {wanted}, so there are no "
            "weights to load. Pass a source, or give it one."
        )
    return [_address(config, key) for key in (keys if keys[0] == "url" else keys[:1])]


def _is_set(value: object) -> bool:
    return value is not None and not (isinstance(value, str) and not value)


def _address(config: Config, key: str) -> Any:
    value = config[key]
    if key == "url" and isinstance(value, list | tuple):  # with a name for timm's cache
        return value[0]
    if key != "hf_hub_id":
        return value
    repo, at, revision = str(value).removeprefix("hf://").partition("@")
    file = config.get("hf_hub_filename")
    return f"hf://{repo}{f'/{file}' if file else ''}{at}{revision}"
