"""What could make a tensor count as loaded though the model would not hold its values: ties, masks, companions."""

from collections.abc import Collection, Iterable, Mapping

from workbench.base.errors import WorkbenchError, quoted
from workbench.checkpoints.companions.reparametrized import MaskedTensor
from workbench.checkpoints.delta import measure_delta
from workbench.checkpoints.rules import rename_one
from workbench.checkpoints.stored import StoredTensor
from workbench.model.journal import Journal
from workbench.model.structure.tree import Tree
from workbench.surgery.loading.places import Place, ties_of
from workbench.surgery.loading.plan import FILLED, LoadPlan, Transfer


def check_ties(plan: LoadPlan, places: Mapping[str, Place], dropped: Mapping[str, StoredTensor], origin: str) -> None:
    """The names of a tied tensor must all be given the same values, and none of them may have been dropped."""
    meant_for = {rename_one(source, plan.rules, set()): source for source in dropped}
    for names in ties_of(places).values():
        steps = [plan.steps[name] for name in names if name in plan.steps]
        filled = [(step, step.stored) for step in steps if step.status in FILLED and step.stored is not None]
        if len(names) == 1 or not filled:
            continue
        (first, values), *others = filled
        for step, stored in others:
            if stored.view != values.view and (stored.shape != values.shape or measure_delta(values, stored).differing):
                raise WorkbenchError(
                    f"{step.name!r} is tied to {first.name!r} in the model, but '{origin}' has other values for each, "
                    f"so nothing was loaded. {_how_to_untie(step.name)}"
                )
        for name in (step.name for step in steps if not step.sources):
            if name in meant_for and dropped[meant_for[name]].shape == places[name].shape:
                raise WorkbenchError(
                    f"drop= leaves out {meant_for[name]!r}, but {name!r} is tied to {first.name!r} and would be "
                    f"overwritten with it. Drop {quoted(first.sources)} too, or neither. {_how_to_untie(name)}"
                )


def _how_to_untie(name: str) -> str:
    layer, _, key = name.rpartition(".")
    return (
        f"To untie them, set `layer = model.get_submodule({layer!r})` and `layer.{key} = copy.deepcopy(layer.{key})`, "
        "or build a transformers model with tie_word_embeddings=False."
    )


def count_masked_out(plan: LoadPlan, places: Mapping[str, Place], tree: Tree, journal: Journal) -> None:
    """The model keeps its masks and grids, so a tensor holds the saved values only if those allow them."""
    for names in ties_of(places).values():
        steps = [plan.steps[name] for name in names if name in plan.steps and plan.steps[name].status in FILLED]
        step = next((step for step in steps if step.stored is not None), None)
        if step is None or step.stored is None or isinstance(step.stored, MaskedTensor):
            continue
        tensor = tree.tensors[step.name].tensor
        mask, grid = journal.mask(tensor), None if tensor.is_meta else journal.grid(tensor)
        if mask is None and grid is None:
            continue
        values = step.convert(step.stored.values().cpu(), tensor) if step.convert else step.stored.values()
        lost, reason = 0, ""
        if mask is not None and (lost := int(((values != 0) & mask.dense(values.device)).sum())):
            reason = "the model's masks still hold, so saved values under them are zeroed"
        if grid is not None and not grid.holds(cast := values.to(tensor.dtype).reshape(tensor.shape)):
            lost = max(lost, int((grid.refitted(cast).rounded(cast) != cast).sum()))
            reason = "the model is quantized, so it was rounded. See release_grids()"
        for each in steps if lost else ():
            plan.steps[each.name] = each._replace(status="adapted", reason=reason)
            plan.masked_out[each.name] = lost


def keep_together(plan: LoadPlan, companions: Iterable[list[str]], taken: Collection[str] = ()) -> None:
    """Codes and their scales, say, are loaded all or none. A layer's own code has already `taken` some."""
    steps = {source: step for step in plan.steps.values() for source in step.sources if step.status in FILLED}
    for names in companions:
        if absent := [name for name in names if name not in steps and name not in taken]:
            if lone := [name for name in names if name in taken]:
                raise WorkbenchError(
                    f"{quoted(lone)} cannot be loaded without {quoted(absent)}, which does not fit the model, so "
                    "nothing was loaded. Leave that layer out with drop=."
                )
            for step in (steps[name] for name in names if name in steps):
                reason = f"it means nothing without {quoted(absent)}"
                plan.steps[step.name] = Transfer(step.name, "skipped", step.sources, reason)
