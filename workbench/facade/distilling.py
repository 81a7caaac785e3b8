"""The `Workbench` method that distills."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from workbench.facade.base import Facade
from workbench.surgery.distilling.edit import Distill
from workbench.surgery.distilling.report import DistillReport
from workbench.views.loss_curve import drawn_in_cell


class DistillingMethods(Facade):
    def distill(
        self,
        batches: Iterable[Any] | None = None,
        *,
        steps: int | None = None,
        seconds: float | None = None,
        teacher: nn.Module | None = None,
        lr: float | None = None,
        hidden: float | None = None,
        temperature: float = 1.0,
        logits: bool | None = None,
        autocast: bool | None = None,
        unpack: Callable[[Any], Any] | None = None,
        mask: Callable[[Any], Tensor] | None = None,
        across_ranks: bool = True,
        seed: int = 0,
        dry_run: bool = False,
    ) -> DistillReport:
        """Train the model to match the unedited one, or `teacher`, on unlabeled batches or else the calibration data.

        It runs for `steps` or `seconds`, or 200 steps, and keeps the weights that do best on a few held-out batches.
        The loss is the KL divergence for logits, and otherwise the squared relative error. `logits` says which the
        output is, if its name does not. `hidden` is the weight of the same error between paired blocks,
        by default 10 for a classifier and otherwise 0.
        `lr` is the base rate, and the param groups keep their ratios. `unpack` and `mask` are as in `calibrate`.
        Under torch.distributed every rank must make the call, unless `across_ranks=False`.
        """
        options = (lr, hidden, temperature, logits, autocast, unpack, mask, across_ranks, seed)
        edit = Distill(steps, seconds, teacher, *options).on(batches)
        with drawn_in_cell(self._editor.context):
            report = self._editor.apply(edit, dry_run=dry_run)
        assert isinstance(report, DistillReport)
        return report
