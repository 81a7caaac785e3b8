"""What the tree and the panels share: their life cycle, and the path from a message to a handler."""

import uuid
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import anywidget
import traitlets

from workbench.base.errors import WorkbenchError, describe_error
from workbench.facade.methods import WorkbenchMethods
from workbench.facade.screen_state import ScreenState
from workbench.views.collection import without_collection
from workbench.widgets.kernel import kernel
from workbench.widgets.live import Live
from workbench.widgets.output import widget_bundle


class Component(anywidget.AnyWidget):
    """A widget that draws only once a browser shows it. With a workbench, it follows that workbench's model."""

    drawing_order: ClassVar[int] = 1
    _status = traitlets.Dict().tag(sync=True)  # `busy`, and `closed` with the reason
    _saved_view = traitlets.Dict().tag(sync=True)
    _pick_id = traitlets.Unicode().tag(sync=True)  # the same for a tree and the panels that work on its pick

    def __init__(self, wb: WorkbenchMethods | None = None, **traits: Any) -> None:
        self.comm = None  # so that a refusal below leaves something that can be closed
        self._wb = wb
        self._live = None if wb is None else Live.of(screen_state_of(wb))
        self.watched = self._known_hidden = False
        traits.setdefault("_pick_id", self._live.id if self._live else uuid.uuid4().hex)
        super().__init__(**traits)
        self.add_class("wb-component")
        if self._live is not None:
            self._live.add(self)
        self.on_msg(self._received)

    @property
    def wb(self) -> WorkbenchMethods:
        if self._wb is None:
            raise WorkbenchError(f"This {type(self).__name__} has no open workbench.")
        return self._wb

    @property
    def live(self) -> Live:
        return self._live or Live.of(self.wb._screen)

    def on_change(self, *, selection_only: bool = False) -> None:
        """The model or the selection has changed."""

    def on_highlight(self, names: Sequence[str]) -> None:
        """Another widget wants these layers pointed out."""

    def on_tab_asked(self, title: str) -> None:
        """Python wants this tab open."""

    def on_shown(self) -> None:
        """A browser has put the widget on screen."""
        self.watched, self._known_hidden = True, False

    def on_hidden(self) -> None:
        self.watched, self._known_hidden = False, True

    def _presume_shown(self) -> None:
        """While a cell runs, the browser may have no way to say that it shows this widget."""
        self.watched = self.watched or not self._known_hidden

    def on_message(self, message: dict[str, Any]) -> None:
        """Any other message from the browser."""

    def show_error(self, text: str) -> None:
        raise NotImplementedError

    def show_busy(self, busy: bool) -> None:
        if self.watched or self._status.get("busy"):  # it may have been hidden while the cell ran
            self._status = {"busy": busy}

    def later(self, work: Callable[[], None], *, edits: bool = False) -> None:
        """Run this when the kernel allows, with any error shown in the widget."""
        kernel().submit(lambda: self.guarded(work) if "closed" not in self._status else None, edits=edits, owner=self)

    def guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except KeyboardInterrupt:
            if kernel().busy:
                raise  # it was meant for the cell
            self.show_error("Interrupted while reading the model.")
        except Exception as error:
            self.show_error(error_text(error))

    def set_state(self, sync_data: dict[str, Any]) -> None:
        """What the user enters after a click takes effect after that click, however long the click waits."""
        behind = {name: value for name, value in sync_data.items() if self._is_behind_a_click(name)}
        if len(behind) < len(sync_data):
            super().set_state({name: value for name, value in sync_data.items() if name not in behind})
        if behind:
            self.later(lambda: self._enter_late(behind), edits=True)
        kernel().acknowledge_update()

    def _is_behind_a_click(self, trait: str) -> bool:
        return kernel().has_edits(None if trait == "selected" else self)

    def _enter_late(self, values: dict[str, Any]) -> None:
        self.enter(values)
        self.later(lambda: self.send_state(list(values)), edits=True)  # the click may have sent other values

    def enter(self, values: dict[str, Any]) -> None:
        """Take these values from the browser now."""
        if changed := {name: value for name, value in values.items() if self.get_state(name)[name] != value}:
            super().set_state(changed)

    def _received(self, widget: object, message: dict[str, Any], buffers: object) -> None:
        if message.get("type") == "shown":
            self.later(self._shown)
        else:
            self.later(lambda: self.on_message(message), edits=message.get("type") == "action")

    @without_collection()
    def _shown(self) -> None:
        self.on_shown()
        if self._live is not None and self.drawing_order:  # not for the tree, whose rows in view come first
            self._live.note_state()

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return widget_bundle(self) if self.comm else None

    def retire(self, reason: str) -> None:
        """Let go of the model, and leave the last picture on screen with the reason."""
        self._status = {"closed": reason}
        self.watched = False
        if self._live is not None:
            self._live.remove(self)
        self._wb = self._live = None

    def close(self) -> None:
        if self.comm is not None:
            self.retire("This widget is closed.")
            self.layout.close()
        super().close()


def error_text(error: Exception) -> str:
    return str(error) if isinstance(error, WorkbenchError) else describe_error(error)


def screen_state_of(wb: object) -> ScreenState:
    if not isinstance(wb, WorkbenchMethods):
        raise WorkbenchError(f"A widget takes a Workbench, but got a {type(wb).__name__}. Use Workbench(model).")
    return wb._screen
