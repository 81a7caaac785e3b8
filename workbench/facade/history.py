"""`Workbench` methods for undo, recipes and saving."""

import dataclasses
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from workbench.base import arguments
from workbench.base.errors import WorkbenchError
from workbench.base.files import PathLike, as_path
from workbench.editing.recipe import Recipe, as_recipe
from workbench.facade.base import Facade
from workbench.integrations.origins import pretrained_files
from workbench.saving.manifest import RECIPE
from workbench.saving.saved_model import save_model
from workbench.saving.streaming.applying import save_paired
from workbench.saving.streaming.pairing import Pairing, is_paired
from workbench.surgery.edit import Callables, Edit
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
        context = self._editor.context
        paired = context.attachment(Pairing).checkpoint
        sources = [*pretrained_files(context.tree()), *(() if paired is None else paired.files)]
        return dataclasses.replace(self._editor.recipe(), _sources=sources)

    def code(self) -> str:
        """Python that repeats the edits, given a variable `model`."""
        return self._editor.code()

    def apply(
        self,
        recipe: Recipe | Edit | PathLike | Mapping[str, Any],
        *,
        callables: Callables | None = None,
        dry_run: bool = False,
    ) -> Report:
        """Repeat a recipe's requests on this model, as one step. `callables` gives the functions that it names.

        It also takes one `Edit`, such as an instance of your own subclass.
        """
        if isinstance(recipe, Edit):
            return self._editor.apply(recipe, dry_run=dry_run)
        return self._editor.apply_recipe(as_recipe(recipe), callables or {}, dry_run=dry_run)

    def save(self, folder: PathLike, *, changed_only: bool = False, overwrite: bool = False) -> None:
        """Write the weights, masks, frozen flags, modes, rates and recipe, with no pickle, for `workbench.restore`.

        With `changed_only=True`, tensors that are as they were before the model's first edit are left out.
        A model that was opened with `weights=` is written as a stream, in shards.
        It replaces an earlier save, other files only with `overwrite`, and never those that the model came from.
        """
        context, autosave = self._editor.context, self._editor.autosave_path
        if autosave is not None and autosave.resolve() == (as_path(folder) / RECIPE).resolve():
            raise WorkbenchError(
                f"A saved model has its own {RECIPE}, and '{autosave}' is this workbench's autosave, which changes "
                "with each edit. Nothing was saved. Choose another folder."
            )
        if arguments.flag("changed_only", changed_only) or not is_paired(context):
            save_model(context, self.recipe, folder, changed_only=changed_only, overwrite=overwrite)
        else:
            save_paired(context, self.recipe, folder, overwrite=overwrite)
