"""Writing a stream as a saved model in shards. A second run of the same job keeps the shards that were finished."""

import dataclasses
import hashlib
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from workbench.base import arguments
from workbench.base.errors import WorkbenchError
from workbench.base.files import as_path, discard
from workbench.base.formatting import bytes_text, counted, short_number
from workbench.base.progress import progress
from workbench.checkpoints.convert import DType, cast_tensors
from workbench.checkpoints.datafile import DataFile
from workbench.checkpoints.formats.shards import read_settings
from workbench.checkpoints.key_conversions import converted, in_file_layout
from workbench.checkpoints.reader import CheckpointReader
from workbench.checkpoints.rules import Rules, apply_rules, as_rules
from workbench.checkpoints.sharded.files import ToWrite
from workbench.checkpoints.sharded.output import (
    DIFFUSERS_STEM,
    Shard,
    index_text,
    plan_shards,
    require_room,
    size_of,
    write_shard,
)
from workbench.checkpoints.sharded.writer import KIND, checksum_of
from workbench.checkpoints.stored import StoredTensor, in_memory
from workbench.editing.recipe import Recipe
from workbench.integrations.key_conversions import ConversionPlan
from workbench.model.state.grids import GRIDS
from workbench.model.structure.tree import Tree
from workbench.saving.destination import WHOLE, Destination, Extras, put, write_rest
from workbench.saving.manifest import EXTRAS, MANIFEST, RECIPE, Manifest, read_checked, read_tensors
from workbench.saving.streaming import side_files
from workbench.surgery.pruning.deferred import rankings_of
from workbench.surgery.quantizing.deferred import stored_grids
from workbench.surgery.report import Report
from workbench.surgery.streaming import Stream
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
    rename: Rules | None = None
    rename_output: Rules | None = None
    dtype: DType | Mapping[str, DType] | None = None
    shard_size: int | str = SHARD_SIZE
    progress: bool = True
    dry_run: bool = False


def write_stream(
    stream: Stream,
    recipe: Recipe,
    manifest: Manifest,
    source: CheckpointReader,
    out: Destination,
    options: Options,
    tree: Tree | None,
    inputs: Sequence[CheckpointReader] = (),
) -> ApplyReport:
    """With the `tree` of a model, the stream has that model's names. Otherwise it has those of its source.

    `inputs` are any other checkpoints that it reads.
    """
    inputs = list(dict.fromkeys([source, *inputs]))
    for each in inputs:
        _keep_clear_of(each, out.path)
    stored = cast_tensors({name: ToWrite(each) for name, each in stream.tensors.items()}, options.dtype, "the result")
    config = side_files.updated_config(source, recipe, stored, options.dtype is not None)
    files = converted(stored, ConversionPlan())
    if tree is not None and config is not None:
        files = files if options.rename_output else in_file_layout(tree, stored)
        if any(group.is_quantized and not group.parts.keys() <= stored.keys() for group in source._groups):
            config.pop("quantization_config", None)  # the model has taken them as floats
    names = apply_rules(as_rules(options.rename_output), files.tensors, "the result")
    stem = DIFFUSERS_STEM if "_diffusers_version" in (config or ()) else "model"
    named = {names[name]: each for name, each in files.tensors.items()}
    shards = plan_shards(named, _as_bytes(options.shard_size), stem)
    copied = {
        name: file for name, file in side_files.files_to_copy(source, recipe).items() if name not in (MANIFEST, RECIPE)
    }
    copies = list(copied.values())
    out.sources += [*(file for each in inputs for file in each.files), *copies]
    out.recipe = recipe
    others: dict[str, str | Path] = {**copied}
    if config is not None:
        others[side_files.CONFIG] = json.dumps(config, indent=2) + "\n"
    others |= side_files.updated_generation_config(source, recipe)
    others[f"{stem}.safetensors.index.json"] = index_text(shards)
    grids: dict[str, Tensor | StoredTensor] = {**stream.constraints.get(GRIDS.name, {}), **stored_grids(stream.tensors)}
    sections: Extras = {**stream.constraints, GRIDS.name: grids}
    extras = sections if any(sections.values()) else None
    manifest.frozen = sorted(stream.frozen)
    manifest.masked = [name for name, tensor in stream.tensors.items() if tensor.has_mask]
    manifest.renamed = {new: old for old, new in names.items() if new != old}
    layout = [(name, each.shape, each.dtype) for name, each in files.tensors.items()]
    stamps = [_identity(each, copies) for each in inputs]
    work = (stamps, _values_in_memory(stream), as_rules(options.rename), layout, others)
    manifest.job = hashlib.sha256(repr((work, recipe.to_dict(), manifest)).encode()).hexdigest()

    report = ApplyReport(path=out.path, dry_run=arguments.flag("dry_run", options.dry_run), notes=stream.notes)
    report.values = source.numel, sum(tensor.numel for tensor in set(stream.tensors.values()))
    report.nbytes = sum(tensor.nbytes for tensor in stored.values())
    origins = {names[name]: [stream.tensors[old] for old in olds] for name, olds in files.sources.items()}
    report.changed = [name for name, tensors in origins.items() if any(isinstance(each, Derived) for each in tensors)]
    report.notes += side_files.config_notes(config, recipe) + side_files.tokenizer_notes(recipe)
    verb = "Would write" if options.dry_run else "Wrote"
    if out.earlier.job == manifest.job and _is_intact(out):
        verb = "An earlier run already wrote"
    else:
        out.check([*shards, *others, *([EXTRAS] if extras else [])])
        require_room(out.path, shards, sum(len(x) if isinstance(x, str) else x.stat().st_size for x in others.values()))
        if not options.dry_run:
            held = {name: tensors[0].held_bytes for name, tensors in origins.items()}
            held |= {name: 2 * sum(each.read_bytes for each in origins[name]) for name in files.rearranged}
            with out.staging(resumable=True) as staging:
                manifest.checksums = _write_shards(stream, shards, held, staging, manifest.job, options.progress)
                write_rest(staging, manifest, recipe, extras, others)
    before, after = map(short_number, report.values)
    report.summary = (
        f"{verb} '{out.path}': {bytes_text(report.nbytes)} in {counted(len(shards), 'shard')}, by "
        f"{counted(len(recipe), 'step')}. Values: {before if before == after else f'{before} → {after}'}."
    )
    return report


