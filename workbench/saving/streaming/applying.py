"""Turning one checkpoint into another by a recipe, without ever holding the model."""

import dataclasses
import hashlib
import json
import os
import re
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from workbench.base import arguments
from workbench.base.errors import WorkbenchError
from workbench.base.files import PathLike, as_path
from workbench.base.formatting import bytes_text, counted, short_number
from workbench.checkpoints.convert import DType, cast_tensors
from workbench.checkpoints.datafile import DataFile
from workbench.checkpoints.reader import CheckpointReader, Source, read_checkpoint
from workbench.checkpoints.rules import Rules, apply_rules, as_rules
from workbench.checkpoints.sharded.files import ToWrite, deferred_weights
from workbench.checkpoints.sharded.output import MANIFEST, Output, split_into_shards
from workbench.editing.editor import Editor
from workbench.editing.recipe import Recipe, as_recipe, naming_step
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.running.probing import with_inputs
from workbench.saving.streamed_model import VERSION
from workbench.saving.streaming import side_files
from workbench.saving.streaming.names import aligned
from workbench.saving.streaming.pairing import Pairing, pair, state_of
from workbench.saving.streaming.state import NeedsModel, State, require_streamable
from workbench.surgery.edit import EDITS
from workbench.surgery.pruning.deferred import rankings_of
from workbench.surgery.report import Report
from workbench.tensors.checksum import checksums
from workbench.tensors.deferred import Derived, Given

SHARD_SIZE = 2 * 10**9
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}


@dataclasses.dataclass(repr=False)
class ApplyReport(Report):
    """`path` is the new folder. `values` counts those of all tensors before and after, and `nbytes` is the new size."""

    path: Path = Path()
    values: tuple[int, int] = (0, 0)
    nbytes: int = 0

    def _headline(self) -> str:
        return f"Dry run, so nothing was written. {self.summary}" if self.dry_run else self.summary


@dataclasses.dataclass(frozen=True)
class Options:
    rename_output: Rules | None = None
    dtype: DType | Mapping[str, DType] | None = None
    shard_size: int | str = SHARD_SIZE
    progress: bool = True
    dry_run: bool = False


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
    dry_run: bool = False,
) -> ApplyReport:
    """Write what the recipe makes of the checkpoint to the new folder `out`, one tensor at a time.

    It repeats magnitude pruning, recorded channel cuts and block removal, with the result that they have in memory.
    `rename` turns the source's names into those that the recipe knows. `rename_output` and `dtype` act on the result,
    as in `convert_checkpoint`. If it is cut short, `out` does not appear, and the same call carries on from there.
    """
    steps, checkpoint = as_recipe(recipe), read_checkpoint(source)
    for number, step in enumerate(steps, 1):
        with naming_step(number, step, steps, steps.model):
            require_streamable(step)
    side_files.fetch_from_hub(checkpoint)
    try:
        state = _by_results(steps, checkpoint, as_rules(rename))
    except WorkbenchError as error:
        needs_model = isinstance(error.__cause__, NeedsModel) and not rename
        model = side_files.weightless_model(side_files.read_config(checkpoint)) if needs_model else None
        if model is None:
            raise
        context = ModelContext(model)
        steps, state = _by_model(steps, checkpoint, with_inputs(context) or context)
    options = Options(rename_output, dtype, shard_size, progress, dry_run)
    return _write(state, steps, checkpoint, as_path(out), options, job=as_rules(rename))


def _by_results(recipe: Recipe, checkpoint: CheckpointReader, rename: Rules) -> State:
    tensors = deferred_weights(checkpoint)
    given = apply_rules(rename, tensors, checkpoint.name)
    names = aligned(given.values(), recipe)
    state = State({names[given[name]]: tensor for name, tensor in tensors.items()})
    if moved := [(old, new) for old, new in names.items() if old != new]:
        state.notes.append(f"Tensors take the names that the recipe knows: {moved[0][0]!r} is {moved[0][1]!r}.")
    for number, step in enumerate(recipe, 1):
        with naming_step(number, step, recipe, recipe.model):
            state.take(step)
    return state


def _by_model(recipe: Recipe, checkpoint: CheckpointReader, context: ModelContext) -> tuple[Recipe, State]:
    """Plan the requests afresh on a model with no weights. Cuts that were recorded are kept."""
    pair(context, checkpoint)
    editor, steps = Editor(context), []
    for number, step in enumerate(recipe, 1):
        with naming_step(number, step, recipe, editor.model_name):
            if "expects" in step.result:  # the model may mend the checkpoint's names, but not a wrong checkpoint
                state_of(context).expected(step.result)
            if step.edit in ("slim", "remove") and step.result:
                EDITS[step.edit].replay(step.request, step.result, context, Journal(context.model), {})
                steps.append(step)
            else:
                editor.apply(EDITS[step.edit].from_step(step.request, step.result, {}))
                steps.append(editor.recipe().steps[-1])
    return Recipe(tuple(steps), editor.model_name), state_of(context)


