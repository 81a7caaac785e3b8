"""A merge's sources under a model's names, paired as a load pairs them. No values are read."""

import dataclasses
from collections.abc import Collection, Sequence

import torch

from workbench.base.errors import WorkbenchError, quoted
from workbench.checkpoints.companions.reparametrized import MaskedTensor
from workbench.checkpoints.delta import measure_delta
from workbench.checkpoints.layer_matching import template
from workbench.checkpoints.peft.reading import is_adapter, read_adapter, with_adapter
from workbench.checkpoints.reader import CheckpointReader, weights_for
from workbench.checkpoints.rules import Rules, apply_rules, covering, rename_one
from workbench.checkpoints.stored import StoredTensor
from workbench.model.structure.tree import Tree
from workbench.surgery.loading.adaptations import Adaptations
from workbench.surgery.loading.checks import keep_together
from workbench.surgery.loading.fusing import groups_in_checkpoint
from workbench.surgery.loading.places import Place, places_of, ties_of
from workbench.surgery.loading.plan import FILLED, LoadPlan, Transfer, make_plan
from workbench.surgery.loading.report import describe, proposal_text, rules_text

_MOST_PATHS = 8


@dataclasses.dataclass(eq=False)
class Paired:
    """`tensors` has every name of a tied tensor. `indivisible` are codes, scales and masks, which have no mean."""

    origin: str
    tensors: dict[str, StoredTensor]
    plan: LoadPlan
    indivisible: set[str]
    notes: list[str]

    def require(self, names: Collection[str], *, whole_model: bool) -> None:
        steps = [self.plan.steps[name] for name in names if name in self.plan.steps]
        problems = describe(steps, ("skipped", "missing"))
        if problems:
            problems += describe(self.plan.leftovers, ["unreadable"])
        blocks = {template(source) for step in self.plan.steps.values() for source in step.sources}
        unused = (step.name for step in self.plan.leftovers if step.status == "unused" and not step.reason)
        if whole_model and (further := [name for name in unused if template(name) in blocks]):
            problems.append(f"It has more blocks than the others: {quoted(further)}.")
        if problems:
            raise WorkbenchError(
                f"'{self.origin}' does not fit, so nothing was merged. {' '.join(problems)} {self._advice(names)}"
            )

    def _advice(self, names: Collection[str]) -> str:
        unfit = {step.name for step in self.plan.steps.values() if step.status not in FILLED}
        others = unfit | (self.plan.steps.keys() - set(names))
        paths = covering((name for name in names if name in self.plan.steps and name not in unfit), others)
        target = repr(paths) if not unfit.isdisjoint(names) and 0 < len(paths) <= _MOST_PATHS else ""
        advice = f"To merge only the layers that all sources share, use target={target}."
        if self.plan.proposals:
            advice += f" If they are the same layers under other names, pass {proposal_text(self.plan.proposals)}."
        return advice


def paired(
    sources: Sequence[CheckpointReader], base: CheckpointReader | None, tree: Tree, rename: Rules | None = None
) -> tuple[list[Paired], Paired | None]:
    """An adapter becomes the base with its update. Each rule of `rename` must apply to some checkpoint."""
    places, rules = places_of(tree, None), rename or {}
    if base is not None and is_adapter(base):
        raise WorkbenchError(f"The base, '{base.name}', is only an adapter. Give the weights that it was trained on.")
    used: set[str] = set()
    on = None if base is None else _pair(base, tree, places, rules, used)
    found = [
        _adapted(each, on, tree, places) if is_adapter(each) else _pair(each, tree, places, rules, used)
        for each in sources
    ]
    apply_rules({old: new for old, new in rules.items() if old not in used}, sources[0], sources[0].name)
    return found, on


def _pair(checkpoint: CheckpointReader, tree: Tree, places: dict[str, Place], rules: Rules, used: set[str]) -> Paired:
    saved, companions = weights_for(checkpoint, places)
    own: set[str] = set()
    for name in saved if rules else ():
        rename_one(name, rules, own)
    used |= own
    plan = make_plan(
        saved,
        places,
        tree,
        checkpoint.name,
        rename={old: new for old, new in rules.items() if old in own},
        adaptations=Adaptations(enabled=False),
        saved_groups=groups_in_checkpoint(checkpoint),
    )
    keep_together(plan, companions)
    tensors = {name: step.stored for name, step in plan.steps.items() if step.status in FILLED and step.stored}
    for names in ties_of(places).values():
        if filled := [tensors[name] for name in names if name in tensors]:
            tensors |= {name: filled[0] for name in names if name not in tensors}
    parts = {part for group in checkpoint._groups if group.is_quantized for part in group.parts.values()}
    parts |= {group.mask for group in checkpoint._groups if isinstance(group, MaskedTensor)}
    notes = [f"Renamed {rules_text(plan.rules)}."] if plan.rules else []
    notes += filter(None, [*plan.notes, checkpoint.ema_note, *describe(plan.leftovers, ["unused"])])
    indivisible = {name for name, tensor in tensors.items() if tensor in parts}
    return Paired(checkpoint.name, tensors, plan, indivisible, [f"{checkpoint.name}: {note}" for note in notes])


def _adapted(checkpoint: CheckpointReader, base: Paired | None, tree: Tree, places: dict[str, Place]) -> Paired:
    if base is None:
        raise WorkbenchError(
            f"'{checkpoint.name}' is an adapter, which holds only an update of {next(iter(checkpoint), '')!r} and "
            "others. Give the weights that it was trained on as base=, such as base=wb.model."
        )
    # In half precision, much of a small update would be rounded away before it is merged.
    wide = {name: _Widened(each) if each.dtype in _HALVES else each for name, each in base.tensors.items()}
    adapter = read_adapter(checkpoint, tree).placed({name: place.shape for name, place in places.items()}, tree)
    new = {name: each for name, each in adapter.whole.items() if name not in wide}  # such as a task's head
    base.require([name for name in adapter.updates if name not in new], whole_model=False)
    updated = with_adapter(wide | new, adapter, tree)
    tensors = {name: base.tensors[name] if each is wide.get(name) else each for name, each in updated.items()}
    steps = base.plan.steps | {name: Transfer(name, "loaded", stored=each) for name, each in new.items()}
    return Paired(checkpoint.name, tensors, dataclasses.replace(base.plan, steps=steps), base.indivisible, [])


_HALVES = (torch.float16, torch.bfloat16)


class _Widened(StoredTensor):
    def __init__(self, tensor: StoredTensor) -> None:
        super().__init__(tensor.shape, torch.float32, lambda: tensor.values().float())


def are_equal(a: StoredTensor, b: StoredTensor) -> bool:
    return a.view == b.view or (a.shape == b.shape and not measure_delta(a, b).differing)
