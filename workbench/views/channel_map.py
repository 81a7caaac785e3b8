"""The channel groups of the model on screen. A trace is kept until the structure or the example inputs change."""

from collections.abc import Hashable

from workbench.analysis.channels.analysis import Analysis
from workbench.analysis.channels.grouping import CoupledGroup
from workbench.analysis.channels.listing import analyze, layers_of, lock_what_fails
from workbench.analysis.channels.planning import groups_for
from workbench.analysis.channels.uniform import UniformWidths
from workbench.base.errors import WorkbenchError
from workbench.model.running.context import structure_signature
from workbench.model.structure.selection import Selection
from workbench.views.outline import Outline

# A model within all three is traced as soon as a view needs it. A larger one waits until the user asks.
_QUICK_PARAMETERS, _QUICK_MULTIPLY_ADDS, _QUICK_LAYERS = 200_000_000, 20_000_000_000, 1500


def is_quick(outline: Outline) -> bool:
    return (
        outline.trace is not None
        and outline.parameters[0] <= _QUICK_PARAMETERS
        and outline.trace.multiply_adds[""] <= _QUICK_MULTIPLY_ADDS
        and len(outline.tree.layers) <= _QUICK_LAYERS
    )


class ChannelMap:
    def __init__(self) -> None:
        self._key: Hashable = None
        self._analysis: Analysis | None = None
        self._checked = False
        self._widths: tuple[list[CoupledGroup], UniformWidths] | None = None

    @staticmethod
    def of(outline: Outline) -> "ChannelMap":
        found = outline.context.attachment(ChannelMap)
        tensors = tuple(outline.tree.aliases)  # by identity: loading may put others of the same shape in their place
        if found._key != (key := (structure_signature(outline.tree), tensors, outline.context.example)):
            found._key, found._analysis, found._checked, found._widths = key, None, False, None
        return found

    @property
    def is_traced(self) -> bool:
        return self._analysis is not None

    def analysis(self, outline: Outline, *, check: bool) -> Analysis:
        if self._analysis is None:
            self._analysis = analyze(outline.context, outline.tree, check=False)
        if check and not self._checked:
            lock_what_fails(self._analysis)
            self._checked = True
        return self._analysis

    def uniform_widths(self, analysis: Analysis, groups: list[CoupledGroup]) -> UniformWidths:
        """Kept, since it builds the model from its config for each width that it is asked about."""
        if self._widths is None or self._widths[0] != groups:
            self._widths = groups, UniformWidths(analysis, groups)
        return self._widths[1]


def coupled_layers(outline: Outline, selection: Selection, *, may_trace: bool) -> list[str]:
    """The layers that share the channels which the selection makes. If it makes none that can go, those it reads."""
    if outline.trace is None:
        return []
    channel_map = ChannelMap.of(outline)
    is_at_hand = channel_map.is_traced or (may_trace and is_quick(outline))
    if selection.roots in ([], [""]) or not selection._slots() or not is_at_hand:
        return []
    try:
        analysis = channel_map.analysis(outline, check=False)
    except WorkbenchError:  # the Slim panel says why
        return []
    groups = [group for group in groups_for(analysis, outline.tree, selection._spec) if not group.lock]
    groups = groups or _touching(analysis, outline, selection)
    layers = dict.fromkeys(layer for group in groups for layer in layers_of(group, outline.tree))
    # A layer with children would light them all, though only a tensor of its own is coupled.
    tensors = {axis.tensor for group in groups for axis in group.members}
    return [
        name
        for layer in map(outline.tree.layers.__getitem__, layers)
        for name in (
            [slot.name for slot in layer.tensors if outline.tree.first_name(slot.tensor) in tensors]
            if layer.children
            else [layer.path]
        )
    ]


def _touching(analysis: Analysis, outline: Outline, selection: Selection) -> list[CoupledGroup]:
    names = {outline.tree.first_name(slot.tensor) for slot in selection._slots()}
    return [group for group in analysis.groups if any(axis.tensor in names for axis in group.members)]
