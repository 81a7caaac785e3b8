"""Looking for the faults that would otherwise pass in silence."""

import html
import math
from collections.abc import Iterator
from dataclasses import dataclass

from workbench.analysis.measure.calibration_data import Calibration, calibration_of
from workbench.analysis.measure.gradients import unreached_parameters
from workbench.base.errors import describe_error, quoted
from workbench.editing.editor import Editor
from workbench.integrations import configs
from workbench.model.running.example import Example
from workbench.model.state import held_norms
from workbench.model.state.grids import GRIDS
from workbench.model.state.masks import MASKS
from workbench.model.structure import kinds
from workbench.model.structure.tree import Tree
from workbench.surgery.edit import EDITS, effects_of
from workbench.surgery.lineage import lineage_of
from workbench.surgery.rates.groups import build_groups
from workbench.tensors.bitmask import marked_values
from workbench.tensors.chunks import has_values, shape_of
from workbench.tensors.statistics import shared_cache
from workbench.training.optimizer_follower import OptimizerFollower
from workbench.training.schedulers import min_rate, schedulers_of


@dataclass(frozen=True)
class Finding:
    """`kind` is a stable word to filter by. `names` are all the layers, tensors or groups concerned."""

    kind: str
    names: tuple[str, ...]
    message: str

    def __str__(self) -> str:
        return self.message


class Findings(list[Finding]):
    """A list that is empty when all is well. `skipped` says which checks could not be made."""

    skipped: tuple[str, ...] = ()

    def __repr__(self) -> str:
        lines = [f"- {finding}" for finding in self] or ["No problems found."]
        return "\n".join([*lines, *self.skipped])

    def _repr_pretty_(self, printer: object, cycle: bool) -> None:
        printer.text(repr(self))  # type: ignore[attr-defined]

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{html.escape(repr(self))}</pre>'


def check(editor: Editor) -> Findings:
    tree = editor.context.tree()
    findings = Findings(
        [*_values(tree), *_masks(tree), *_grids(tree), *_drifting_norms(tree, editor), *_optimizer(tree, editor)]
    )
    _check_configs(editor, findings)
    example = editor.context.example
    if tree.parameters and not any(parameter.requires_grad for parameter in tree.parameters.values()):
        findings.append(Finding("nothing_trainable", (), "Every parameter is frozen, so training would do nothing."))
    elif example is None:
        findings.skipped += ("Gradients were not checked: that needs example inputs.",)
    else:
        try:
            for reason, names in _unreached(tree, example, calibration_of(editor.context)).items():
                message = f"Trainable, but with no gradient: {quoted(names, 6)}, because {reason}."
                findings.append(Finding("no_gradient", tuple(names), message))
        except Exception as error:
            message = f"A training step on the example inputs fails ({describe_error(error)})."
            message += " If it needs labels, put them in the inputs, or call wb.calibrate(batches, loss=fn)."
            findings.append(Finding("does_not_run", (), message))
    if not editor.optimizers:
        findings.skipped += ("No optimizer was checked: attach one with wb.attach(optimizer).",)
    return findings


def _unreached(tree: Tree, example: Example, data: Calibration | None) -> dict[str, list[str]]:
    """A detector trains only with targets, which the example inputs often lack and the calibration's loss has."""
    try:
        return unreached_parameters(tree, example)
    except Exception:
        if data is None or data.loss is None:
            raise
    return unreached_parameters(tree, Example(data.batches[0].whole, data.loss))


def _check_configs(editor: Editor, findings: Findings) -> None:
    if not any(EDITS[step.edit].changes_structure for step in lineage_of(editor.context.model).steps):
        return
    for verdict in configs.verdicts(editor.context):
        if verdict.obstacle:
            findings.append(Finding("stale_config", verdict.names, verdict.note()))
        elif not verdict.compared_outputs:
            findings.skipped += (verdict.note(),)


def _values(tree: Tree) -> Iterator[Finding]:
    # Buffers may hold infinities on purpose, as attention masks do, so only NaN counts there.
    slots = list(tree.tensors.values())
    counts = shared_cache()([slot.tensor for slot in slots])
    if bad := [s.name for s, c in zip(slots, counts, strict=True) if c.nans or (c.infinities and s.is_parameter)]:
        yield Finding("not_finite", tuple(bad), f"There is NaN or infinity in {quoted(bad)}.")


