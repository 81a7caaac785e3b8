"""Gathers units into groups: those that touch the same axes, and those that must shrink in step."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

from workbench.analysis.channels.tracing.fields import Field, Flags, Indices
from workbench.analysis.channels.tracing.ledger import Axis, Role
from workbench.analysis.channels.tracing.trace import ChannelTrace
from workbench.analysis.channels.units import Units
from workbench.model.structure.heads import is_in_detector_head
from workbench.model.structure.weights import Weights

CHANNELS, MLP_UNITS, HEADS, KEY_VALUE_GROUPS, MODEL_WIDTH, LORA_RANKS = KINDS = (
    "channels",
    "MLP units",
    "heads",
    "key/value groups",
    "model width",
    "LoRA ranks",
)
_WEIGHT = re.compile(r"\.(parametrizations\.weight\.original\d*|weight(_(orig|mask|[vg]|ih|ih_l0))?)$")
Counts = npt.NDArray[np.int64]


@dataclass(eq=False)
class CoupledGroup:
    units: Indices  # in the order of their positions in the first member
    members: list[Axis]  # in the order in which the model uses them, the one that makes the channels first
    classes: Indices  # units of one class are interchangeable
    constraints: Counts  # each row, times the number removed from each class, must come to zero
    name: str = ""
    kind: str = CHANNELS
    makers: list[Axis] = field(default_factory=list)  # the members that make or scale the channels
    readers: list[Axis] = field(default_factory=list)  # the members to zero in order to silence a unit
    span: int = 1  # channels in one unit
    lock: str | None = None
    inexact: str | None = None
    spared: str | None = None  # the router, constant or adapter for whose sake it is cut only by name

    @property
    def size(self) -> int:
        return len(self.units)


def find_groups(trace: ChannelTrace, units: Units, weights: Weights) -> list[CoupledGroup]:
    """Every group that some weight makes or reads, in the order in which the model first uses them."""
    axes = trace.ledger.axes
    owners = np.repeat(np.arange(len(axes)), [axis.stop - axis.start for axis in axes])
    owned = units.of[1 : trace.ledger.owned]
    # A sum of random numbers, one for each label's axis, tells apart the units that touch different axes.
    signature = np.zeros(units.count, np.int64)
    np.add.at(signature, owned, np.random.default_rng(0).integers(1, 1 << 61, len(axes))[owners])
    live = (signature != 0) & (units.lock < 0)
    _, family = np.unique(signature * 4 + (units.lock >= 0) * 2 + (units.inexact >= 0), return_inverse=True)
    rows = _balance_rows(units, live)
    group_of = _merge(family, rows)

    members: dict[int, list[tuple[Axis, int]]] = defaultdict(list)
    pairs, counts = np.unique(group_of[owned] * len(axes) + owners, return_counts=True)
    for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True):
        members[pair // len(axes)].append((axes[pair % len(axes)], count))
    own_rows = defaultdict(list)
    for row in rows:
        own_rows[int(group_of[row[0][0]])].append(row)
    describer = _Describer(trace, units, group_of, weights)
    groups = [
        group
        for number, touched in members.items()
        if (group := describer.describe(number, touched, family, own_rows[number]))
    ]
    groups.sort(key=lambda group: (trace.used[group.members[0].tensor], describer.first_position[group]))
    _make_names_unique(groups, describer.first_position)
    return groups


def _balance_rows(units: Units, live: Flags) -> list[tuple[Indices, Counts]]:
    """For each two parts that must lose equally: the units that tip the balance, and by how much each does."""
    rows, seen = [], set()
    for parts in units.ledger.balances:
        ordered = [np.sort(found[live[found]]) for part in parts for found in [units.of[part]]]
        for first, other in ((ordered[0], other) for other in ordered[1:]):
            key = (first.tobytes(), other.tobytes())
            if key[0] != key[1] and key not in seen:
                seen.add(key)
                involved, positions = np.unique(np.concatenate([first, other]), return_inverse=True)
                signs = np.repeat([1, -1], [len(first), len(other)])
                weights = np.bincount(positions, signs).astype(np.int64)
                rows.append((involved[weights != 0].astype(np.intp), weights[weights != 0]))
    return rows


def _merge(family: Indices, rows: list[tuple[Indices, Counts]]) -> Indices:
    leader = np.arange(int(family.max()) + 1)
    for involved, _ in rows:
        if len(linked := np.unique(leader[family[involved]])) > 1:
            leader[np.isin(leader, linked)] = linked[0]
    return leader[family]


class _Describer:
    def __init__(self, trace: ChannelTrace, units: Units, group_of: Indices, weights: Weights) -> None:
        self.weights = weights
        self.trace, self.units, self.group_of = trace, units, group_of
        self.roles = {role: units.labels_with(role) for role in Role}
        self.unit_roles = {role: units.with_any(labels) for role, labels in self.roles.items()}
        self.sorted_units = np.argsort(group_of, kind="stable")
        self.bounds = np.searchsorted(group_of[self.sorted_units], np.arange(int(group_of.max()) + 2))
        self.first_position: dict[CoupledGroup, int] = {}

    def _having(self, role: Role, axes: list[Axis]) -> list[Axis]:
        return [axis for axis in axes if self.roles[role][axis.start : axis.stop].any()]

    def describe(
        self, number: int, touched: list[tuple[Axis, int]], family: Indices, rows: list[tuple[Indices, Counts]]
    ) -> CoupledGroup | None:
        used = self.trace.used
        axes = sorted((axis for axis, _ in touched if axis.tensor in used), key=lambda axis: used[axis.tensor])
        producers, readers = self._having(Role.PRODUCED, axes), self._having(Role.READ, axes)
        own = self.sorted_units[self.bounds[number] : self.bounds[number + 1]]
        lock = _first(self.units.lock_reasons, self.units.lock[own])
        if not producers and (lock or not readers):
            return None  # a kernel's pixels, a table's rows or the model's own inputs
        # An adapter makes and reads the same channels as its layer, and does not change what they are.
        own_producers, own_readers = (
            [axis for axis in each if self.weights[axis.tensor].role != "adapter"] for each in (producers, readers)
        )
        first = (own_producers or producers or axes)[0]
        in_first = self.units.of[first.start : first.stop]
        inside = np.flatnonzero(self.group_of[in_first] == number)
        leading, where = np.unique(in_first[inside], return_index=True)
        ordered = np.concatenate([leading[np.argsort(where)], np.setdiff1d(own, leading, assume_unique=True)])
        group = CoupledGroup(
            ordered, [first, *(axis for axis in axes if axis != first)], *_classes(ordered, family, rows)
        )
        self.first_position[group] = int(inside[0])

        summed = bool(self.unit_roles[Role.SUMMED][own].any())
        only_read = set(readers).difference(producers)
        # Under weight norm, a transposed convolution has a gain for each channel that it reads.
        gains = {(g.name, a.dim) for a in only_read if (g := self.weights.gain_of(self.weights[a.tensor].slot))}
        group.makers = [a for a in group.members if a not in only_read and (a.tensor, a.dim) not in gains]
        group.makers = [a for a in group.makers if self.weights[a.tensor].role != "adapter"] or group.makers
        group.readers = group.members if summed else readers
        group.inexact = _first(self.units.inexact_reasons, self.units.inexact[own])
        if not (lock or readers or summed or group.inexact):
            lock = "nothing reads it on the example inputs"
        group.lock = lock or ("all of it is one unit, since its channels are tied together" if len(own) == 1 else None)
        weights = set(producers + readers).difference(self._having(Role.SHARED_COLUMN, axes))
        group.span = max(1, min((count // len(own) for axis, count in touched if axis in weights), default=1))
        group.name = _layer_of(first)
        place = _first(self.units.head_places, self.units.head[own])
        self._note_special_weights(group)
        if all(self.weights[axis.tensor].role == "adapter" for axis in axes):
            group.kind, group.spared = LORA_RANKS, first.tensor
        elif place is not None and not group.inexact:
            group.kind = KEY_VALUE_GROUPS if self.unit_roles[Role.KEY_VALUE][own].any() else HEADS
            group.name = place or group.name
        elif group.inexact and len(own_producers) > 1:
            group.kind = MODEL_WIDTH
        elif not self.unit_roles[Role.CONVOLVED][own].any() and readers:
            layer = self.weights.tree.layers[self.weights[first.tensor].slot.path]
            group.kind = MLP_UNITS if len(own_readers) == 1 and not is_in_detector_head(layer) else CHANNELS
        return group

    def _note_special_weights(self, group: CoupledGroup) -> None:
        for axis in group.members:
            info = self.weights[axis.tensor]
            # A filter that is applied to each channel alone just follows the channels.
            follows = axis != group.members[0] and info.slot.tensor.shape[1:2] == (1,) and info.slot.tensor.ndim > 2
            if (info.role == "constant" and not follows) or (info.role == "router" and axis == group.members[0]):
                group.spared = axis.tensor
            if info.packed:
                group.lock = group.lock or f"{axis.tensor!r} {info.obstacle}"


def _layer_of(axis: Axis) -> str:
    """A group is named after its layer, whatever weight norm, a mask or a recurrent layer calls the weight."""
    return _WEIGHT.sub("", axis.tensor)


def _first(texts: list[str], positions: Field) -> str | None:
    found = positions[positions >= 0]
    return texts[int(found.min())] if len(found) else None


def _classes(units: Indices, family: Indices, rows: list[tuple[Indices, Counts]]) -> tuple[Indices, Counts]:
    if not rows:
        return np.zeros(len(units), np.intp), np.zeros((0, 1), np.int64)
    order = np.argsort(units)
    matrix = np.zeros((len(rows), len(units)), np.int64)
    for row, (involved, weights) in zip(matrix, rows, strict=True):
        row[order[np.searchsorted(units, involved, sorter=order)]] = weights
    key = np.random.default_rng(0).integers(1 << 20, 1 << 48, len(rows)) @ matrix + family[units]
    _, examples, classes = np.unique(key, return_index=True, return_inverse=True)
    return classes, matrix[:, examples]


def _make_names_unique(groups: list[CoupledGroup], first_position: dict[CoupledGroup, int]) -> None:
    """Where one layer makes several groups, the first keeps its name. The others add where they start in it."""
    taken: set[str] = set()
    for group in sorted(groups, key=lambda group: (group.lock is not None, group.kind != MODEL_WIDTH)):
        if group.name in taken:
            group.name = f"{_layer_of(group.members[0])}@{first_position[group]}"
        while group.name in taken:
            group.name += "'"
        taken.add(group.name)
