"""The callback for Lightning."""

import functools
import importlib
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import nn

from workbench.base.errors import WorkbenchError
from workbench.model.state import held_norms
from workbench.training.callbacks.driver import ScheduleDriver, Schedules, WatchOptions

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")  # one library under two names, with separate classes


class _LightningHooks(ScheduleDriver):
    _loaded: Mapping[str, Any] | None = None
    _is_attached = False
    _held_modes: Sequence[tuple[nn.Module, bool]] = ()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._loaded, self._is_attached = None, False
        if stage == "fit":
            self._before_wrapping()

    def state_dict(self) -> dict[str, Any]:
        return self._saved()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        # It waits for the optimizers, so that they are built, and the model is wrapped, as in the first run.
        self._loaded = state_dict
        if self._is_attached:
            self._restore(state_dict)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._attach(trainer.optimizers)
        self._is_attached = True
        if self._loaded is not None:
            self._restore(self._loaded)
            self._loaded = None
        self._note_modes(pl_module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin(trainer.optimizers, trainer.global_step, trainer.current_epoch)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        # Also for epochs: validation and checkpoints come before on_train_epoch_end, and should see one model.
        is_last = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        self._advance(trainer.global_step, trainer.current_epoch + is_last)
        self._note_modes(pl_module)

    def _note_modes(self, model: nn.Module) -> None:
        self._held_modes = [(each, held_norms.asked_mode(each)) for each in model.modules() if held_norms.is_held(each)]

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        # Lightning calls eval(), and then puts the flags back without calling train(). A frozen norm would take eval
        # for the mode to go back to, and its statistics would stay still after unfreezing.
        for norm, mode in self._held_modes:
            if held_norms.is_held(norm):
                norm.train(mode)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._advance(trainer.global_step, trainer.current_epoch)  # the module may have cut the last epoch short

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end()


@functools.cache
def _callback_class(bases: tuple[type, ...]) -> type[_LightningHooks]:
    return type("WorkbenchCallback", (_LightningHooks, *bases), {})


def lightning_callback(
    wb: Any, schedules: Schedules = (), *, interval: str = "step", watch: WatchOptions = True
) -> Any:
    """A callback for Lightning's `Trainer` that runs gradual schedules and `wb.watch`, and resumes with the run.

    `interval` is "step", for each optimizer step, or "epoch". `watch` may be a dict of the options of `wb.watch`.
    """
    for name in _PACKAGES:
        if not any(map(sys.modules.get, _PACKAGES)):
            with suppress(ImportError):
                importlib.import_module(name)
    bases = tuple(package.Callback for name in _PACKAGES if (package := sys.modules.get(name)))
    if not bases:
        raise WorkbenchError("lightning_callback needs Lightning. Install it with: pip install lightning")
    return _callback_class(bases)(wb, schedules, interval, watch)
