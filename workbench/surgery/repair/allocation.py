"""Spreads a cut over groups, so that the last unit taken from each does the same damage for what it saves."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from workbench.analysis.channels.grouping import CoupledGroup
from workbench.analysis.channels.scores import Scores


def counts_by_damage(costs: Mapping[CoupledGroup, Scores], amount: float) -> dict[CoupledGroup, float]:
    """How many units each group loses when those of one kind are ranked together. Heads and channels stay apart."""
    by_kind: dict[str, list[CoupledGroup]] = defaultdict(list)
    for group in costs:
        by_kind[group.kind].append(group)
    counts: dict[CoupledGroup, float] = {}
    for groups in by_kind.values():
        candidates = [np.sort(costs[group])[:-1] for group in groups]
        owners = np.repeat(np.arange(len(groups)), [len(each) for each in candidates])
        total = round(amount * sum(group.size for group in groups))
        losers = owners[np.argsort(np.concatenate(candidates), kind="stable")[:total]]
        counts |= dict(zip(groups, np.bincount(losers, minlength=len(groups)).tolist(), strict=True))
    return counts
