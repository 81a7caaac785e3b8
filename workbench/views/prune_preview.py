"""What pruning would do at every position of a slider, from counts alone."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.views.weight_set import WeightSet

AMOUNTS = np.arange(101) / 100


class Preview(NamedTuple):
    """A row for each of `AMOUNTS`."""

    zeroed: NDArray[np.float64]  # how many values of each histogram bin would become zero
    sparsities: NDArray[np.float64]  # the share of zeros that each of the set's pools would have


def preview(weights: WeightSet, edges: NDArray[np.float64], *, together: bool, by_magnitude: bool) -> Preview:
    """`edges` are those of the set's histogram, which is symmetric about zero."""
    side = edges[len(edges) // 2 :]
    zeroed, sparsities = np.zeros((len(AMOUNTS), len(edges) - 1)), []
    shared_thresholds = weights.total.magnitude_at(AMOUNTS)
    for pool in weights.pools().values():
        ranked = weights.total if together else pool
        if by_magnitude:
            thresholds = shared_thresholds if together else pool.magnitude_at(AMOUNTS)
            capped = np.minimum(side, thresholds[:, None])
            negative, positive = (np.diff(pool.count_below(capped, sign)) for sign in (-1, 1))
            zeroed += np.concatenate([negative[:, ::-1], positive], axis=1)
            more = pool.count_below(thresholds)
        else:
            chance = np.maximum(AMOUNTS * ranked.size - ranked.zeros, 0) / max(ranked.size - ranked.zeros, 1)
            zeroed += chance[:, None] * pool.histogram(len(edges) - 1, float(side[-1]))[0]
            more = chance * (pool.size - pool.zeros)
        sparsities.append((pool.zeros + more) / max(pool.size, 1))
    return Preview(zeroed, np.stack(sparsities, axis=1))
