"""The tools that put a layer's weights into another form."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import traitlets
from torch import Tensor

from workbench.base.errors import WorkbenchError, quoted
from workbench.base.formatting import counted, percent, short_number
from workbench.model.state.held_rows import FROZEN_ROWS
from workbench.model.state.lora_layer import adapters_of
from workbench.model.structure.selection import Selection
from workbench.model.structure.tree import Layer
from workbench.surgery import embeddings, folding, low_rank
from workbench.surgery.freezing_rows import as_ranges, tensors_with_rows, untrained_rows
from workbench.surgery.lora import AddLora
from workbench.surgery.report import Report
from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.panel import action
from workbench.widgets.panels.rebuild.tools import NothingPicked, Tools

_QUICK_SVD = 2e9  # multiply-adds, roughly. A larger one waits for a click.
_POINTS = 200
_SPAN = re.compile(r"(\d{1,12})(?:\s*[-–]\s*(\d{1,12}))?")


class WeightTools(Tools):
    """`rank` is for the layer `spectrum_of`, and `rows` is text such as "0, 4-7"."""

    spectrum_of = traitlets.Unicode("").tag(sync=True)
    rank = traitlets.Int(0).tag(sync=True)
    lora_rank = traitlets.Int(8).tag(sync=True)
    lora_alpha = traitlets.Float(None, allow_none=True).tag(sync=True)
    lora_dropout = traitlets.Float(0.0).tag(sync=True)
    freeze_rest = traitlets.Bool(True).tag(sync=True)
    num_tokens = traitlets.Int(None, allow_none=True).tag(sync=True)
    train_new = traitlets.Bool(True).tag(sync=True)
    rows = traitlets.Unicode("").tag(sync=True)

    _asked_for: tuple[str, int] | None = None  # a slow spectrum, and the revision at which it was asked for

    def _draw_factorize(self) -> Iterator[Block]:
        yield self.heading("two thin layers in place of one")
        layers = {layer.path: layer for layer in low_rank.factorizable(self.selection)}
        if self.spectrum_of not in layers:
            self.spectrum_of, self.rank = next(iter(layers)), 0
        if len(layers) > 1:
            yield blocks.choice("spectrum_of", "Spectrum of", list(layers))
        layer = layers[self.spectrum_of]
        groups, outputs, inputs = low_rank.matrix_shape(layer)
        is_slow = groups * outputs * inputs * min(outputs, inputs) > _QUICK_SVD
        if is_slow and self._asked_for != (layer.path, self.live.editor.revision):
            yield blocks.text(f"The SVD of {outputs:,} × {inputs:,} weights takes a while.", "muted")
            yield blocks.button("Show the spectrum", "show_spectrum", primary=True)
            return
        yield from self._spectrum(layer)
        hint = "Those that would get no smaller, and tied ones, stay as they are"
        yield blocks.row(
            blocks.button("Factorize this layer", "factorize", primary=True),
            blocks.button(f"All {len(layers):,}, at this energy", "factorize_all", hint=hint)
            if len(layers) > 1
            else None,
        )

    def _singular_values(self) -> Tensor:
        layer = self.outline.tree.layer(self.spectrum_of)
        return self._remembered("factorize", layer.path, lambda: low_rank.singular_values(layer))

    def _spectrum(self, layer: Layer) -> Iterator[Block]:
        values, (groups, outputs, inputs) = self._singular_values(), low_rank.matrix_shape(layer)
        ranks, energy = np.arange(1, len(values) + 1), low_rank.kept_energy(values).numpy()
        if not 0 < self.rank <= len(values):
            self.rank = max(low_rank.break_even(layer) // 2, 1)
        drawn = np.unique(np.linspace(0, len(values) - 1, _POINTS).round().astype(int))
        chosen = blocks.following("rank", ranks[drawn], range(len(drawn)))
        lines = [
            blocks.series("singular value, of the largest", ranks[drawn], (values / (values[0] or 1)).numpy()[drawn]),
            blocks.series("energy kept", ranks[drawn], energy[drawn], chosen=chosen),
            blocks.series("smaller up to here", [low_rank.break_even(layer)] * 2, [0, 1], dashed=True),
        ]
        yield blocks.lines(lines, x_label="rank", y_label="Spectrum")
        yield blocks.slider("rank", "Rank", 1, len(values), 1, percent=False)
        sizes = (short_number(groups * rank * (outputs + inputs)) for rank in ranks.tolist())
        figures = {
            "energy kept": map(percent, energy),
            f"weights, from {short_number(groups * outputs * inputs)}": sizes,
        }
        yield blocks.facts({label: blocks.following("rank", ranks, texts) for label, texts in figures.items()})

    @action
    def show_spectrum(self) -> None:
        self._singular_values()
        self._asked_for = self.spectrum_of, self.live.editor.revision

    @action
    def factorize(self) -> Report:
        return self.wb.factorize(self.spectrum_of, rank=self.rank)

    @action
    def factorize_all(self) -> Report:
        energy = float(low_rank.kept_energy(self._singular_values())[self.rank - 1])
        return self.wb.factorize(self.selection, energy=math.floor(energy * 1e4) / 1e4)

    def _draw_lora(self) -> Iterator[Block]:
        adapted = [path for path, module in self.selection.modules.items() if adapters_of(module)]
        context, free = self.outline.context, []
        with suppress(WorkbenchError):
            edit = AddLora(self.target, seed=0).resolve(context)
            free = [layer.path for layer in edit.layers(context, self.selection)[0]]
        about = (
            f"It would adapt {counted(len(free), 'layer')}: {quoted(free)}." if free else "There is nothing to adapt."
        )
        yield self.heading("train a low-rank update")
        yield blocks.text(about, "muted")
        yield blocks.row(
            blocks.number("lora_rank", "Rank", whole=True),
            blocks.number("lora_alpha", "Alpha", optional=True, placeholder=str(self.lora_rank)),
            blocks.number("lora_dropout", "Dropout"),
        )
        yield blocks.checkbox("freeze_rest", "Freeze all else, except a new head")
        yield blocks.row(
            blocks.button("Add LoRA", "add_lora", primary=True, disabled=not free),
            blocks.button("Merge into the weights", "merge_lora", disabled=not adapted),
        )
        if adapted:
            yield blocks.text(f"LoRA is on {counted(len(adapted), 'layer')}: {quoted(adapted)}.")

    @action
    def add_lora(self) -> Report:
        return self.wb.add_lora(
            self.target, rank=self.lora_rank, alpha=self.lora_alpha, dropout=self.lora_dropout, freeze=self.freeze_rest
        )

    @action
    def merge_lora(self) -> Report:
        return self.wb.merge_lora(self.target)

    def _draw_fold(self) -> Iterator[Block]:
        edit, picked = folding.FoldNorms(self.target), tuple(self.selection.roots)
        pairs, notes = self._remembered("fold", picked, lambda: edit.pairs(self.outline.context))
        yield self.heading(f"{counted(len(pairs), 'BatchNorm layer')} to fold")
        about = (
            "Each goes into the conv or linear layer before it. The output in eval mode stays, with less to compute."
        )
        yield blocks.text(about, "muted")
        yield blocks.button("Fold", "fold", primary=True, disabled=not pairs)
        yield from (blocks.text(note, "muted") for note in notes)

    @action
    def fold(self) -> Report:
        return self.wb.fold_norms(self.target)

    def _embedding(self) -> tuple[Layer, Selection | None]:
        """The one that is picked, or else the model's own, and the target that names it."""
        context, tree = self.outline.context, self.outline.tree
        with suppress(WorkbenchError):
            return embeddings.find_embedding(context, self.target, tree), self.target
        return embeddings.find_embedding(context, None, tree), None

    def _draw_embedding(self) -> Iterator[Block]:
        embedding, _ = self._embedding()
        weight = embedding.module.get_parameter("weight")
        yield blocks.text(f"{embedding.path}: {counted(len(weight), 'token')}", "heading")
        yield blocks.text("Its head, tied or not, and the config follow. Old tokens keep their rows.", "muted")
        yield blocks.number("num_tokens", "Tokens", whole=True, optional=True, placeholder=str(len(weight)))
        if not weight.requires_grad:
            yield blocks.checkbox("train_new", "Train the new rows, though the old are frozen")
        yield blocks.button("Resize", "resize", primary=True)

    @action
    def resize(self) -> Report:
        if self.num_tokens is None:
            raise WorkbenchError("Type the new number of tokens first.")
        embedding, target = self._embedding()
        train_new = self.train_new and not embedding.module.get_parameter("weight").requires_grad
        return self.wb.resize_embedding(self.num_tokens, target=target, train_new=train_new)

    def _draw_rows(self) -> Iterator[Block]:
        tree = self.outline.tree
        if self.selection.roots == [""]:
            partly = [name for name, each in tree.parameters.items() if FROZEN_ROWS.of(tree, each) is not None]
            self._picked_layers("freeze some of its rows" + f", as in {quoted(partly)}" * bool(partly))
        try:
            tensor = next(iter(tensors_with_rows(self.selection).values()))
        except WorkbenchError as error:
            raise NothingPicked(f"Pick one layer, or one of its parameters, to freeze rows of. {error}") from error
        at_rest = untrained_rows(tree, tensor)
        yield self.heading(counted(len(tensor), "row"))
        yield blocks.facts({"frozen": f"{int(at_rest.sum()):,}", "trainable": f"{int((~at_rest).sum()):,}"})
        if spans := as_ranges(at_rest)["ranges"]:
            listed = [f"{start}-{stop - 1}" if stop > start + 1 else f"{start}" for start, stop in spans[:20]]
            yield blocks.text(f"Frozen now: {', '.join(listed)}{' …' * (len(spans) > 20)}", "muted")
        yield blocks.row(blocks.entry("rows", "Rows", placeholder="0, 4-7"))
        yield blocks.row(
            blocks.button("Freeze rows", "set_rows", True, primary=True), blocks.button("Train rows", "set_rows", False)
        )

    @action
    def set_rows(self, frozen: bool) -> Report:
        spans = [_SPAN.fullmatch(each.strip()) for each in self.rows.strip(", ").split(",")]
        if not all(spans):
            raise WorkbenchError("Write the rows as numbers and ranges, counted from 0, as in: 0, 4-7")
        chosen = {"ranges": [[int(span[1]), int(span[2] or span[1]) + 1] for span in spans if span]}
        return (self.wb.freeze_rows if frozen else self.wb.unfreeze_rows)(self.selection, chosen)  # type: ignore[arg-type]
