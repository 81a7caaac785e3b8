"""The whole screen: header, tree, tabs of panels, and the code of the last edit."""

from typing import Any

import ipywidgets
import traitlets

from workbench.base.errors import WorkbenchError, quoted
from workbench.facade.methods import WorkbenchMethods
from workbench.views.collection import without_collection
from workbench.widgets.component import screen_state_of
from workbench.widgets.header import CodeLine, Header
from workbench.widgets.layer_tree import LayerTree
from workbench.widgets.live import Live
from workbench.widgets.navigation import Navigation
from workbench.widgets.output import widget_bundle
from workbench.widgets.panel import PANELS, Panel


class Frame(ipywidgets.Box):  # type: ignore[misc]
    """A box that `static/screen.css` lays out, and that closes its contents with it."""

    def __init__(self, style: str, *children: ipywidgets.Widget) -> None:
        super().__init__(children, _dom_classes=[style])

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return widget_bundle(self) if self.comm else None

    def close(self) -> None:
        if getattr(self, "comm", None) is not None:
            for child in (*self.children, self.layout):
                child.close()
        super().close()


class Screen(Frame):
    """What a workbench shows as the last line of a cell. `tab` is the title of the open panel.

    Setting it to the name of a group, such as "Edit", opens the group's first tool.
    """

    tab = traitlets.Unicode()

    def __init__(self, wb: WorkbenchMethods) -> None:
        self._panels: dict[str, Panel] = {}
        with Live.of(screen_state_of(wb)).one_outline(), without_collection():
            self.tree = LayerTree(wb)
            self._tabs = Navigation(wb)
            self._holder = Frame("wb-holder")
            body = Frame("wb-body", self.tree, self._tabs, Frame("wb-side", self._holder))
            super().__init__("wb-screen", Header(wb), body, CodeLine(wb))
            traitlets.link((self._tabs, "tab"), (self, "tab"))

    def panel(self, title: str) -> Panel:
        """The panel of a tab. It is made on first use."""
        if title not in self._panels:
            panel = self._panels[title] = PANELS[self._known(title)](self._tabs.wb)
            panel.in_screen = True
            panel.add_class("-".join(["wb-tool", *title.split()]))
        return self._panels[title]

    def _known(self, title: str) -> str:
        if title not in self._tabs.titles:
            raise WorkbenchError(f"There is no tab {title!r}. The tabs are {quoted(self._tabs.titles, 30)}.")
        return title

    @traitlets.validate("tab")
    def _check_tab(self, proposal: Any) -> str:
        title = proposal["value"]
        return self._known(title if title in self._tabs.titles else self._tabs.groups.get(title, [title])[0])

    @traitlets.observe("tab")
    def _tab_changed(self, change: object) -> None:
        self._tabs.later(self._open_tab)

    def _open_tab(self) -> None:
        if (opened := self.panel(self.tab)) not in self._holder.children:
            for panel in self._holder.children:
                panel.on_hidden()
            opened.live.highlight_coupled()  # in place of what the last tab pointed out
            self._holder.children = [opened]

    def close(self) -> None:
        for panel in self._panels.values():
            panel.close()
        super().close()
