"""A panel: a form of traits, a `draw` method that returns blocks, and actions that call the Python API."""

import json
import time
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, TypeVar

import traitlets

from workbench.base.errors import WorkbenchError, quoted
from workbench.base.progress import reporting_to
from workbench.editing.history import TrainedSince
from workbench.facade.methods import WorkbenchMethods
from workbench.model.structure.selection import Selection
from workbench.surgery.report import Report
from workbench.views.outline import Outline
from workbench.widgets import assets, blocks
from workbench.widgets.blocks import Block
from workbench.widgets.component import Component

Method = TypeVar("Method", bound=Callable[..., Any])

PANELS: dict[str, type["Panel"]] = {}  # the tabs of the screen


def action(method: Method) -> Method:
    """Lets the browser call this method. A report or text that it returns is shown in the panel."""
    method.is_action = True  # type: ignore[attr-defined]
    return method


class Panel(Component):
    """Its public traits, tagged `sync=True`, are its form. A subclass with a `title` is a tab of the screen."""

    title: ClassVar[str] = ""
    position: ClassVar[int] = 50  # among the tabs
    previewed: ClassVar[tuple[str, ...]] = ()  # traits whose change needs no new drawing from Python
    follows_selection: ClassVar[bool] = True

    _esm = assets.script("panel.js")
    _css = assets.styles("screen.css", "panel.css")
    _drawing = traitlets.Unicode("").tag(sync=True)
    _message = traitlets.Dict().tag(sync=True)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if vars(cls).get("title"):
            PANELS[cls.title] = cls

    def __init__(self, wb: WorkbenchMethods | None = None, **traits: Any) -> None:
        self._in_drawing = False
        self._message_is_of: object = None
        self._progress_sent = 0.0
        super().__init__(wb, **traits)
        form = [name for name in self.keys if not name.startswith("_") and name not in (*self.previewed, "layout")]
        self.observe(self._form_changed, names=form)

    def draw(self) -> Iterable[Block | None]:
        """The panel's contents, from `self.outline`, `self.selection` and its traits. It must not change the model."""
        raise NotImplementedError

    @property
    def outline(self) -> Outline:
        return self.live.outline

    @property
    def selection(self) -> Selection:
        """What is picked in the tree, or the whole model if nothing is."""
        return self.live.selection

    @property
    def target(self) -> Selection | None:
        """What is picked, as an edit's argument."""
        return self.wb.selection or None

    def heading(self, about: str = "") -> Block:
        """A first line that says what the panel is working on."""
        roots = self.selection.roots
        subject = "The whole model" if roots == [""] else quoted(roots, 2).replace("'", "")
        return blocks.text(f"{subject}: {about}" if about else subject, "heading")

    def redraw(self) -> None:
        if self._in_drawing or not self.watched:
            return
        self._in_drawing = True
        try:
            self.guarded(self._send_drawing)
        finally:
            self._in_drawing = False

    def _send_drawing(self) -> None:
        drawn: list[Block] = []
        try:
            drawn.extend(block for block in self.draw() if block)
        except WorkbenchError as error:  # what was drawn so far stays, so the form can still be put right
            drawn.append(blocks.text(str(error), "warning"))
        drawing = {"revision": self._revision(), "blocks": blocks.as_json_data(drawn)}
        self._drawing = json.dumps(drawing, separators=(",", ":"))

    def show_progress(self, share: float | None, text: str = "") -> None:
        """Call this from a long action. The kernel's interrupt stops one."""
        if time.monotonic() - self._progress_sent > 0.1:
            self._progress_sent = time.monotonic()
            self.send({"type": "progress", "share": share, "text": text})

    def show_error(self, text: str) -> None:
        self._say({"tone": "error", "text": text})

    def on_shown(self) -> None:
        super().on_shown()
        self.on_change()

    def on_change(self, *, selection_only: bool = False) -> None:
        if self._message_is_of != self._context():
            self._message = {}
        if self.follows_selection or not selection_only:
            self.redraw()

    def on_message(self, message: dict[str, Any]) -> None:
        try:
            self._message = {}
            self.guarded(lambda: self._act(message["action"], message.get("revision")))
        finally:
            self.send({"type": "done"})

    def _act(self, call: list[Any], revision: int | None) -> None:
        method: Any = getattr(self, call[0], None)
        if not getattr(method, "is_action", False):
            raise WorkbenchError(f"{type(self).__name__} has no action {call[0]!r}.")
        if revision != self._revision():
            self.redraw()
            raise WorkbenchError("The model changed after you clicked, so nothing was done. Look, and click again.")
        try:
            with reporting_to(self.show_progress):
                outcome = method(*call[1:])
        except TrainedSince as error:
            retry = {"label": "Go ahead anyway", "action": [*call, True]}
            self._say({"tone": "error", "text": str(error), "retry": retry})
            return
        if isinstance(outcome, Report):
            self._say({"tone": "done", "text": outcome._headline(), "notes": outcome._remarks()})
        elif isinstance(outcome, str):
            self._say({"tone": "done", "text": outcome})
        if revision == self._revision():  # otherwise the edit has drawn it
            self.redraw()

    def _say(self, message: dict[str, Any]) -> None:
        self._message_is_of, self._message = self._context(), message

    def _revision(self) -> int:
        return self._live.editor.revision if self._live else 0

    def _context(self) -> object:
        """A message stays until the model or the selection moves on."""
        return self._revision(), self._live.screen.selected_roots if self._live else None

    def _form_changed(self, change: object) -> None:
        if not self._in_drawing:
            self.later(self.on_change)
