"""The display of a diff."""

import math
from collections.abc import Iterator
from typing import Any

from workbench.base.errors import WorkbenchError
from workbench.checkpoints.compare import Comparison, compare
from workbench.editing.editor import EditorEvent
from workbench.surgery.report import Report
from workbench.views.diff_outline import LOOKS, DiffOutline, Tally, change_text, detail_text, without_measure
from workbench.widgets import blocks
from workbench.widgets.blocks import MOST_ROWS, Block
from workbench.widgets.browsing import Browser, Headline, NamesView, PickedPanel
from workbench.widgets.extracting import Extracting
from workbench.widgets.output import output_bundle
from workbench.widgets.panel import action
from workbench.widgets.taking import Taking
from workbench.widgets.tree_view import Badge, Column

_MOST_MOVED = 8
_LARGEST_SHARE = 1e300  # JSON has no infinity


def _show_changes(outline: DiffOutline, view: NamesView) -> None:
    tree = view.names = outline.tree
    tallies = [outline.tally(tree.under(row)) for row in range(len(tree))]
    changes, cosines, masks = zip(*(tally.figures() for tally in tallies), strict=True)
    # Bars are scaled to the layer that moved most. A bias or a running mean may go past that.
    scale = _largest(outline.layers())
    shares = [None if t.kind == "statistics" else min(t.change.relative, _LARGEST_SHARE) for t in tallies]
    ranks = [None if item is None else share or 0.0 for item, share in zip(tree.items, shares, strict=True)]
    columns = [Column("Status", 96, [_word(tally) for tally in tallies], right=False, spare=2)]
    columns += [
        Column("Change", 84, changes, shares, full_bar=scale, values=ranks),
        Column("Cosine", 58, cosines, spare=1),
    ]
    columns += [Column("Mask", 54, masks, spare=3)] if any(masks) else []
    view.show_columns(columns, [_marks(tally) for tally in tallies])


def _word(tally: Tally) -> str:
    """A layer is "changed" only if a tensor under it is, so that the rows agree with the counts."""
    if tally.kind == "changed" and not tally.kinds["changed"]:
        return f"part {next(kind for kind in LOOKS if tally.kinds[kind])}"
    if tally.kind in ("statistics", "renamed") and tally.kinds["statistics"]:
        return "statistics only"
    return "part renamed" if tally.kind == "renamed" and tally.renamed < tally.kinds.total() else tally.kind


def _marks(tally: Tally) -> tuple[Badge, ...]:
    counts = {**tally.kinds, "renamed": tally.renamed, "statistics": 0}
    kinds = [kind for kind in LOOKS if kind == tally.kind or counts.get(kind)]
    tinted = tally.kind if tally.kind in LOOKS and LOOKS[tally.kind].tint else None
    return tuple(Badge(LOOKS[kind].symbol, kind, LOOKS[kind].color, tint=kind == tinted) for kind in kinds)


def _largest(layers: dict[str, Tally]) -> float:
    return max(filter(math.isfinite, (tally.change.relative for tally in layers.values())), default=0.0) or 1.0


def _chart(layers: dict[str, Tally]) -> Block:
    """Every series has a point or a gap for each layer, so that a click's index is the layer's."""
    places = range(len(layers))
    changes = [
        each.change.relative if each.change.count and not each.kinds["unreadable"] else math.nan
        for each in layers.values()
    ]
    lines = [blocks.series("change in %", places, [100 * change for change in changes])]
    for name, marked in without_measure(each.change for each in layers.values()).items():
        heights = dict.fromkeys(marked, 110 * _largest(layers))
        lines.append(blocks.series(name, places, [heights.get(at, math.nan) for at in places]) | {"marker": True})
    return blocks.lines(lines, x_label="layers by depth", y_label="Relative change, %", action="pick")


