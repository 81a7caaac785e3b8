"""From a request to what its tensors will become."""

from collections.abc import Mapping
from typing import Any

from workbench.analysis.solvers.patterns import Pattern
from workbench.base.errors import WorkbenchError, quoted
from workbench.base.formatting import counted, percent
from workbench.model.journal import Journal
from workbench.model.structure.tree import Slot
from workbench.model.structure.weights import Axes
from workbench.surgery.pruning.deferred.thresholds import GlobalRanking, Ranked, Smallest
from workbench.surgery.pruning.deferred.tiles import Blocks, NMPruned
from workbench.tensors.bitmask import BitMask, zero_marked
from workbench.tensors.deferred import DEFERRED, Deferred, Derived, Values


def prune_later(
    tensors: Mapping[str, Deferred], axes: Mapping[str, Axes], request: Mapping[str, Any]
) -> dict[str, Deferred]:
    """What the tensors become under a prune request that has been checked. Nothing is read yet."""
    pattern, method, amount = Pattern.parse(request["pattern"]), request["method"], request["amount"]
    together = request["scope"] == "global" and not (pattern and pattern.kept)
    if method != "magnitude":
        raise WorkbenchError(
            f"Only magnitude pruning works one tensor at a time, and method={method!r} needs the model in memory."
        )
    if together and pattern:
        raise WorkbenchError("Blocks cannot be ranked across tensors that are not in memory. Use scope='layer'.")
    for name, tensor in tensors.items():
        if not tensor.dtype.is_floating_point or tensor.dtype.itemsize < 2:
            raise WorkbenchError(f"'{name}' is {tensor.dtype}. Only floats of 16 bits or more can be pruned in a file.")
        if pattern and not pattern.fits(tensor.shape, axes[name]):
            raise WorkbenchError(f"The pattern '{pattern}' does not divide the shape of '{name}'.")
    if together:
        ranking = GlobalRanking(tensors, amount)
        return {name: Ranked(tensor, ranking, number) for number, (name, tensor) in enumerate(tensors.items())}
    if pattern and pattern.kept:
        return {name: NMPruned(name, tensor, pattern, axes[name]) for name, tensor in tensors.items()}
    if pattern:
        return {name: Blocks(name, each, amount, pattern, axes[name]) for name, each in tensors.items()}
    return {name: Smallest(name, tensor, amount) for name, tensor in tensors.items()}


def plan_pruning(slots: list[Slot], axes: Mapping[str, Axes], request: Mapping[str, Any], journal: Journal) -> str:
    """Prune a model whose weights are still in their checkpoint. Returns the report's summary."""
    if loaded := [slot.name for slot in slots if not slot.tensor.is_meta]:
        raise WorkbenchError(f"The target has weights in memory ({quoted(loaded)}) and others not. Prune them apart.")
    pruned = prune_later({slot.name: DEFERRED[slot.tensor] for slot in slots}, axes, request)
    for slot in slots:
        journal.defer(slot.tensor, pruned[slot.name])
    size = sum(tensor.numel for tensor in pruned.values())
    return (
        f"Planned: {percent(request['amount'], 1)} of the {size:,} weights in {counted(len(slots), 'tensor')} "
        "become zero as they are read. Shapes and speed stay the same."
    )


class Remasked(Derived):
    """With no mask, or with its zeros as the mask. Masks decide which zeros, and so which −0.0, go first."""

    def __init__(self, parent: Deferred, *, zero_first: bool = False, mask_zeros: bool = False) -> None:
        super().__init__(parent)
        self._zero_first, self._mask_zeros = zero_first, mask_zeros

    def read(self) -> Values:
        tensor, mask = self.parent.read()
        if self._zero_first and mask is not None:
            zero_marked([tensor], [mask])
        return Values(tensor, BitMask.from_dense(tensor == 0) if self.has_mask else None)

    @property
    def has_mask(self) -> bool:
        return self._mask_zeros
