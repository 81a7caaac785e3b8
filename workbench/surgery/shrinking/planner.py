"""Chooses the units and blocks that meet a budget with the least estimated damage.

Each saving gets one price. At that price every family takes the cut whose saving most outweighs its damage, and a block
goes if that beats the cuts inside it. The price is raised until the budget is met. A family is one group, or all those
that a config gives the same width.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from workbench.analysis.channels import choosing
from workbench.analysis.channels.analysis import Analysis, Removal
from workbench.analysis.channels.grouping import CoupledGroup
from workbench.analysis.channels.scores import Scores
from workbench.analysis.channels.tracing.fields import Indices
from workbench.analysis.channels.uniform import Family, Shares
from workbench.model.structure.tree import Layer, is_within

_WIDTHS = 96  # tried for each group, or a few where a solver has to balance each cut
_SOLVED_WIDTHS = 8
_STEPS = 8  # a narrow group is rounded more finely, so that it has about this many widths
_PACKABLE_STEPS = 16
_LOG_PRICES = (-200.0, 200.0)
_HALVINGS = 40


@dataclass(frozen=True)
class Choice:
    removal: Removal
    blocks: tuple[Layer, ...]
    share: float  # what is expected to remain
    shares: Shares  # that each family loses


def fast_multiple(tensor: torch.Tensor) -> int:
    """Widths that fill the vector registers of a CPU, or the tiles of a GPU's matrix units."""
    if tensor.is_cpu:
        return 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
    return 128 // max(2, tensor.dtype.itemsize)


def _packable_multiple(size: int) -> int | None:
    """The largest usual group size of quantization that divides a width, and still leaves a fine choice of widths."""
    return next((each for each in (128, 64, 32) if not size % each and size >= _PACKABLE_STEPS * each), None)


class Planner:
    def __init__(
        self,
        analysis: Analysis,
        costs: Mapping[CoupledGroup, Scores],
        families: Iterable[Family],
        blocks: Mapping[Layer, float],
        *,
        by_parameters: bool,
        multiple_of: int | None,
        for_hand_off: bool,
    ) -> None:
        self._analysis, self._measure = analysis, 0 if by_parameters else 1
        self._total = max(1, analysis.totals()[self._measure])
        whole = analysis.by_group(analysis.parameter_costs if by_parameters else analysis.multiply_add_costs)
        self._shares: dict[Family, list[float]] = {}
        self.cuts: dict[CoupledGroup, list[Indices]] = {}  # within a family, in step with its shares
        for family in families:
            lead = min(family, key=lambda group: group.size)
            packable = _packable_multiple(lead.size) if for_hand_off else None
            self.cuts[lead] = self._legal_cuts(lead, costs[lead], multiple_of or packable)
            self._shares[family] = shares = [len(cut) / lead.size for cut in self.cuts[lead]]
            for group in set(family) - {lead}:
                self.cuts[group] = [choosing.lowest(group, costs[group], share * group.size) for share in shares]
        self._damage = {g: np.array([float(costs[g][cut].sum()) for cut in cuts]) for g, cuts in self.cuts.items()}
        self._saving = {g: np.array([whole[g] * len(cut) / g.size for cut in cuts]) for g, cuts in self.cuts.items()}
        self.blocks = {block: damage for block, damage in blocks.items() if math.isfinite(damage)}
        self._inside = {
            block: [g for g in analysis.groups if all(is_within(axis.tensor, block.path) for axis in g.members)]
            for block in self.blocks
        }
        self._block_saving = {block: self._total * (1 - self._share({}, [block])) for block in self.blocks}

    def _legal_cuts(self, group: CoupledGroup, costs: Scores, multiple_of: int | None) -> list[Indices]:
        multiple = multiple_of or fast_multiple(self._analysis.runnable.tensors[group.members[0].tensor])
        while multiple_of is None and multiple > 1 and group.size < _STEPS * multiple:
            multiple //= 2
        solved = len(group.constraints) > 0
        counts = np.linspace(0, group.size - 1, min(group.size, _SOLVED_WIDTHS if solved else _WIDTHS))
        cuts = (choosing.lowest(group, costs, float(count), multiple) for count in counts)
        return list({len(cut): cut for cut in cuts}.values())

    def leave_out(self, groups: Collection[CoupledGroup]) -> None:
        self._shares = {family: each for family, each in self._shares.items() if set(family).isdisjoint(groups)}

    def rule_out(self, shares: Shares) -> None:
        for family, share in shares.items():
            for group in family:
                self._damage[group][self._shares[family].index(share)] = np.inf

    def choose(self, share: float) -> Choice:
        """The mildest choice that keeps at most this share, or else the smallest."""
        blocks = self._search(share, None).blocks
        return self._search(share, blocks)  # a block may save more than was needed, and the groups get that back

    def _search(self, share: float, blocks: tuple[Layer, ...] | None) -> Choice:
        low, high = _LOG_PRICES
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            low, high = (low, middle) if self._at(middle, blocks).share <= share else (middle, high)
        return self._at(high, blocks)

    def _at(self, log_price: float, blocks: tuple[Layer, ...] | None) -> Choice:
        price = math.exp(log_price)
        # The floor keeps units that do no damage at all from going before they are needed.
        gains = {
            group: price * self._saving[group] - self._damage[group] - 1e-60 * self._saving[group] ** 2
            for family in self._shares
            for group in family
        }

        def best(moot: Collection[CoupledGroup]) -> dict[Family, int]:
            counted = {family: [gains[g] for g in family if g not in moot] for family in self._shares}
            return {family: int(np.argmax(sum(each))) for family, each in counted.items() if each}

        if blocks is None:
            blocks = self._blocks_at(price, {g: float(gains[g][at]) for family, at in best(()).items() for g in family})
        # A group in a block that goes is still cut with its family, so that the config fits at each step.
        picks = best({group for block in blocks for group in self._inside[block]})
        shares = {family: share for family, at in picks.items() if (share := self._shares[family][at])}
        removal = {g: cut for family in shares for g in family if len(cut := self.cuts[g][picks[family]])}
        return Choice(removal, blocks, self._share(removal, blocks), shares)

    def _blocks_at(self, price: float, gains: Mapping[CoupledGroup, float]) -> tuple[Layer, ...]:
        extra = {
            block: price * self._block_saving[block] - damage - sum(gains.get(g, 0) for g in self._inside[block])
            for block, damage in self.blocks.items()
        }
        chosen: list[Layer] = []
        for block in sorted((block for block in extra if extra[block] > 0), key=lambda block: -extra[block]):
            assert block.parent is not None
            nested = any(is_within(a.path, b.path) for other in chosen for a, b in ((block, other), (other, block)))
            if not nested and sum(other.parent is block.parent for other in chosen) < len(block.parent.children) - 1:
                chosen.append(block)
        return tuple(block for block in self.blocks if block in chosen)

    def _share(self, removal: Removal, blocks: Collection[Layer]) -> float:
        whole = {group: np.arange(group.size) for block in blocks for group in self._inside[block]}
        return self._analysis.totals(self._analysis.gone({**removal, **whole}))[self._measure] / self._total
