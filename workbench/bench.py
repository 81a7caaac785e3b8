"""`Workbench`, the public face. It only delegates."""

import copy
import functools
from typing import Any, NoReturn

from torch import nn

from workbench.analysis.measure.weight_change import StartingWeights
from workbench.base import arguments
from workbench.base.errors import WorkbenchError
from workbench.base.files import PathLike, as_path
from workbench.checkpoints.reader import Source
from workbench.editing.editor import Editor
from workbench.editing.history import DEFAULT_BUDGET
from workbench.facade.methods import Forward, WorkbenchMethods
from workbench.model.running.context import ModelContext
from workbench.model.running.example import Example
from workbench.saving.streaming.pairing import pair
from workbench.surgery.lineage import lineage_of
from workbench.views.collection import without_collection
from workbench.views.outline import Outline


class Workbench(WorkbenchMethods):
    """Edits a model in place, with undo. As the last line of a cell it shows the whole workbench.

    `inputs` is a tensor, a tuple of arguments or a dict of keywords. They give output shapes and costs, and every
    change of structure is checked on them. `forward(model, inputs)` serves a model that is called in another way.
    `weights` is the checkpoint of a model on the meta device: values are read from it only when they are needed.
    `autosave` is a file that gets the recipe after each edit. Past `history_budget` bytes, undo data goes to disk.
    """

    _copied: ModelContext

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
        context = ModelContext(model, inputs, forward)
        context.trace()
        if weights is not None:
            pair(context, weights)
        with without_collection():
            context.rates = lineage_of(model).rates
        context.attachment(StartingWeights).take_if_quick(model)
        budget = arguments.whole_number("history_budget", history_budget)
        self._editor = Editor(
            context, budget=budget, autosave=None if autosave is None else as_path(autosave).absolute()
        )

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        if self._editor.is_closed:
            return {"text/plain": repr(self)}
        from workbench.widgets.output import output_bundle
        from workbench.widgets.screen import Screen

        screen = Screen(self)
        listing = screen.tree.live.outline.listing()
        return output_bundle(self, screen, listing.text(headings=False), listing.html())

    def __deepcopy__(self, memo: dict[int, Any]) -> "Workbench":
        """A workbench on a copy of the model, with the same inputs and rates, and no history or attachments."""
        twin = memo[id(self)] = object.__new__(type(self))
        if "_editor" in vars(self) and self._editor.is_closed:
            twin._editor = self._editor
            return twin
        context = self._editor.context
        twin._copied = ModelContext(copy.deepcopy(context.model, memo))
        twin._copied.rates = context.rates
        if context.example is not None:
            twin._copied.example = Example(context.example.inputs, copy.deepcopy(context.example.forward, memo))
        return twin

    @functools.cached_property
    def _editor(self) -> Editor:  # type: ignore[override]
        """That of a copy, made on first use: a model that holds its own workbench is still empty while it is copied."""
        return Editor(self._copied)

    def __reduce__(self) -> NoReturn:
        raise WorkbenchError("A workbench cannot be pickled. Pickle wb.model, or use wb.save(folder).")

    def __repr__(self) -> str:
        return "Closed workbench" if self._editor.is_closed else Outline(self._editor).listing().text(headings=False)
