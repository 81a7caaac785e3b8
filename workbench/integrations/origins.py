"""Where other libraries say that a model's weights came from."""

import os
from pathlib import Path

from workbench.model.structure.tree import Tree


def pretrained_paths(tree: Tree) -> set[Path]:
    """The files and folders that transformers, diffusers or timm loaded the model, or any part of it, from."""
    found = []
    for layer in tree.layers.values():
        own = vars(layer.module)
        found += [own.get("name_or_path"), getattr(own.get("_internal_dict"), "_name_or_path", None)]
        found += [config.get("file")] if isinstance(config := own.get("pretrained_cfg"), dict) else []
    return {Path(path) for path in found if isinstance(path, str | os.PathLike) and path and os.path.exists(path)}