def save_paired(context: ModelContext, recipe: Recipe, folder: PathLike) -> None:
    """`wb.save` for a model whose weights are still in their checkpoint."""
    checkpoint = context.attachment(Pairing).checkpoint
    assert checkpoint is not None
    state = state_of(context)
    side_files.fetch_from_hub(checkpoint)
    by_hand = [name for name, tensor in state.tensors.items() if isinstance(tensor, Given)]
    job = [checksums([state.tensors[name].read().tensor]) for name in by_hand]
    _write(state, recipe, checkpoint, as_path(folder), Options(), job=job)


def _write(
    state: State, recipe: Recipe, source: CheckpointReader, out: Path, options: Options, job: object
) -> ApplyReport:
    _keep_clear_of(source, out)
    stored = cast_tensors({name: ToWrite(each) for name, each in state.tensors.items()}, options.dtype, "the result")
    names = apply_rules(as_rules(options.rename_output), stored, "the result")
    shards = split_into_shards({names[name]: each for name, each in stored.items()}, _as_bytes(options.shard_size))
    extras: dict[str, str | Path] = {file.name: file for file in side_files.files_to_copy(source)}
    extras["recipe.yaml"] = recipe.to_yaml()
    if (config := side_files.updated_config(source, recipe, stored, options.dtype is not None)) is not None:
        extras[side_files.CONFIG] = json.dumps(config, indent=2) + "\n"
    manifest = {
        "version": VERSION,
        "masked": [name for name, tensor in state.tensors.items() if tensor.has_mask],
        "frozen": sorted(state.frozen),
        "held_norms": sorted(state.held_norms),
    }
    layout = (
        [(name, names[name], each.shape, each.dtype) for name, each in stored.items()],
        list(map(len, shards.values())),
    )
    manifest["job"] = hashlib.sha256(repr((_identity(source), extras, manifest, layout, job)).encode()).hexdigest()
    extras[MANIFEST] = json.dumps(manifest, indent=2) + "\n"
    output = Output(out, str(manifest["job"]), shards, extras)

    report = ApplyReport(path=out, dry_run=arguments.flag("dry_run", options.dry_run), notes=state.notes)
    report.values = source.numel, sum(tensor.numel for tensor in set(state.tensors.values()))
    report.nbytes = sum(tensor.nbytes for tensor in stored.values())
    report.changed = [names[name] for name, tensor in state.tensors.items() if isinstance(tensor, Derived)]
    report.notes += side_files.config_notes(config, recipe)
    verb = "Would write" if options.dry_run else "Wrote"
    if output.is_done():
        verb = "An earlier run already wrote"
    else:
        output.check()
        if not options.dry_run:
            _stream(state, names, output, options.progress, report.notes)
    before, after = map(short_number, report.values)
    report.summary = (
        f"{verb} '{out}': {bytes_text(report.nbytes)} in {counted(len(shards), 'shard')}, by "
        f"{counted(len(recipe), 'step')}. Values: {before if before == after else f'{before} → {after}'}."
    )
    return report


def _stream(state: State, names: Mapping[str, str], output: Output, progress: bool, notes: list[str]) -> None:
    from tqdm.auto import tqdm

    def bar(what: str, total: int, done: int = 0) -> Any:
        hidden = not progress or bool(os.environ.get("TQDM_DISABLE"))  # which tqdm's own notebook bars ignore
        return tqdm(desc=what, total=total, initial=done, unit="B", unit_scale=True, leave=False, disable=hidden)

    sizes = {name: sum(tensor.nbytes for tensor in shard.values()) for name, shard in output.shards.items()}
    held = {names[name]: tensor.held_bytes for name, tensor in state.tensors.items()}
    with output.writing() as pending:
        if len(pending) < len(sizes):
            notes.append(
                f"Carried on from an earlier run, which had finished {counted(len(sizes) - len(pending), 'shard')}."
            )
        rankings = dict.fromkeys(ranking for each in state.tensors.values() for ranking in rankings_of(each))
        for ranking in rankings if pending else ():
            with bar("Ranking", sum(tensor.nbytes for tensor in ranking.tensors)) as shown:
                ranking.cutoff(shown.update)
        with bar("Writing", sum(sizes.values()), sum(sizes[name] for name in sizes if name not in pending)) as shown:
            for name in pending:
                output.write_shard(name, held, shown.update)


def _keep_clear_of(source: CheckpointReader, out: Path) -> None:
    folder = Path(source.name).expanduser()
    if source.files and folder.is_dir() and out.resolve().is_relative_to(folder.resolve()):
        raise WorkbenchError(f"'{out}' would change the source, '{source.name}'. Name a folder outside it.")


def _identity(source: CheckpointReader) -> object:
    """Equal only while the source's files are untouched. Weights in memory can change unseen, so they never are."""
    stamps = [(file.resolve(), DataFile.at(file).stamp) for file in source.files]
    return (stamps, source.key, source.is_ema) if stamps else secrets.token_hex()


def _as_bytes(size: object) -> int:
    match = re.fullmatch(r"\s*(\d{1,15}(?:\.\d*)?)\s*([kmgt]?|[kmg]i)b?\s*", str(size).lower())
    if not match or (count := int(float(match[1]) * _UNITS[match[2]])) < 1:
        raise WorkbenchError(f"shard_size must be a number of bytes or a size such as '500MB', but it is {size!r}.")
    return count
