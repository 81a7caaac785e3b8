"""In a diff: how much of the change each rank of LoRA keeps, and saving it as an adapter."""

from collections.abc import Iterator

import traitlets

from workbench.base.errors import WorkbenchError
from workbench.base.formatting import bytes_text, percent
from workbench.checkpoints.compare import Comparison
from workbench.checkpoints.reader import read_checkpoint
from workbench.surgery.report import Report
from workbench.views.extraction import ExtractedLora, extract_lora
from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.panel import Panel, action


class Extracting(Panel):
    """A part of the diff's panel. It works on all the layers."""

    rank = traitlets.Int(16).tag(sync=True)
    folder = traitlets.CUnicode("adapter").tag(sync=True)

    _difference: Comparison
    _extracted: ExtractedLora | None = None

    def _draw_ranks(self) -> Iterator[Block]:
        if self._difference._options["rename"]:  # extract_lora would pair the tensors in another way
            return
        yield blocks.row(
            blocks.number("rank", "LoRA rank", whole=True),
            blocks.button("What each rank keeps", "measure_ranks", hint="An SVD of each weight's change from A to B"),
        )
        if (found := self._extracted) is None:
            return
        ranks = found._ranks()
        shares = [100 * found._kept_at(rank) for rank in ranks]
        line = blocks.series("kept, %", ranks, shares, chosen=min(found.rank, len(ranks)) - 1)
        label = f"Share of the squared change that is kept, %. Rank {found.rank} keeps {percent(found.kept, 1)}"
        yield blocks.lines([line], x_label="rank", y_label=f"{label}, in {bytes_text(found.nbytes)}.")
        yield blocks.row(blocks.entry("folder", "Folder"), blocks.button("Save the adapter", "save_adapter"))

    def _extract(self, folder: str | None) -> ExtractedLora:
        sides = zip(self._difference._sources, self._difference.is_ema, strict=True)
        base, tuned = (read_checkpoint(source, ema=ema) for source, ema in sides)
        self._extracted = extract_lora(base, tuned, folder, rank=self.rank)
        return self._extracted

    @action
    def measure_ranks(self) -> None:
        self._extract(None)

    @action
    def save_adapter(self) -> Report:
        if not self.folder.strip():
            raise WorkbenchError("Type the folder for the adapter first.")
        found = self._extract(self.folder.strip())
        return Report(found._headline(), notes=found._remarks())
