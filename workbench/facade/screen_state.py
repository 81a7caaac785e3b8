"""The state of a workbench's screen, which its methods and its widgets share. It imports no widget library."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

from workbench.base.errors import WorkbenchError
from workbench.editing.editor import Editor, EditorEvent
from workbench.editing.quality import monitor_of
from workbench.editing.script import entry_code
from workbench.facade.watched_run import WatchedRun
from workbench.model.structure.selection import Selection
from workbench.model.structure.targets import Target
from workbench.model.structure.tree import Tree

ScreenEvent = Literal["model", "selection", "refresh", "poll", "steer", "loop", "tab", "closed"]


class ScreenState:
    """The pick, the tab, the header's figures, the code line and the watched run. It listens to the editor."""

    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        self.listeners: list[Callable[[ScreenEvent], None]] = []
        self.header_items: dict[str, Callable[[], str]] = {}  # figures that custom panels add to the header
        self.tab = ""  # the one that was last asked for from Python
        self.selected_roots: list[str] = []
        self.watching = WatchedRun(self)
        done = editor.history.done
        latest = done[-1].steps if done else list(editor.recipe())[-1:]  # an assembled model has a step from the start
        self.last_code = entry_code(latest) if latest else ""
        self._selected: Any = []
        editor.listeners.append(self)

    @staticmethod
    def of(editor: Editor) -> "ScreenState":
        """The editor's one screen state, made on first use. A closed workbench has none."""
        editor.context  # noqa: B018  (raises if it is closed)
        return next((each for each in editor.listeners if isinstance(each, ScreenState)), None) or ScreenState(editor)

    def __call__(self, event: EditorEvent) -> None:
        self.last_code = event.code or self.last_code
        if event.code:
            self.watching.note_edit(event.code)
        self._notify(event.kind)
        if event.kind == "closed":
            self.watching.close()
            self.listeners.clear()
            self.header_items.clear()

    def _notify(self, event: ScreenEvent) -> None:
        for listener in list(self.listeners):
            listener(event)

    def header_figures(self) -> list[str]:
        """What the header shows after the model's totals."""
        figures = [monitor_of(self.editor).headline(self.editor), self.watching.headline()]
        return [text for text in (*figures, *(item() for item in self.header_items.values())) if text]

    def open_tab(self, title: str) -> None:
        self.tab = title
        self._notify("tab")

    def refresh(self) -> None:
        """Ask the widgets to look for changes that did not come through the editor."""
        self._notify("refresh")

    def poll(self) -> None:
        """Let the widgets handle clicks that are not edits, such as a change of tab, from inside a long cell."""
        self._notify("poll")

    def steer(self) -> None:
        """Let the waiting clicks act, from inside a cell. Weights that have trained since a click do not refuse it."""
        self._notify("steer")

    def note_loop(self) -> None:
        """The watched loop has started, ended or paused, or has turned out to be steerable."""
        self._notify("loop")

    def selection(self, tree: Tree | None = None) -> Selection:
        """What is picked. Layers that have since left the model are dropped."""
        resolver = self.editor.context.resolver(tree)
        picked = resolver.lenient(self.selected_roots)
        with suppress(WorkbenchError):  # the pattern no longer matches, and the paths serve
            if self._selected != self.selected_roots and (described := resolver.select(self._selected)) == picked:
                return described  # as the user put it, which makes shorter code than a list of paths
        return picked

    def select(self, target: Target | None, tree: Tree | None = None) -> None:
        if target is None or (isinstance(target, Selection | list | tuple | set) and not len(target)):
            self._selected, self.selected_roots = [], []
        else:
            selection = self.editor.context.resolver(tree).select(target)
            self._selected, self.selected_roots = selection._spec, selection.roots
        self._notify("selection")
