"""From scores to masks. Weights that are already zero or masked always go first."""

from collections.abc import Sequence

import torch
from torch import Tensor

from workbench.analysis.solvers.patterns import Pattern
from workbench.base.errors import WorkbenchError
from workbench.surgery.pruning.methods import Weight
from workbench.tensors.bitmask import BitMask
from workbench.tensors.shards import local
from workbench.tensors.threshold import Magnitudes


def choose(
    weights: Sequence[Weight], scores: Sequence[Tensor], amount: float, pattern: Pattern | None
) -> tuple[list[BitMask], float | None]:
    """Masks for weights that are ranked together, and the threshold if they have one. Old masks are part of the new."""
    wanted = round(amount * sum(weight.values.numel() for weight in weights))
    threshold = None
    if pattern is None:
        masks, threshold = _unstructured(weights, scores, wanted)
    else:
        masks = [BitMask.from_dense(marked) for marked in _structured(weights, scores, wanted, pattern)]
    return [new if old.mask is None else new | old.mask for new, old in zip(masks, weights, strict=True)], threshold


def zeros_after(weight: Weight, mask: BitMask) -> int:
    """How many zeros the weight, or this rank's shard of it, will have under the mask."""
    shard = local(weight.values)
    return int(torch.count_nonzero((shard == 0) | mask.part_for(weight.values).dense(shard.device)))


def _unstructured(weights: Sequence[Weight], scores: Sequence[Tensor], wanted: int) -> tuple[list[BitMask], float]:
    names = [weight.name for weight in weights]
    masks, threshold = Magnitudes(dict(zip(names, scores, strict=True))).smallest(wanted)
    if threshold == 0 and any(weight.mask for weight in weights):
        # The cut falls among the zeros, where the masked ones have to come before the others.
        ranks = [(~_masked(weight)).to(torch.bfloat16) + (weight.values != 0) for weight in weights]
        masks, _ = Magnitudes(dict(zip(names, ranks, strict=True))).smallest(wanted)
    return masks, threshold


def _structured(weights: Sequence[Weight], scores: Sequence[Tensor], wanted: int, pattern: Pattern) -> list[Tensor]:
    scores = [score.float() if score.itemsize == 1 else score for score in scores]  # 8-bit floats cannot be sorted
    for weight, score in zip(weights, scores, strict=True):
        if score.isnan().any():
            raise WorkbenchError(f"'{weight.name}' holds NaN, so its weights cannot be ranked. Reload it first.")
    if pattern.kept is None:
        zeros, axes = [weight.values == 0 for weight in weights], [weight.axes for weight in weights]
        return pattern.lowest_blocks([score.abs() for score in scores], zeros, axes, wanted)
    return [
        pattern.lowest_of_each(score.abs().masked_fill_(_masked(weight), -1), weight.axes)
        for weight, score in zip(weights, scores, strict=True)
    ]


def _masked(weight: Weight) -> Tensor:
    if weight.mask is None:
        return torch.zeros_like(weight.values, dtype=torch.bool)
    return weight.mask.dense(weight.values.device)
