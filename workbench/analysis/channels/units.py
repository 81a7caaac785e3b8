"""Turns a ledger's joins into units: the sets of labels that are removed together."""

import numpy as np

from workbench.analysis.channels.tracing.fields import Field, Flags, compact, first_along, varying
from workbench.analysis.channels.tracing.ledger import Ledger, Role


class Units:
    """`of[label]` is a label's unit. Units are numbered in the order of their first labels, so label 0 is unit 0."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.of: Field = np.arange(ledger.count, dtype=np.int32)
        self._merge()
        self._settle_deferred_joins()
        self._settle_grids()
        self.count = int(self.of.max()) + 1
        # The first lock explains best: later ones often follow from it.
        self.lock_reasons, self.lock = self.first_note([*ledger.locks, (np.zeros(1, np.int32), "its size is fixed")])
        self.inexact_reasons, self.inexact = self.first_note(ledger.inexact)
        self.head_places, self.head = self.first_note(ledger.heads)

    def _merge(self) -> None:
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        joins, self.ledger.joins = self.ledger.joins, []
        if joins:
            left, right = (self.of[np.concatenate(side)] for side in zip(*joins, strict=True))
            count, apart = int(self.of.max()) + 1, left != right
            edges = coo_array((np.ones(int(apart.sum()), bool), (left[apart], right[apart])), shape=(count, count))
            self.of = connected_components(edges, directed=False)[1].astype(np.int32)[self.of]

    def _settle_deferred_joins(self) -> None:
        """Heads go first: a grid that meets both them and a head size has to shrink along the heads."""
        is_head = np.zeros(self.ledger.count, bool)
        for field, _ in self.ledger.heads:
            is_head[self.of[field]] = True
        with_heads = [bool(is_head[self.of[narrow]].all()) for _, narrow, _ in self.ledger.deferred_joins]
        for turn in (True, False):
            for (wide, narrow, reason), heads in zip(self.ledger.deferred_joins, with_heads, strict=True):
                if heads != turn:
                    continue
                if set(varying(compact(self.of[wide]))).isdisjoint(varying(narrow)):
                    self.ledger.locks.append((narrow, reason))
                else:
                    self.ledger.join(wide, narrow)
            self._merge()

    def _settle_grids(self) -> None:
        """Where nothing has decided which axis of a grid shrinks, take the longest: the others are usually literals."""
        for grid in self.ledger.grids:
            axes = varying(compact(self.of[grid]))
            if len(axes) > 1:
                free = max(reversed(axes), key=lambda axis: grid.shape[axis])
                self.ledger.join(grid, first_along(grid, [axis for axis in axes if axis != free]))
        self._merge()

    def first_note(self, notes: list[tuple[Field, str]]) -> tuple[list[str], Field]:
        """The texts of the notes, and for each unit the position of the first note on it, or -1."""
        first = np.full(self.count, -1, np.int32)
        for position in range(len(notes) - 1, -1, -1):
            first[self.of[notes[position][0]]] = position
        return [text for _, text in notes], first

    def labels_with(self, role: Role) -> Flags:
        flags = np.zeros(self.ledger.count, bool)
        for field in self.ledger.roles[role]:
            flags[field] = True
        return flags

    def with_any(self, labels: Flags) -> Flags:
        flags = np.zeros(self.count, bool)
        flags[self.of[labels]] = True
        return flags
