"""`Workbench` methods that look at the model. pandas and matplotlib are imported on first use."""

from typing import TYPE_CHECKING

from torch import nn

from workbench.analysis.measure.flow import flow_of
from workbench.base import arguments
from workbench.base.errors import WorkbenchError, quoted
from workbench.checkpoints.rules import Rules
from workbench.editing.comparing.divergence import find_divergence
from workbench.editing.editor import Editor
from workbench.editing.findings import Findings, check
from workbench.facade.base import Facade
from workbench.model.structure.targets import Target
from workbench.tensors.chunks import require_values
from workbench.tensors.deferred import deferred_of
from workbench.views.measures import measure_time
from workbench.views.outline import Outline
from workbench.views.weight_set import WeightSet

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame


class LookingMethods(Facade):
    def layers(self, target: Target | None = None) -> "DataFrame":
        """One row for each layer, by path. The model itself has the empty path.

        `parameters` and `macs` include all that is under the layer. `own_parameters` adds up to the model's total.
        `bits` is the mean over the quantized weights under it.
        """
        from workbench.views.tables import layer_table

        return layer_table(Outline(self._editor), self._editor.context.select(target))

    def compare(self, other: "nn.Module | Facade | None" = None, *, rename: Rules | None = None) -> "DataFrame":
        """Each layer's `error` against another model or Workbench, or else the unedited model, in the order of the run.

        The error is ‖ours − theirs‖ / ‖theirs‖ on the example inputs, and NaN where nothing could be compared. The
        table's `first_difference` and `first_nan` are paths or None. Layers are paired as in `diff`, and `rename` gives
        rules for the other's names. Neither model changes.
        """
        from workbench.views.divergence import divergence_table

        return divergence_table(find_divergence(self._editor, compared_side(other), rename))

    def flow(self, target: Target | None = None) -> "DataFrame":
        """One row for each call on the example inputs, in the order of the run. `inputs` names the calls that feed it.

        A call is a layer that calls no other, or a function such as `add` that a larger layer calls itself.
        """
        from workbench.views.run_tables import flow_table

        selection = self._editor.context.select(target)
        return flow_table(flow_of(self._editor.context, selection._tree, again=True), selection)

    def profile(self, target: Target | None = None, *, runs: int | None = None) -> "DataFrame":
        """One row for each layer that runs on the example inputs, in that order, with its time and activation memory.

        `seconds` and `activation_bytes` cover all its calls, and all that is under it. Times are medians over `runs`
        forward passes in eval mode: by default at least 3, and as many as fit in half a second.
        """
        from workbench.views.run_tables import profile_table

        selection = self._editor.context.select(target)
        runs = None if runs is None else arguments.whole_number("runs", runs, 1)
        return profile_table(measure_time(self._editor, selection._tree, runs), selection)

    def sparsity(self, target: Target | None = None) -> "DataFrame":
        """One row for each prunable or masked tensor, by name: how many weights are zero, and how many masked."""
        from workbench.views.tables import sparsity_table

        return sparsity_table(Outline(self._editor), self._editor.context.select(target))

    def group_table(self) -> "DataFrame":
        """One row for each of `param_groups()`, by name. A group that attached optimizers share has one for each."""
        from workbench.views.tables import group_table

        return group_table(Outline(self._editor), self._editor.optimizers)

    def plot_sparsity(self, target: Target | None = None, *, ax: "Axes | None" = None) -> "Figure":
        """A bar for each row of `sparsity()`."""
        from workbench.views.plots import plot_sparsity

        return plot_sparsity(self.sparsity(target), ax)

    def plot_weights(self, target: Target | None = None, *, ax: "Axes | None" = None) -> "Figure":
        """A histogram of the target's weight matrices, or of its other parameters if it has none."""
        from workbench.views.plots import plot_weights

        selection = self._editor.context.select(target)
        weights = WeightSet.to_look_at(selection, Outline(self._editor))
        if not weights.slots:
            raise WorkbenchError(f"There are no weights to plot in {quoted(selection.roots)}.")
        for slot in weights.slots:
            if not deferred_of(slot.tensor):
                require_values(slot.name, slot.tensor)
        title = quoted(selection.roots, 3).replace("'", "") or self._editor.model_name
        return plot_weights(weights.total, title, ax)

    def plot_rates(self, *, ax: "Axes | None" = None) -> "Figure":
        """Learning rate against depth, with a line for each tower."""
        from workbench.views.plots import plot_rates

        return plot_rates(Outline(self._editor).groups, ax)

    def check(self) -> Findings:
        """Look for silent faults, such as a trainable layer that gets no gradient. Empty when all is well."""
        return check(self._editor)


def compared_side(other: object) -> nn.Module | Editor | None:
    if other is None or isinstance(other, nn.Module):
        return other
    if isinstance(other, Facade):
        return other._editor
    raise WorkbenchError(
        f"compare runs a model or a Workbench, but got a {type(other).__name__}. For weights alone, use workbench.diff."
    )
