"""The flow of a run as rows that can be read: nested as the calls are, with the small steps drawn together."""

import itertools
from dataclasses import dataclass, field

from workbench.analysis.measure.flow import FlowCall
from workbench.model.structure.tree import join

_LONGEST_CHAIN = 3  # functions in one row
_SHORTEST_GROUP = 5  # rows of functions that are listed as one, closed
_FEW_LINES, _OPEN_LINES = 7, 56
_SHARED_BY = 3  # blocks


@dataclass(eq=False)
class FlowRow:
    """`calls` is one layer, a chain of functions that each feed only the next, or all the functions of a group."""

    calls: list[FlowCall]
    name: str
    label: str
    type: str
    parent: int
    sources: list[int] = field(default_factory=list)  # rows
    side_inputs: dict[int, str] = field(default_factory=dict)  # sources that get a word in place of a lane
    make_up: int = 0  # the same for like blocks
    is_open: bool = False

    @property
    def is_layer(self) -> bool:
        return bool(self.calls) and self.calls[0].kind == "layer"


class FlowOutline:
    """Rows in the order of the run, each before those within it. Row 0 is the model."""

    def __init__(self, flow: FlowCall) -> None:
        self.rows: list[FlowRow] = []
        self._row_of: dict[FlowCall, int] = {}
        self._readers: dict[FlowCall, list[FlowCall]] = {}
        for call in flow.walk():
            for source in call.sources:
                self._readers.setdefault(source, []).append(call)
        self._add([flow], -1)
        self._connect()
        self._open_some()

    def _add(self, chain: list[FlowCall], parent: int) -> int:
        """Returns the row's make-up."""
        first, number = chain[0], len(self.rows)
        if first.kind == "function":
            label, kind = " → ".join(call.type for call in chain), "function"
            name = " → ".join([first.name, *(call.type for call in chain[1:])])
        else:
            above = first.parent.key.path if first.parent else ""
            label, kind, name = first.key.function or first.key.path.removeprefix(above + "."), first.type, first.name
        self.rows.append(row := FlowRow(chain, name, label, kind, parent))
        self._row_of |= dict.fromkeys(chain, number)
        parts = []
        for run in _runs(self._chains(first.children)):
            inside = self._add_group(run, number) if len(run) >= _SHORTEST_GROUP else number
            parts += [self._add(each, inside) for each in run]
        row.make_up = hash((label if first.kind == "function" else kind, *parts))
        return row.make_up

    def _open_some(self) -> None:
        """The first block of each make-up, outermost first, while the shape of the whole can still be taken in."""
        inside: dict[int, list[int]] = {}
        for number, row in enumerate(self.rows):
            inside.setdefault(row.parent, []).append(number)
        pending, seen, lines = [0], set(), 0
        for number in pending:
            row, parts = self.rows[number], inside.get(number, [])
            size = len(list(itertools.groupby(self.rows[part].make_up for part in parts)))  # repeats read as one
            if (
                parts
                and row.is_layer
                and row.make_up not in seen
                and (lines + size <= _OPEN_LINES or lines < _FEW_LINES)
            ):
                row.is_open, lines = True, lines + size
                seen.add(row.make_up)
                pending += parts

    def _add_group(self, run: list[list[FlowCall]], parent: int) -> int:
        calls = [call for chain in run for call in chain]
        label = ", ".join(dict.fromkeys(call.type for call in calls))
        self.rows.append(FlowRow(calls, join(calls[0].name, "…"), label, f"{len(calls)} functions", parent))
        return len(self.rows) - 1

    def _chains(self, calls: list[FlowCall]) -> list[list[FlowCall]]:
        chains: list[list[FlowCall]] = []
        for call in calls:
            last = chains[-1][-1] if chains and len(chains[-1]) < _LONGEST_CHAIN else None
            follows = last is not None and call.sources == [last] and self._readers[last] == [call]
            if last and follows and _is_small(last) and _is_small(call):
                chains[-1].append(call)
            else:
                chains.append([call])
        return chains

    def _connect(self) -> None:
        for source, readers in self._readers.items():
            start, ends = self._row_of[source], [self._row_of[reader] for reader in readers]
            lanes = 1 if self._is_shared(readers) else len(ends)
            for end in ends[:lanes]:
                self.rows[end].sources += [start] * (end != start)
            for end in ends[lanes:]:
                while end > start:  # the rows around it say so too, for when they are closed
                    self.rows[end].side_inputs[start] = source.passed_as or source.name
                    end = self.rows[end].parent

    def _is_shared(self, readers: list[FlowCall]) -> bool:
        """Whether like blocks read it one after another, as they do a mask. Branches read side by side."""
        blocks: dict[str, dict[FlowCall, FlowCall]] = {}  # by class, each with its first reader
        for reader in readers:
            if reader.parent is not None:
                blocks.setdefault(reader.parent.type, {}).setdefault(reader.parent, reader)
        return any(len(alike) >= _SHARED_BY and self._are_in_series(alike) for alike in blocks.values())

    def _are_in_series(self, blocks: dict[FlowCall, FlowCall]) -> bool:
        pending = [next(iter(blocks.values()))]
        last, reached, met = next(reversed(blocks)).children[-1].number, set(pending), set[object]()
        while pending and len(met) < _SHARED_BY:
            call = pending.pop()
            met |= {call.parent} & blocks.keys()
            onward = [each for each in self._readers.get(call, ()) if each.number <= last and each not in reached]
            reached.update(onward)
            pending += onward
        return len(met) >= _SHARED_BY


def _is_small(call: FlowCall) -> bool:
    return call.kind == "function" and not call.multiply_adds


def _runs(chains: list[list[FlowCall]]) -> list[list[list[FlowCall]]]:
    """Neighbors that are all small functions go together, and any other goes alone."""
    runs: list[list[list[FlowCall]]] = []
    for chain in chains:
        if runs and _is_small(chain[0]) and _is_small(runs[-1][0][0]):
            runs[-1].append(chain)
        else:
            runs.append([chain])
    return runs
