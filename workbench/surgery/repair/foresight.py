"""Lets a layer that adds to a residual stream make up in advance for what the layers after it will lack.

A first refit records the stream's error after each such layer. In a second, each also aims at the errors still to come.
"""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from workbench.analysis.calibration.sweep import Visit, bytes_while_waiting
from workbench.analysis.calibration.weight_uses import ExecutionOrder, WeightUse, agreed
from workbench.analysis.measure.calibration_data import Calibration

_DECAY = 0.75  # of an error's say, for each layer that lies between
_SHARE = 0.7  # what is added early also disturbs the layers between, so not all of it is
_STORED = torch.bfloat16


def streaming_sites(route: ExecutionOrder, calibration: Calibration, notes: list[str]) -> list[WeightUse]:
    """The sites that share a stream, or none if their errors would not fit the budget."""
    # Errors are passed on as they are. Converting them for a joint fits new data no better, in twice the time.
    adding = [site for site in route.sites if site.residual is not None and site.joint.is_direct]
    sharers = Counter(site.stream for site in adding)
    sites = agreed([site for site in adding if sharers[site.stream] > 1], calibration)
    errors = sum(site.outputs_per_element for site in sites) * _STORED.itemsize
    needed = sum(
        bytes_while_waiting(batch, route.bytes_per_element(with_teacher=True)) + errors * batch.elements
        for batch in calibration.batches
    )
    if sites and calibration.averaged(needed > calibration.activation_budget):
        notes.append(
            "Layers were refitted in one pass. For a second, which looks ahead, calibrate with "
            f"activation_budget={int(needed) + 1}."
        )
        return []
    return sites


class Foresight:
    def __init__(self, sites: Sequence[WeightUse]) -> None:
        self.sites = sites
        self._errors: dict[WeightUse, dict[int, Tensor]] = {site: {} for site in sites}  # by the number of the batch

    def record(self, site: WeightUse, visit: Visit, error: Tensor) -> None:
        self._errors[site][visit.run.batch.number] = error.to(_STORED)

    def look_ahead(self) -> None:
        """Put in place of each error the mean of those that follow it in its stream."""
        following: dict[tuple[str | None, int], tuple[Tensor, float]] = {}  # a mean, and the sum of its weights
        for site in reversed(self.sites):
            errors, self._errors[site] = self._errors[site], {}
            for number, error in errors.items():
                mean, total = following.get((site.stream, number), (error, 0.0))
                if total and mean.shape == error.shape:
                    self._errors[site][number] = mean = mean.to(error)
                    error = mean.lerp(error, 1 / (1 + _DECAY * total))
                following[site.stream, number] = error, 1 + _DECAY * total

    def adjusted(self, site: WeightUse, visit: Visit) -> Visit:
        ahead = self._errors.get(site, {}).pop(visit.run.batch.number, None)
        if ahead is not None and visit.target is not None and ahead.shape == visit.target.shape:
            visit.target = visit.target.add(ahead.to(visit.target), alpha=_SHARE)
        return visit
