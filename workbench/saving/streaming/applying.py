"""Turning one checkpoint into another by a recipe, without ever holding the model."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

from workbench.base.errors import WorkbenchError
from workbench.base.files import PathLike, as_path
from workbench.checkpoints.convert import DType
from workbench.checkpoints.reader import CheckpointReader, Source, read_checkpoint, weights_of
from workbench.checkpoints.rules import Rules, apply_rules, as_rules
from workbench.checkpoints.sharded.files import InFile
from workbench.editing.editor import Editor
from workbench.editing.recipe import Recipe, as_recipe, naming_step
from workbench.integrations import configs
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.running.probing import with_inputs
from workbench.saving.destination import Destination
from workbench.saving.manifest import RECIPE, Manifest
from workbench.saving.saved_model import describe_model
from workbench.saving.streaming import side_files
from workbench.saving.streaming.names import aligned
from workbench.saving.streaming.pairing import Pairing, pair, stream_of
from workbench.saving.streaming.writing import SHARD_SIZE, ApplyReport, Options, write_stream
from workbench.surgery.edit import EDITS
from workbench.surgery.streaming import NeedsModel, Stream
from workbench.tensors.deferred import Deferred


def apply_to_checkpoint(
    recipe: Recipe | PathLike | Mapping[str, Any],
    source: Source,
    out: PathLike,
    *,
    rename: Rules | None = None,
    rename_output: Rules | None = None,
    dtype: DType | Mapping[str, DType] | None = None,
    shard_size: int | str = SHARD_SIZE,
    progress: bool = True,
    overwrite: bool = False,
    dry_run: bool = False,
) -> ApplyReport:
    """Write what the recipe makes of the checkpoint to the folder `out`, one tensor at a time.

    It repeats magnitude pruning, recorded channel cuts and block removal, with the result that they have in memory.
    `rename` turns the source's names into those that the recipe knows. `rename_output` and `dtype` act on the result,
    as in `convert_checkpoint`. If it is cut short, `out` stays as it was, and the same call carries on from there.
    It replaces an earlier saved model, other files only with `overwrite`, and never the source or the recipe.
    """
    steps, checkpoint, destination = as_recipe(recipe), read_checkpoint(source), Destination(out, overwrite)
    if isinstance(recipe, str | os.PathLike):
        destination.sources += [as_path(recipe), as_path(recipe) / RECIPE]
    for number, step in enumerate(steps, 1):
        with naming_step(number, step, steps, steps.model):
            if reason := EDITS[step.edit].why_not_streamed(step.request):
                raise WorkbenchError(reason)
    notes = side_files.fetch_from_hub(checkpoint)
    tree = None
    try:
        stream = _by_results(steps, checkpoint, as_rules(rename))
    except WorkbenchError as error:
        if rename or not isinstance(error.__cause__, NeedsModel) or not (config := side_files.read_config(checkpoint)):
            raise
        try:
            context = ModelContext(configs.model_from_json(config))
        except WorkbenchError as cause:
            raise WorkbenchError(f"{error} {cause}") from cause
        steps, stream = _by_model(steps, checkpoint, with_inputs(context) or context)
        tree = context.tree()
    stream.notes += notes
    options = Options(rename, rename_output, dtype, shard_size, progress, dry_run)
    edits = [EDITS[step.edit] for step in steps]
    repeated = [number for number, edit in enumerate(edits) if edit.is_replayed() or edit.changes_rates]
    return write_stream(stream, steps, Manifest(steps=[*repeated]), checkpoint, destination, options, tree)


def _by_results(recipe: Recipe, checkpoint: CheckpointReader, rename: Rules) -> Stream:
    tensors = _deferred_weights(checkpoint)
    given = apply_rules(rename, tensors, checkpoint.name)
    names = aligned(given.values(), recipe)
    stream = Stream({names[given[name]]: tensor for name, tensor in tensors.items()})
    if moved := [(old, new) for old, new in names.items() if old != new]:
        stream.notes.append(f"Tensors take the names that the recipe knows: {moved[0][0]!r} is {moved[0][1]!r}.")
    for number, step in enumerate(recipe, 1):
        with naming_step(number, step, recipe, recipe.model):
            EDITS[step.edit].stream(step.request, step.result, stream)
    return stream


def _by_model(recipe: Recipe, checkpoint: CheckpointReader, context: ModelContext) -> tuple[Recipe, Stream]:
    """Plan the requests afresh on a model with no weights. Changes of structure that were recorded are kept."""
    pair(context, checkpoint)
    editor, steps = Editor(context), []
    for number, step in enumerate(recipe, 1):
        edit = EDITS[step.edit]
        with naming_step(number, step, recipe, editor.model_name):
            if "expects" in step.result:  # the model may mend the checkpoint's names, but not a wrong checkpoint
                stream_of(context).expected(step.result)
            if edit.changes_structure and step.result:
                edit.replay(step.request, step.result, context, Journal(context.model), {})
                steps.append(step)
            else:
                editor.replay(step, {})
                steps.append(editor.recipe().steps[-1])
    return Recipe(tuple(steps), editor.model_name), stream_of(context)


def save_paired(context: ModelContext, recipe: Recipe, folder: PathLike, *, overwrite: bool) -> None:
    """`wb.save` for a model whose weights are still in their checkpoint."""
    checkpoint = context.attachment(Pairing).checkpoint
    assert checkpoint is not None
    stream, manifest = stream_of(context), describe_model(context, recipe)
    for note in side_files.fetch_from_hub(checkpoint):  # `wb.save` has no report
        warnings.warn(note, stacklevel=3)
    write_stream(stream, recipe, manifest, checkpoint, Destination(folder, overwrite), Options(), context.tree())


def _deferred_weights(checkpoint: CheckpointReader) -> dict[str, Deferred]:
    """Names that share their values in the file share one object here."""
    by_view: dict[object, Deferred] = {}
    return {name: by_view.setdefault(stored.view, InFile(stored)) for name, stored in weights_of(checkpoint).items()}
