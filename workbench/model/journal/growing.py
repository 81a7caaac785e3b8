"""Making a tensor longer, in place."""

from collections.abc import Hashable

import torch
from torch import Tensor

from workbench.model.journal import Journal
from workbench.model.journal.changes import Resize
from workbench.tensors.resizing import overlaid


class Grow(Resize):
    """The old entries keep their optimizer moments, and the new ones start from none."""

    def carry(self, key: Hashable, companion: Tensor) -> Tensor | None:
        if (earlier := super().carry(key, companion)) is not None or not self.applied:
            return earlier
        if companion.ndim != self.tensor.ndim:
            return None
        sizes = zip(companion.shape, self.other.shape, self.tensor.shape, strict=True)
        return overlaid(companion.new_zeros([new if own == old else own for own, old, new in sizes]), companion)


def grow(tensor: Tensor, axis: int, more: Tensor, journal: Journal) -> None:
    constraints = journal.constraints(tensor)
    journal.record(Grow(journal._place(tensor), torch.cat([tensor.detach(), more.to(tensor)], axis), None))
    for kind, value in constraints.items():
        journal.constrain(kind, tensor, kind.grown(value, tensor.shape))
