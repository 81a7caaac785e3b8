"""Merging checkpoints into a folder, without ever holding a model."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import nn

from workbench.base.errors import WorkbenchError, quoted
from workbench.base.files import PathLike
from workbench.base.formatting import counted
from workbench.base.torch_private import registered
from workbench.checkpoints.companions.adapters import LORA
from workbench.checkpoints.companions.combining import combined, unwrapped
from workbench.checkpoints.companions.group import Group
from workbench.checkpoints.convert import DType, cast_tensors
from workbench.checkpoints.formats.paths import WEIGHT_SUFFIXES
from workbench.checkpoints.formats.shards import read_settings
from workbench.checkpoints.peft.reading import is_adapter
from workbench.checkpoints.reader import CheckpointReader, Source, weights_of
from workbench.checkpoints.rules import Rules, rename_one
from workbench.checkpoints.sharded.files import InFile
from workbench.checkpoints.stored import StoredTensor
from workbench.editing.recipe import Recipe, Step
from workbench.integrations import configs
from workbench.integrations.key_conversions import never_saved
from workbench.model.running.context import ModelContext
from workbench.model.structure.targets import Target
from workbench.model.structure.tree import Tree
from workbench.saving.destination import Destination
from workbench.saving.manifest import MANIFEST, RECIPE, Manifest
from workbench.saving.streaming import side_files
from workbench.saving.streaming.writing import SHARD_SIZE, ApplyReport, Options, write_stream
from workbench.surgery.edit import EDITS
from workbench.surgery.merging.edit import Merge
from workbench.surgery.merging.pairing import Paired, paired
from workbench.surgery.merging.planning import STATISTICS
from workbench.surgery.merging.settings import Density, Weights, follows_depth
from workbench.surgery.streaming import Stream


def merge_checkpoints(
    sources: Sequence[Source],
    out: PathLike,
    *,
    method: str = "linear",
    base: Source | None = None,
    weights: Weights | None = None,
    density: Density | None = None,
    scale: float = 1.0,
    target: Target | None = None,
    seed: int = 0,
    ema: bool = False,
    rename: Rules | None = None,
    model: nn.Module | None = None,
    dtype: DType | Mapping[str, DType] | None = None,
    shard_size: int | str = SHARD_SIZE,
    progress: bool = True,
    overwrite: bool = False,
    dry_run: bool = False,
) -> ApplyReport:
    """`wb.merge` as a stream, with the same bits, into the folder `out`.

    The result has the names, dtypes, config and tokenizer of the first source. Outside `target` it has the values of
    the base, or else of that source. `model` is the architecture, which may be on the meta device. Depth and kinds of
    layers need it, unless a source is a model or has a transformers config. The rest is as in `apply_to_checkpoint`.
    """
    edit = Merge(sources, method, base, weights, density, scale, target, seed, False, ema, rename).checked()
    readers, base_reader = edit.open()
    inputs = [*readers, *([] if base_reader is None else [base_reader])]
    first = next((each for each in inputs if not is_adapter(each)), inputs[0])
    destination, notes = _destination(out, overwrite), side_files.fetch_from_hub(first)
    apart = [name for name in side_files.files_to_copy(first, Recipe()) if name.endswith(WEIGHT_SUFFIXES)]
    if apart and edit.target is None:
        raise WorkbenchError(
            f"'{first.name}' has more weights in {quoted(apart)}, which a merge does not read. To merge the rest and "
            "copy those as they are, pass target='*'."
        )
    context = ModelContext(_architecture(edit, first, inputs) if model is None else model)
    tree, request = context.tree(), edit.resolve(context)
    found, on = paired(readers, base_reader, tree, edit.rename)
    every = [*found, *filter(None, [on])]
    like = every[inputs.index(first)]
    _require_complete(like, every, tree, whole_model=edit.target is None)
    names = [name for name, step in like.plan.steps.items() if name in like.tensors and step.stored is not None]
    stored = cast_tensors(like.tensors, dtype, first.name)
    # What only some files have, and the architecture does not know, is no reason to refuse.
    unshared = {
        name
        for name in names
        if isinstance(tree.tensors[name].module, _Appended) and any(name not in each.tensors for each in every)
    }
    dtypes = {name: InFile(each).dtype for name, each in stored.items() if name not in unshared}
    plan = request.plan(context, found, on, dtypes)
    like.require(names, whole_model=False)
    rest = like.tensors | (on.tensors if on else {})
    tensors = {name: plan.tensors.get(name) or InFile(rest[name]) for name in names}
    if own := [n for n in names if n not in plan.tensors and (n not in on.tensors if on else n in unshared)]:
        notes.append(f"Not all have {quoted(own)}, so the result has those of '{like.origin}'.")
    recipe = Recipe((Step(edit.kind, _recorded(edit, request)),), type(context.model).__name__)
    manifest = _structure_of(first)
    stream = Stream(tensors, set(manifest.frozen), notes=[*plan.notes, *notes])
    options = Options(dtype=dtype, shard_size=shard_size, progress=progress, dry_run=dry_run)
    report = write_stream(stream, recipe, manifest, first, destination, options, tree, inputs)
    report.changed = [name for name in names if name in plan.tensors]
    report.summary += f" The step merges {counted(len(report.changed), 'tensor')} of {request.describe(found, on)}."
    return report


def _destination(out: PathLike, overwrite: bool) -> Destination:
    """On a command line that lacks the output, the last source stands in its place. So no other model is replaced."""
    destination = Destination(out, overwrite)
    path, earlier = destination.path, destination.earlier
    if path.name.endswith(WEIGHT_SUFFIXES) and not path.is_dir():
        raise WorkbenchError(
            f"'{path}' is named like a file, and a merge writes a folder. Name a folder after the sources. "
            "convert_checkpoint() makes one file of it."
        )
    if earlier.checksums and not overwrite and not (earlier.job and _is_merge(path / RECIPE)):
        raise WorkbenchError(
            f"'{path}' holds a saved model that is not a merge. Name another folder after the sources, or pass "
            "overwrite=True to replace it."
        )
    return destination


def _is_merge(recipe: Path) -> bool:
    return recipe.is_file() and [EDITS.get(step.edit) for step in Recipe.load(recipe)] == [Merge]


def _require_complete(first: Paired, every: Sequence[Paired], tree: Tree, *, whole_model: bool) -> None:
    """The result has the first source's tensors, so it must not lose any that another has."""
    held = {name for each in every for name, step in each.plan.steps.items() if step.status != "missing"}
    held -= never_saved(tree)
    first.require([name for name in tree.tensors if name in held], whole_model=False)
    for each in every if whole_model and isinstance(tree.model, Skeleton) else ():
        if more := [s.name for s in each.plan.leftovers if s.stored is None or s.stored.dtype.is_floating_point]:
            raise WorkbenchError(
                f"'{each.origin}' has {quoted(more)}, which '{first.origin}' lacks, so nothing was merged. "
                "To merge only the layers that all sources share, use target=."
            )


