"""The Replace tab."""

from collections.abc import Iterator
from typing import Any

import traitlets

from workbench.base.errors import quoted
from workbench.base.formatting import counted
from workbench.model.structure.heads import find_heads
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
        yield blocks.row(blocks.choice("replacement", "With", names), *fields)
        yield blocks.text(chosen.description.replace("`", ""), "muted")
        yield blocks.row(blocks.button("Replace", "replace", primary=True))

    def _head(self) -> Iterator[Block]:
        outline = self.outline
        heads = find_heads(outline.tree, outline.trace.run_order if outline.trace else ())
        yield blocks.text("New head", "heading")
        found = f"Replaces {quoted([head.path for head in heads])} with a fresh, trainable classifier."
        yield blocks.text(found if heads else "No classifier was found. Pick the layer in the tree.", "muted")
        yield blocks.row(
            blocks.number("num_classes", "Classes", whole=True),
            blocks.button("Replace head", "replace_head", not heads, primary=True),
        )

    def _offered(self) -> dict[str, int]:
        """The replacements that fit the selection, and how many layers each would replace."""
        modules = self.selection.modules
        whole = [name for name in self.selection.roots if name and name in modules]
        counts = {
            name: len(whole) if each.applies_to is None else sum(map(each.applies, modules.values()))
            for name, each in REPLACEMENTS.items()
        }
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
