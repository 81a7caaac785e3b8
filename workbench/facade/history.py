"""`Workbench` methods for undo, recipes and saving."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from workbench.base import arguments
from workbench.base.files import PathLike
from workbench.editing.baseline import Baseline
from workbench.editing.recipe import Recipe, as_recipe
from workbench.facade.base import Facade
from workbench.saving.saved_model import save_model
from workbench.saving.streaming.applying import save_paired
from workbench.saving.streaming.pairing import is_paired
from workbench.surgery.edit import Callables
from workbench.surgery.report import Report


class HistoryMethods(Facade):
    def undo(self, *, force: bool = False) -> Report:
        """Take back the last step, bit for bit. If that would overwrite what has trained since, it needs `force`."""
        return self._editor.step(back=True, force=force)

    def redo(self, *, force: bool = False) -> Report:
        """Make the last undone step again."""
        return self._editor.step(back=False, force=force)

    @property
    def can_undo(self) -> bool:
        return bool(self._editor.history.done)

    @property
    def can_redo(self) -> bool:
        return bool(self._editor.history.undone)

    def transaction(self) -> AbstractContextManager[None]:
        """Make the edits in a `with` block one step. The model need only run at its end, and an error undoes all."""
        return self._editor.transaction()

    @property
    def recipe(self) -> Recipe:
        """The edits so far, as data."""
        return self._editor.recipe()

    def code(self) -> str:
        """Python that repeats the edits, given a variable `model`."""
        return self._editor.code()

    def apply(
        self,
        recipe: Recipe | PathLike | Mapping[str, Any],
        *,
        callables: Callables | None = None,
        dry_run: bool = False,
    ) -> Report:
        """Repeat a recipe's requests on this model, as one step. `callables` gives the functions that it names."""
        return self._editor.apply_recipe(as_recipe(recipe), callables or {}, dry_run=dry_run)

    def save(self, folder: PathLike, *, changed_only: bool = False) -> None:
        """Write the weights, masks, frozen flags and recipe, with no pickle, for `workbench.restore`.

        With `changed_only=True`, tensors that are as they were when the workbench was made are left out.
        A model that was opened with `weights=` is written as a stream, to a new folder of shards.
        """
        context = self._editor.context
        tree, partial = context.tree(), arguments.flag("changed_only", changed_only)
        if is_paired(context) and not partial:
            return save_paired(context, self.recipe, folder)
        if partial:
            return save_model(tree, self.recipe, folder, unchanged=context.attachment(Baseline).unchanged_rows(tree))
        save_model(tree, self.recipe, folder, earlier=self._editor.earlier)
