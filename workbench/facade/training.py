"""`Workbench` methods that plan and watch training."""

from typing import TYPE_CHECKING, Any

import torch

from workbench.base import arguments
from workbench.base.errors import WorkbenchError
from workbench.facade.base import Facade
from workbench.training.watching import Watcher

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class TrainingMethods(Facade):
    def watch(
        self, optimizer: torch.optim.Optimizer | None = None, *, p: float = 2.0, every: int | None = None
    ) -> Watcher:
        """Feed the widget with sparsity, rates and gradient p-norms while an optimizer, or the attached one, steps.

        It opens the Train tab, and ends any earlier watch. It samples as often as 1% of the time allows, or else
        `every` so many steps.
        """
        if optimizer is None:
            if self._editor.optimizer is None:
                raise WorkbenchError("watch needs an optimizer. Pass one, or attach one first.")
            optimizer = self._editor.optimizer.optimizer
        watcher = self._screen.watching.start(self._editor.context.model, optimizer, p, every)
        self._screen.open_tab("Train")  # a click on it would wait until the training cell ends
        return watcher

    def plot_watch(self, quantity: str = "gradient_norm", *, ax: "Axes | None" = None) -> "Figure":
        """Draw "gradient_norm", "rates" or "sparsity" over the watched run, or "layer_norms" at its last sample."""
        from workbench.views.training_plots import plot_watch

        arguments.choice("quantity", quantity, ("gradient_norm", "layer_norms", "rates", "sparsity"))
        watcher = self._screen.watching.watcher
        if watcher is None or not watcher.samples:
            raise WorkbenchError("No step has been watched yet. Call wb.watch(optimizer), then train.")
        return plot_watch(watcher.samples, quantity, ax)

    def plot_schedule(self, schedule: Any, *, ax: "Axes | None" = None) -> "Figure":
        """Draw a schedule of `workbench.training` from its start to its end, without stepping it."""
        from workbench.views.training_plots import plot_schedule

        return plot_schedule(schedule, ax)
