"""Bringing a saved model back on its original architecture: its structure here, and then its values."""

import itertools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar, cast

from torch import nn

from workbench.base.errors import WorkbenchError
from workbench.base.files import PathLike, as_path, finish_commit
from workbench.checkpoints.datafile import reading
from workbench.checkpoints.formats.shards import read_settings
from workbench.editing.recipe import Recipe, Step, as_recipe, naming_step
from workbench.integrations import configs
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.structure.tree import Tree
from workbench.saving import filling, layers, version_1
from workbench.saving.manifest import EXTRAS, MANIFEST, Manifest, SavedModel, read_checked
from workbench.surgery.baseline import architecture_of
from workbench.surgery.edit import EDITS, Callables, perform
from workbench.surgery.library_saving import follow_int8_inputs, follow_verdicts
from workbench.surgery.lineage import Lineage, PastStep, lineage_of, set_lineage
from workbench.surgery.rates.stored import rates_from_data

Model = TypeVar("Model", bound=nn.Module)


def restore(folder: PathLike, model: Model, *, callables: Callables | None = None) -> Model:
    """Turn the original architecture into the model that `Workbench.save` wrote, in place, and return it.

    It checks the files against their stamp, and repeats the changes of structure, with no example inputs. Values,
    masks, frozen flags and modes come back, and a `Workbench` of the result has the saved rates and groups.
    `callables` gives the custom classes and factories that the recipe names. If only the changes were saved, `model`
    needs the weights that it had before them. If the saved model was assembled from it, the assembled one is returned.
    """
    architecture = architecture_of(ModelContext(model).tree())
    saved, before = read_saved_model(as_path(folder)), lineage_of(model)
    with reading(saved.folder / MANIFEST):
        entries = saved.manifest.steps
        others = iter(Recipe.from_dict({"version": 1, "steps": [each for each in entries if isinstance(each, dict)]}))
        steps = [saved.recipe.steps[each] if isinstance(each, int) else next(others) for each in entries]
        edits = _edits(saved)
    as_recipe(Recipe(steps))  # only these need their classes
    errors = []
    for left in _ways(steps, saved, before):
        is_original = len(left) == len(steps) and architecture == saved.manifest.architecture
        try:
            context = _rebuild(model, saved, Recipe(left, saved.recipe.model), callables or {}, is_original)
        except WorkbenchError as error:
            errors.append(error)
        else:
            past = [PastStep(step.edit, step.request, step.result) for step in steps]
            set_lineage(context.model, Lineage(before.baseline, past, context.rates, edits))
            return cast(Model, context.model)
    raise errors[0]


def read_saved_model(folder: Path) -> SavedModel:
    finish_commit(folder)
    if not folder.is_dir():
        raise WorkbenchError(f"'{folder}' is not a folder. Name one that wb.save() wrote.")
    if not (folder / MANIFEST).is_file():
        return version_1.read_saved(folder)
    if (fields := read_settings(folder / MANIFEST)).get("version") == 1 and "stamp" not in fields:
        return version_1.read_saved(folder) if (folder / EXTRAS).exists() else version_1.read_streamed(folder, fields)
    with reading(folder / MANIFEST):
        return read_checked(folder, Manifest.from_fields(fields, folder / MANIFEST))


def _edits(saved: SavedModel) -> list[PastStep]:
    """All that the model had been through, also what changed only its values."""
    own, manifest = [PastStep(step.edit, step.request, step.result) for step in saved.recipe], saved.manifest
    entries = manifest.edits or [*(each for each in manifest.steps if isinstance(each, dict)), *range(len(own))]
    return [own[each] if isinstance(each, int) else PastStep(each["edit"], each["request"], {}) for each in entries]


def _ways(steps: Sequence[Step], saved: SavedModel, lineage: Lineage) -> list[tuple[Step, ...]]:
    """The steps that the model may still need, the likeliest first.

    It may have been through the first of them, or be a copy of the model as the saving workbench was given it.
    """
    done = [step.edit for step in lineage.steps if EDITS[step.edit].is_replayed()]
    replayed = [number for number, step in enumerate(steps) if EDITS[step.edit].is_replayed()]
    own = [number for number, entry in enumerate(saved.manifest.steps) if isinstance(entry, int)]
    skipped = replayed[: len(done)] if [steps[number].edit for number in replayed[: len(done)]] == done else []
    everything = range(len(steps))
    ways = [sorted(set(everything) - set(skipped)), everything, everything[own[0] :] if own else (), own]
    return [tuple(steps[number] for number in way) for way in dict.fromkeys(map(tuple, ways))]


def _rebuild(
    model: nn.Module, saved: SavedModel, steps: Recipe, callables: Callables, is_original: bool
) -> ModelContext:
    """If the model `is_original`, any tensor that differs after the steps was changed by hand, and is mended."""
    context, journal, manifest = ModelContext(model), Journal(model), saved.manifest
    with journal.atomic():
        try:
            _replay(steps, context, journal, callables, with_rates=not manifest.rates)
        except WorkbenchError as error:
            advice = " If that step came after a change by hand, make the same change first." if is_original else ""
            raise WorkbenchError(f"{error}{advice}") from error.__cause__
        with filling.blaming(saved):
            described = layers.by_path(manifest.layers)
            if not manifest.job and not is_original:
                filling.check_fit(context.tree(), saved, final=False)
            if described:
                layers.Mender(described, journal).mend(context.model, "")
            if found := list(itertools.islice(layers.differences(described, context.tree()), 3)):
                raise filling.misfit(saved, found)
            if manifest.job:
                filling.fill_from_stream(context, saved, journal)
            else:
                filling.fill(context, saved, journal, reshape=is_original)
            filling.set_training_state(context.tree(), saved, journal)
            context.rates = rates_from_data(manifest.rates) if manifest.rates else context.rates
            _check_stateless(context.tree(), saved)
        if edits := dict.fromkeys(step.edit for step in steps if EDITS[step.edit].changes_structure):
            follow_verdicts(configs.verdicts(context), ", ".join(edits), context.tree(), journal)
        follow_int8_inputs(context.tree(), journal)
    return context


def _replay(steps: Recipe, context: ModelContext, journal: Journal, callables: Callables, with_rates: bool) -> None:
    """`with_rates` is for a save that has its rates only as steps."""
    for number, step in enumerate(steps, 1):
        edit = EDITS[step.edit]
        with naming_step(number, step, steps, type(context.tree().root.module).__name__):
            edit.replay(step.request, step.result, context, journal, callables)
            if with_rates and edit.changes_rates:
                try:
                    perform(edit.from_step(step.request, step.result, callables), context, journal)
                except WorkbenchError as error:  # the model itself is whole without them
                    warnings.warn(f"The rates of step {number} ({step.edit}) did not come back. {error}", stacklevel=4)


def _check_stateless(tree: Tree, saved: SavedModel) -> None:
    """Format version 1 has only the classes of layers without tensors, which is too little to repeat or to refuse."""
    for path, name in saved.manifest.layers.get("stateless", {}).items():
        if path in tree.layers and (found := type(tree.layers[path].module).__name__) != name:
            warnings.warn(
                f"The saved model had other layers, such as a {name} at {path!r}, where this one has a {found}. "
                "If they were replaced outside a workbench, replace them here too.",
                stacklevel=4,
            )
            return