def _recorded(edit: Merge, resolved: Merge) -> dict[str, object]:
    """A source that served as the architecture is still a source like any other."""
    return dataclasses.replace(resolved, sources=edit.sources, base=edit.base).request()


def _architecture(edit: Merge, first: CheckpointReader, inputs: Sequence[CheckpointReader]) -> nn.Module:
    """Building one takes seconds, so it is done only if the names alone may not do."""
    root, problem = first._contents.root, ""
    if isinstance(root, nn.Module) and not _folded(first):
        return root
    by_depth = follows_depth(edit.weights) or follows_depth(edit.density)
    targets = [name for each in (edit.weights, edit.density) if isinstance(each, Mapping) for name in each]
    targets += [] if edit.target is None else [edit.target]
    if (by_depth or targets or any(each.shapes != first.shapes for each in inputs)) and not is_adapter(first):
        try:
            built = configs.model_from_json(side_files.read_config(first))
            [fit], _ = paired([first], None, ModelContext(built).tree())
            fit.require([name for name, step in fit.plan.steps.items() if step.status != "missing"], whole_model=True)
        except WorkbenchError as error:
            problem = str(error)
        else:
            unused = [step for step in fit.plan.leftovers if step.status == "unused" and not step.reason]
            more = {rename_one(step.name, fit.plan.rules, set()): step.stored for step in unused if step.stored}
            return _with_names(built, more, _Appended)
    if by_depth or not _is_by_name(targets):
        raise WorkbenchError(
            f"Names alone do not say {'how deep each layer lies' if by_depth else 'what each layer is'}. {problem} "
            "Pass the architecture as model=, on the meta device if you like, or pick the layers by name."
        )
    tensors = unwrapped(combined(weights_of(first), _folded(first)))
    renamed = {rename_one(name, edit.rename or {}, set()): each for name, each in tensors.items()}
    return _with_names(Skeleton(), renamed, Skeleton)


def _is_by_name(target: object) -> bool:
    if isinstance(target, Mapping | list | tuple | set):
        return all(map(_is_by_name, target.values() if isinstance(target, Mapping) else target))
    if isinstance(target, str):
        return not target.startswith(("kind:", "class:", "before:"))
    return isinstance(target, re.Pattern)


def _folded(checkpoint: CheckpointReader) -> list[Group]:
    """Quantized weights and those with an adapter are merged as the floats that they stand for."""
    return [group for group in checkpoint._groups if group.is_quantized or group.kind == LORA]


class Skeleton(nn.Module):
    """Stands for the model of a checkpoint: its names, shapes and ties, with no code and no values."""


class _Appended(nn.Module):
    """Holds what a file has beyond the class that its config names, such as BERT's pooler, so that it is not lost."""


def _with_names(root: nn.Module, tensors: Mapping[str, StoredTensor], holder: type[nn.Module]) -> nn.Module:
    """Adds the tensors, with no values. The modules that `root` has get none: a loader would not take them either."""
    by_view = dict[object, torch.Tensor]()
    for name, stored in tensors.items():
        *path, key = name.split(".")
        module = root
        for part in path:
            if (child := registered(module._modules, part)) is None:
                child = module._modules[part] = holder()
            module = child
        if not isinstance(module, holder):
            continue
        dtype = InFile(stored).dtype
        tensor = by_view.setdefault(stored.view, torch.empty(stored.shape, dtype=dtype, device="meta"))
        is_learned = (dtype.is_floating_point or dtype.is_complex or "weight" in key) and not key.endswith(STATISTICS)
        (module._parameters if is_learned else module._buffers)[key] = tensor  # type: ignore[assignment]
    return root


def _structure_of(source: CheckpointReader) -> Manifest:
    """If the source is a saved model, what `restore` needs to rebuild it, so that it restores the result too."""
    folder = source.files[0].parent if source.files else None
    if folder is None or not (folder / MANIFEST).is_file() or _folded(source):
        return Manifest()
    try:
        saved = Manifest.from_fields(read_settings(folder / MANIFEST), folder / MANIFEST)
        recipe = Recipe.load(folder / RECIPE)
    except WorkbenchError:  # of an older format: the weights are still whole
        return Manifest()
    if source.files[0].name not in saved.checksums:
        return Manifest()
    steps = [recipe.steps[each].to_dict() if isinstance(each, int) else each for each in saved.steps]
    kept = {name: getattr(saved, name) for name in ("frozen", "architecture", "layers", "eval", "rates")}
    return Manifest(steps=[*steps], **kept)
