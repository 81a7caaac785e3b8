"""`Workbench` methods that plan and watch training."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from workbench.base import arguments
from workbench.base.errors import WorkbenchError
from workbench.facade.base import Facade
from workbench.model.running.example import Example
from workbench.model.structure.targets import Target
from workbench.training.memory import activation_bytes, step_memory, trainable_names
from workbench.training.optimizers import as_list
from workbench.training.trial import Loss, watch_trial
from workbench.training.watching import Watcher

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame

Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer]


class TrainingMethods(Facade):
    def watch(self, optimizer: Optimizers | None = None, *, p: float = 2.0, every: int | None = None) -> Watcher:
        """Feed the widget with sparsity, rates, gradient p-norms and updates while an optimizer, or a list, steps.

        By default it watches what is attached. It opens the Train tool, and ends any earlier watch. It samples as
        often as 1% of the time allows, or else `every` so many steps.
        """
        attached = [each.optimizer for each in self._editor.optimizers]
        watcher = self._screen.watching.start(attached if optimizer is None else as_list(optimizer), p, every)
        self._screen.open_tab("Train")  # a click on it would wait until the training cell ends
        return watcher

    def layer_updates(
        self, batches: Iterable[Any] | None = None, *, loss: Loss | None = None, steps: int = 6
    ) -> "DataFrame":
        """One row for each layer that trains: gradient norm, update-to-weight ratio, and "stalled" or "exploding".

        With `batches` and `loss(model, batch)`, it trains for some `steps` and puts everything back. With neither, it
        gives the latest figures, such as those of the watched run.
        """
        from workbench.views.training_tables import update_table

        run = self._screen.watching
        if batches is not None or loss is not None:
            with self._editor.lock:
                run.show_layers(watch_trial(self._editor.context, run.optimizers, batches, loss, steps))
                self._editor.announce()
        elif not run.layers:
            raise WorkbenchError(
                "No step of this model has been measured. Pass batches and loss=fn, or train under wb.watch(optimizer)."
            )
        return update_table(run.layers)

    def training_memory(
        self,
        freeze: Target | None = None,
        *,
        unfreeze: Target | None = None,
        batch: Any = None,
        loss: Loss | None = None,
    ) -> "DataFrame":
        """The bytes of gradients, optimizer state and activations in a step, and what is `saved` by freezing.

        The rows are "all trainable", "now", and "choice": after `freeze` and then `unfreeze`, which are only supposed.
        Activations are for `batch`, or the example inputs. Those of `loss(model, batch)` count if it is given.
        """
        from workbench.views.training_tables import memory_table

        context = self._editor.context
        tree, example = context.tree(), context.example
        if batch is not None or loss is not None:
            inputs = context.require_example("A loss with no batch").inputs if batch is None else batch
            example = Example(inputs, loss or (example.forward if example else None))
        choices = {"all trainable": trainable_names(tree, unfreeze=context.select()), "now": trainable_names(tree)}
        if freeze is not None or unfreeze is not None:
            frozen, thawed = (None if each is None else context.select(each) for each in (freeze, unfreeze))
            choices["choice"] = trainable_names(tree, freeze=frozen, unfreeze=thawed)
        kept = {names: activation_bytes(tree, names, example) if example else None for names in set(choices.values())}
        optimizers = self._screen.watching.optimizers
        return memory_table({row: step_memory(tree, names, optimizers, kept[names]) for row, names in choices.items()})

    def plot_watch(self, quantity: str = "gradient_norm", *, ax: "Axes | None" = None) -> "Figure":
        """Draw "gradient_norm", "rates" or "sparsity" over the watched run, with a line where it was steered.

        "layer_norms" and "update_ratios" give a bar for each layer at the last sample.
        """
        from workbench.views.training_plots import plot_watch

        arguments.choice("quantity", quantity, ("gradient_norm", "layer_norms", "update_ratios", "rates", "sparsity"))
        watcher = self._screen.watching.watcher
        if watcher is None or not watcher.samples:
            raise WorkbenchError("No step has been watched yet. Call wb.watch(optimizer), then train.")
        return plot_watch(watcher, quantity, ax)

    def plot_schedule(self, schedule: Any, *, ax: "Axes | None" = None) -> "Figure":
        """Draw a schedule of `workbench.training` from its start to its end, without stepping it."""
        from workbench.views.training_plots import plot_schedule

        return plot_schedule(schedule, ax)
