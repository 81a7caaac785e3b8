"""A widget as a cell's output, with a static view for when the saved notebook is read with no kernel."""

import html
import uuid
from collections.abc import Sequence
from typing import Any, ClassVar

import ipywidgets
from IPython.display import publish_display_data

from workbench.editing.script import entry_code
from workbench.views.listing import Listing
from workbench.widgets.kernel import kernel
from workbench.widgets.live import Live

_WIDGET = "application/vnd.jupyter.widget-view+json"
_OUTPUT = ".jp-OutputArea-child"
# JupyterLab cannot fall back from a widget's output, so the static view is an output of its own, just before it.
_SAVED = f"{_OUTPUT}:has(.wb-saved)"
_HIDDEN = (
    f"{_SAVED}:has(+ {_OUTPUT} .wb-component):not(:has(.wb-saved > pre):has(+ {_OUTPUT} .wb-gone))",  # while it lives
    f"{_SAVED}:has(+ {_OUTPUT} .wb-gone) .wb-saved > :not(pre)",  # after a restart, the code is left to copy
    f"{_SAVED} + {_OUTPUT}:has(> .jp-OutputArea-output.lm-Panel):not(:has(> .lm-Panel > *))",  # "model not found"
)
_STYLE = f"<style>{','.join(_HIDDEN)}{{display:none}}</style>"
_HINT = "A static view. Run the cell for the interactive one."


def output_bundle(shown: object, widget: ipywidgets.Widget, text: str, html: str) -> dict[str, Any]:
    """The output for an object that makes a widget to show itself. Running the cell again closes the widget."""
    kernel().when_output_goes(shown, widget.close)
    return _bundle(widget, text, html)


def widget_bundle(widget: ipywidgets.Widget) -> dict[str, Any]:
    """The output for one of our widgets that the user made, and may show again."""
    part = _live_part(widget)
    outline = part.live.outline if part else vars(widget).get("outline")
    listing = outline.listing() if outline else Listing([type(widget).__name__], (), (), (), ())
    return _bundle(widget, listing.text(), listing.html())


def _bundle(widget: ipywidgets.Widget, text: str, page: str) -> dict[str, Any]:
    view = {_WIDGET: {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}}
    if not kernel().is_asked_by_jupyterlab:
        return {"text/plain": text, "text/html": page, **view}
    if (part := _live_part(widget)) is None:
        publish_display_data(_saved(widget.model_id, text, page))
    else:
        SavedView(part, widget.model_id, text, page)
    return {"text/plain": "", **view}  # which is what GitHub shows


def _live_part(widget: ipywidgets.Widget) -> Any:
    """The first component in it that follows a workbench, if there is one."""
    if getattr(widget, "_live", None):
        return widget
    return next(filter(None, map(_live_part, getattr(widget, "children", ()))), None)


def _saved(model_id: str, text: str, page: str, code: str = "") -> dict[str, str]:
    if code:
        text, page = f"{text}\n\n{code}", f"{page}<pre><code>{html.escape(code)}</code></pre>"
    attributes = f'class="wb-saved tex2jax_ignore mathjax_ignore" data-widget="{model_id}"'  # see static/reloading.js
    page = f"<div {attributes}>{page}<p><i>{_HINT}</i></p>{_STYLE}</div>"
    return {"text/plain": text, "text/html": page}


class SavedView:
    """The static view of a workbench. It follows the model through its display id, until its cell runs again."""

    drawing_order: ClassVar[int] = 2  # after the header, whose statistics it shares
    watched = False

    def __init__(self, part: Any, model_id: str, text: str, page: str) -> None:
        live: Live = part.live
        self._part, self._live, self._revision = part, live, live.editor.revision
        self._id, self._model_id = uuid.uuid4().hex, model_id
        self._publish(text, page, update=False)
        live.components.append(self)
        kernel().when_output_goes(self, lambda: self.retire(""))

    @property
    def _is_watched(self) -> bool:
        return any(component.watched for component in self._live.components)

    def _code(self) -> str:
        clicked = self._live.clicks.entries
        lines = [
            entry_code(each.steps) + "  # by a click" * (each in clicked) for each in self._live.editor.history.done
        ]
        return "\n".join(lines)

    def _follow(self) -> None:
        if self._part.comm is None:
            self.retire("")
        else:
            self._part.guarded(self._update)

    def _update(self) -> None:
        if self._revision != (revision := self._live.editor.revision):
            listing = self._live.outline.listing(zeros=self._is_watched)
            data = self._publish(listing.text(headings=False), listing.html(), update=True)
            self._part._saved_view = {"id": self._id, "data": data}  # a page that was reloaded knows no display ids
            self._revision = revision

    def _publish(self, text: str, page: str, *, update: bool) -> dict[str, str]:
        data = _saved(self._model_id, text, page, self._code())
        publish_display_data(data, {"workbench": self._id}, transient={"display_id": self._id}, update=update)
        return data

    def on_change(self, *, selection_only: bool = False) -> None:
        if self._is_watched:
            self._follow()

    def show_busy(self, busy: bool) -> None:
        if not busy:  # in Run All, the browser may not yet have said that it shows the widget
            self._follow()

    def retire(self, reason: str) -> None:
        self._live.remove(self)

    def on_highlight(self, names: Sequence[str]) -> None: ...
    def on_tab_asked(self, title: str) -> None: ...
