"""What a tool needs besides the model, and the lines that supply it."""

from typing import Any

from IPython.core.getipython import get_ipython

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
        missing["example inputs"] = "wb.set_inputs(inputs)  # a tensor, a tuple or a dict"
    if loss and (data is None or not data.has_loss):
        missing["a few batches of real data with a loss"] = "wb.calibrate(batches, loss=fn)  # fn(model, batch)"
    elif calibration and data is None:
        missing["a few batches of unlabeled inputs"] = "wb.calibrate(batches)  # a list or a DataLoader"
    if not missing:
        return None
    methods = " and ".join(line.partition("(")[0] for line in missing.values())
    notice = blocks.text(f"{what} needs {' and '.join(missing)}. Run {methods} in a cell:", "warning")
    return blocks.stack(notice, blocks.code("\n".join(missing.values())))


def method_needs(panel: Panel, method: str) -> Block | None:
    """The same, for a pruning method."""
    entry = METHODS.get(method)
    return needs(panel, f"“{method}”", calibration=isinstance(entry, FromInputs), loss=isinstance(entry, FromGradients))


def notebook_variables() -> list[tuple[str, Any]]:
    shell = get_ipython()
    shown = (each for each in shell.user_ns.items() if each[0] not in shell.user_ns_hidden) if shell else ()
    return [(name, value) for name, value in shown if not name.startswith("_")]
