"""The two rows of tabs: groups, and the tools of the open group."""

import importlib
import pkgutil

import traitlets

from workbench.facade.methods import WorkbenchMethods
from workbench.widgets import assets, panels
from workbench.widgets.component import Component, screen_state_of
from workbench.widgets.panel import PANELS

_GROUPS = ("Look", "Edit", "Compress", "Train", "Files", "History")
# Named under their group's tab, so that a newcomer finds them without opening each group.
_EVERYDAY = ("Weights", "Freeze", "Replace", "Prune", "Slim", "Rates", "Load")


def tool_groups() -> dict[str, list[str]]:
    """The titles of the panels, by group. A panel that names no group is in the group of its own title."""
    for module in pkgutil.iter_modules(panels.__path__):
        importlib.import_module(f"{panels.__name__}.{module.name}")
    groups: dict[str, list[str]] = {name: [] for name in _GROUPS}
    for title in sorted(PANELS, key=lambda title: (PANELS[title].position, title)):
        groups.setdefault(PANELS[title].tab_group or title, []).append(title)
    return {name: titles for name, titles in groups.items() if titles}


class Navigation(Component):
    """`tab` is the title of the open tool. The browser works out its group."""

    _esm = assets.script("navigation.js")
    _css = assets.styles("navigation.css")
    _groups: "traitlets.List[dict[str, object]]" = traitlets.List().tag(sync=True)
    tab = traitlets.Unicode().tag(sync=True)

    def __init__(self, wb: WorkbenchMethods) -> None:
        self.groups = tool_groups()
        self.titles = [title for titles in self.groups.values() for title in titles]
        drawn = [
            {"name": name, "tools": titles, "everyday": [title for title in titles if title in _EVERYDAY]}
            for name, titles in self.groups.items()
        ]
        super().__init__(wb, tab=screen_state_of(wb).tab or _EVERYDAY[0], _groups=drawn)
        self.add_class("wb-tab-strip")

    def on_tab_asked(self, title: str) -> None:
        self.tab = title

    def show_error(self, text: str) -> None:
        self.send({"type": "error", "text": text})
