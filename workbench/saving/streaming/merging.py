"""Merging checkpoints into a folder, without ever holding a model."""

import dataclasses
import re
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from workbench.base.errors import WorkbenchError, quoted
from workbench.base.files import PathLike
from workbench.base.formatting import counted
from workbench.checkpoints.companions.adapters import LORA
from workbench.checkpoints.companions.combining import combined, unwrapped
from workbench.checkpoints.companions.group import Group
from workbench.checkpoints.convert import DType, cast_tensors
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
    destination, notes = Destination(out, overwrite), side_files.fetch_from_hub(first)
    context = ModelContext(_architecture(edit, first, inputs) if model is None else model)
    tree, request = context.tree(), edit.resolve(context)
    found, on = paired(readers, base_reader, tree, edit.rename)
    every = [*found, *filter(None, [on])]
    like = every[inputs.index(first)]
    _require_complete(like, every, tree, whole_model=edit.target is None)
    names = [name for name, step in like.plan.steps.items() if name in like.tensors and step.stored is not None]
    stored = cast_tensors(like.tensors, dtype, first.name)
    plan = request.plan(context, found, on, {name: InFile(each).dtype for name, each in stored.items()})
    rest = on or like
    rest.require(names, whole_model=False)
    tensors = {name: plan.tensors.get(name) or InFile(rest.tensors.get(name, like.tensors[name])) for name in names}
    recipe = Recipe((Step(edit.kind, _recorded(edit, request)),), type(context.model).__name__)
    manifest = _structure_of(first)
    stream = Stream(tensors, set(manifest.frozen), notes=[*plan.notes, *notes])
    options = Options(dtype=dtype, shard_size=shard_size, progress=progress, dry_run=dry_run)
    report = write_stream(stream, recipe, manifest, first, destination, options, tree, inputs)
    report.changed = [name for name in names if name in plan.tensors]
    report.summary += f" The step merges {counted(len(report.changed), 'tensor')} of {request.describe(found, on)}."
    return report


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
            return built
    if by_depth or not _is_by_name(targets):
        raise WorkbenchError(
            f"Names alone do not say {'how deep each layer lies' if by_depth else 'what each layer is'}. {problem} "
            "Pass the architecture as model=, on the meta device if you like, or pick the layers by name."
        )
    tensors = unwrapped(combined(weights_of(first), _folded(first)))
    return _from_names({rename_one(name, edit.rename or {}, set()): each for name, each in tensors.items()})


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


def _from_names(tensors: Mapping[str, StoredTensor]) -> nn.Module:
    root, by_view = Skeleton(), dict[object, torch.Tensor]()
    for name, stored in tensors.items():
        *path, key = name.split(".")
        module: nn.Module | None = root
        for part in path:
            assert module is not None
            module = module._modules.setdefault(part, Skeleton())
        assert module is not None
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
