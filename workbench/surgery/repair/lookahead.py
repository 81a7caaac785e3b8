"""Lookahead: a layer that adds to a residual stream also compensates for the errors of the layers after it.

A first refit records the stream's error after each such layer. In a second, each also aims at the errors still to come.
"""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from workbench.analysis.calibration.sweep import Visit, bytes_while_waiting
from workbench.analysis.calibration.weight_uses import ExecutionOrder, WeightUse, agreed
from workbench.analysis.measure.calibration_data import Calibration

_DECAY = 0.75  # of an error's weight, for each layer that lies between
_STEP_SIZE = 0.7  # what is added early also disturbs the layers between, so not all of it is
_STORED = torch.bfloat16


def residual_uses(execution: ExecutionOrder, calibration: Calibration, notes: list[str]) -> list[WeightUse]:
    """The layers that share a residual stream, or none if their errors would not fit the budget."""
    # Errors are passed on as they are. Rescaling them for a gain fits new data no better, in twice the time.
    adding = [use for use in execution.uses if use.residual is not None and use.residual_scale.is_direct]
    sharers = Counter(use.stream for use in adding)
    uses = agreed([use for use in adding if sharers[use.stream] > 1], calibration)
    errors = sum(use.outputs_per_element for use in uses) * _STORED.itemsize
    needed = sum(
        bytes_while_waiting(batch, execution.bytes_per_element(with_teacher=True)) + errors * batch.elements
        for batch in calibration.batches
    )
    if uses and calibration.averaged(needed > calibration.activation_budget):
        notes.append(
            "Layers were refitted in one pass. For a second, which looks ahead, calibrate with "
            f"activation_budget={int(needed) + 1}."
        )
        return []
    return uses


class Lookahead:
    def __init__(self, uses: Sequence[WeightUse]) -> None:
        self.uses = uses
        self._errors: dict[WeightUse, dict[int, Tensor]] = {use: {} for use in uses}  # by the number of the batch

    def record(self, use: WeightUse, visit: Visit, error: Tensor) -> None:
        self._errors[use][visit.run.batch.number] = error.to(_STORED)

    def look_ahead(self) -> None:
        """Put in place of each error the mean of those that follow it in its stream."""
        following: dict[tuple[str | None, int], tuple[Tensor, float]] = {}  # a mean, and the sum of its weights
        for use in reversed(self.uses):
            errors, self._errors[use] = self._errors[use], {}
            for number, error in errors.items():
                mean, total = following.get((use.stream, number), (error, 0.0))
                if total and mean.shape == error.shape:
                    self._errors[use][number] = mean = mean.to(error)
                    error = mean.lerp(error, 1 / (1 + _DECAY * total))
                following[use.stream, number] = error, 1 + _DECAY * total

    def adjusted(self, use: WeightUse, visit: Visit) -> Visit:
        ahead = self._errors.get(use, {}).pop(visit.run.batch.number, None)
        if ahead is not None and visit.target is not None and ahead.shape == visit.target.shape:
            visit.target = visit.target.add(ahead.to(visit.target), alpha=_STEP_SIZE)
        return visit
