"""What the checkpoint explorer and the diff share: a header, a tree of names, and a panel about what is picked."""

from collections.abc import Sequence
from typing import Any

import traitlets

from workbench.base.errors import WorkbenchError, did_you_mean, quoted
from workbench.checkpoints.rules import matching
from workbench.views.listing import printable
from workbench.views.name_tree import NameTree
from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.panel import Panel
from workbench.widgets.screen import Frame
from workbench.widgets.tree_view import Badge, Column, Rows, TreeView


class NamesView(TreeView):
    def __init__(self, names: NameTree) -> None:
        self.names = names
        super().__init__()

    def show_columns(self, columns: Sequence[Column], marks: Sequence[tuple[Badge, ...]]) -> None:
        tree = self.names
        self.show_rows(
            Rows(tree.paths, tree.parents, columns, marks, [item is not None for item in tree.items], "Name")
        )

    def matching(self, query: str) -> Sequence[str]:
        if query.startswith(("kind:", "class:", "before:")):
            raise WorkbenchError("With no model there are only names. Filter by text, a glob or re:.")
        return matching(query, self.names.paths[1:], "this tree", required=False)


class Headline(Panel):
    def __init__(self) -> None:
        self._lines: list[Block] = []
        super().__init__()
        self.add_class("wb-header")

    def show(self, parts: Sequence[str], notes: Sequence[str]) -> None:
        self._lines = [blocks.row(*blocks.headline(*map(printable, parts)))]
        self._lines += [blocks.text(printable(" ".join(notes)), "muted")] if notes else []
        self._send_drawing()

    def draw(self) -> list[Block]:
        return self._lines


class PickedPanel(Panel):
    """A panel about what is picked in a tree of names."""

    def __init__(self, tree: NamesView) -> None:
        self.tree = tree
        super().__init__()
        tree.observe(lambda _: self.later(self.redraw), names="selected")

    @property
    def items(self) -> list[int]:
        return self.tree.names.picked(self.tree.selected)

    def heading(self, about: str = "") -> Block:
        known = [path for path in self.tree.selected if path and path in self.tree.names.row_of]
        subject = quoted(known, 2).replace("'", "") or "Everything"
        return blocks.text(f"{subject}: {about}", "heading")


class Browser(Frame):
    """`selected` holds the fewest paths that cover what is picked, and can be assigned, observed and linked."""

    selected = traitlets.List(traitlets.Unicode())

    def __init__(self, header: Headline, panel: PickedPanel) -> None:
        self.header, self.tree, self.panel = header, panel.tree, panel
        side = Frame("wb-side", Frame("wb-holder", panel))
        super().__init__("wb-screen", header, Frame("wb-body", self.tree, side))
        traitlets.link((self.tree, "selected"), (self, "selected"))

    @traitlets.validate("selected")
    def _check_paths(self, proposal: Any) -> Any:
        for path in proposal["value"]:
            if path not in self.tree.names.row_of:
                raise WorkbenchError(f"The tree has no {path!r}.{did_you_mean(path, self.tree.names.paths)}")
        return proposal["value"]
