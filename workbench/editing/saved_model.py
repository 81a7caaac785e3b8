"""Saving an edited model as safetensors and a recipe, and bringing it back on the original architecture."""

import hashlib
import json
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar, cast

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from workbench.editing import lineage
from workbench.editing.baseline import fill_in, leave_out
from workbench.editing.recipe import Recipe, Step, naming_step
from workbench.editing.streamed_model import MANIFEST, load_streamed, read_manifest
from workbench.errors import WorkbenchError, describe_error, quoted
from workbench.files import PathLike, as_path, atomic_write
from workbench.surgery import held_norms, held_rows
from workbench.surgery.edit import EDITS, Callables
from workbench.surgery.journal import Journal
from workbench.surgery.journal.interrupts import uninterrupted
from workbench.surgery.masks import masks_by_name
from workbench.surgery.subject import Subject
from workbench.surgery.tree import Slot, Tree
from workbench.tensors.bitmask import BitMask
from workbench.tensors.checksum import checksums
from workbench.tensors.chunks import has_values, require_values, shape_of
from workbench.training.half_model import half_dtype

VERSION = 1
WEIGHTS, STATE, RECIPE = "model.safetensors", "surgery.safetensors", "recipe.yaml"
Model = TypeVar("Model", bound=nn.Module)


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
        elif any(map(_is_persistent, tree.aliases[id(slot.tensor)])):
            weights[name] = values
        else:
            extras[f"buffer:{name}"] = values
    if other := [key for key, value in tree.model.state_dict().items() if not _is_plain_entry(key, value)]:
        raise WorkbenchError(f"The model has state that safetensors cannot hold: {quoted(other)}. Use torch.save.")
    extras |= {f"mask:{name}": mask.bits for name, mask in masks_by_name(tree).items()}
    for name, parameter in tree.parameters.items():
        if (rows := held_rows.frozen_rows(tree, parameter)) is not None:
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
        "stateless": _stateless_layers(tree),
    }
    target = as_path(folder)
    with ExitStack() as commit:
        files = {name: commit.enter_context(atomic_write(target / name)) for name in (WEIGHTS, STATE, RECIPE)}
        files[RECIPE].write_text(text, encoding="utf-8", newline="\n")
        _write(weights, files[WEIGHTS], {"format": "pt", "workbench_save": stamp})
        _write(extras, files[STATE], {"workbench": json.dumps(state), "workbench_save": stamp})
        with uninterrupted():
            commit.close()


def _is_persistent(slot: Slot) -> bool:
    return slot.is_parameter or slot.key not in slot.module._non_persistent_buffers_set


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


def restore(folder: PathLike, model: Model, *, callables: Callables | None = None) -> Model:
    """Turn the original architecture into the model that `Workbench.save` wrote, in place, and return it.

    It repeats the recorded changes of structure, with no example inputs, then loads values, masks and frozen flags.
    `callables` gives the custom classes and factories that the recipe names. If only the changes were saved, `model`
    needs the weights that it had before them. If the saved model was assembled from it, the assembled one is returned.
    """
    source, subject = as_path(folder), Subject(model)
    if (source / MANIFEST).is_file() and not (source / STATE).exists():
        manifest, journal = read_manifest(source), Journal(model)
        with journal.atomic():
            _replay(Recipe.load(source), subject, journal, callables)
            load_streamed(source, manifest, subject, journal)
        lineage.remember(model, (*lineage.steps_behind(model), *Recipe.load(source)))
        return model
    if missing := [name for name in (WEIGHTS, STATE, RECIPE) if not (source / name).is_file()]:
        raise WorkbenchError(f"'{source}' is not a folder that wb.save() wrote: it lacks {quoted(missing)}.")
    (tensors, weights_metadata), (extras, metadata) = _read(source / WEIGHTS), _read(source / STATE)
    state = _state(metadata, source)
    if weights_metadata.get("workbench_save", metadata.get("workbench_save")) != metadata.get("workbench_save"):
        raise WorkbenchError(f"The files in '{source}' are from different saves. Save the model again.")

    own = Recipe.load(source)
    whole = Recipe((*state["earlier"], *own), own.model)
    done = lineage.steps_behind(model)
    left = Recipe(whole.steps[len(done) :], own.model) if done == state["earlier"][: len(done)] else whole
    try:
        restored = _rebuild(model, left, dict(tensors), extras, state, callables, source)
    except WorkbenchError as error:
        if len(left) == len(own):
            raise
        try:  # it may be a copy of the model as the saving workbench first saw it
            restored = _rebuild(model, own, tensors, extras, state, callables, source)
        except WorkbenchError:
            raise error from error.__cause__
    lineage.remember(restored, whole)
    _warn_of_other_layers(Tree(restored), state["stateless"])
    return cast(Model, restored)


