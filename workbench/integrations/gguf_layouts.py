"""What llama.cpp's converter did to a model's tensors. `gguf` knows their names, and transformers their layouts."""

import importlib.util
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

Metadata = Mapping[str, Any]
Layout = Callable[[str, np.ndarray], np.ndarray]  # from a GGUF name and its values, to transformers' values

_MOST_BLOCKS = 1024
_BASE_PREFIXES = ("", "model.", "transformer.")
# The converter reorders their attention rows or their experts, and transformers does not put those back.
_NOT_UNDONE = ("deci", "falcon", "gpt-oss")


def gguf_names(metadata: Metadata, names: Iterable[str]) -> dict[str, list[str]]:
    """For each GGUF name, without .weight, those of `names` that become it with the least of their path left out."""
    import gguf

    known = {text: each for each, text in gguf.MODEL_ARCH_NAMES.items() if each in gguf.MODEL_TENSORS}
    architecture = str(metadata.get("general.architecture"))
    blocks = metadata.get(f"{architecture}.block_count")
    if architecture not in known or type(blocks) is not int:
        return {}
    table = gguf.get_tensor_name_map(known[architecture], min(blocks, _MOST_BLOCKS))
    found: dict[str, dict[tuple[int, int], list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in names:
        suffix = ".bias" * name.endswith((".bias", "_bias"))
        parts = name.removesuffix(".weight")[: -len(suffix) or None].split(".")
        numbered = next((index for index, part in enumerate(parts) if part.isdecimal()), len(parts))
        spellings = (
            ((cut, rank), table.get_name(prefix + ".".join(parts[cut:])))
            for cut in range(max(numbered, 1))  # a block's tensor stays one
            for rank, prefix in enumerate(_BASE_PREFIXES)
        )
        if spelling := next((each for each in spellings if each[1]), None):
            found[spelling[1] + suffix][spelling[0]].append(name)
    return {name: options[min(options)] for name, options in found.items()}


def transformers_layout(metadata: Metadata, like: str | None = None) -> Layout | None:
    """That of the file's architecture, or of the one that it may be `like`. None if transformers has none.

    A layout returns its argument where nothing changes.
    """
    if not importlib.util.find_spec("transformers"):
        return None
    from transformers import modeling_gguf_pytorch_utils as loader

    own = str(metadata.get("general.architecture"))
    architecture = like or own
    tables = {
        name.replace("_", mark): table for name, table in loader.GGUF_CONFIG_MAPPING.items() for mark in ("", "-")
    }
    if architecture not in tables or architecture in _NOT_UNDONE:
        return None
    keys = {f"{own}.{key}": name for key, name in tables[architecture].items()}
    config = {name: metadata[key] for key, name in keys.items() if key in metadata}
    if "num_attention_heads" in keys.values():
        if "num_attention_heads" not in config:
            return None
        config.setdefault("num_key_value_heads", config["num_attention_heads"])
    processor = loader.TENSOR_PROCESSORS.get(architecture, loader.TensorProcessor)(config)

    def layout(name: str, values: np.ndarray) -> np.ndarray:
        if name == "output.weight":  # GPT-2's processor only copies it elsewhere
            return values
        with np.errstate(all="ignore"):
            return np.asarray(processor.process(weights=values, name=name).weights)

    return layout
