"""Each layer's figures in one checkpoint, and its change since the one before."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from workbench.checkpoints.compare import TensorDiff
from workbench.checkpoints.delta import Delta
from workbench.checkpoints.stored import StoredTensor
from workbench.checkpoints.summary import summarize_values

CellStatus = Literal["absent", "new", "reshaped", "unreadable", "compared"]


class TensorFigures(NamedTuple):
    """Of one tensor. `squared` is the sum of the squares of its finite values."""

    size: int
    squared: float
    zeros: int
    nans: int = 0
    infinities: int = 0

    @property
    def nonfinite(self) -> int:
        return self.nans + self.infinities


class Cell(NamedTuple):
    """Of one layer. Running statistics count only in `nonfinite`."""

    status: CellStatus = "absent"
    change: float = math.nan
    norm: float = math.nan
    zeros: float = math.nan
    nonfinite: int = 0


class CheckpointFigures(NamedTuple):
    cells: dict[str, Cell]  # by layer, in order of depth
    values: dict[str, TensorFigures]  # by tensor
    infinite: dict[str, tuple[str, int]]  # tensors with Inf and no NaN that have not changed: their layer and the count


def measure(entries: Iterable[TensorDiff], earlier: CheckpointFigures | None) -> CheckpointFigures:
    layers: dict[str, list[TensorDiff]] = defaultdict(list)
    column = CheckpointFigures({}, {}, {})
    for entry in entries:
        tensor = entry.after or entry.before
        if tensor and (entry.is_learned or tensor.dtype.is_floating_point or tensor.problem):
            layers[entry.layer].append(entry)
    for layer, members in layers.items():
        for entry in members:
            if entry.after is None or entry.after.problem:
                continue
            old_name = entry.old_name or entry.name
            values = _values(entry.after, entry.change, earlier.values.get(old_name) if earlier else None)
            column.values[entry.name] = values
            is_constant = not earlier or (old_name in earlier.infinite and entry.change and not entry.change.differing)
            if values.infinities and not values.nans and is_constant:
                column.infinite[entry.name] = layer, values.infinities
        if any(entry.after for entry in members):
            column.cells[layer] = _cell(members, column.values, earlier.values if earlier else {})
    return column


def _values(tensor: StoredTensor, change: Delta | None, before: TensorFigures | None) -> TensorFigures:
    """The comparison has already read the tensor. With what is known of the earlier one, that is mostly enough."""
    is_same = change and before and before.size == change.count and math.isclose(before.squared, change.before_squared)
    if change and before and is_same and not (before.nonfinite or change.newly_nonfinite):
        return TensorFigures(
            before.size, change.after_squared, before.zeros + change.newly_zero - change.no_longer_zero
        )
    found = summarize_values(tensor)
    squared = found.scatter + found.finite * found.mean * found.mean if found.finite else 0.0
    return TensorFigures(found.size, squared, found.zeros, found.nans, found.infinities)


def _cell(
    entries: Sequence[TensorDiff], known: Mapping[str, TensorFigures], earlier: Mapping[str, TensorFigures]
) -> Cell:
    present = [entry for entry in entries if entry.name in known and entry.after]
    nonfinite = sum(known[entry.name].nonfinite for entry in present)
    if any(entry.after and entry.after.problem for entry in entries):
        return Cell("unreadable", nonfinite=nonfinite)
    status: CellStatus = "compared"
    if all(entry.before is None or entry.before.problem for entry in entries):
        status = "new"
    elif any(entry.change is None for entry in entries):
        status = "reshaped"
    learned = [known[entry.name] for entry in present if entry.is_learned]
    if not (size := sum(values.size for values in learned)):
        return Cell(status, nonfinite=nonfinite)
    zeros = sum(values.zeros for values in learned) / size
    if any(values.nonfinite for values in learned):
        return Cell(status, zeros=zeros, nonfinite=nonfinite)
    total = sum((entry.change for entry in present if entry.change and entry.is_learned), Delta())
    before = (earlier.get(entry.old_name or entry.name) for entry in present if entry.is_learned)
    change = (
        total.relative if status == "compared" and not any(each and each.nonfinite for each in before) else math.nan
    )
    return Cell(status, change, math.sqrt(sum(values.squared for values in learned)), zeros, nonfinite)
