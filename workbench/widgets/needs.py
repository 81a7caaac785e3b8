"""What a tool needs besides the model, and the lines that supply it."""

from workbench.analysis.measure.calibration_data import calibration_of
from workbench.surgery.pruning.methods import METHODS, FromGradients, FromInputs
from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.panel import Panel


def needs(
    panel: Panel, what: str, *, inputs: bool = False, calibration: bool = False, loss: bool = False
) -> Block | None:
    """A notice with the code to run, or None if nothing is missing. `what` begins its sentence, as in "Slimming"."""
    context = panel.live.editor.context
    data, missing = calibration_of(context), {}
    if inputs and context.example is None:
        missing["example inputs"] = "wb.set_inputs(inputs)  # a tensor, a tuple or a dict, as the model takes it"
    if loss and (data is None or data.loss is None):
        missing["a few batches of real data with a loss"] = "wb.calibrate(batches, loss=fn)  # fn(model, batch)"
    elif calibration and data is None:
        missing["a few batches of real inputs"] = "wb.calibrate(batches)  # a list or a DataLoader; no labels needed"
    if not missing:
        return None
    notice = blocks.text(f"{what} needs {' and '.join(missing)}. Run this in a cell:", "warning")
    return blocks.stack(notice, blocks.code("\n".join(missing.values())))


def method_needs(panel: Panel, method: str, *, inputs: bool = False) -> Block | None:
    """The same, for a pruning method."""
    entry = METHODS.get(method)
    wanted = {"calibration": isinstance(entry, FromInputs), "loss": isinstance(entry, FromGradients)}
    return needs(panel, f"“{method}”", inputs=inputs, **wanted)
