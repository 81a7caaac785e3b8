"""What the panels that run the model on calibration data share."""

from collections.abc import Hashable

from workbench.analysis.measure.calibration_data import calibration_of
from workbench.analysis.measure.metric import DRIFTS, fingerprint
from workbench.surgery.pruning.methods import METHODS, FromWeights
from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.panel import Panel


class MeasuringPanel(Panel):
    _fingerprint: tuple[int, Hashable] = (-1, None)

    @property
    def is_calibrated(self) -> bool:
        return calibration_of(self.live.editor.context) is not None

    def lacks_data(self, method: str) -> bool:
        """Whether this pruning method has to wait for calibration data."""
        return not (self.is_calibrated or isinstance(METHODS.get(method), FromWeights))

    def is_current(self, measured: Hashable) -> bool:
        """Whether the model is as it was when it had this fingerprint."""
        editor = self.live.editor
        if self._fingerprint[0] != editor.revision:
            self._fingerprint = (editor.revision, fingerprint(editor.context))
        return self._fingerprint[1] == measured

    def calibration_hint(self, needs: str) -> Block | None:
        if self.is_calibrated:
            return None
        return blocks.stack(
            blocks.text(f"{needs} a few batches of real inputs, with no labels. Run this in a cell:", "warning"),
            blocks.code("wb.calibrate(batches)  # a list or a DataLoader"),
        )


def chart_scale(metric: str) -> tuple[str, float]:
    """The label of a chart's axis, and what to multiply values by."""
    return (f"{metric}, %", 100) if metric in DRIFTS else (metric, 1)