def _masks(tree: Tree) -> Iterator[Finding]:
    held = {name: mask for name, mask in MASKS.by_name(tree).items() if has_values(tree.parameters[name])}
    if broken := [n for n, mask in held.items() if marked_values([tree.parameters[n]], [mask])[0][1].any()]:
        message = (
            f"Masked weights of {quoted(broken)} are not zero: something other than an optimizer wrote them. "
            "The next step will zero them. Use release_masks() to keep them."
        )
        yield Finding("mask_broken", tuple(broken), message)
    stale = [
        slot.name
        for slot in tree.tensors.values()
        if (mask := MASKS.on(slot.module).get(slot.key)) and mask.shape != shape_of(slot.tensor)
    ]
    if stale:
        yield Finding("mask_broken", tuple(stale), f"The masks of {quoted(stale)} do not hold: the shape has changed.")


def _grids(tree: Tree) -> Iterator[Finding]:
    weights = ((name, grid, tree.parameters[name]) for name, grid in GRIDS.by_name(tree).items())
    if off := [name for name, grid, weight in weights if has_values(weight) and not grid.holds(weight)]:
        message = (
            f"The weights of {quoted(off)} are off their grid: something other than an optimizer wrote or cast them. "
            "The next step will round them, as will quantize(). Use release_grids() to keep them."
        )
        yield Finding("off_grid", tuple(off), message)


def _drifting_norms(tree: Tree, editor: Editor) -> Iterator[Finding]:
    meant_to_move: dict[str, bool] = {}
    for step in editor.recipe():
        meant_to_move |= effects_of(step).statistics_move
    drifting = []
    for path, layer in tree.layers.items():
        flags = [slot.tensor.requires_grad for slot in layer.tensors if slot.is_parameter]
        frozen = not any(flags) if flags else meant_to_move.get(path) is False
        if kinds.has_running_statistics(layer.module) and frozen and not meant_to_move.get(path):
            held = held_norms.is_held(layer.module) or not getattr(layer.module, "track_running_stats", False)
            drifting += [] if held else [path]
    if drifting:
        message = (
            f"The running statistics of {quoted(drifting)} move in training, though these layers are frozen. "
            "Setting requires_grad by hand does that, and so does convert_sync_batchnorm. Freeze them again."
        )
        yield Finding("norm_drifts", tuple(drifting), message)


def _optimizer(tree: Tree, editor: Editor) -> Iterator[Finding]:
    if not editor.optimizers:
        return
    stepped = editor.optimizers.holders()
    if missing := [name for name, p in tree.parameters.items() if p.requires_grad and id(p) not in stepped]:
        where = "not in the optimizer" if len(editor.optimizers) == 1 else "in none of the optimizers"
        message = f"Trainable, but {where}: {quoted(missing)}. Build it from wb.param_groups()."
        yield Finding("not_in_optimizer", tuple(missing), message)
    planned = {group.name: group.lr for group in build_groups(tree, editor.context.rates) if group.lr}
    for follower in editor.optimizers:
        yield from _flattened_rates(follower, planned)


def _flattened_rates(follower: OptimizerFollower, planned: dict[str, float]) -> Iterator[Finding]:
    optimizer = follower.optimizer
    actual = {g["name"]: float(g["lr"]) for g in optimizer.param_groups if g.get("name") in planned and g["params"]}
    if len({planned[name] for name in actual}) < 2:
        return
    low, high = min(actual, key=planned.__getitem__), max(actual, key=planned.__getitem__)
    factors = [actual[name] / planned[name] for name in actual]
    running = schedulers_of(optimizer, follower.scheduler)
    floor = max(map(min_rate, running), default=0)
    if not math.isclose(min(factors), max(factors), rel_tol=0.05):
        message = (
            f"The groups' rates have been flattened: {low!r} should run at {planned[low] / planned[high]:.3g} of "
            f"{high!r}, but they are at {actual[low]:.3g} and {actual[high]:.3g}. A scheduler with one max_lr, floor "
            "or warm-up rate for all groups does that. Give it one value for each group, or a floor of zero."
        )
        yield Finding("rates_flattened", tuple(actual), message)
    elif floor > planned[low]:
        message = f"The scheduler's floor, {floor:.3g}, is above the rate of {low!r}, so the rates will be flattened."
        yield Finding("rates_flattened", tuple(actual), message)
