"""The edit that distills a teacher into the model."""

import copy
import dataclasses
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from workbench.analysis.measure.calibration_data import calibration_of, refuse_shards
from workbench.analysis.measure.held_out import note_fitted
from workbench.base import arguments
from workbench.base.errors import WorkbenchError
from workbench.base.formatting import counted
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.running.example import output_tensors
from workbench.model.structure.tree import unwrap
from workbench.surgery.distilling.batches import TrainingBatches, read
from workbench.surgery.distilling.loop import Budget, DistillationLoop
from workbench.surgery.distilling.report import DistillReport, LatestRun
from workbench.surgery.distilling.running import LossOptions, ModelPair, is_autocast_faster, with_default_hidden
from workbench.surgery.distilling.student import Student, base_rate
from workbench.surgery.distilling.teacher import DistillationTeacher, given_teacher, unedited_teacher
from workbench.surgery.edit import Callables, Data, Edit, perform_once
from workbench.surgery.plain_data import from_data
from workbench.tensors.checksum import checksums
from workbench.tensors.ranks import is_distributed

STEPS = 200
_ROUNDING = 1e-7  # a smaller loss is that of two equal models


@dataclasses.dataclass(frozen=True, eq=False)
class Distill(Edit):
    """It trains on the calibration data, or on what `on` is given, which a recipe only names."""

    kind = "distill"
    positional = ("batches",)
    _batches: ClassVar[Iterable[Any] | None] = None
    _batches_name: ClassVar[str] = "batches"

    steps: int | None = None
    seconds: float | None = None
    teacher: nn.Module | None = None
    lr: float | None = None
    hidden: float | None = None
    temperature: float = 1.0
    logits: bool | None = None
    autocast: bool | None = None
    unpack: Callable[[Any], Any] | None = None
    mask: Callable[[Any], Tensor] | None = None
    across_ranks: bool = True
    seed: int = 0

    def on(self, batches: Iterable[Any] | None, name: str = "batches") -> Self:
        twin = copy.copy(self)
        vars(twin).update(_batches=batches, _batches_name=name)
        return twin

    def resolve(self, context: ModelContext) -> Self:
        if self.teacher is not None and not isinstance(self.teacher, nn.Module):
            raise WorkbenchError(f"teacher must be a torch.nn.Module, but it is a {type(self.teacher).__name__}.")
        if self.teacher is not None and unwrap(self.teacher) is unwrap(context.model):
            raise WorkbenchError("The teacher is the model itself. Leave teacher= out for the unedited model.")
        if isinstance(self._batches, int | float):
            raise WorkbenchError(f"batches must be a list or a DataLoader. For steps, write steps={self._batches}.")
        steps = STEPS if self.steps is None and self.seconds is None else self.steps
        lr = (base_rate(context) or None) if self.lr is None and context.rates.chosen else self.lr
        positive = {"seconds": self.seconds, "lr": lr, "temperature": self.temperature}
        checked: Data = {name: _positive(name, value) for name, value in positive.items() if value is not None}
        for name in ("logits", "autocast"):
            checked[name] = None if (value := getattr(self, name)) is None else arguments.flag(name, value)
        if (hidden := self.hidden) is not None:
            checked["hidden"] = float(hidden) if isinstance(hidden, bool) else arguments.number("hidden", hidden)
        resolved = dataclasses.replace(
            self,
            **checked,
            steps=None if steps is None else arguments.whole_number("steps", steps, low=1),
            across_ranks=arguments.flag("across_ranks", self.across_ranks),
            seed=arguments.whole_number("seed", self.seed),
        )
        if (calibration := calibration_of(context)) is None or self._batches is None:
            return resolved.on(self._batches)
        if not (self.unpack or self.mask) and _are_same(self._batches, [each.whole for each in calibration.batches]):
            return resolved.on(None)  # which knows how to unpack them
        return resolved.on(self._batches, "training_batches")  # in generated code, `batches` is the calibration data

    def request(self) -> Data:
        named = {self._batches_name: "batches"} if self._batches is not None else {}
        named |= {"teacher": "teacher"} if self.teacher is not None else {}
        return super().request() | {key: {"callable": name} for name, key in named.items()}

    def callables(self) -> dict[str, Any]:
        found: Data = Edit.callables(dataclasses.replace(self, teacher=None))
        found |= {"teacher": self.teacher} if self.teacher is not None else {}
        if self._batches is not None:
            found[self._batches_name] = None if isinstance(self._batches, Iterator) else self._batches  # it is spent
        return found

    @classmethod
    def from_step(cls, request: Data, result: Data, callables: Callables) -> Self:
        known = {name: value for name, value in callables.items() if value is not None}
        # Batches that were not told apart from calibration data may be given as that.
        batches = from_data(request.get("batches"), {"batches": None, **known})  # type: ignore[dict-item]
        options = {name: value for name, value in request.items() if name != "batches"}
        return super().from_step(options, result, known).on(batches)

    @classmethod
    def needs_calibration(cls, request: Data) -> bool:
        return request.get("batches") is None

    @classmethod
    def relied_on_inputs(cls, result: Data) -> bool:
        return True  # they tell the inputs in a batch from its labels

    def apply(self, context: ModelContext, journal: Journal) -> DistillReport:
        if self.teacher is None:
            return self.train(context, journal, functools.partial(unedited_teacher, context, journal))
        return self.train(context, journal, functools.partial(given_teacher, context, self.teacher))

    def train(
        self, context: ModelContext, journal: Journal, make_teacher: Callable[[], DistillationTeacher]
    ) -> DistillReport:
        budget = Budget(self.steps, self.seconds, time.monotonic())
        refuse_shards(context.model)
        calibration = calibration_of(context) if self._batches is None else None
        together = self.across_ranks and is_distributed() and (calibration is None or calibration.across_ranks)
        rank = torch.distributed.get_rank() if together else 0
        source, fitted, seed, count = read(context, self._batches, self.seed, rank, self.unpack, self.mask)
        with closing(source):
            batches = TrainingBatches(source, fitted, seed, count)
            teacher = make_teacher()
            with torch.inference_mode(False):
                student = Student(context, across_ranks=together)
                autocast = is_autocast_faster(student.tree) if self.autocast is None else self.autocast
                options = LossOptions(self.logits, self.temperature, self.hidden or 0.0, autocast)
                if self.hidden is None:
                    options = with_default_hidden(student, teacher, options, batches.held_out[0])
                pair = ModelPair(student, teacher, options)
                loop = DistillationLoop(student, pair, batches, across_ranks=together)
                curve, before = loop.curve, loop.curve.held_out[0]
                held = f"the {curve.measure} on {counted(len(batches.held_out), 'held-out batch', 'held-out batches')}"
                report = DistillReport(loss=(before, before), _curve=curve)
                if before < _ROUNDING:
                    report.summary = f"Nothing changed: the model already matches {teacher.name}."
                    return report
                report.lr = self.lr or student.default_rate(before)
                if journal.dry_run:
                    report.summary = (
                        f"It would train {counted(len(student.parameters), 'tensor')} to match {teacher.name}, at a "
                        f"rate of {report.lr:.2g}. Now {held} is {before:.3g}."
                    )
                    return report
                best, state = loop.run(report.lr, budget, context.attachment(LatestRun))
        for name, values in state.items():
            if not torch.equal(values, (parameter := student.parameters[name]).detach().cpu()):
                journal.write(parameter, values)
                report.changed.append(name)
        report.steps, report.loss, report.pairs = len(curve.training), (before, curve.held_out[best]), pair.matched
        report.result = {"steps": report.steps, "best_step": best, "lr": report.lr, "loss": list(report.loss)}
        run = f"{counted(report.steps, 'step')} at a rate of {report.lr:.2g}{', under autocast' * autocast}"
        if best:
            curve.kept = best
            note_fitted(context, frozenset(batches.seen), journal)
            report.summary = f"Distilled from {teacher.name} in {run}: {held} went from {before:.3g} to "
            report.summary += f"{report.loss[1]:.3g}."
        else:
            report.summary = f"Nothing changed: in {run}, {held} never fell below {before:.3g}, where it began."
            report.notes.append("Give more batches, or a lower lr.")
        if 0 < best < report.steps:
            report.notes.append(f"Kept the weights of step {best:,}, which did best. More data may help.")
        if options.hidden:
            matched = f"Also matched the hidden states of {counted(len(pair.matched), 'block')}."
            report.notes.append(matched if pair.matched else "No hidden states pair, so only the outputs were matched.")
        report.notes += batches.notes
        return report


