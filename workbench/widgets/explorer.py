"""The explorer of a checkpoint."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import traitlets

from workbench.base.errors import WorkbenchError
from workbench.base.formatting import bytes_text, counted, percent, short_number
from workbench.checkpoints.formats.onnx.matrices import OnnxMatrix
from workbench.checkpoints.optimizer_state import ParameterState
from workbench.checkpoints.reader import CheckpointReader, Source, plain_and_averaged, read_checkpoint
from workbench.checkpoints.summary import Summary, histogram_of
from workbench.views.checkpoint_outline import READ_UNASKED, CheckpointOutline, not_finite_text
from workbench.views.optimizer_outline import OptimizerOutline
from workbench.widgets import blocks
from workbench.widgets.blocks import MOST_ROWS, Block
from workbench.widgets.browsing import Browser, Headline, NamesView, PickedPanel
from workbench.widgets.file_blocks import extra_block, file_blocks
from workbench.widgets.optimizer_blocks import optimizer_blocks, states_shown
from workbench.widgets.output import output_bundle
from workbench.widgets.panel import action
from workbench.widgets.picturing import PicturingPanel
from workbench.widgets.tree_view import Badge, Column

_READ_FOR_STATIC_FORMS = 10**8  # bytes: this much does not hold up the first paint
_READ_BEFORE_PICTURE = 1 << 25  # bytes: the statistics of more come after the heat map
_NOT_FINITE = "NaN, Inf"
_MANY_TENSORS = 1000  # each takes time, however small


class _TensorTree(NamesView):
    def __init__(self, outline: CheckpointOutline) -> None:
        super().__init__(outline.tree)
        self.take(outline)

    def take(self, outline: CheckpointOutline) -> None:
        self.outline, self.names = outline, outline.tree
        self.selected = [path for path in self.selected if path in self.names.row_of]
        rows = range(len(self.names))
        self._sizes = list(zip(*map(outline.sizes, rows), strict=True))
        self._bits = [outline.bits_text(self.names.under(row)) for row in rows] if outline.is_quantized else []
        self.show()

    def show(self) -> None:
        dtypes, shapes, values, sizes = self._sizes
        columns = [
            Column(
                "Dtype",
                max(66, min(7 * max(map(len, dtypes)), 130)) if self._bits else 66,
                dtypes,
                right=False,
                spare=2,
            ),
            Column("Shape", 92, shapes, right=False, spare=1),
        ]
        tensors = [None if item is None else self.outline.tensors[item] for item in self.names.items]
        nbytes = [each.stored_bytes if each else None for each in tensors]
        columns += [
            Column("Values", 58, values, spare=3, values=lambda: [each.numel if each else None for each in tensors]),
            Column("Bytes", 64, sizes, nbytes, full_bar=None, values=nbytes),
            *[Column("Bits", 40, self._bits)] * bool(self._bits),
            Column("Zero", 46, values=lambda: self._measured(lambda found: found.sparsity)),
            Column(_NOT_FINITE, 76, values=lambda: self._measured(lambda found: found.size - found.finite)),
        ]
        self.show_columns(columns, self._marks())
        self._note_unread()

    def _measured(self, figure: Callable[[Summary], float]) -> list[float | None]:
        """What has not been read stays in the list, below all that has."""
        totals = {item: self._total([item]) for item in self.names.under(0)}
        return [None if item is None else figure(found) if (found := totals[item]) else -1 for item in self.names.items]

    def _total(self, items: list[int]) -> Summary | None:
        return None if self.outline.count_unreadable(items) else self.outline.total(items)

    @traitlets.observe("sort")
    def _note_unread(self, change: object = None) -> None:
        items = self.names.under(0) if self.sort in ("Zero", _NOT_FINITE) else []
        unread = sum(self.outline.summaries([item]) is None for item in items)
        self.show_error(f"Not read yet: {counted(unread, 'tensor')}. Clear the pick, and press Read." if unread else "")

    def _marks(self) -> list[tuple[Badge, ...]]:
        outline, tree = self.outline, self.names
        troubled, unread = set(), outline.unreadable | outline.failures
        for row, item in enumerate(tree.items):
            found = None if item is None else outline.total([item])
            if item is not None and (outline.names[item] in unread or (found and found.finite < found.size)):
                while row > 0 and row not in troubled:
                    troubled.add(row)
                    row = tree.parents[row]
        marks: list[tuple[Badge, ...]] = [()] * len(tree)
        for row in range(1, len(tree)) if outline.groups else ():
            marks[row] = (Badge("⇄", text, 3),) if (text := outline.sharing_text(row)) else ()
        for row in troubled:
            items = [item for item in tree.under(row) if outline.total([item])]
            text = not_finite_text(outline.total(items) or Summary()) or "cannot be read"
            marks[row] += (Badge("⚠", text, 5, tint=True),)
        return marks

    def late_cells(self, row: int) -> Sequence[tuple[str, float | None]]:
        if not (total := self._total(self.names.under(row))) or not total.size:
            return [("", None)] * 2
        return [(percent(total.sparsity), total.sparsity), (short_number(total.size - total.finite), None)]


class _ValuesPanel(PickedPanel, PicturingPanel):
    tab = traitlets.Unicode("Weights").tag(sync=True)
    averaged = traitlets.Bool(False).tag(sync=True)

    _reads_next = False  # once the heat map has its cells

    def __init__(self, tree: _TensorTree, header: Headline) -> None:
        self._tensor_tree, self._header, self.contents = tree, header, tree.outline
        checkpoint = self.contents.checkpoint
        self._optimizer, self._copies = OptimizerOutline(checkpoint), plain_and_averaged(checkpoint)
        self._outlines = {checkpoint.is_ema: self.contents}
        super().__init__(tree)
        self.averaged = checkpoint.is_ema
        self.tab = "Weights" if self.contents.names or not self.contents.checkpoint.extras else "Extras"
        header.show(self.contents.headline(), self.contents.notes())

    @traitlets.validate("averaged")
    def _check_averaged(self, proposal: Any) -> Any:
        if not self._copies and proposal["value"] not in self._outlines:
            raise WorkbenchError(f"'{self.contents.checkpoint.name}' does not hold both plain and averaged weights.")
        return proposal["value"]

    @traitlets.observe("averaged")
    def _switch(self, change: object) -> None:
        if self.averaged not in self._outlines:
            self._outlines[self.averaged] = _outline_of(self._copies[self.averaged])
        if self.contents is not self._outlines[self.averaged]:
            self.contents, self._picture = self._outlines[self.averaged], None
            self._tensor_tree.take(self.contents)
            self._header.show(self.contents.headline(), self.contents.notes())

    def _picked_states(self) -> list[ParameterState]:
        names = {self.contents.names[item] for item in self.items}
        return states_shown(self._optimizer, names if len(names) < len(self.contents.names) else None)

    @action
    def read_optimizer(self) -> None:
        states = self._picked_states()[:MOST_ROWS]
        for done, state in enumerate(states):
            self.show_progress(done / len(states), "Reading the optimizer's state.")
            self._optimizer.figures(state)

    def draw(self) -> Iterator[Block | None]:
        checkpoint = self.contents.checkpoint
        more = ["Optimizer"] * bool(self._optimizer.states or self._optimizer.problem) + ["Extras"] * bool(
            checkpoint.extras
        )
        yield blocks.tabs("tab", ["Weights", *more, "File"])
        if self.tab == "Optimizer":
            states = self._picked_states()
            yield self.heading(counted(len(states), "parameter"))
            yield from optimizer_blocks(self._optimizer, states)
        elif self.tab == "Extras":
            yield from map(extra_block, checkpoint.extras.lines())
        elif self.tab == "File":
            yield from file_blocks(checkpoint)
        else:
            yield blocks.checkbox("averaged", "Averaged weights (EMA)") if self._copies else None
            yield from self._weights(self.items)

    def _weights(self, items: list[int]) -> Iterator[Block | None]:
        contents = self.contents
        yield self.heading(counted(len(items), "tensor"))
        unread, drawn = contents.unread_bytes(items), contents.to_look_at(items)
        is_too_much = unread > READ_UNASKED or (unread and len(items) > 5 * _MANY_TENSORS)
        picture = None if is_too_much and len(drawn) > 1 else self._heat_map([*drawn, *items])
        self._reads_next = bool(not is_too_much and picture and unread > _READ_BEFORE_PICTURE and self.is_picture_due)
        if is_too_much or self._reads_next:
            advice = "No statistics have been read here. Pick a smaller part, or read them all."
            yield blocks.text("Reading the values…" if self._reads_next else advice, "muted")
            yield blocks.button(f"Read {bytes_text(unread)}", "read", primary=bool(is_too_much))
            yield picture
            return
        self.read()
        total = contents.total(items) or Summary()
        if missed := contents.count_unreadable(items):
            yield blocks.text(f"This leaves out {counted(missed, 'unreadable tensor')}.")
        if not total.size:
            yield blocks.text("There are no values to show.", "muted")
            return
        figures = {"values": short_number(total.size), "zero": percent(total.sparsity)}
        yield blocks.facts(figures | {"NaN": f"{total.nans:,}", "infinite": f"{total.infinities:,}"})
        yield picture if len(drawn) == 1 else None
        spread = contents.total(drawn) or Summary()
        if spread.finite:
            heights, edges = histogram_of(contents.summaries(drawn) or ()).histogram()
            about = "Values" if len(drawn) == len(items) else "Values of the weight matrices"
            yield blocks.histogram(heights.round(1), edges[0], edges[-1], label=f"{about} that are not zero")
            ranges = {"min": spread.low, "max": spread.high, "mean": spread.mean, "std": spread.deviation}
            yield blocks.text(" · ".join(f"{name} {value:.4g}" for name, value in ranges.items()), "muted")
        if len(items) == 1 and (others := contents.shared_with(items[0], 20)):
            yield blocks.text(f"It shares its storage with {', '.join(others)}.")
        matrix = contents.tensors[items[0]].foreign if len(items) == 1 else None
        if isinstance(matrix, OnnxMatrix) and matrix.name:
            yield blocks.text(f"The graph multiplies by it in the place of {matrix.name}.")
        yield picture if len(drawn) > 1 else None
        if len(drawn) > 1 and spread.zeros:
            yield self._zero_bars(drawn)

    def _heat_map(self, items: list[int]) -> Block | None:
        weights = {self.contents.names[item]: self.contents.weights[item] for item in items}
        return self.picture(
            [name for name, each in weights.items() if each.numel and not each.problem], weights.__getitem__
        )

    def answer(self, question: dict[str, Any]) -> tuple[Any, list[bytes]]:
        try:
            return super().answer(question)
        finally:
            if self._reads_next:
                self._reads_next = False
                self.later(self._read_and_draw)

    def _read_and_draw(self) -> None:
        if self.contents.unread_bytes(self.items) <= READ_UNASKED:
            self.read()
        self.redraw()

    def _zero_bars(self, items: list[int]) -> Block:
        step, labels, shares = -(-len(items) // MOST_ROWS), [], []
        for start in range(0, len(items), step):
            pool = items[start : start + step]
            more = f" and {len(pool) - 1} more" if len(pool) > 1 else ""
            labels.append(self.contents.names[pool[0]].removesuffix(".weight") + more)
            shares.append((self.contents.total(pool) or Summary()).sparsity)
        return blocks.bars(labels, shares, label="Zeros")

    @action
    def read(self) -> None:
        contents, items = self.contents, self.items
        if contents.summaries(items) is not None:
            return
        unread, done = contents.unread_bytes(items), 0

        def progress(count: int) -> None:
            nonlocal done
            done += count
            self.show_progress(done / max(unread, 1), f"Read {bytes_text(done)} of {bytes_text(unread)}.")

        try:
            contents.read(items, progress)
            if len(items) == len(contents.names):
                contents.read_the_rest(READ_UNASKED)
        finally:  # what was read before an interrupt is kept
            self._tensor_tree.show()
            self._header.show(contents.headline(), contents.notes())


class CheckpointExplorer(Browser):
    """What a checkpoint shows as the last line of a cell. It takes anything that `open_checkpoint` does.

    `selected` holds the paths that are picked in the tree, and `averaged` switches to the averaged weights.
    """

    averaged = traitlets.Bool(False)

    def __init__(self, source: Source) -> None:
        self.comm = None  # so that a refusal leaves something that can be closed
        header = Headline()
        self._tensors = _TensorTree(_outline_of(read_checkpoint(source)))
        super().__init__(header, _ValuesPanel(self._tensors, header))
        traitlets.link((self.panel, "averaged"), (self, "averaged"))

    @property
    def outline(self) -> CheckpointOutline:
        return self._tensors.outline


def _outline_of(checkpoint: CheckpointReader) -> CheckpointOutline:
    outline = CheckpointOutline(checkpoint, histograms=True)
    if checkpoint.nbytes <= _READ_FOR_STATIC_FORMS and len(outline.names) <= _MANY_TENSORS:
        outline.read(range(len(outline.names)))
        outline.read_the_rest(_READ_FOR_STATIC_FORMS)
    return outline


def checkpoint_bundle(checkpoint: CheckpointReader) -> dict[str, Any]:
    explorer = CheckpointExplorer(checkpoint)
    listing = explorer.outline.listing()
    return output_bundle(checkpoint, explorer, listing.text(), listing.html())
