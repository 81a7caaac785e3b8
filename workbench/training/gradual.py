"""Edits on a schedule: gradual unfreezing and gradual pruning. They go through the workbench like any other edit."""

import gc
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor

from workbench.base import arguments
from workbench.base.errors import WorkbenchError, quoted
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.state.constraints import stored_constraints
from workbench.model.state.masks import MASKS
from workbench.model.structure.constants import is_fixed_table
from workbench.model.structure.selection import Selection, Spec
from workbench.model.structure.targets import Target
from workbench.model.structure.tree import Layer
from workbench.surgery.edit import effects_of
from workbench.surgery.lineage import lineage_of
from workbench.surgery.rates.depths import find_depths
from workbench.surgery.rates.groups import all_groups
from workbench.surgery.report import Report
from workbench.tensors.chunks import element_count
from workbench.training.optimizers import live_optimizers, parameter_ids


class EditSchedule:
    """Counts calls of `step()`, which may be one an epoch or one a batch. `position` is the count so far."""

    def __init__(self, wb: Any) -> None:
        if not hasattr(wb, "_editor"):
            raise WorkbenchError(
                f"{type(self).__name__} needs a Workbench, but got a {type(wb).__name__}. Use Workbench(model)."
            )
        self._wb = wb
        self.position = 0

    @property
    def _context(self) -> ModelContext:
        context: ModelContext = self._wb._editor.context
        return context

    def step(self) -> Report | None:
        """Move on by one. Returns the report of the edit, if one was due."""
        report = self._edit_at(self.position + 1)
        self.position += 1
        return report

    def state_dict(self) -> dict[str, Any]:
        return {"version": 1, "schedule": type(self).__name__, "position": self.position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to the saved position, and bring the model in line with it."""
        position = self._saved_position(state)
        self._catch_up(position)
        self.position = position

    def _saved_position(self, state: Mapping[str, Any]) -> int:
        if not isinstance(state, Mapping) or (state.get("version"), state.get("schedule")) != (1, type(self).__name__):
            raise WorkbenchError(f"This is not the state of a {type(self).__name__} that this release can read.")
        return arguments.whole_number("position", state.get("position"))

    def _will_train(self) -> list[Tensor]:
        """The parameters that a later step unfreezes."""
        return []

    def preview(self) -> dict[str, dict[str, list[float]]]:
        raise NotImplementedError

    def _edit_at(self, position: int) -> Report | None:
        raise NotImplementedError

    def _catch_up(self, position: int) -> None:
        raise NotImplementedError


class GradualUnfreezing(EditSchedule):
    """Freezes the stages now, and unfreezes each when its step comes. An attached optimizer gets them.

    `stages` is a list of targets, of which one is unfrozen `every` so many steps, or a dict from step to target.
    By default they are the depths of layer-wise decay, from the head down; the head trains from the start.
    With `statistics=False`, running statistics follow the new data from the start, and do not jump at each stage.
    """

    def __init__(
        self,
        wb: Any,
        stages: Sequence[Target] | Mapping[int, Target] | None = None,
        *,
        every: int = 1,
        statistics: bool = True,
    ) -> None:
        super().__init__(wb)
        self._statistics = arguments.flag("statistics", statistics)
        every = arguments.whole_number("every", every, low=1)
        if stages is None:
            stages = _depths_from_the_top(self._context)
        elif not isinstance(stages, list | tuple | Mapping):
            raise WorkbenchError(f"stages must be a list of targets or a dict from step to target, not {stages!r}.")
        timed = stages if isinstance(stages, Mapping) else {every * n: each for n, each in enumerate(stages, 1)}
        if not timed:
            raise WorkbenchError("There is no stage to unfreeze. Name some, as in ['layer4', 'layer3'].")
        named = {arguments.whole_number("A step", step): wb.select(target)._spec for step, target in timed.items()}
        self.stages: dict[int, Spec] = dict(sorted(named.items()))
        self._catch_up(0)
        self._context.attachment(_Unfreezings).add(self)

    def _split(self, position: int) -> tuple[Selection, Selection]:
        """What is due by this position, and what is still to wait."""
        resolver = self._context.resolver()
        due = waiting = resolver.lenient([])
        for step, spec in self.stages.items():
            if step <= position:
                due |= resolver.select(spec)
            else:
                waiting |= resolver.select(spec)
        return due, waiting - due

    def _will_train(self) -> list[Tensor]:
        waiting = self._split(self.position)[1].parameters.values()
        return [each for each in waiting if each.is_floating_point() or each.is_complex()]

    def _catch_up(self, position: int) -> None:
        due, waiting = self._split(position)
        with self._wb.transaction():
            if any(parameter.requires_grad for parameter in waiting.parameters.values()):
                self._wb.freeze(waiting.roots, statistics=self._statistics)
            if not all(parameter.requires_grad for parameter in due.parameters.values()):
                self._wb.unfreeze(due.roots)

    def _edit_at(self, position: int) -> Report | None:
        if position not in self.stages:
            return None
        if not self._wb._editor.optimizers:
            self._reach_optimizers(self._context.select(self.stages[position]))
        report: Report = self._wb.unfreeze(self.stages[position])
        return report

    def _reach_optimizers(self, stage: Selection) -> None:
        """An optimizer that was built while the stage was frozen lacks it, and would never train it."""
        tree, needed = stage._tree, set(map(id, stage.parameters.values()))
        if all(needed <= parameter_ids([each]) for each in live_optimizers(tree)):
            return
        gc.collect()  # one that was dropped may not have been freed yet
        optimizers = live_optimizers(tree)
        held = parameter_ids(optimizers)
        are_disjoint = len(held) == sum(len(parameter_ids([each])) for each in optimizers)
        if not optimizers or (are_disjoint and needed <= held):
            return
        names = {group.name for group in all_groups(tree, self._context.rates)}
        if not are_disjoint or not all(any(g.get("name") in names for g in each.param_groups) for each in optimizers):
            raise WorkbenchError(
                f"An optimizer of this model lacks {quoted(stage.roots)}, which would then never train. Nothing was "
                "unfrozen. Call wb.attach(optimizer) first."
            )
        self._wb.attach(optimizers)

    def preview(self) -> dict[str, dict[str, list[float]]]:
        """The fraction of the parameters that train at each step. Nothing is changed."""
        parameters = self._context.tree().parameters.values()
        total, fractions = max(sum(map(element_count, parameters)), 1), [0.0]
        for position in range(max(self.stages) + 2):
            if position == 0 or position in self.stages:
                due, waiting = (set(map(id, each.parameters.values())) for each in self._split(position))
                training = (p for p in parameters if id(p) in due or (p.requires_grad and id(p) not in waiting))
                fractions.append(sum(map(element_count, training)) / total)
            else:
                fractions.append(fractions[-1])
        return {"trainable share": {"trainable": fractions[1:]}}


class _Unfreezings(weakref.WeakSet[GradualUnfreezing]):
    """The schedules that are in use on a model."""


def awaited(context: ModelContext) -> set[int]:
    """The ids of the parameters that a schedule has yet to unfreeze."""
    found: set[int] = set()
    for schedule in context.attachment(_Unfreezings):
        with suppress(WorkbenchError):  # its layers have gone
            found.update(map(id, schedule._will_train()))
    return found


def _depths_from_the_top(context: ModelContext) -> list[Target]:
    tree = context.tree()
    below_top = {name: each.top - each.depth for name, each in find_depths(tree, context.rates.matcher).items()}
    below_top |= dict.fromkeys(_fixed(context), 0)  # like the head, they are in no stage
    stages: dict[int, list[str]] = {}

    def place(layer: Layer) -> None:
        """Name whole layers where possible, so that their running statistics are frozen with them."""
        levels = {below_top[tree.first_name(slot.tensor)] for slot in layer.parameters()}
        if len(levels) == 1:
            stages.setdefault(levels.pop(), []).append(layer.path)
            return
        for slot in layer.tensors:
            if slot.is_parameter:
                stages.setdefault(below_top[tree.first_name(slot.tensor)], []).append(slot.name)
        for child in layer.children:
            place(child)

    place(tree.root)
    return [stages[level] for level in sorted(stages)[1:]]


def _fixed(context: ModelContext) -> list[str]:
    """The weights that the model itself froze, and that were written down and not learned."""
    tree = context.tree()
    steps = lineage_of(context.model).steps
    ours, weights = {name for step in steps for name in effects_of(step).froze}, context.weights(tree)
    frozen = {name: each for name, each in tree.parameters.items() if not each.requires_grad and name not in ours}
    return [name for name, each in frozen.items() if weights[name].role == "constant" or is_fixed_table(each)]


class GradualPruning(EditSchedule):
    """Prunes `every` so many steps, from sparsity `initial` at step `start` to `amount` at step `end`.

    Sparsity follows Zhu and Gupta's cubic curve: fast at first, and slowly at the end. `options` go to `wb.prune`.
    """

    def __init__(
        self,
        wb: Any,
        target: Target | None = None,
        *,
        amount: float,
        end: int,
        start: int = 0,
        every: int = 1,
        initial: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(wb)
        self.amount, self.initial = arguments.share("amount", amount), arguments.share("initial", initial)
        self.start = arguments.whole_number("start", start)
        self.end = arguments.whole_number("end", end, low=self.start + 1)
        self.every = arguments.whole_number("every", every, low=1)
        if self.initial > self.amount:
            raise WorkbenchError(f"initial is {initial}, above amount, {amount}. Pruned weights do not grow back.")
        if "dry_run" in options:
            raise WorkbenchError("A schedule takes no dry_run. To see it beforehand, use wb.plot_schedule(schedule).")
        self._target, self._options = self._context.spec(target), options
        try:  # so that a wrong option fails now, and not an hour into training
            wb.prune(self._target, amount=self.amount, dry_run=True, **options)
        except TypeError as error:
            raise WorkbenchError(f"An option is not one of prune's: {error}.") from error
        first = self.initial or self.amount_at(self.start + self.every)
        if ":" in str(options.get("pattern")) and first < self.amount:
            raise WorkbenchError(
                f"The pattern {options['pattern']!r} fixes the fraction of zeros, so it cannot be reached gradually. "
                "Prune gradually with no pattern, or call wb.prune with it once."
            )
        self._catch_up(0)

    def amount_at(self, step: int) -> float:
        """The target sparsity at a step."""
        if step < self.start:
            return 0.0
        latest = self.end if step >= self.end else step - (step - self.start) % self.every
        return self.amount + (self.initial - self.amount) * (1 - (latest - self.start) / (self.end - self.start)) ** 3

    def state_dict(self) -> dict[str, Any]:
        """With the masks, which a model's state dict lacks."""
        return super().state_dict() | stored_constraints(self._context.tree(), [MASKS.name])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to the saved position, with the saved masks. The model's weights may be loaded before or after."""
        position = self._saved_position(state)
        if MASKS.name not in state:  # the first release saved none
            return super().load_state_dict(state)
        journal = Journal(self._context.model)
        with journal.atomic():
            if misfits := journal.restore_constraints({MASKS.name: state[MASKS.name]}):
                raise WorkbenchError(f"The schedule's masks for {quoted(misfits)} do not fit this model.")
            tree = self._context.tree()
            masks = MASKS.by_name(tree)
            journal.zero([tree.parameters[name] for name in masks], list(masks.values()))
        self.position = position

    def _edit_at(self, position: int) -> Report | None:
        return self._prune(position) if self.amount_at(position) > self.amount_at(position - 1) else None

    def _catch_up(self, position: int) -> None:
        if self.amount_at(position):  # weights that were loaded without their masks get them back
            self._prune(position)

    def _prune(self, position: int) -> Report:
        report: Report = self._wb.prune(self._target, amount=self.amount_at(position), **self._options)
        return report

    def preview(self) -> dict[str, dict[str, list[float]]]:
        """The target sparsity at each step. Nothing is changed."""
        return {"pruned share": {"pruned": [self.amount_at(step) for step in range(self.end + self.every + 1)]}}
