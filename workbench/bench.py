"""`Workbench`, the public face. It only delegates."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn

from workbench import arguments
from workbench.checkpoints.checkpoint import Source
from workbench.editing.baseline import Baseline
from workbench.editing.editor import Editor
from workbench.editing.history import DEFAULT_BUDGET
from workbench.errors import WorkbenchError
from workbench.facade.calibration import CalibrationMethods
from workbench.facade.channels import ChannelMethods
from workbench.facade.edits import EditMethods
from workbench.facade.exporting import ExportMethods
from workbench.facade.history import HistoryMethods
from workbench.facade.loading import LoadingMethods
from workbench.facade.looking import LookingMethods
from workbench.facade.rebuilding import RebuildingMethods
from workbench.facade.training import TrainingMethods
from workbench.files import PathLike, as_path
from workbench.streaming.pairing import pair
from workbench.surgery.selection import Selection
from workbench.surgery.subject import Subject
from workbench.surgery.targets import Target
from workbench.views.outline import Outline

Forward = Callable[[Any, Any], Any]


class Workbench(
    EditMethods,
    ChannelMethods,
    CalibrationMethods,
    RebuildingMethods,
    TrainingMethods,
    LoadingMethods,
    HistoryMethods,
    ExportMethods,
    LookingMethods,
):
    """Edits a model in place, with undo. As the last line of a cell it shows the whole workbench.

    `inputs` is a tensor, a tuple of arguments or a dict of keywords. They give output shapes and costs, and every
    change of structure is checked on them. `forward(model, inputs)` serves a model that is called in another way.
    `weights` is the checkpoint of a model on the meta device: values are read from it only when they are needed.
    `autosave` is a file that gets the recipe after each edit. Past `history_budget` bytes, undo data goes to disk.
    """

    def __init__(
        self,
        model: nn.Module,
        inputs: Any = None,
        *,
        forward: Forward | None = None,
        weights: Source | None = None,
        autosave: PathLike | None = None,
        history_budget: int = DEFAULT_BUDGET,
    ) -> None:
        subject = Subject(model, inputs, forward)
        subject.trace()
        if weights is not None:
            pair(subject, weights)
        subject.attachment(Baseline).take(model)
        budget = arguments.whole_number("history_budget", history_budget)
        self._editor = Editor(
            subject, budget=budget, autosave=None if autosave is None else as_path(autosave).absolute()
        )

    @property
    def model(self) -> nn.Module:
        return self._editor.subject.model

    def set_inputs(self, inputs: Any, *, forward: Forward | None = None) -> None:
        """Use other example inputs, or none. The `forward` function stays unless another is given."""
        self._editor.subject.set_example(inputs, forward)
        self._editor.announce()

    def select(self, *targets: Target, exclude: Target | None = None) -> Selection:
        """What all the targets have in common, less `exclude`. With no target, the whole model."""
        return self._editor.subject.select(*targets, exclude=exclude)

    @property
    def selection(self) -> Selection:
        """What is picked in the tree. Assign any target, or None, and the tree follows."""
        return self._editor.selection

    @selection.setter
    def selection(self, target: Target | None) -> None:
        self._editor.select(target)

    def attach(self, optimizer: torch.optim.Optimizer | None = None, *, scheduler: Any = None, ema: Any = None) -> None:
        """Make an optimizer, its scheduler and an averaged copy of the model follow every edit from now on."""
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
        self._editor.refresh()

    def close(self) -> None:
        """Close the widgets, and let go of the model and the history. The model keeps its edits."""
        self._editor.close()

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        if self._editor.is_closed:
            return {"text/plain": repr(self)}
        from workbench.widgets.screen import Screen, output_bundle

        screen = Screen(self)
        listing = screen.tree.live.outline.listing()
        return output_bundle(self, screen, listing.text(headings=False), listing.html())

    def __reduce__(self) -> NoReturn:
        raise WorkbenchError("A workbench cannot be copied or pickled. Copy wb.model, or use wb.save(folder).")

    def __repr__(self) -> str:
        return "Closed workbench" if self._editor.is_closed else Outline(self._editor).listing().text(headings=False)
