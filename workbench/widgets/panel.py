"""A panel: a form of traits, a `draw` method that returns blocks, and actions that call the Python API."""

import json
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar, TypeVar

import traitlets

from workbench.base.errors import WorkbenchError, quoted
from workbench.base.interrupts import interrupt_safe, raise_pending_interrupt, uninterrupted
from workbench.base.progress import reporting_to
from workbench.editing.history import TrainedSince
from workbench.facade.methods import WorkbenchMethods
from workbench.model.structure.selection import Selection
from workbench.surgery.report import Report
from workbench.views.json_data import as_json_data
from workbench.views.outline import Outline
from workbench.widgets import assets, blocks
from workbench.widgets.blocks import Block
from workbench.widgets.clicks import Click
from workbench.widgets.component import Component, error_text
from workbench.widgets.kernel import kernel
from workbench.widgets.steering import without_controls

Method = TypeVar("Method", bound=Callable[..., Any])

PANELS: dict[str, type["Panel"]] = {}  # the tabs of the screen


def action(method: Method) -> Method:
    """Lets the browser call this method. A report or text that it returns is shown in the panel."""
    method.is_action = True  # type: ignore[attr-defined]
    return method


class Panel(Component):
    """Its public traits, tagged `sync=True`, are its form. A subclass with a `title` is a tab of the screen."""

    title: ClassVar[str] = ""
    tab_group: ClassVar[str] = ""  # such as "Edit"; with none, it is a group of its own
    position: ClassVar[int] = 50  # within the group
    previewed: ClassVar[tuple[str, ...]] = ()  # traits whose change needs no new drawing from Python
    follows_selection: ClassVar[bool] = True
    in_screen = False  # and not in a layout of the user's own
    steers: ClassVar[bool] = False  # its controls are for a running loop too, and are disabled if that cannot take them

    _esm = assets.script("panel.js")
    _css = assets.styles("screen.css", "panel.css")
    _drawing = traitlets.Unicode("").tag(sync=True)
    _message = traitlets.Dict().tag(sync=True)
    _earlier_failures = traitlets.List(traitlets.Unicode()).tag(sync=True)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if vars(cls).get("title"):
            PANELS[cls.title] = cls

    def __init__(self, wb: WorkbenchMethods | None = None, **traits: Any) -> None:
        self._in_drawing = False
        self._message_is_of: object = None
        self._progress_sent = 0.0
        self._set_by: dict[str, str] = {}  # the last click to change each field
        self._failures: list[str] = []  # of clicks that the next one followed too soon for them to be read
        if isinstance(tree := getattr(self, "tree", None), Component):
            traits["_pick_id"] = tree._pick_id
        super().__init__(wb, **traits)
        self.observe(self._form_changed, names=[name for name in self._fields if name not in self.previewed])

    @property
    def _fields(self) -> list[str]:
        return [name for name in self.keys if not name.startswith("_") and not hasattr(Component, name)]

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
            if self.steers and self.live.is_looping and not self.live.screen.watching.is_steered:
                drawn = without_controls(drawn)
        except WorkbenchError as error:  # what was drawn so far stays, so the form can still be put right
            drawn.append(blocks.text(str(error), "warning"))
        except BaseException:
            drawn.append(blocks.row(blocks.text("Unfinished.", "muted"), blocks.button("Draw again", "draw_again")))
            raise
        finally:
            with uninterrupted():
                pick = self._live.screen.selected_roots if self._live and self.follows_selection else None
                about = {"revision": self._revision(), "pick": pick, "fields": self._fields, "live": self.previewed}
                self._drawing = json.dumps(about | {"blocks": as_json_data(drawn)}, separators=(",", ":"))

    @action
    def draw_again(self) -> None:
        """Any action ends with a drawing."""

    def answer(self, question: Any) -> tuple[Any, Sequence[bytes]]:
        """Plain data and buffers for a block that calls `context.ask`. It must not change the model."""
        raise NotImplementedError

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

    def show_busy(self, busy: bool) -> None:
        super().show_busy(busy and not (self.steers and self.live.screen.watching.is_steered))

    def on_change(self, *, selection_only: bool = False) -> None:
        if self._message_is_of != self._context():
            self._message = {}
        if self.follows_selection or not selection_only:
            self.redraw()

    def on_message(self, message: dict[str, Any]) -> None:
        if message["type"] == "ask":
            self._reply(message["id"], message["question"])
            return
        click = Click(**{name: value for name, value in message.items() if name != "type"})
        try:
            self._failures = self._failures if click.unanswered else []
            self._earlier_failures, self._message = list(self._failures), {}
            with interrupt_safe():
                self._handle(click)
        finally:
            with uninterrupted():
                self.send({"type": "done", "id": click.id})

    def _reply(self, number: object, question: Any) -> None:
        reply: dict[str, Any] = {"error": "Interrupted."}
        buffers: Sequence[bytes] = ()
        try:
            answer, buffers = self.answer(question)
            reply = {"answer": as_json_data(answer)}
        except Exception as error:
            reply = {"error": error_text(error)}
        finally:
            self.send({"type": "answer", "id": number, **reply}, list(buffers))

    def _handle(self, click: Click) -> None:
        revision, form = self._revision(), None
        try:
            self._restore(click)
            form = {name: self.get_state(name) for name in self._fields}
            with self._live.clicking() if self._live else nullcontext(), reporting_to(self.show_progress):
                outcome = getattr(self, click.action[0])(*click.action[1:])
            raise_pending_interrupt()
        except KeyboardInterrupt:
            self._fail(click, self._interrupted(revision))
            if kernel().busy:
                raise  # it was meant for the cell too
        except TrainedSince as error:
            self._fail(click, str(error), retry={"label": "Go ahead anyway", "action": [*click.action, True]})
        except Exception as error:
            self._fail(click, error_text(error))
        else:
            if isinstance(outcome, Report):
                self._say({"tone": "done", "text": outcome._headline(), "notes": outcome._remarks()})
            elif isinstance(outcome, str):
                self._say({"tone": "done", "text": outcome})
        if self._live is not None and revision != self._revision():
            self._live.draw_changes()
        else:
            self.redraw()
        self._set_by |= {name: click.id for name, state in (form or {}).items() if self.get_state(name) != state}

    def _restore(self, click: Click) -> None:
        """Make the pick and the form what they were on screen, or refuse the click."""
        if not getattr(getattr(self, click.action[0], None), "is_action", False):
            raise WorkbenchError(f"{type(self).__name__} has no action {click.action[0]!r}.")
        if self._live is not None:
            self._live.clicks.check(click, uses_names=self.follows_selection)
        if click.pick is not None and self.follows_selection:
            self._take_pick(list(click.pick))  # first, since a drawing may adapt the form to the pick
        # A field that an earlier click has set was out of date on screen.
        unseen = {name for name, setter in self._set_by.items() if setter in click.unanswered} - {*click.entered}
        self.enter({name: click.form[name] for name in self._fields if name in click.form and name not in unseen})

    def _take_pick(self, names: list[str]) -> None:
        for tree in self._live.components if self._live else [getattr(self, "tree", None)]:
            if isinstance(tree, Component) and "selected" in tree.keys and tree._pick_id == self._pick_id:
                tree.enter({"selected": names})
        kernel().run_jobs()
        if self._live is not None and set(self._live.screen.selected_roots) != set(names):
            self._live.screen.select(names)

    def _interrupted(self, revision: int) -> str:
        if self._live is None:
            return "Interrupted."
        if self._revision() == revision:
            return "Interrupted. The model is as it was."
        return f"Interrupted after the model had changed, so this stands: {self._live.screen.last_code}"

    def _fail(self, click: Click, text: str, **more: Any) -> None:
        self._say({"tone": "error", "text": text, **more})
        self._failures.append(named := f"{click.label or click.action[0]}: {text}")
        if self._known_hidden and self._live is not None:  # the user has moved on to another tab
            for other in [each for each in self._live.components if isinstance(each, Panel) and each.watched][:1]:
                other._say({"tone": "error", "text": f"{self.title}, {named}"})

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
