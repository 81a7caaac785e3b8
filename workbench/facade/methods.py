"""Every method of `Workbench` but its display. Widgets are typed against this."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from workbench.base.errors import WorkbenchError
from workbench.facade.adapters import AdapterMethods
from workbench.facade.calibration import CalibrationMethods
from workbench.facade.channels import ChannelMethods
from workbench.facade.distilling import DistillingMethods
from workbench.facade.edits import EditMethods
from workbench.facade.exporting import ExportMethods
from workbench.facade.handing_off import HandOffMethods
from workbench.facade.history import HistoryMethods
from workbench.facade.loading import LoadingMethods
from workbench.facade.looking import LookingMethods
from workbench.facade.merging import MergingMethods
from workbench.facade.quantizing import QuantizingMethods
from workbench.facade.rate_finding import RateFindingMethods
from workbench.facade.rates import RateMethods
from workbench.facade.rebuilding import RebuildingMethods
from workbench.facade.training import TrainingMethods
from workbench.model.structure.selection import Selection
from workbench.model.structure.targets import Target

Forward = Callable[[Any, Any], Any]


class WorkbenchMethods(
    EditMethods,
    QuantizingMethods,
    RateMethods,
    RateFindingMethods,
    ChannelMethods,
    CalibrationMethods,
    DistillingMethods,
    RebuildingMethods,
    TrainingMethods,
    LoadingMethods,
    MergingMethods,
    AdapterMethods,
    HistoryMethods,
    ExportMethods,
    HandOffMethods,
    LookingMethods,
):
    @property
    def model(self) -> nn.Module:
        return self._editor.context.model

    def set_inputs(self, inputs: Any, *, forward: Forward | None = None) -> None:
        """Use other example inputs, or none. The `forward` function stays unless another is given."""
        self._editor.context.set_example(inputs, forward)
        self._editor.announce()

    def select(self, *targets: Target, exclude: Target | None = None) -> Selection:
        """What all the targets have in common, less `exclude`. With no target, the whole model."""
        return self._editor.context.select(*targets, exclude=exclude)

    @property
    def selection(self) -> Selection:
        """What is picked in the tree. Assign any target, or None, and the tree follows."""
        return self._screen.selection()

    @selection.setter
    def selection(self, target: Target | None) -> None:
        self._screen.select(target)

    def attach(
        self,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
        *,
        scheduler: Any = None,
        ema: Any = None,
    ) -> None:
        """Make an optimizer, its scheduler and an averaged copy of the model follow every edit from now on.

        `optimizer` and `scheduler` may be lists. Each optimizer then keeps to its own parameters. They take the place
        of those that were attached before.
        """
        if optimizer is None and scheduler is None and ema is None:
            raise WorkbenchError("attach needs an optimizer, a scheduler or an ema. To stop following, use detach().")
        self._editor.attach(optimizer, scheduler, ema)

    def detach(self) -> None:
        """Stop following what `attach` was given."""
        self._editor.detach()

    def refresh(self) -> None:
        """Bring the open widgets up to date from inside a long cell, such as a training loop.

        Call it as often as you like: it skips a turn whenever drawing would take over 5% of the time.
        """
        if not self._editor.is_closed:
            self._screen.refresh()

    def close(self) -> None:
        """Close the widgets, and let go of the model and the history. The model keeps its edits."""
        self._editor.close()
