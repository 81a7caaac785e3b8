"""`extract_lora`, and its result with the tables and the figure."""

import html
from typing import TYPE_CHECKING

from torch import nn

from workbench.base.files import PathLike
from workbench.base.formatting import bytes_text, counted, percent, short_number
from workbench.checkpoints.peft.extracting import Extraction, extract
from workbench.checkpoints.reader import Source

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame


class ExtractedLora(Extraction):
    """What `extract_lora` returns. A share that is kept is of the squared norm of the change in the adapted weights."""

    @property
    def kept(self) -> float:
        """The share of the change that the adapter keeps."""
        return self._kept_at(self.rank)

    @property
    def curve(self) -> "DataFrame":
        """By rank, the share that it would keep and the number of parameters in its factors."""
        from pandas import DataFrame

        rows = {rank: (self._kept_at(rank), self._parameters_at(rank)) for rank in self._ranks()}
        return DataFrame.from_dict(rows, orient="index", columns=["kept", "parameters"]).rename_axis("rank")

    def table(self) -> "DataFrame":
        """By weight: its rank, its change relative to its size, and the share of that which is kept."""
        from pandas import DataFrame

        rows = {
            name: (min(self.rank, *each.shape), each.relative, min(each.kept_at(self.rank) / each.energy, 1.0))
            for name, each in self.spectra.items()
        }
        return DataFrame.from_dict(rows, orient="index", columns=["rank", "change", "kept"]).rename_axis("name")

    def plot(self, *, ax: "Axes | None" = None) -> "Figure":
        """The share kept against the rank, for each weight and for all."""
        from matplotlib.ticker import PercentFormatter

        from workbench.views.plots import COLORS, figure_for

        figure, ax = figure_for(ax)
        ranks = self._ranks()
        for index, each in enumerate(self.spectra.values()):
            shares = [each.kept_at(rank) / each.energy for rank in ranks]
            ax.plot(ranks, shares, color=COLORS[4], alpha=0.4, linewidth=0.8, label=None if index else "each weight")
        ax.plot(ranks, [self._kept_at(rank) for rank in ranks], color=COLORS[0], linewidth=2, label="all")
        chosen = f"rank {self.rank}: {percent(self.kept, 1)}"
        ax.plot(min(self.rank, ranks[-1]), self.kept, "o", color=COLORS[1], label=chosen)
        ax.set(xlabel="rank", ylabel="share of the change kept", ylim=(0, 1.03))
        ax.yaxis.set_major_formatter(PercentFormatter(1))
        ax.legend(frameon=False, fontsize=8, loc="lower right")
        return figure

    def _ranks(self) -> range:
        return range(1, max(len(each.kept) for each in self.spectra.values()) + 1)

    def _kept_at(self, rank: int) -> float:
        spectra = self.spectra.values()
        return min(sum(each.kept_at(rank) for each in spectra) / sum(each.energy for each in spectra), 1.0)

    def _parameters_at(self, rank: int) -> int:
        return sum(each.parameters_at(rank) for each in self.spectra.values())

    def _headline(self) -> str:
        whole = f", and {counted(len(self.whole), 'tensor')} whole" if self.whole else ""
        where = "" if self.folder is None else f", to '{self.folder}'"
        return (
            f"{'Dry run. Would write' if self.dry_run else 'Wrote'} LoRA of rank {self.rank} for "
            f"{counted(len(self.spectra), 'weight')}{whole}{where} ({bytes_text(self.nbytes)}). "
            f"It keeps {percent(self.kept, 1)} of the squared change in those weights."
        )

    def _remarks(self) -> list[str]:
        name, worst = min(self.spectra.items(), key=lambda item: item[1].kept_at(self.rank) / item[1].energy)
        share = worst.kept_at(self.rank) / worst.energy
        return [f"The least that a weight keeps is {percent(share, 1)}, in {name!r}."] * (share < 0.999) + self.notes

    def _rows(self) -> list[tuple[int, float, str]]:
        shown = [rank for rank in self._ranks() if rank.bit_count() == 1 or rank == self.rank]
        return [(rank, self._kept_at(rank), short_number(self._parameters_at(rank))) for rank in shown]

    def __repr__(self) -> str:
        rows = [f"  {rank:>4}  {percent(kept, 1):>6}  {size:>10}" for rank, kept, size in self._rows()]
        notes = (f"  - {note}" for note in self._remarks())
        return "\n".join([self._headline(), "  rank    kept  parameters", *rows, *notes])

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr style="font-weight:{"bold" if rank == self.rank else "normal"}"><td>{rank}</td>'
            f'<td style="width:10em"><div style="height:.8em;width:{kept:.1%};background:#0072B2"></div></td>'
            f"<td>{html.escape(percent(kept, 1))}</td><td>{size}</td></tr>"
            for rank, kept, size in self._rows()
        )
        notes = "".join(f"<li>{html.escape(note)}</li>" for note in self._remarks())
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><b>{html.escape(self._headline())}</b><table><tr><th>rank</th>'
            f'<th colspan="2">kept</th><th>parameters</th></tr>{rows}</table><ul>{notes}</ul></div>'
        )


def extract_lora(
    base: Source,
    tuned: Source,
    folder: PathLike | None = None,
    *,
    rank: int = 16,
    model: nn.Module | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
) -> ExtractedLora:
    """Write `tuned - base` as an adapter in peft's format, reading one tensor at a time.

    Each weight gets the best update of this rank. Other changed tensors, such as biases and norms, are stored whole.
    `model` tells the layers' classes where no `config.json` does, and may be on the meta device. With no `folder`, or
    with `dry_run=True`, it only shows how much each rank keeps.
    """
    return ExtractedLora(**vars(extract(base, tuned, folder, rank, model, overwrite, dry_run)))
