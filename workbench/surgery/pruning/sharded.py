"""Choosing masks for weights that are sharded over processes. They equal those of a single process.

Ranks exchange counts, and then the bits of the masks, so that each has every mask whole and can save or reshard it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from workbench.analysis.solvers.patterns import Pattern
from workbench.base.errors import WorkbenchError
from workbench.surgery.pruning.choosing import choose, zeros_after
from workbench.surgery.pruning.methods import METHODS, FromWeights, Weight
from workbench.tensors.bitmask import BitMask
from workbench.tensors.cutoff import find_cutoff, keys_of, marks
from workbench.tensors.shards import is_sharded, local, local_part, sum_over_shards
from workbench.tensors.threshold import Keys


def choose_sharded(
    weights: Sequence[Weight], method: str, amount: float, pattern: Pattern | None, together: bool, seed: int
) -> tuple[list[BitMask], list[int], float | None]:
    """The masks, how many zeros each weight then has, and the last threshold."""
    scoring = METHODS[method]
    if not isinstance(scoring, FromWeights) or (together and pattern):
        what = "A global ranking of blocks" if isinstance(scoring, FromWeights) else f"method={method!r}"
        raise WorkbenchError(f"{what} needs whole weights, and this model is sharded. Apply it before wrapping.")
    masks: list[BitMask] = []
    threshold = None
    for group in [weights] if together else [[weight] for weight in weights]:
        if pattern is not None:  # a tile may straddle two shards
            whole = _gathered(group[0])
            masks += choose([whole], [scoring.score(whole, seed)], amount, pattern)[0]
            continue
        scores = [
            local(each.values)
            if method == "magnitude"
            else local_part(scoring.score(_gathered(each), seed), each.values)
            for each in group
        ]
        chosen, threshold = _smallest(group, scores, round(amount * sum(each.values.numel() for each in group)))
        masks += chosen
    zeros = list(map(zeros_after, weights, masks))
    return (
        masks,
        sum_over_shards(torch.tensor(zeros, device="cpu"), [weight.values for weight in weights]).tolist(),
        threshold,
    )


def _gathered(weight: Weight) -> Weight:
    sharded: Any = weight.values
    values = sharded.full_tensor() if is_sharded(sharded) else sharded
    return weight._replace(values=values.masked_fill(weight.mask.dense(values.device), 0) if weight.mask else values)


def _smallest(weights: Sequence[Weight], scores: Sequence[Tensor], wanted: int) -> tuple[list[BitMask], float]:
    keys, tensors = Keys(score.dtype for score in scores), [weight.values for weight in weights]

    def read(number: int) -> Any:
        old = weights[number].mask
        return keys_of(scores[number], old and old.part_for(tensors[number]), keys)

    names = [weight.name for weight in weights]
    cutoff = find_cutoff(names, read, wanted, keys, add_up=lambda counts: sum_over_shards(counts, tensors))

    def joined(number: int, test: Any) -> BitMask:
        return BitMask.joined(marks(read(number), test, scores[number].shape), tensors[number])

    masks = []
    for number, (weight, ties, taken) in enumerate(zip(weights, cutoff.ties, cutoff.taken, strict=True)):
        mask = joined(number, lambda found, limit=cutoff.key + (taken == ties): found < limit)
        if 0 < taken < ties:
            mask |= joined(number, lambda found: found == cutoff.key).first(taken)
        masks.append(mask if weight.mask is None else mask | weight.mask)
    return masks, keys.value(cutoff.key) if wanted else 0.0