def _rebuild(
    model: nn.Module,
    recipe: Recipe,
    tensors: dict[str, Tensor],
    extras: dict[str, Tensor],
    state: dict[str, Any],
    callables: Callables | None,
    source: Path,
) -> nn.Module:
    buffers = {name.removeprefix("buffer:"): t for name, t in extras.items() if name.startswith("buffer:")}
    masks = {name.removeprefix("mask:"): t for name, t in extras.items() if name.startswith("mask:")}
    subject, journal = Subject(model), Journal(model)
    with journal.atomic():
        _replay(recipe, subject, journal, callables)
        _tie(subject.tree(), state["ties"], journal)
        tree = subject.tree()
        in_place = fill_in(tensors, state["base"], tree, source)
        _check_fit(tree, tensors, state["ties"], source)
        _load(tree, {name: t for name, t in tensors.items() if name not in in_place} | buffers, state, journal)
        for name, parameter in tree.parameters.items():
            if name in masks and len(masks[name]) != (parameter.numel() + 7) // 8:
                raise WorkbenchError(f"The mask of '{name}' in '{source / STATE}' is damaged.")
            journal.set_mask(parameter, BitMask(masks[name].clone(), parameter.shape) if name in masks else None)
            rows = extras.get(f"rows:{name}")
            if rows is not None and (rows.dtype, rows.shape) != (torch.bool, parameter.shape[:1]):
                raise WorkbenchError(f"The frozen rows of '{name}' in '{source / STATE}' are damaged.")
            journal.hold_rows(parameter, None if rows is None else rows.clone())
    return subject.model


def _stateless_layers(tree: Tree) -> dict[str, str]:
    """The classes of the layers that leave no trace among the tensors, such as activations."""
    bare = (layer for layer in tree.layers.values() if not layer.tensors and not layer.children)
    return {layer.path: type(layer.module).__name__ for layer in bare}


def _warn_of_other_layers(tree: Tree, saved: dict[str, str]) -> None:
    found = _stateless_layers(tree)
    if other := [path for path, name in saved.items() if found.get(path, name) != name]:
        warnings.warn(
            f"The saved model had other layers at {quoted(other)}, such as a {saved[other[0]]} where this one has a "
            f"{found[other[0]]}. If they were replaced outside a workbench, replace them here too.",
            stacklevel=3,
        )


def _replay(recipe: Recipe, subject: Subject, journal: Journal, callables: Callables | None) -> None:
    for number, step in enumerate(recipe, 1):
        with naming_step(number, step, recipe, type(subject.tree().root.module).__name__):
            EDITS[step.edit].replay(step.request, step.result, subject, journal, callables or {})


def _read(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (OSError, safetensors.SafetensorError) as error:
        raise WorkbenchError(
            f"Cannot read '{path}', which is damaged or cut short ({describe_error(error)})."
        ) from error


def _state(metadata: dict[str, str], source: Path) -> dict[str, Any]:
    try:
        state = json.loads(metadata["workbench"])
        if state["version"] != VERSION:
            raise WorkbenchError(
                f"'{source}' has format version {state['version']!r}, and this release reads version {VERSION}. "
                "Upgrade model-surgery-workbench."
            )
        return {
            "ties": dict(state["ties"]),
            "frozen": set(state["frozen"]),
            "held_norms": set(state["held_norms"]),
            "earlier": tuple(Recipe.from_dict(state["earlier"])) if "earlier" in state else (),
            "stateless": dict(state.get("stateless", {})),
            "base": {name: (int(rows), digest) for name, (rows, digest) in dict(state.get("base", {})).items()},
        }
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        raise WorkbenchError(f"'{source / STATE}' is damaged ({describe_error(error)}).") from error


def _tie(tree: Tree, ties: dict[str, str], journal: Journal) -> None:
    for name, first in ties.items():
        if (
            name in tree.tensors
            and first in tree.tensors
            and tree.tensors[name].tensor is not tree.tensors[first].tensor
        ):
            slot = tree.tensors[name]
            owner = slot.module._parameters if slot.is_parameter else slot.module._buffers
            journal.set_item(owner, slot.key, tree.tensors[first].tensor)


def _check_fit(tree: Tree, tensors: dict[str, Tensor], ties: dict[str, str], source: Path) -> None:
    kept = {name: slot for name, slot in tree.tensors.items() if _is_persistent(slot)}
    problems = {
        "the files lack": [name for name in kept if name not in tensors and name not in ties],
        "the model lacks": [name for name in tensors if name not in tree.tensors],
        "the shapes differ for": [
            name for name, slot in kept.items() if name in tensors and shape_of(slot.tensor) != tensors[name].shape
        ],
        "the model ties what was saved apart:": [
            n for n in kept if n in tensors and tree.first_name(kept[n].tensor) != n
        ],
    }
    if found := [f"{problem} {quoted(names)}" for problem, names in problems.items() if names]:
        raise WorkbenchError(
            f"'{source}' does not fit this model: {'; '.join(found)}. Pass the architecture as it was before the first "
            "edit, with any changes that were made by hand. Nothing was changed."
        )


def _load(tree: Tree, tensors: dict[str, Tensor], state: dict[str, Any], journal: Journal) -> None:
    for name, values in tensors.items():
        if name not in tree.tensors:
            continue  # a cache that the saved model had built while running
        tensor = tree.tensors[name].tensor
        if has_values(tensor) and (tensor.dtype, tensor.shape) == (values.dtype, values.shape):
            journal.write(tensor, values)
        else:
            journal.assign(tensor, values.to(torch.device("cpu") if tensor.is_meta else tensor.device, copy=True))
    for name, parameter in tree.parameters.items():
        journal.set_trainable(parameter, name not in state["frozen"])
    for path, layer in tree.layers.items():
        journal.hold_statistics(layer.module, path in state["held_norms"])
