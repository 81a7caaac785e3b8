"""The rate finder's result, with its table and its figure."""

from typing import TYPE_CHECKING

from workbench.training.rate_finder.curve import RateCurve

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame


class FoundRate(RateCurve):
    """What `Workbench.find_rate` returns. `suggestion` is a base rate, for `scale_rates` or `set_rates`.

    It is None if the loss did not fall within the range.
    """

    @property
    def curve(self) -> "DataFrame":
        """One row for each step: the base rate, the batch's loss before that step, and the smoothed loss."""
        from pandas import DataFrame

        return DataFrame({"lr": self.rates, "loss": self.losses, "smoothed": self.smoothed}).rename_axis("step")

    def plot(self, *, ax: "Axes | None" = None) -> "Figure":
        """The loss against the rate, with the suggestion marked."""
        import numpy as np

        from workbench.views.plots import COLORS, figure_for, plain

        figure, ax = figure_for(ax)
        ax.plot(self.rates, self.losses, color=COLORS[0], alpha=0.25, linewidth=1, label="each batch")
        ax.plot(self.rates, self.smoothed, color=COLORS[0], label="smoothed")
        if self.suggestion is not None:
            level = np.interp(np.log(self.suggestion), np.log(self.rates), self.smoothed)
            ax.plot(self.suggestion, level, "o", color=COLORS[1], label=f"suggestion: {self.suggestion:g}")
        ax.set(xscale="log", xlabel=plain(f"base learning rate, with {self.optimizer}"), ylabel="loss")
        ax.set_ylim(*self.loss_range)
        ax.legend(frameon=False, fontsize=8, loc="lower left")
        return figure
