"""The first and last lines of the screen."""

from collections.abc import Iterator
from typing import Any

from workbench.facade.methods import WorkbenchMethods
from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.panel import Panel, action
from workbench.widgets.saving_form import SavingForm


class Header(SavingForm):
    """The model's totals, with Undo, Redo and Save. `folder` and `changed_only` are the arguments of `wb.save`."""

    follows_selection = False

    def __init__(self, wb: WorkbenchMethods, **traits: Any) -> None:
        super().__init__(wb, **traits)
        self.add_class("wb-header")
        self._send_drawing()  # for the first paint, before any statistics

    def on_tab_asked(self, title: str) -> None:
        self._presume_shown()

    def draw(self) -> Iterator[Block]:
        editor, outline = self.live.editor, self.outline
        figures = outline.headline(outline.zero_share(0) if self.watched else None)
        figures += self.live.screen.header_figures() if self.watched else []
        done, undone = (
            stack[-1].steps[-1].edit if stack else "" for stack in (editor.history.done, editor.history.undone)
        )
        yield blocks.row(
            *blocks.headline(*figures),
            blocks.button("Undo", "undo", disabled=not done, hint=done and f"Undo {done}"),
            blocks.button("Redo", "redo", disabled=not undone, hint=undone and f"Redo {undone}"),
            blocks.button("Save", "toggle_saving", hint="Write the model and its recipe to a folder"),
            {"type": "fill_window"},
        )
        if outline.problem:
            yield blocks.text(outline.problem, "warning")
        if self._is_saving:
            yield from self._draw_saving()

    @action
    def undo(self, force: bool = False) -> None:
        self.wb.undo(force=force)

    @action
    def redo(self, force: bool = False) -> None:
        self.wb.redo(force=force)


class CodeLine(Panel):
    """The code of the last edit."""

    follows_selection = False

    def __init__(self, wb: WorkbenchMethods) -> None:
        super().__init__(wb)
        self.add_class("wb-footer")
        self._send_drawing()

    def draw(self) -> Iterator[Block]:
        yield blocks.code(self.live.screen.last_code, placeholder="# The code of each edit appears here.")