def _write_shards(
    stream: Stream, shards: Mapping[str, Shard], held: Mapping[str, int], staging: Path, job: str, shown: bool
) -> dict[str, dict[str, str]]:
    """Until the manifest is written, a stub in its place says which job the staged shards belong to."""
    is_same_job = (staging / MANIFEST).is_file() and read_settings(staging / MANIFEST).get("job") == job
    finished = [name for name in shards if is_same_job and (staging / name).is_file()]
    kept = {MANIFEST, *finished} if finished else set()
    for file in sorted(staging.iterdir(), reverse=True):  # the stub and the index go before the shards
        if file.name not in kept:
            discard(file)
    put(staging / MANIFEST, json.dumps({"job": job}))
    if finished:
        stream.notes.append(f"Carried on from an earlier run, which had finished {counted(len(finished), 'shard')}.")
    rankings = dict.fromkeys(ranking for each in stream.tensors.values() for ranking in rankings_of(each))
    for ranking in rankings if len(finished) < len(shards) else ():
        with progress("Ranking" if shown else None, sum(each.nbytes for each in ranking.tensors), unit="B") as advance:
            ranking.cutoff(advance)
    checksums = {}
    with progress("Writing" if shown else None, sum(map(size_of, shards.values())), unit="B") as advance:
        for name, shard in shards.items():
            if name in finished:
                checksums[name] = {key: checksum_of(each) for key, each in read_tensors(staging / name)[0].items()}
                advance(size_of(shard))
            else:
                checksums[name] = write_shard(staging / name, shard, {KIND: WHOLE}, held, advance)
    return checksums


def _is_intact(out: Destination) -> bool:
    try:
        read_checked(out.path, out.earlier)
    except WorkbenchError:  # so it is written again
        return False
    return all((out.path / name).is_file() for name in out.earlier.files)


def _keep_clear_of(source: CheckpointReader, out: Path) -> None:
    folder = as_path(source.name)
    if source.files and folder.is_dir() and out.resolve().is_relative_to(folder.resolve()):
        raise WorkbenchError(f"'{out}' would change the source, '{source.name}'. Name a folder outside it.")


def _identity(source: CheckpointReader, copies: Sequence[Path]) -> object:
    """Equal only while the source's files are untouched. Weights in memory can change unseen, so they never are."""
    stamps = [(file.resolve(), DataFile.at(file).stamp) for file in (*source.files, *copies)]
    return (stamps, source.key, source.is_ema) if stamps else secrets.token_hex()


def _values_in_memory(stream: Stream) -> object:
    given = [checksum_of(ToWrite(tensor)) for tensor in stream.tensors.values() if isinstance(tensor, Given)]
    held = [(name, checksum_of(in_memory(each))) for kind in stream.constraints.values() for name, each in kind.items()]
    return given, held


def _as_bytes(size: object) -> int:
    match = re.fullmatch(r"\s*(\d{1,15}(?:\.\d*)?)\s*([kmgt]?|[kmg]i)b?\s*", str(size).lower())
    if not match or (count := int(float(match[1]) * _UNITS[match[2]])) < 1:
        raise WorkbenchError(f"shard_size must be a number of bytes or a size such as '500MB', but it is {size!r}.")
    return count
