"""Saving an edited model as safetensors and a recipe."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor

from workbench.base.errors import WorkbenchError, quoted
from workbench.base.files import PathLike, as_path, atomic_write
from workbench.base.interrupts import uninterrupted
from workbench.editing.baseline import leave_out
from workbench.editing.recipe import Recipe, Step
from workbench.model.state import held_norms
from workbench.model.state.casts import half_dtype
from workbench.model.state.held_rows import FROZEN_ROWS
from workbench.model.state.masks import MASKS
from workbench.model.structure.tree import Tree, is_saved
from workbench.tensors.checksum import checksums
from workbench.tensors.chunks import require_values

VERSION = 1
WEIGHTS, STATE, RECIPE = "model.safetensors", "surgery.safetensors", "recipe.yaml"


def save_model(
    tree: Tree,
    recipe: Recipe,
    folder: PathLike,
    *,
    unchanged: Mapping[str, int] | None = None,
    earlier: Sequence[Step] = (),
) -> None:
    """`unchanged` says, by name, how many of a tensor's first rows to leave out. `earlier` came before the recipe."""
    weights, extras, ties = {}, {}, {}
    half = half_dtype(tree)  # a restored model has no casts between half-precision layers and float32 norms
    for name, slot in tree.tensors.items():
        require_values(name, slot.tensor)
        values = slot.tensor.detach().cpu().float() if slot.tensor.dtype == half else slot.tensor
        if tree.first_name(slot.tensor) != name:
            ties[name] = tree.first_name(slot.tensor)
        elif any(map(is_saved, tree.aliases[id(slot.tensor)])):
            weights[name] = values
        else:
            extras[f"buffer:{name}"] = values
    if other := [key for key, value in tree.model.state_dict().items() if not _is_plain_entry(key, value)]:
        raise WorkbenchError(f"The model has state that safetensors cannot hold: {quoted(other)}. Use torch.save.")
    extras |= {f"mask:{name}": mask.bits for name, mask in MASKS.by_name(tree).items()}
    for name, parameter in tree.parameters.items():
        if (rows := FROZEN_ROWS.of(tree, parameter)) is not None:
            extras[f"rows:{name}"] = rows
    base = leave_out(weights, unchanged or {})
    text = recipe.to_yaml()
    # The two tensor files name each other, so that a mixture of two saves is noticed.
    stamp = hashlib.sha256(repr((text, checksums([*weights.values(), *extras.values()]))).encode()).hexdigest()[:16]
    state = {
        "version": VERSION,
        "ties": ties,
        "frozen": [name for name, parameter in tree.parameters.items() if not parameter.requires_grad],
        "held_norms": [path for path, layer in tree.layers.items() if held_norms.is_held(layer.module)],
        "base": base,
        "earlier": Recipe(earlier, recipe.model).to_dict(),
        "stateless": stateless_layers(tree),
    }
    target = as_path(folder)
    with ExitStack() as commit:
        files = {name: commit.enter_context(atomic_write(target / name)) for name in (WEIGHTS, STATE, RECIPE)}
        files[RECIPE].write_text(text, encoding="utf-8", newline="\n")
        _write(weights, files[WEIGHTS], {"format": "pt", "workbench_save": stamp})
        _write(extras, files[STATE], {"workbench": json.dumps(state), "workbench_save": stamp})
        with uninterrupted():
            commit.close()


def _is_plain_entry(key: str, value: object) -> bool:
    return isinstance(value, Tensor) and not key.endswith("_extra_state") and not value.is_quantized


def _write(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    plain, storages = {}, set()
    for name, tensor in tensors.items():
        values = tensor.detach().cpu().contiguous()
        shared = values.untyped_storage().data_ptr() in storages or values.untyped_storage().nbytes() != values.nbytes
        storages.add(values.untyped_storage().data_ptr())
        plain[name] = values.clone() if shared else values  # safetensors refuses views of one storage
    try:
        safetensors.torch.save_file(plain, path, metadata)
    except safetensors.SafetensorError as error:
        raise WorkbenchError(f"Cannot write to '{path.parent}': {error}") from error


def stateless_layers(tree: Tree) -> dict[str, str]:
    """The classes of the layers that leave no trace among the tensors, such as activations."""
    bare = (layer for layer in tree.layers.values() if not layer.tensors and not layer.children)
    return {layer.path: type(layer.module).__name__ for layer in bare}
