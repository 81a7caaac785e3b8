"""Making a tensor longer, in place."""

from collections.abc import Hashable

import torch
from torch import Tensor

from workbench.model.journal import Journal
from workbench.model.journal.changes import Resize
from workbench.tensors.bitmask import BitMask


class Grow(Resize):
    """The old entries keep their optimizer moments, and the new ones start from none."""

    def carry(self, key: Hashable, companion: Tensor) -> Tensor | None:
        if (earlier := super().carry(key, companion)) is not None or not self.applied:
            return earlier
        if companion.ndim != self.tensor.ndim:
            return None
        sizes = zip(companion.shape, self.other.shape, self.tensor.shape, strict=True)
        return overlaid(companion.new_zeros([new if own == old else own for own, old, new in sizes]), companion)


def overlaid(larger: Tensor, smaller: Tensor) -> Tensor:
    """`larger`, with `smaller` written over its start."""
    larger[tuple(slice(size) for size in smaller.shape)] = smaller
    return larger


def grow(tensor: Tensor, axis: int, more: Tensor, journal: Journal) -> None:
    mask = journal.mask(tensor)
    journal.record(Grow(journal._place(tensor), torch.cat([tensor.detach(), more.to(tensor)], axis), None))
    if mask is not None:
        unmasked = torch.zeros(tensor.shape, dtype=torch.bool, device="cpu")
        journal.set_mask(tensor, BitMask.from_dense(overlaid(unmasked, mask.dense())))
