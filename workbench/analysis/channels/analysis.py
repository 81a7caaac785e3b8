"""A traced model: its groups, and what removing some of their units would do to its tensors and its costs."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
from torch import nn

from workbench.analysis.channels.grouping import CoupledGroup, find_groups
from workbench.analysis.channels.tracing.fields import Field, Flags, Indices
from workbench.analysis.channels.tracing.ledger import Axis
from workbench.analysis.channels.tracing.tracer import trace
from workbench.analysis.channels.units import Units
from workbench.model.running.runnable import RunnableModel

Removal = Mapping[CoupledGroup, Indices]  # for each group, the positions in it of the units to remove
Kept = dict[str, dict[int, Indices]]  # for each tensor and axis, the indices that stay
Cost = tuple[int, list[Field]]


class Analysis:
    """Build and use it inside `observing`. It describes the model until its structure changes."""

    def __init__(self, runnable: RunnableModel) -> None:
        self.runnable = runnable
        self.trace = trace(runnable)
        self.units = Units(self.trace.ledger)
        self.groups = find_groups(self.trace, self.units, runnable.weights)

    @functools.cached_property
    def group_of_label(self) -> Indices:
        """The position in `groups` of each label's group, or -1."""
        of_unit = np.full(self.units.count, -1, np.intp)
        for position, group in enumerate(self.groups):
            of_unit[group.units] = position
        return of_unit[self.units.of]

    def groups_in(self, fields: Iterable[Field]) -> list[CoupledGroup]:
        found = {position for field in fields for position in np.unique(self.group_of_label[field]).tolist()}
        return [self.groups[position] for position in sorted(found - {-1})]

    def units_along(self, axis: Axis) -> Field:
        return self.units.of[axis.start : axis.stop]

    def gone(self, removal: Removal) -> Flags:
        """Which labels a removal cuts."""
        units = np.zeros(self.units.count, bool)
        for group, positions in removal.items():
            units[group.units[positions]] = True
        return units[self.units.of]

    def kept(self, gone: Flags) -> Kept:
        kept: Kept = defaultdict(dict)
        for axis in self.trace.ledger.axes:
            if (lost := gone[axis.start : axis.stop]).any():
                kept[axis.tensor][axis.dim] = np.flatnonzero(~lost)
        return dict(kept)

    @functools.cached_property
    def parameter_costs(self) -> list[Cost]:
        labels = defaultdict(list)
        for axis in self.trace.ledger.axes:
            labels[axis.tensor].append(np.arange(axis.start, axis.stop, dtype=np.int32))
        tensors = self.runnable.tensors.items()
        return [(tensor.numel(), labels[name]) for name, tensor in tensors if isinstance(tensor, nn.Parameter)]

    @property
    def multiply_add_costs(self) -> list[Cost]:
        return self.trace.passes[0].costs

    def totals(self, gone: Flags | None = None) -> tuple[int, int]:
        """Parameters, and multiply-adds on the example inputs, once the labels in `gone` are cut."""
        return _remaining(self.parameter_costs, gone), _remaining(self.multiply_add_costs, gone)

    def by_group(self, costs: list[Cost]) -> dict[CoupledGroup, int]:
        """How much of the costs would vanish with each group. A weight between two groups counts for both."""
        totals = np.zeros(len(self.groups) + 1)
        for amount, fields in costs:
            staying: dict[int, float] = defaultdict(lambda: 1.0)
            for field in fields:
                positions, counts = np.unique(self.group_of_label[field], return_counts=True)
                for position, count in zip(positions.tolist(), counts.tolist(), strict=True):
                    staying[position] *= 1 - count / field.size
            for position, share in staying.items():
                totals[position] += amount * (1 - share)
        return {group: round(total) for group, total in zip(self.groups, totals.tolist(), strict=False)}


def _remaining(costs: list[Cost], gone: Flags | None) -> int:
    if gone is None:
        return sum(amount for amount, _ in costs)
    total = 0
    for amount, fields in costs:
        for field in fields:
            amount = amount * (field.size - int(np.count_nonzero(gone[field]))) // field.size
        total += amount
    return total
