"""`Workbench` methods that remove channels and blocks."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from workbench.analysis.channels.listing import ChannelGroup, ChannelGroups, as_target, list_groups
from workbench.analysis.experts.ranking import rank_with_shares
from workbench.analysis.experts.survey import Survey
from workbench.facade.base import Facade
from workbench.model.structure.targets import Target
from workbench.surgery.depth.removing import Remove
from workbench.surgery.report import Report
from workbench.surgery.slimming.edit import Slim
from workbench.surgery.slimming.report import SlimReport
from workbench.surgery.slimming.resizing import ResizeTo

if TYPE_CHECKING:
    from pandas import DataFrame


class ChannelMethods(Facade):
    def channel_groups(self, *, check: bool = True) -> ChannelGroups:
        """What can be cut together, by name, with its size, kind and cost, and for a locked group the reason.

        A cut of each group is tried on stand-in tensors, which finds the sizes that the model's code has fixed.
        `check=False` skips that.
        """
        return list_groups(self._editor.context, check=check)

    def expert_usage(self, target: Target | None = None) -> "DataFrame":
        """One row for each expert of each mixture, with its `share` of the tokens and the `score` that `slim` ranks by.

        It runs on the calibration data, or else on what `slim` would use. `attrs["note"]` says which.
        """
        from workbench.views.expert_tables import usage_table

        return usage_table(rank_with_shares(Survey.of(self._editor.context, target)))

    def slim(
        self,
        target: Target | ChannelGroup | None = None,
        amount: float | Mapping[str, float] | None = None,
        *,
        scope: str = "group",
        only: str | list[str] | None = None,
        scores: Any = None,
        indices: Any = None,
        multiple_of: int = 1,
        inexact: bool = False,
        repair: bool | None = None,
        uniform: bool = False,
        dry_run: bool = False,
    ) -> SlimReport:
        """Remove `amount` of the channels, MLP units and heads that the target makes, and check the result.

        Each group loses the units that pass on least on the example inputs, or those of least weight norm if the
        inputs look random. `scores="activations"` or `"magnitude"` insists on one, and `scores={group: values}` gives
        your own. `scope="global"` ranks all groups together.
        `indices={group: units}` says exactly what to remove. `only="heads"` keeps to one kind of
        group. `multiple_of=8` rounds the widths that remain. `inexact=True` also cuts widths that cross a LayerNorm or
        the like, where removing is not the same as zeroing. `uniform=True` keeps to the nearest widths that the model's
        config can express, so that `save_pretrained` pads nothing.

        After `calibrate`, units are picked by their effect on the output, and the layers that were cut are refitted to
        what they gave before. `repair=False` turns both off.

        `only="experts"` removes whole experts instead, with their rows of the router. They are ranked by routing weight
        times the norm of their output, and nothing is refitted.
        """
        edit = Slim(as_target(target), amount, scope, only, scores, indices, multiple_of, inexact, repair, uniform)
        report = self._editor.apply(edit, dry_run=dry_run)
        assert isinstance(report, SlimReport)
        return report

    def remove(self, target: Target, *, repair: bool | None = None, dry_run: bool = False) -> Report:
        """Remove whole blocks. Later blocks are renumbered, and the model's config follows.

        Once calibrated, the layers that run after them are refitted, unless `repair=False`.
        """
        return self._editor.apply(Remove(target, repair), dry_run=dry_run)

    def resize_to(self, source: Any, *, dry_run: bool = False) -> Report:
        """Narrow the model to the widths of a checkpoint or a timm shape file, so that `load` then fits."""
        return self._editor.apply(ResizeTo(source), dry_run=dry_run)
