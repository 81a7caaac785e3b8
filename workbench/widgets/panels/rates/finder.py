"""The rate finder's curve, in the Rates tool."""

from collections.abc import Iterator

from workbench.base import arguments
from workbench.facade.rate_finding import LatestCurve
from workbench.surgery.report import Report
from workbench.training.rate_finder.curve import RateCurve
from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.measured import drawn_fingerprint
from workbench.widgets.panel import Panel, action

_LINE = "wb.find_rate(batches, loss=fn)  # fn(model, batch) -> loss"


class RateFinder(Panel):
    def _draw_finder(self) -> Iterator[Block]:
        editor = self.live.editor
        latest = editor.context.attachment(LatestCurve)
        if (found := latest.curve) is None:
            yield blocks.text("To find the rate, run this in a cell. Its curve appears here.", "muted")
            yield blocks.code(_LINE)
            return
        if changed := latest.changed(editor, drawn_fingerprint(self.outline)):
            yield blocks.text(
                f"Out of date: {changed} changed since this was measured. Run find_rate again.", "warning"
            )
        yield _curve(found, editor.optimizers.base_rate(editor.context))
        if found.suggestion is None:
            yield blocks.text(repr(found), "warning")
        else:
            label = f"Use the suggestion, {found.suggestion:g}"
            yield blocks.row(blocks.button(label, "choose_rate", found.suggestion))

    @action
    def choose_rate(self, rate: float) -> Report:
        editor = self.live.editor
        # A scheduler's max_lr, or the user's own code, may have moved the optimizer away from the rule's rate.
        offset = editor.context.rates.lr / (editor.optimizers.base_rate(editor.context) or 1)
        return self.wb.scale_rates(to=arguments.number("rate", rate) * offset)


def _curve(found: RateCurve, current: float) -> Block:
    return {
        "type": "rate_curve",
        "label": f"Loss with {found.optimizer}. A click sets the base rate, and all groups keep their ratios.",
        "rates": found.rates,
        "losses": found.losses,
        "smoothed": found.smoothed,
        "range": found.loss_range,
        "suggestion": found.suggestion,
        "current": current,
        "action": "choose_rate",
    }
