"""`Workbench` methods that merge checkpoints."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from workbench.base.errors import WorkbenchError, quoted
from workbench.checkpoints.reader import Source
from workbench.checkpoints.rules import Rules
from workbench.facade.base import Facade
from workbench.model.structure.targets import Target
from workbench.surgery.merging.disagreement import disagreement
from workbench.surgery.merging.edit import Merge
from workbench.surgery.merging.searching import SoupReport, curve, greedy_soup
from workbench.surgery.merging.settings import Density, Weights
from workbench.surgery.report import Report

if TYPE_CHECKING:
    from pandas import DataFrame


class MergingMethods(Facade):
    def merge(
        self,
        sources: Sequence[Source],
        *,
        method: str = "linear",
        base: Source | None = None,
        weights: Weights | None = None,
        density: Density | None = None,
        scale: float = 1.0,
        target: Target | None = None,
        seed: int = 0,
        reestimate_norms: bool = False,
        ema: bool = False,
        rename: Rules | None = None,
        dry_run: bool = False,
    ) -> Report:
        """Give the model the merge of checkpoints, models or peft adapters. For its own weights, list `wb.model`.

        `method` is "linear", "slerp", or one that needs the `base`: "task_arithmetic", "ties", "dare" or "dare_ties".
        `weights` has a number for each source. A list in a number's place runs from the stem to the head, and a dict
        gives the weights by target. `density` is the share of each change that TIES or DARE keeps, in the same forms.
        `scale` multiplies the merged change. `reestimate_norms` measures BatchNorm statistics on the calibration data.
        """
        edit = Merge(sources, method, base, weights, density, scale, target, seed, reestimate_norms, ema, rename)
        return self._editor.apply(edit, dry_run=dry_run)

    def compare_sources(
        self, sources: Sequence[Source], *, base: Source | None = None, target: Target | None = None
    ) -> "DataFrame":
        """By layer, how far each source is from the `base`, by default the model, and how much they disagree.

        "moved 0" is the norm of the first source's change over that of the base. "cosine" is the mean over pairs of
        changes, and "cancelled" the share of their L1 norm that is lost when they are added. Parameters that not all
        have are listed in `.attrs["left_out"]`.
        """
        import pandas as pd

        found = disagreement(self._editor.context, Merge(sources, base=base, target=target))
        rows = {
            layer: {f"moved {n}": x for n, x in enumerate(each.moved)}
            | {"cosine": each.cosine, "cancelled": each.cancelled}
            for layer, each in found.layers.items()
        }
        table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("layer")
        table.attrs["left_out"] = found.left_out
        return table

    def merge_curve(self, a: Source, b: Source, *, points: int = 11, **options: Any) -> "DataFrame":
        """How good `merge([a, b], weights=[1 - t, t], **options)` is, by `t`. The model is left as it was.

        The column is the metric, or else the loss of `calibrate`. With neither, two give the drift from each end.
        """
        import pandas as pd

        with self._editor.lock:
            found = curve(self._editor.context, _on_trial([a, b], options), points)
        return pd.DataFrame.from_dict(found, orient="index").rename_axis("t")

    def soup(self, sources: Sequence[Source], *, dry_run: bool = False, **options: Any) -> SoupReport:
        """A greedy soup: from the best source on, each joins the average if the metric or the loss gets no worse.

        The result is applied as `merge(kept, **options)`, which is what history and recipes have.
        """
        with self._editor.lock:
            edit, report = greedy_soup(self._editor.context, _on_trial(sources, options))
            made = self._editor.apply(edit, dry_run=dry_run)
        vars(report).update(vars(made), summary=report.summary)
        return report


def _on_trial(sources: Sequence[Source], options: dict[str, Any]) -> Merge:
    known = [field.name for field in dataclasses.fields(Merge) if field.name not in ("sources", "weights")]
    if unknown := [name for name in options if name not in known]:
        raise WorkbenchError(f"There is no option {unknown[0]!r} here. The options are {quoted(known, 20)}.")
    return Merge(sources, **options)
