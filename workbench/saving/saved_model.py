"""Saving a model that is in memory."""

from torch import Tensor

from workbench.base.errors import WorkbenchError, quoted
from workbench.base.files import PathLike
from workbench.checkpoints.sharded.writer import KIND, write_safetensors
from workbench.checkpoints.stored import in_memory
from workbench.editing.provenance import source_files
from workbench.editing.recipe import Recipe
from workbench.integrations.origins import pretrained_files
from workbench.model.running.context import ModelContext
from workbench.model.state.casts import half_dtype
from workbench.model.state.constraints import stored_constraints
from workbench.model.state.held_norms import asked_mode
from workbench.model.structure.tree import Tree, is_saved
from workbench.saving import objects
from workbench.saving.changed_only import files_holding, leave_out, unchanged_rows
from workbench.saving.destination import CHANGES, WHOLE, Destination, write_rest
from workbench.saving.layers import describe_layers
from workbench.saving.manifest import BUFFERS, EXTRAS, OBJECTS, WEIGHTS, Manifest
from workbench.surgery.baseline import in_rows
from workbench.surgery.edit import EDITS
from workbench.surgery.lineage import PastStep, lineage_of
from workbench.surgery.loading.own_loaders import computed_state
from workbench.surgery.original_files import not_pretrained
from workbench.surgery.rates.stored import rates_as_data
from workbench.tensors.chunks import require_values


def save_model(context: ModelContext, recipe: Recipe, folder: PathLike, *, changed_only: bool, overwrite: bool) -> None:
    tree, destination = context.tree(), Destination(folder, overwrite)
    manifest = describe_model(context, recipe)
    weights, extras = _tensors(tree, manifest)
    # A whole save may replace the earlier one that the model was loaded from, since it needs nothing of that.
    loaded = [file for step in recipe for file in source_files(step.weights)]
    destination.sources += [*pretrained_files(tree), *(f for f in loaded if not destination.is_ours(f))]
    destination.recipe = recipe
    if changed_only:
        unchanged = unchanged_rows(lineage_of(tree.model).baseline, tree, may_move=bool(manifest.steps))
        left_out = {name: in_rows(weights[name].detach())[:rows] for name, rows in unchanged.items() if name in weights}
        destination.sources += files_holding(left_out, destination.path)
        for name in not_pretrained(left_out, tree):
            del unchanged[name]
        manifest.base = leave_out(weights, unchanged)
    with destination.staging() as staging:
        destination.check([EXTRAS])
        stored, kind = {name: in_memory(each) for name, each in weights.items()}, CHANGES if changed_only else WHOLE
        manifest.checksums[WEIGHTS] = write_safetensors(staging / WEIGHTS, stored, {KIND: kind})
        write_rest(staging, manifest, recipe, extras, {})


def describe_model(context: ModelContext, recipe: Recipe) -> Manifest:
    """All that needs no values. A step is given by its place in the recipe, or whole if another editor made it."""
    tree, lineage = context.tree(), lineage_of(context.model)
    own = {id(step.request): number for number, step in enumerate(recipe)}
    known = {id(step.request) for step in lineage.steps}
    in_transaction = [PastStep(s.edit, s.request, s.result) for s in recipe if id(s.request) not in known]
    steps = [step for step in (*lineage.steps, *in_transaction) if EDITS[step.edit].is_replayed()]
    edits = [own.get(id(s.request), {"edit": s.edit, "request": s.request}) for s in (*lineage.edits, *in_transaction)]
    return Manifest(
        frozen=[name for name, parameter in tree.parameters.items() if not parameter.requires_grad],
        architecture=lineage.baseline.architecture,
        steps=[own.get(id(step.request), step._asdict()) for step in steps],
        edits=[] if edits == list(range(len(recipe))) else edits,
        layers=describe_layers(tree),
        eval=[path for path, layer in tree.layers.items() if not asked_mode(layer.module)],
        rates=rates_as_data(context.rates, tree),
    )


def _tensors(tree: Tree, manifest: Manifest) -> tuple[dict[str, Tensor], dict[str, dict[str, Tensor]]]:
    """The contents of the two tensor files. Ties, and what is no dense tensor, are noted in the manifest."""
    weights, buffers, others, parts = dict[str, Tensor](), dict[str, Tensor](), {}, list[Tensor]()
    half = half_dtype(tree)  # a restored model has no casts between half-precision layers and float32 norms
    for name, slot in tree.tensors.items():
        if tree.first_name(slot.tensor) != name:
            manifest.ties[name] = tree.first_name(slot.tensor)
        elif objects.is_sparse_or_quantized(slot.tensor):
            others[name] = objects.encode(slot.tensor, parts)
        else:
            require_values(name, slot.tensor)
            values = slot.tensor.detach().cpu().float() if slot.tensor.dtype == half else slot.tensor
            (weights if any(map(is_saved, tree.aliases[id(slot.tensor)])) else buffers)[name] = values
    computed, states = computed_state(tree), {}
    for path, state in computed.items():
        try:
            states[path] = objects.encode(state, parts)
        except WorkbenchError as error:
            raise WorkbenchError(
                f"The state of {quoted([path])} cannot be saved without a pickle: {error}. Keep to tensors, numbers, "
                "text, lists and dicts, or use torch.save."
            ) from error
    keys = {key for state in computed.values() for key in state}
    entries = tree.model.state_dict().items()
    if added := [k for k, value in entries if not isinstance(value, Tensor) and k.rpartition(".")[2] not in keys]:
        raise WorkbenchError(f"The model has state that safetensors cannot hold: {quoted(added)}. Use torch.save.")
    manifest.objects = {key: part for key, part in (("tensors", others), ("layers", states)) if part}
    numbered = {str(number): part for number, part in enumerate(parts)}
    return weights, {BUFFERS: buffers, OBJECTS: numbered, **stored_constraints(tree)}
