"""Which units a share removes. The edit and its preview both ask here."""

from collections.abc import Collection, Mapping

from workbench.analysis.channels import choosing
from workbench.analysis.channels.analysis import Removal
from workbench.analysis.channels.grouping import CoupledGroup
from workbench.analysis.channels.scores import Scores
from workbench.analysis.channels.uniform import UniformWidths
from workbench.surgery.repair.allocation import counts_by_damage


def units_to_remove(
    scores: Mapping[CoupledGroup, Scores],
    share: float,
    *,
    scope: str,
    multiple_of: int,
    by_damage: Collection[CoupledGroup] = (),
    own_shares: Mapping[CoupledGroup, float] | None = None,
    widths: UniformWidths | None = None,
) -> Removal:
    """`by_damage` are the groups whose scores are a repairer's costs, which compare between groups as they are.

    With `widths`, the groups of a family lose the same share: the nearest to their mean that the config accepts.
    """
    wanted = {group: group.size * (own_shares or {}).get(group, share) for group in scores}
    if scope == "global" and by_damage:
        wanted |= counts_by_damage({group: scores[group] for group in scores if group in by_damage}, share)
    elif scope == "global":
        wanted = choosing.shares_of_one_ranking(scores, share)
    if widths is not None:
        whole = [family for family in widths.families if all(group in scores for group in family)]
        means = {family: sum(wanted[g] for g in family) / sum(g.size for g in family) for family in whole}
        shares = widths.nearest(means, multiple_of)
        wanted = dict.fromkeys(scores, 0.0) | {g: g.size * each for family, each in shares.items() for g in family}
    return {group: choosing.lowest(group, scores[group], wanted[group], multiple_of) for group in scores}
