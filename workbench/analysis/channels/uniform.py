"""Cuts that a model's config can express: which groups must lose the same share, and which shares it accepts.

The library decides. A cut is expressible if some config builds its shapes.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping

import numpy as np

from workbench.analysis.channels import choosing
from workbench.analysis.channels.analysis import Analysis, Kept, Removal
from workbench.analysis.channels.grouping import CoupledGroup
from workbench.base.errors import WorkbenchError, quoted
from workbench.integrations import configs
from workbench.integrations.configs.building import Architecture
from workbench.integrations.configs.fields import ConfigValues
from workbench.integrations.configs.search import search
from workbench.integrations.configs.widths import values_for_shapes
from workbench.model.structure.tree import Layer, join

Family = tuple[CoupledGroup, ...]  # groups whose widths one setting of the config decides
Shares = dict[Family, float]  # that each loses

_PROBES = (1 / 2, 1 / 4, 1 / 3, 2 / 3, 3 / 4)
_NEAREST = 12  # widths that are tried around the one that is wanted
# Ways to gather groups, finest first. Those that cannot change as one way gathers them go on to the next.
_GATHERINGS: tuple[Callable[[CoupledGroup], Hashable], ...] = (
    lambda group: (re.sub(r"(?<![^.])\d+", "*", group.name), group.kind, group.size),
    lambda group: (group.kind, group.size),
    lambda group: re.split(r"(?<=\d)\.", group.name)[0],  # a stage
    lambda group: group.kind,
    lambda group: None,
)


class UniformWidths:
    """Of the given groups, `families` can be cut, and `fixed` cannot."""

    def __init__(self, analysis: Analysis, groups: Iterable[CoupledGroup]) -> None:
        self._analysis = analysis
        self._owners = [_described(layer) for layer in configs.configured(analysis.runnable.weights.tree)]
        self._tried: dict[Hashable, ConfigValues | None] = {}
        self._accepted: Shares = {}
        self.fixed = list(groups)
        for level, key in enumerate(_GATHERINGS):
            gathered = defaultdict(list)
            for group in self.fixed:
                gathered[key(group)].append(group)
            for family in map(tuple, gathered.values()):
                probes = _PROBES[:1] if level else _PROBES  # each that fails costs a search
                shares = (share for share in probes if last_units({family: share}))
                if share := next((share for share in shares if self.values({family: share}) is not None), None):
                    self._accepted[family] = share
                    self.fixed = [group for group in self.fixed if group not in family]
        self.families = list(self._accepted)

    def note(self) -> list[str]:
        if not self._owners:
            return ["The model has no config, so uniform=True only gave like blocks the same widths."]
        names = quoted(group.name for group in self.fixed)
        return [f"Left {names} alone: the config has no field that changes only these widths."] * bool(self.fixed)

    def kept(self, shares: Shares, multiple_of: int = 1) -> Kept:
        return self._analysis.kept(self._analysis.gone(last_units(shares, multiple_of)))

    def values(self, shares: Shares, multiple_of: int = 1) -> ConfigValues | None:
        """The fields that describe the model after this cut, or None if there are none."""
        key = frozenset((group, len(units)) for group, units in last_units(shares, multiple_of).items())
        if key not in self._tried:
            self._tried[key] = self._search(self.kept(shares, multiple_of))
        return self._tried[key]

    def rejected(self, shares: Shares) -> Shares:
        """Those of the shares that have to change before the config accepts them all."""
        if self.values(shares) is not None:
            return {}
        alone = {family: share for family, share in shares.items() if self.values({family: share}) is None}
        return alone or dict([min(shares.items(), key=lambda item: item[0][0].size)])

    def _search(self, kept: Kept) -> ConfigValues | None:
        cut, found = {id(self._analysis.runnable.tensors[name]): axes for name, axes in kept.items()}, {}
        for layer, ours, present in self._owners:
            shapes = {
                name: tuple(len(axes[dim]) if dim in axes else size for dim, size in enumerate(slot.tensor.shape))
                for name, slot in ours.tensors.items()
                if (axes := cut.get(id(slot.tensor)))
            }
            if (values := values_for_shapes(layer, present, shapes) if shapes else {}) is None:
                return None
            found[layer.path] = values
        return found

    def nearest(self, wanted: Mapping[Family, float], multiple_of: int = 1, *, at_most: bool = False) -> Shares:
        """Shares near the wanted ones that the config accepts together. A family that has none is left out."""
        chosen: Shares = {}
        for family, share in wanted.items():
            size = min(group.size for group in family)
            step = max(multiple_of if size > _NEAREST * multiple_of else 1, choosing.step_of(family[0]) or 1)
            around = (share + offset * step / size for offset in range(-_NEAREST, _NEAREST + 1))
            real = {_share_lost(family, each, multiple_of) for each in (*around, *_PROBES) if 0 < each < 1}
            options = [each for each in {0.0, *real} if each <= share + 1e-9 or not at_most]
            options.sort(key=lambda each: (round(abs(each - share), 9), each))
            for each in (*options[:_NEAREST], *(each for each in options if each in (0, self._accepted[family]))):
                if not each or self.values(chosen | {family: each}, multiple_of) is not None:
                    chosen |= {family: each} if each else {}
                    break
        return chosen


def last_units(shares: Shares, multiple_of: int = 1) -> Removal:
    """Which units go makes no difference to the shapes."""
    removal = {
        group: choosing.lowest(group, np.zeros(group.size), share * group.size, multiple_of)
        for family, share in shares.items()
        for group in family
    }
    return {group: units for group, units in removal.items() if len(units)}


def _share_lost(family: Family, share: float, multiple_of: int) -> float:
    narrowest = min(family, key=lambda group: group.size)
    return len(last_units({(narrowest,): share}, multiple_of).get(narrowest, ())) / narrowest.size


def _described(layer: Layer) -> tuple[Layer, Architecture, Architecture]:
    ours, present = Architecture(layer.module), search(layer, {}, lambda _: 0).built
    names = ours.differences(present) if present else [""]
    if present is None or (names := [name for name in names if name in ours.shapes or name in present.shapes]):
        raise WorkbenchError(
            f"uniform=True starts from a model that its config describes, and an earlier edit has changed "
            f"{quoted((join(layer.path, name) for name in names), 3)}. Undo that edit, or make this cut before it. "
            "Without uniform=True, wb.save_pretrained() pads uneven widths."
        )
    return layer, ours, present
