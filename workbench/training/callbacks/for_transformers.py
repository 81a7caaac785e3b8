"""The callback for the `Trainer` of transformers."""

import functools
import math
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from workbench.base.errors import WorkbenchError
from workbench.training.callbacks.driver import ScheduleDriver, Schedules, WatchOptions
from workbench.training.optimizers import checked_optimizer

KEY = "workbench_schedules"  # in the optimizer's state dict: a callback's own state is JSON, which cannot hold masks


class _TrainerHooks(ScheduleDriver):
    _handles: tuple[Any, ...] = ()

    def _connect(self, optimizer: Optimizer) -> None:
        self._disconnect()
        self._attach([optimizer := checked_optimizer(optimizer)])
        if self.schedules:
            self._handles = (
                optimizer.register_state_dict_post_hook(lambda _, state: state | {KEY: self._saved()}),
                # First, so that the groups are fitted to a model that is unfrozen as it was.
                optimizer.register_load_state_dict_pre_hook(
                    lambda _, state: self._restore(state[KEY]) if KEY in state else None, prepend=True
                ),
            )
        self._before_wrapping()

    def _disconnect(self) -> None:
        for handle in self._handles:
            handle.remove()

    def on_train_begin(self, args: Any, state: Any, control: Any, *, optimizer: Optimizer, **_: Any) -> None:
        self._begin([optimizer], state.global_step, math.floor(state.epoch or 0))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._advance(state.global_step, math.floor(state.epoch))

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end()


class _OptimizerFactory:
    """Stands in for `Trainer.create_optimizer`. No callback is called between that and the loading of a checkpoint."""

    def __init__(self, create: Callable[..., Optimizer], callback: _TrainerHooks) -> None:
        self.create, self.callback = create, callback

    def __call__(self, *args: Any, **kwargs: Any) -> Optimizer:
        self.callback._connect(optimizer := self.create(*args, **kwargs))
        return optimizer


@functools.cache
def _callback_class(base: type) -> type[_TrainerHooks]:
    return type("WorkbenchCallback", (_TrainerHooks, base), {})


def add_trainer_callback(
    trainer: Any, wb: Any, schedules: Schedules = (), *, interval: str = "step", watch: WatchOptions = True
) -> Any:
    """Give a `Trainer` of transformers a callback that runs gradual schedules and `wb.watch`, and resumes with the run.

    It replaces an earlier one, and is returned. `interval` and `watch` are as for `lightning_callback`.
    """
    try:
        from transformers import Trainer, TrainerCallback
    except ImportError as error:
        raise WorkbenchError(
            "add_trainer_callback needs transformers. Install it with: pip install 'transformers[torch]'"
        ) from error
    if not isinstance(trainer, Trainer):
        raise WorkbenchError(f"add_trainer_callback needs a transformers.Trainer, but got a {type(trainer).__name__}.")
    callback: Any = _callback_class(TrainerCallback)(wb, schedules, interval, watch)
    if trainer.model_init is not None or set(trainer.model.parameters()).isdisjoint(wb.model.parameters()):
        raise WorkbenchError("The Trainer would train another model than the workbench's. Pass it model=wb.model.")
    if trainer.is_deepspeed_enabled and callback.schedules:
        raise WorkbenchError("DeepSpeed steps copies of the weights, which masks and unfreezing cannot reach.")
    create: Any = trainer.create_optimizer
    if isinstance(create, _OptimizerFactory):
        create.callback._disconnect()
        trainer.remove_callback(create.callback)
        create = create.create
    vars(trainer)["create_optimizer"] = _OptimizerFactory(create, callback)
    trainer.add_callback(callback)
    return callback
