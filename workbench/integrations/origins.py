"""Where other libraries say that a model's weights came from."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from workbench.model.structure.tree import Layer, Tree

_READ_BY_LIBRARY = re.compile(
    r"config\.json|(diffusion_)?(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)


def pretrained_origins(tree: Tree) -> Iterator[tuple[Layer, Path]]:
    """Each part of the model that transformers, diffusers or timm loaded, with the file or folder on this machine."""
    for layer in tree.layers.values():
        own = vars(layer.module)
        names = [own.get("name_or_path"), getattr(own.get("_internal_dict"), "_name_or_path", None)]
        names += [config.get("file")] if isinstance(config := own.get("pretrained_cfg"), dict) else []
        for name in (os.fspath(name) for name in names if isinstance(name, str | os.PathLike) and name):
            if os.path.exists(os.path.join(name, "model_index.json")):  # a pipeline: `subfolder=` is not recorded
                yield from ((layer, config.parent) for config in sorted(Path(name).glob("*/config.json")))
            elif os.path.exists(name):
                yield layer, Path(name)
            elif snapshot := _in_hub_cache(name, getattr(own.get("config"), "_commit_hash", None)):
                yield layer, snapshot


def _in_hub_cache(name: str, commit: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    try:
        config = try_to_load_from_cache(name, "config.json", revision=commit)
    except HFValidationError:  # it was a folder, which has gone
        return None
    return Path(config).parent if isinstance(config, str) else None


def pretrained_files(tree: Tree) -> list[Path]:
    """The weights and configs that the model, or any part of it, was loaded from. No writer may replace them."""
    return [
        file
        for path in {path for _, path in pretrained_origins(tree)}
        for file in (path.iterdir() if path.is_dir() else [path])
        if file == path or _READ_BY_LIBRARY.fullmatch(file.name)
    ]
