"""The Replace tab."""

from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import Any

import traitlets

from workbench.base.errors import WorkbenchError, quoted
from workbench.base.formatting import counted
from workbench.model.running.context import structure_signature
from workbench.surgery.replacing.edit import Replace
from workbench.surgery.replacing.head import ReplaceHead
from workbench.surgery.replacing.registry import REPLACEMENTS, Option
from workbench.surgery.report import Report
from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.panel import Panel, action


class ReplacePanel(Panel):
    """Gives the model a head with `num_classes`, or swaps picked layers for the `replacement` with its `options`."""

    title = "Replace"
    tab_group = "Edit"
    position = 30
    previewed = ("num_classes",)
    num_classes = traitlets.Int(10).tag(sync=True)
    replacement = traitlets.Unicode("").tag(sync=True)
    options = traitlets.Dict().tag(sync=True)

    _own_head: tuple[Hashable, list[str], str] = (None, [], "")  # for one structure: its layers, or why it has none

    def draw(self) -> Iterator[Block]:
        yield from self._head()
        yield self.heading("replace layers")
        offered = self._offered()
        if not offered:
            yield blocks.text("Pick a layer in the tree to see what it can be replaced with.", "muted")
            return
        if self.replacement not in offered:
            self.replacement = next(iter(offered))
        chosen = REPLACEMENTS[self.replacement]
        self.options = {name: self._kept(name, option) for name, option in chosen.options.items()}
        names = {name: f"{name.replace('_', ' ')} ({counted(count, 'layer')})" for name, count in offered.items()}
        fields = [_field(name, option) for name, option in chosen.options.items()]
        yield blocks.row(blocks.choice("replacement", "Replacement", names), *fields)
        yield blocks.text(chosen.description.replace("`", ""), "muted")
        yield blocks.row(blocks.button("Replace", "replace", primary=True))

    def _head(self) -> Iterator[Block]:
        context, tree = self.outline.context, self.outline.tree
        if self._own_head[0] != (key := (structure_signature(tree), id(context.example))):
            self._own_head = key, *self._head_of(ReplaceHead(self.num_classes))  # a library takes a while to answer
        _, paths, problem = self._own_head
        if use_pick := not paths and self.target is not None:
            paths, problem = self._head_of(ReplaceHead(self.num_classes, self.target))
        elif not paths:
            problem = f"{problem.partition('. ')[0].rstrip('.')}. Pick the layer in the tree."
        yield blocks.text("New head", "heading")
        yield blocks.text(
            f"Replaces {quoted(paths)} with a fresh, trainable classifier." if paths else problem, "muted"
        )
        yield blocks.row(
            blocks.number("num_classes", "Classes", whole=True),
            blocks.button("Replace head", "replace_head", use_pick, primary=True, disabled=not paths),
        )

    def _head_of(self, edit: ReplaceHead) -> tuple[list[str], str]:
        try:
            return edit.places(self.outline.context, self.outline.tree), ""
        except WorkbenchError as error:
            return [], str(error)

    def _offered(self) -> dict[str, int]:
        """The replacements that fit the selection, and how many layers each would replace."""
        counts = {}
        for name in REPLACEMENTS:
            with suppress(WorkbenchError):
                counts[name] = sum(bool(layer.path) for layer in Replace(self.selection, name)._places(self.selection))
        return {name: count for name, count in counts.items() if count}

    def _kept(self, name: str, option: Option) -> Any:
        value = self.options.get(name, option.default)
        numbers = {type(value), type(option.default)} <= {int, float}
        fits = value in option.choices if option.choices else numbers or isinstance(value, type(option.default))
        return value if fits or option.default is None else option.default

    @action
    def replace_head(self, use_selection: bool = False) -> Report:
        return self.wb.replace_head(self.num_classes, target=self.target if use_selection else None)

    @action
    def replace(self) -> Report:
        return self.wb.replace(self.selection, self.replacement, **self.options)


def _field(name: str, option: Option) -> Block | None:
    trait, label, default = f"options.{name}", name.replace("_", " "), option.default
    if option.choices:
        return blocks.choice(trait, label, option.choices)
    if isinstance(default, bool):
        return blocks.checkbox(trait, label)
    if default is None or isinstance(default, int | float):
        return blocks.number(trait, label, whole=isinstance(default, int), optional=default is None)
    return blocks.entry(trait, label) if isinstance(default, str) else None