def _positive(name: str, value: object) -> float:
    if not (number := arguments.number(name, value)):
        raise WorkbenchError(f"{name} must be above 0, but it is {value!r}.")
    return number


def _are_same(given: Iterable[Any], kept: Sequence[Any]) -> bool:
    if not isinstance(given, Sequence) or len(given) != len(kept):
        return False
    sides = ([each.to_dense().contiguous() for each in output_tensors(list(side))] for side in (given, kept))
    first, second = map(checksums, sides)
    return bool(first) and first == second


def distill(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    steps: int | None = None,
    seconds: float | None = None,
    teacher: nn.Module | None = None,
    lr: float | None = None,
    hidden: float | None = None,
    temperature: float = 1.0,
    logits: bool | None = None,
    autocast: bool | None = None,
    unpack: Callable[[Any], Any] | None = None,
    mask: Callable[[Any], Tensor] | None = None,
    across_ranks: bool = True,
    seed: int = 0,
    dry_run: bool = False,
) -> DistillReport:
    """Train a model in place to match `teacher`, which is needed here. The options are those of `Workbench.distill`."""
    edit = Distill(steps, seconds, teacher, lr, hidden, temperature, logits, autocast, unpack, mask, across_ranks, seed)
    if teacher is None:
        raise WorkbenchError("surgery.distill has no history to take a teacher from. Pass the original as teacher=.")
    report = perform_once(edit.on(batches), model, dry_run=dry_run)
    assert isinstance(report, DistillReport)
    return report
