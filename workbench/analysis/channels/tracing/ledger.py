"""What a trace learns about labels: which go together, which are locked, and what they are used for."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from workbench.analysis.channels.tracing.fields import Field, along, compact, first_along, varying

FIXED = "it lines up with an input or other values of a fixed size"


class Role(Enum):
    PRODUCED = auto()  # the output axis of a weight
    READ = auto()  # the input axis of a weight
    SHARED_COLUMN = auto()  # the input axis of a grouped convolution, where one index stands for many channels
    SUMMED = auto()  # added up without a weight, so zeroing its readers does not remove its effect
    CONVOLVED = auto()
    KEY_VALUE = auto()  # one head that serves several query heads


@dataclass(frozen=True)
class Axis:
    """One axis of a parameter or buffer. It owns the labels from `start` up to `stop`."""

    tensor: str
    dim: int
    start: int
    stop: int


class Ledger:
    def __init__(self) -> None:
        self.count = 1
        self.axes: list[Axis] = []
        self.place = ""  # the path of the module that is running
        self.joins: list[tuple[Field, Field]] = []
        self.locks: list[tuple[Field, str]] = []
        self.inexact: list[tuple[Field, str]] = []
        self.heads: list[tuple[Field, str]] = []
        self.roles: dict[Role, list[Field]] = defaultdict(list)
        self.balances: list[list[Field]] = []
        self.grids: list[Field] = []
        self.deferred_joins: list[tuple[Field, Field, str]] = []

    @property
    def owned(self) -> int:
        """Labels below this belong to the model's tensors; the rest, to tensors that its code made on the way."""
        return self.axes[-1].stop if self.axes else 1

    def label(self, shape: Collection[int], tensor: str | None = None) -> list[Field]:
        """New labels for every axis that could shrink."""
        fields = []
        for dim, size in enumerate(shape):
            if size > 1:
                fields.append(along(np.arange(self.count, self.count + size, dtype=np.int32), dim, len(shape)))
                if tensor is not None:
                    self.axes.append(Axis(tensor, dim, self.count, self.count + size))
                self.count += size
        return fields

    def here(self, reason: str) -> str:
        return f"{reason} in {self.place!r}" if self.place else f"{reason} in the model's own forward"

    def lock(self, fields: Iterable[Field], reason: str) -> None:
        self.locks.extend((field, self.here(reason)) for field in fields)

    def mark(self, role: Role, fields: Iterable[Field]) -> None:
        self.roles[role].extend(fields)

    def join(self, left: Field, right: Field) -> None:
        """Labels at the same position go together."""
        if left is right:
            return
        if left.shape != right.shape:
            left, right = np.broadcast_arrays(left, right)
        left, right = left.ravel(), right.ravel()
        if not (left.all() and right.all()):
            free = (left > 0) & (right > 0)
            self.lock([left[~free], right[~free]], FIXED)
            left, right = left[free], right[free]
        self.joins.append((left, right))

    def pin(self, fields: Iterable[Field], axes: Collection[int], reason: str) -> list[Field]:
        """Keep the size of `axes`. A field that varies along others too can still lose whole slices of those."""
        rest = []
        for field in fields:
            held = [axis for axis in axes if field.shape[axis] > 1]
            if not held:
                rest.append(field)
                continue
            first = first_along(field, held)
            if first.size == 1 or (first := compact(first)).size == 1:
                self.lock([field], reason)
            else:
                self.join(field, first)
                rest.append(first)
        return rest

    def balance(self, parts: list[Field]) -> None:
        """Each part must lose as many positions as the others."""
        if len(parts) > 1:
            self.balances.append(parts)

    def grid(self, field: Field) -> None:
        """A field over several axes, such as heads × head size. Only one of them may shrink; which is settled later."""
        if len(varying(field)) > 1:
            self.grids.append(field)

    def defer_join(self, wide: Field, narrow: Field) -> None:
        """A grid meets a field over fewer axes. They are joined only if the grid turns out to shrink along those."""
        self.deferred_joins.append((wide, narrow, self.here("every head shares it")))
