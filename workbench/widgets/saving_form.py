"""The header's form for `wb.save`."""

import os
from collections.abc import Iterator

import traitlets

from workbench.base.errors import WorkbenchError
from workbench.base.files import NotOurs, as_path
from workbench.base.formatting import bytes_text, counted
from workbench.saving.manifest import EXTRAS, MANIFEST, RECIPE, WEIGHTS
from workbench.saving.streaming.pairing import is_paired
from workbench.surgery.python_code import call
from workbench.tensors.chunks import element_count
from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.panel import Panel, action


class SavingForm(Panel):
    folder = traitlets.CUnicode("edited_model").tag(sync=True)
    changed_only = traitlets.Bool(False).tag(sync=True)

    _is_saving = False

    def _draw_saving(self) -> Iterator[Block]:
        replaces = self._holds_a_save()
        yield blocks.row(
            blocks.entry("folder", "Folder"),
            blocks.checkbox("changed_only", "Only the changed tensors"),
            blocks.button("Replace the save" if replaces else "Write", "save", self._folder * replaces, primary=True),
            blocks.button("Close", "toggle_saving"),
        )
        tensors = [slots[0].tensor for slots in self.outline.tree.aliases.values()]
        size = bytes_text(sum(element_count(tensor) * tensor.dtype.itemsize for tensor in tensors))
        is_stream = is_paired(self.outline.context) and not self.changed_only
        yield blocks.text(
            f"Writes the weights ({'up to' if self.changed_only else 'about'} {size}) to "
            f"{'safetensors shards' if is_stream else WEIGHTS}, {counted(len(self.wb.recipe), 'step')} to {RECIPE}, "
            f"and masks, frozen flags and rates to {EXTRAS} and {MANIFEST}, in '{as_path(self._folder).absolute()}'."
            + " It replaces the earlier save there."
            * replaces,
            "muted",
        )
        yield blocks.code(self._saving_code(overwrite=False))

    @property
    def _folder(self) -> str:
        return self.folder.strip().strip("'\"")  # a copied path often comes in quotes

    def _holds_a_save(self) -> bool:
        return bool(self._folder) and os.path.isfile(as_path(self._folder) / MANIFEST)

    def _saving_code(self, *, overwrite: bool) -> str:
        options = {"changed_only": self.changed_only, "overwrite": overwrite}
        return call("wb.save", [self._folder], {name: True for name, given in options.items() if given})

    def _context(self) -> object:
        return super()._context(), self.folder

    @action
    def toggle_saving(self) -> None:
        self._is_saving = not self._is_saving

    @action
    def save(self, agreed_for: str = "", overwrite: bool = False) -> str | None:
        """`agreed_for` is the folder in which the user has been told that something will be replaced."""
        folder = self._folder
        if (overwrite or self._holds_a_save()) and agreed_for != folder:
            raise WorkbenchError(f"Nothing was written: '{folder}' holds an earlier save. Look, and click again.")
        try:
            self.wb.save(folder, changed_only=self.changed_only, overwrite=overwrite)
        except NotOurs as error:
            text = f"Nothing was written: '{error.path}' exists, and is not from an earlier save."
            retry = {"label": "Overwrite the files in the way", "action": ["save", folder, True]}
            self._say({"tone": "error", "text": text, "retry": retry})
            return None
        self.live.editor.announce(self._saving_code(overwrite=overwrite))
        return f"Saved. To get it back: {call('workbench.restore', [folder])[:-1]}, original_model)"
