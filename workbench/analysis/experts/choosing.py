"""Which experts go: how many a router can lose, and the lowest-scoring choice of that many."""

import math
from collections.abc import Mapping

import numpy as np

from workbench.analysis.channels.choosing import given_positions
from workbench.analysis.channels.scores import Scores
from workbench.analysis.experts.finding import Mixture
from workbench.analysis.experts.routing import Limits
from workbench.base.errors import WorkbenchError
from workbench.base.formatting import counted

ExpertRemoval = dict[Mixture, list[int]]


def count_to_remove(mixture: Mixture, limits: Limits, share: float, multiple_of: int = 1) -> int:
    """The nearest count that leaves equal groups, rounded down on a tie. It is an error to leave too few."""
    step, wanted = math.lcm(limits.groups, multiple_of), mixture.size * share
    counts = [0, *(mixture.size - left for left in range(step, mixture.size, step))]
    count = min(counts, key=lambda count: (round(abs(count - wanted), 9), count))
    _require_enough(mixture, limits, max(count, math.floor(wanted / step) * step))
    return count


def _require_enough(mixture: Mixture, limits: Limits, count: int) -> None:
    if count and mixture.size - count < limits.fewest:
        most = mixture.size - limits.fewest
        advice = f"Remove at most {most} (amount={math.floor(1000 * most / mixture.size) / 1000:g})."
        raise WorkbenchError(
            f"That would leave {mixture.name!r} with {counted(mixture.size - count, 'expert')} of {mixture.size}, but "
            f"{limits}. {advice if most > 0 else 'It has none to spare.'}"
        )


def lowest_experts(scores: Scores, limits: Limits, count: int) -> list[int]:
    """Each group loses as many. Of equal scores, the later expert goes."""
    groups = np.arange(len(scores)).reshape(limits.groups, -1)
    ranked = [sorted(group.tolist(), key=lambda expert: (scores[expert], -expert)) for group in groups]
    return sorted(expert for group in ranked for expert in group[: count // limits.groups])


def counts_of_one_ranking(
    scores: Mapping[Mixture, Scores], limits: Mapping[Mixture, Limits], share: float, multiple_of: int
) -> dict[Mixture, int]:
    """All experts are ranked together, each by its score over its layer's mean."""
    steps = []
    for position, (mixture, values) in enumerate(scores.items()):
        own, before = limits[mixture], 0
        relative = values / (np.abs(values[np.isfinite(values)]).sum() / len(values) or 1)
        for left in reversed(range(own.fewest, mixture.size)):
            if left % math.lcm(own.groups, multiple_of) == 0:
                count = mixture.size - left
                added = set(lowest_experts(values, own, count)) - set(lowest_experts(values, own, before))
                steps.append((float(relative[sorted(added)].mean()), count, position, mixture, count - before))
                before = count
    wanted, possible = share * sum(each.size for each in scores), sum(step[-1] for step in steps)
    if math.floor(wanted) > possible:
        raise WorkbenchError(
            f"That would remove {math.floor(wanted)} experts, but only {possible} can go before a router has fewer "
            "than its top-k needs. Use a smaller amount."
        )
    counts = dict.fromkeys(scores, 0)
    for *_, mixture, more in sorted(steps, key=lambda step: step[:3]):
        if sum(counts.values()) + more / 2 >= wanted:
            break
        counts[mixture] += more
    return counts


def given_experts(mixture: Mixture, limits: Limits, indices: object) -> list[int]:
    gone, width = list(map(int, given_positions(mixture, indices))), mixture.size // limits.groups
    _require_enough(mixture, limits, len(gone))
    if len(set(np.bincount(np.array(gone, np.intp) // width, minlength=limits.groups))) > 1:
        raise WorkbenchError(
            f"The router of {mixture.name!r} divides its experts into {limits.groups} groups of {width}, which must "
            "each lose the same number. These indices do not. Give scores= instead, and a balanced choice is made."
        )
    return gone
