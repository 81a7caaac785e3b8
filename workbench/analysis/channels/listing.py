"""The channel groups as users see them."""

import html
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import nn

from workbench.analysis.channels import choosing
from workbench.analysis.channels.analysis import Analysis, Removal
from workbench.analysis.channels.grouping import CoupledGroup
from workbench.analysis.channels.like_blocks import shortened
from workbench.analysis.channels.planning import GROUP_PREFIX, plan
from workbench.analysis.channels.scores import magnitudes
from workbench.base import arguments
from workbench.base.errors import WorkbenchError, did_you_mean
from workbench.base.formatting import counted, short_number
from workbench.model.running.context import ModelContext
from workbench.model.running.observing import observing
from workbench.model.running.quick_products import is_large
from workbench.model.running.runnable import RunnableModel
from workbench.model.structure.tree import Tree

if TYPE_CHECKING:
    import pandas as pd

_TRIAL_SHARE = 0.25


@dataclass(frozen=True)
class ChannelGroup:
    """Units that are cut from the same tensors. It can be the target of `slim`."""

    name: str
    kind: str
    size: int
    step: int  # how many units it loses at a time
    parameters: int
    multiply_adds: int
    locked: str | None  # why it cannot be cut
    inexact: str | None  # why removing is not the same as zeroing
    tensors: dict[str, tuple[int, ...]] = field(repr=False, hash=False)  # the axes of each that it runs along
    layers: tuple[str, ...] = field(repr=False)

    @property
    def status(self) -> str:
        if self.locked:
            return f"locked: {self.locked}"
        return f"needs inexact=True: {self.inexact}" if self.inexact else "exact"


class UnknownGroupError(WorkbenchError, KeyError):
    __str__ = Exception.__str__


class ChannelGroups(Mapping[str, ChannelGroup]):
    """Groups by name, in the order in which the model uses them. It displays as a table."""

    _HEADINGS = ("group", "kind", "size", "parameters", "multiply-adds", "status")

    def __init__(self, groups: list[ChannelGroup]) -> None:
        self._groups = {group.name: group for group in groups}

    def __getitem__(self, name: str) -> ChannelGroup:
        if name not in self._groups:
            raise UnknownGroupError(f"No channel group is named {name!r}.{did_you_mean(str(name), self._groups)}")
        return self._groups[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._groups)

    def __len__(self) -> int:
        return len(self._groups)

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        columns = ["name", "kind", "size", "step", "parameters", "multiply_adds", "locked", "inexact"]
        rows = [[getattr(group, column) for column in columns] for group in self.values()]
        return pd.DataFrame(rows, columns=columns).set_index("name")

    def _rows(self) -> list[tuple[str, ...]]:
        return [
            (g.name, g.kind, f"{g.size:,}", short_number(g.parameters), short_number(g.multiply_adds), g.status)
            for g in self.values()
        ]

    def _headline(self) -> str:
        return f"{counted(len(self), 'channel group')}, {sum(bool(group.locked) for group in self.values()):,} locked"

    def __repr__(self) -> str:
        rows = [self._HEADINGS, *self._rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, "<<>>><", widths, strict=True)).rstrip() for row in rows
        ]
        return "\n".join([self._headline(), *lines])

    def _repr_html_(self) -> str:
        def line(tag: str, row: tuple[str, ...]) -> str:
            cells = zip(row, ("left", "left", "right", "right", "right", "left"), strict=True)
            return "".join(f'<{tag} style="text-align:{side}">{html.escape(text)}</{tag}>' for text, side in cells)

        body = "".join(f"<tr>{line('td', row)}</tr>" for row in self._rows())
        return (
            f'<div class="tex2jax_ignore mathjax_ignore" style="max-height:32em;overflow:auto">{self._headline()}'
            f"<table><thead><tr>{line('th', self._HEADINGS)}</tr></thead><tbody>{body}</tbody></table></div>"
        )


def as_target(target: Any) -> Any:
    """A target in which channel groups are given by name."""
    if isinstance(target, ChannelGroup):
        return GROUP_PREFIX + target.name
    if isinstance(target, ChannelGroups):
        target = list(target.values())
    if isinstance(target, list | tuple):
        return [as_target(part) if isinstance(part, ChannelGroup) else part for part in target]
    return target


def analyze(context: ModelContext, tree: Tree, *, check: bool) -> Analysis:
    with observing(context.model):
        analysis = Analysis(RunnableModel.of(context, tree, "Finding channel groups"))
    if check:
        lock_what_fails(analysis)
    return analysis


def lock_what_fails(analysis: Analysis) -> None:
    """Lock the groups that fail a trial cut on stand-ins. Of a large model's like blocks, only one is tried."""
    if not (short := shortened(analysis) if is_large(analysis.runnable.model) else None):
        return _try_cuts(analysis)
    _try_cuts(short.analysis)
    for group in short.twins:
        group.lock = short.lock_of(group)


def _try_cuts(analysis: Analysis) -> None:
    groups = [group for group in analysis.groups if not group.lock]
    scores = magnitudes(analysis, groups)

    def choose(remaining: list[CoupledGroup]) -> Removal:
        wanted = {g: max(g.size * _TRIAL_SHARE, (choosing.step_of(g) or 1) % g.size) for g in remaining}
        return {group: choosing.lowest(group, scores[group], wanted[group]) for group in remaining}

    for group, positions in choose(groups).items():
        if not len(positions):
            group.lock = "it is divided into parts that must lose equally, and no such cut exists"
    with observing(analysis.runnable.model):
        failed = plan(analysis, groups, choose).failed
    for group, reason in failed.items():
        group.lock = reason


def layers_of(group: CoupledGroup, tree: Tree) -> tuple[str, ...]:
    tensors = (tree.tensors[axis.tensor].tensor for axis in group.members)
    return tuple(dict.fromkeys(slot.path for tensor in tensors for slot in tree.aliases[id(tensor)]))


def list_groups(context: ModelContext, *, check: bool = True) -> ChannelGroups:
    tree = context.tree()
    analysis = analyze(context, tree, check=arguments.flag("check", check))
    parameters = analysis.by_group(analysis.parameter_costs)
    multiply_adds = analysis.by_group(analysis.multiply_add_costs)
    listed = []
    for group in analysis.groups:
        tensors: dict[str, tuple[int, ...]] = {}
        for axis in group.members:
            tensors[axis.tensor] = (*tensors.get(axis.tensor, ()), axis.dim)
        costs = parameters[group], multiply_adds[group]
        facts = group.name, group.kind, group.size, choosing.step_of(group) or 1, *costs, group.lock, group.inexact
        listed.append(ChannelGroup(*facts, tensors, layers_of(group, tree)))
    return ChannelGroups(listed)


def channel_groups(model: nn.Module, inputs: Any, *, check: bool = True) -> ChannelGroups:
    """What can be cut together, found by running the model on `inputs`. See `Workbench.channel_groups`."""
    return list_groups(ModelContext(model, inputs), check=check)
