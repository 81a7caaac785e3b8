"""Spreads an average number of bits over the weights, with the least estimated damage."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np
from torch import Tensor

from workbench.base import arguments
from workbench.base.errors import WorkbenchError, quoted
from workbench.base.formatting import counted
from workbench.integrations.serving import VLLM_BITS, fused_in_vllm
from workbench.model.running.context import ModelContext
from workbench.surgery.edit import Data
from workbench.surgery.quantizing.damage import damages, sensitivity_of
from workbench.surgery.quantizing.planning import Schemes

_MOST_STATES = 1 << 13


def widths_on_offer(bits: int | Sequence[int]) -> Sequence[int]:
    return range(2, bits + 1) if isinstance(bits, int) else bits


def checked_average(value: object, bits: int | Sequence[int] | Mapping[str, int]) -> float:
    if isinstance(bits, Mapping):
        raise WorkbenchError("average_bits chooses the bits of each layer. Give it, or bits by layer, but not both.")
    widths = widths_on_offer(bits)
    return arguments.number("average_bits", value, min(widths), max(widths))


def spread(
    context: ModelContext, plans: Mapping[int, Schemes], average: float, recorded: Data | None, notes: list[str]
) -> Data:
    """`plans` has the schemes for each width on offer. The result has the "bits" by weight, and goes into the recipe.

    An earlier result that is `recorded` for the same question and weights is repeated, and needs no data.
    """
    tree, widths = context.tree(), sorted(plans)
    weights = {name: tree.tensors[name].tensor for name in plans[widths[0]]}
    sizes = {name: weight.numel() for name, weight in weights.items()}
    budget = math.floor(Fraction(str(average)) * sum(sizes.values()))
    question = [average, widths, sum(sizes.values())]
    if recorded and recorded.get("for") == question and _is_within(recorded["bits"], sizes, widths, budget):
        notes.append("The bits of each layer are those in the recipe.")
        return recorded
    sensitivity = sensitivity_of(context, weights)
    damage = damages(weights, {name: [plans[bits][name] for bits in widths] for name in weights}, sensitivity)
    units = _units(weights, plans[widths[0]], for_vllm=set(widths) <= set(VLLM_BITS))
    measured = [unit for unit in units if any(name in damage for name in unit)]
    even = max(bits for bits in widths if bits <= average)
    bits = {name: even for unit in units if unit not in measured for name in unit}
    if bits:
        notes.append(f"The sensitivity of {quoted(bits)} could not be measured, so {even} bits went there.")
    if measured:
        costs = np.outer([sum(sizes[name] for name in unit) for unit in measured], widths)
        losses = np.array([np.sum([damage[name] for name in unit if name in damage], 0) for unit in measured])
        picks = least_damage(costs, losses, budget - even * sum(sizes[name] for name in bits))
        bits |= {name: widths[pick] for unit, pick in zip(measured, picks, strict=True) for name in unit}
    counts = [f"{counted(n, 'tensor')} at {each}" for each in widths if (n := list(bits.values()).count(each))]
    by = f", by their sensitivity on {' and '.join(sensitivity.sources)}" * bool(sensitivity.sources)
    notes += [f"Bits{by}: {', '.join(counts)}.", *sensitivity.notes]
    return {"bits": {name: bits[name] for name in weights}, "for": question, "on": list(sensitivity.sources)}


def _is_within(bits: Mapping[str, int], sizes: Mapping[str, int], widths: Sequence[int], budget: int) -> bool:
    fits = bits.keys() == sizes.keys() and all(each in widths for each in bits.values())
    return fits and sum(bits[name] * size for name, size in sizes.items()) <= budget


def _units(weights: Mapping[str, Tensor], schemes: Schemes, *, for_vllm: bool) -> list[list[str]]:
    """Weights that must have one width. transformers reads all fused experts by one scheme."""
    units = defaultdict(list)
    for name in weights:
        is_stack = 0 not in schemes[name].axes
        units["" if is_stack else fused_in_vllm(name) if for_vllm else name].append(name)
    return list(units.values())


def least_damage(costs: np.ndarray, losses: np.ndarray, budget: int) -> list[int]:
    """The multiple-choice knapsack: a column for each row, within the budget, which the first column must meet.

    It keeps each partial choice that no cheaper one beats. That is exact until there are too many, and then thinned.
    """
    spare, extras = budget - int(costs[:, 0].sum()), costs - costs[:, :1]
    spent, lost, origins = np.zeros(1, np.int64), np.zeros(1), []
    for extra, loss in zip(extras, losses, strict=True):
        spent, lost = np.add.outer(spent, extra).ravel(), np.add.outer(lost, loss).ravel()
        order = np.lexsort((lost, spent))
        order = order[spent[order] <= spare]
        order = order[np.r_[True, lost[order][1:] < np.minimum.accumulate(lost[order])[:-1]]]
        if len(order) > _MOST_STATES:
            order = order[np.linspace(0, len(order) - 1, _MOST_STATES).astype(np.int64)]
        spent, lost = spent[order], lost[order]
        origins.append(order)
    state, picks = len(spent) - 1, []
    for order in reversed(origins):
        state, pick = divmod(int(order[state]), costs.shape[1])
        picks.append(pick)
    return picks[::-1]
