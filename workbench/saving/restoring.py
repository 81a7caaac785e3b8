"""Bringing a saved model back on its original architecture."""

import json
import warnings
from pathlib import Path
from typing import Any, TypeVar, cast

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from workbench.base.errors import WorkbenchError, describe_error, quoted
from workbench.base.files import PathLike, as_path
from workbench.checkpoints.sharded.output import MANIFEST
from workbench.editing import lineage
from workbench.editing.baseline import fill_in
from workbench.editing.recipe import Recipe, naming_step
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.structure.tree import Tree, is_saved
from workbench.saving.saved_model import RECIPE, STATE, VERSION, WEIGHTS, stateless_layers
from workbench.saving.streamed_model import load_streamed, read_manifest
from workbench.surgery.edit import EDITS, Callables
from workbench.tensors.bitmask import BitMask
from workbench.tensors.chunks import has_values, shape_of

Model = TypeVar("Model", bound=nn.Module)


def restore(folder: PathLike, model: Model, *, callables: Callables | None = None) -> Model:
    """Turn the original architecture into the model that `Workbench.save` wrote, in place, and return it.

    It repeats the recorded changes of structure, with no example inputs, then loads values, masks and frozen flags.
    `callables` gives the custom classes and factories that the recipe names. If only the changes were saved, `model`
    needs the weights that it had before them. If the saved model was assembled from it, the assembled one is returned.
    """
    source, context = as_path(folder), ModelContext(model)
    if (source / MANIFEST).is_file() and not (source / STATE).exists():
        manifest, recipe, journal = read_manifest(source), Recipe.load(source), Journal(model)
        with journal.atomic():
            _replay(recipe, context, journal, callables)
            load_streamed(source, manifest, context, journal)
        lineage.extend(model, recipe)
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
        lineage.remember(restored, (*done, *left))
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
    context, journal = ModelContext(model), Journal(model)
    with journal.atomic():
        _replay(recipe, context, journal, callables)
        _tie(context.tree(), state["ties"], journal)
        tree = context.tree()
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
    return context.model


def _warn_of_other_layers(tree: Tree, saved: dict[str, str]) -> None:
    found = stateless_layers(tree)
    if other := [path for path, name in saved.items() if found.get(path, name) != name]:
        warnings.warn(
            f"The saved model had other layers at {quoted(other)}, such as a {saved[other[0]]} where this one has a "
            f"{found[other[0]]}. If they were replaced outside a workbench, replace them here too.",
            stacklevel=3,
        )


def _replay(recipe: Recipe, context: ModelContext, journal: Journal, callables: Callables | None) -> None:
    for number, step in enumerate(recipe, 1):
        with naming_step(number, step, recipe, type(context.tree().root.module).__name__):
            EDITS[step.edit].replay(step.request, step.result, context, journal, callables or {})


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
    kept = {name: slot for name, slot in tree.tensors.items() if is_saved(slot)}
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