class _ChangePanel(PickedPanel, Extracting):
    def __init__(self, outline: DiffOutline, header: Headline) -> None:
        self._header, self._taking = header, Taking.of(outline.difference)
        super().__init__(NamesView(outline.tree))
        self._show(outline)
        if self._taking:
            self._taking.wb._editor.listeners.append(self._model_changed)

    def _show(self, outline: DiffOutline) -> None:
        self.contents, self._difference, self._extracted = outline, outline.difference, None
        _show_changes(outline, self.tree)
        self._header.show(outline.headline(), outline.notes())

    def _model_changed(self, event: EditorEvent) -> None:
        self.later(self.on_change)

    def _context(self) -> object:
        return self._taking.wb._editor.revision if self._taking else None

    def retire(self, reason: str) -> None:
        if self._taking and self._model_changed in (listeners := self._taking.wb._editor.listeners):
            listeners.remove(self._model_changed)
        self._taking = None
        super().retire(reason)

    def draw(self) -> Iterator[Block]:
        items = self.items
        tally, layers = self.contents.tally(items), self.contents.layers(items)
        yield self.heading(tally.text)
        if self._taking:
            yield from self._taking.draw(self.contents.difference, is_picked=bool(self.tree.selected))
        figures = dict(zip(("relative change", "cosine", "mask change"), tally.figures(), strict=True))
        if tally.change.differing:
            yield blocks.facts({label: text for label, text in figures.items() if text})
        moved = {name: each.change for name, each in layers.items() if each.change.differing}
        if len(layers) > 1 and (moved or tally.change.still_nan):
            yield _chart(layers)
        if len(layers) > 1 and moved:
            top = sorted(moved, key=lambda name: -moved[name].relative)[:_MOST_MOVED]
            shares = [min(moved[name].relative / _largest(layers), 1.0) for name in top]
            yield blocks.bars(top, shares, texts=[change_text(moved[name]) for name in top], label="Moved most")
        if moved and not self.tree.selected:
            yield from self._draw_ranks()
        entries = (self.contents.entries[item] for item in items)
        if rows := [[entry.name, entry.status, text] for entry in entries if (text := detail_text(entry))]:
            label = "Names, shapes and dtypes" + (f": the first {MOST_ROWS} of {len(rows):,}" * (len(rows) > MOST_ROWS))
            yield blocks.table(["Tensor", "Status", ""], rows[:MOST_ROWS], label=label, left=3)

    @action
    def pick(self, series: int, point: int) -> None:
        """Pick the layer at a point of the chart."""
        self.pick_layer(list(self.contents.layers(self.items))[point])

    def pick_layer(self, layer: str) -> None:
        tree, entries = self.tree.names, self.contents.entries
        for item in [item for item, entry in enumerate(entries) if entry.layer == layer][:1]:
            row = tree.items.index(item)
            self.tree.selected = [tree.paths[row if entries[item].name == layer else tree.parents[row]]]

    @action
    def take(self) -> Report:
        if not self._taking or not any(path in self.tree.names.row_of for path in self.tree.selected):
            raise WorkbenchError("Pick the layers to take, in the tree.")
        report = self._taking.take(self.contents.difference, [self.contents.entries[item] for item in self.items])
        self.compare_again()
        return report

    @action
    def undo(self, force: bool = False) -> Report:
        assert self._taking
        report = self._taking.undo(force)
        self.compare_again()
        return report

    @action
    def compare_again(self) -> None:
        assert self._taking
        old = self.contents.difference
        new = compare(*old._sources, **old._options)
        self._taking.revision, outline = self._taking.wb._editor.revision, DiffOutline(new)
        self.tree.selected = [path for path in self.tree.selected if path in outline.tree.row_of]
        self._show(outline)


class DiffView(Browser):
    """What a diff shows as the last line of a cell: a tree colored by change, and a chart by depth.

    `selected` holds the paths that are picked in the tree. If one side is a workbench, it can take those layers from
    the other.
    """

    panel: _ChangePanel

    def __init__(self, difference: Comparison) -> None:
        self.comm = None  # so that a refusal leaves something that can be closed
        if not isinstance(difference, Comparison):
            raise WorkbenchError(f"DiffView takes what workbench.diff returns, but got a {type(difference).__name__}.")
        self.outline, header = DiffOutline(difference), Headline()
        super().__init__(header, _ChangePanel(self.outline, header))


def diff_bundle(difference: Comparison) -> dict[str, Any]:
    view = DiffView(difference)
    listing = view.outline.listing()
    return output_bundle(difference, view, listing.text(), listing.html())
