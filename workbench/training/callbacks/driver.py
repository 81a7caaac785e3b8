"""What the callbacks share: attaching a trainer's optimizers, and keeping schedules at the trainer's count."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from workbench.base import arguments
from workbench.base.errors import WorkbenchError
from workbench.model.journal import Journal, wrapping
from workbench.tensors.ranks import is_distributed
from workbench.training.gradual import EditSchedule
from workbench.training.optimizers import as_list
from workbench.training.watching import Watcher

Schedules = EditSchedule | Sequence[EditSchedule]
WatchOptions = bool | Mapping[str, Any]


class ScheduleDriver:
    """Steps the schedules once for each optimizer step, or each epoch. `watcher` is that of the latest run."""

    def __init__(self, wb: Any, schedules: Schedules, interval: str, watch: WatchOptions) -> None:
        if not hasattr(wb, "_editor"):
            raise WorkbenchError(f"A callback needs a Workbench, but got a {type(wb).__name__}. Use Workbench(model).")
        self.schedules: list[EditSchedule] = as_list(schedules)
        for each in self.schedules:
            if not isinstance(each, EditSchedule):
                raise WorkbenchError(
                    f"A callback runs GradualPruning and GradualUnfreezing, not a {type(each).__name__}. "
                    "A rate schedule goes to the trainer, with its optimizer."
                )
            if each._wb is not wb:
                raise WorkbenchError(f"The {type(each).__name__} was made for another Workbench. Make it for this one.")
        arguments.choice("interval", interval, ("step", "epoch"))
        if not isinstance(watch, bool) and not (isinstance(watch, Mapping) and set(watch) <= {"p", "every"}):
            raise WorkbenchError(f"watch must be True, False or a dict with 'p' or 'every', but it is {watch!r}.")
        self.watcher: Watcher | None = None
        self._wb, self._by_epoch, self._watch = wb, interval == "epoch", watch
        self._count = 0
        self._thawed: Journal | None = None

    def _before_wrapping(self) -> None:
        """DDP only ever synchronizes what trained when it wrapped the model, so the stages train for that moment."""
        if is_distributed() and self._thawed is None:
            self._thawed = Journal(self._wb.model)
            for parameter in (each for schedule in self.schedules for each in schedule._will_train()):
                self._thawed.set_trainable(parameter, True)

    def _after_wrapping(self) -> None:
        if (journal := self._thawed) is not None:
            changes, self._thawed = list(journal.changes), None
            journal.roll_back(0)
            wrapping.follow(self._wb.model, changes)

    def _attach(self, optimizers: Sequence[Optimizer]) -> None:
        """Before a checkpoint's state is loaded into them: only an attached optimizer takes on the saved groups."""
        self._after_wrapping()
        if optimizers and (self.schedules or self._wb._editor.context.rates.chosen):
            self._wb.attach(list(optimizers))

    def _begin(self, optimizers: Sequence[Optimizer], steps: int, epochs: int) -> None:
        self._after_wrapping()
        self._count = epochs if self._by_epoch else steps
        for schedule in self.schedules:  # a checkpoint may hold no state of ours
            while schedule.position < self._count:
                schedule.step()
        if self._watch is not False and optimizers:
            self.watcher = self._wb.watch(list(optimizers), **({} if self._watch is True else self._watch))
            assert self.watcher is not None
            self.watcher.steps = steps // len(optimizers)  # Lightning counts the step of each

    def _advance(self, steps: int, epochs: int) -> None:
        while self._count < (epochs if self._by_epoch else steps):
            for schedule in self.schedules:
                schedule.step()
            self._count += 1

    def _end(self) -> None:
        self._after_wrapping()
        if self.watcher is not None:
            self.watcher.stop()

    def _saved(self) -> dict[str, Any]:
        return {"version": 1, "by_epoch": self._by_epoch, "schedules": [each.state_dict() for each in self.schedules]}

    def _restore(self, state: Mapping[str, Any]) -> None:
        self._after_wrapping()
        if state.get("version") != 1:
            raise WorkbenchError("The checkpoint's schedules were saved by a later release. Upgrade to resume it.")
        saved = ", ".join(each["schedule"] for each in state["schedules"]), state["by_epoch"]
        own = ", ".join(type(each).__name__ for each in self.schedules), self._by_epoch
        if saved != own and state["schedules"]:
            was, now = (f"[{names}] by {'epoch' if by_epoch else 'step'}" for names, by_epoch in (saved, own))
            raise WorkbenchError(f"The checkpoint was made with {was}, but the callback has {now}. Make them agree.")
        for schedule, each in zip(self.schedules, state["schedules"], strict=False):
            schedule.load_state_dict(each)
