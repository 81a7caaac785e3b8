"""Pruning that waits until the weights are read, one tensor at a time. It gives the bits that `Prune` gives."""

from workbench.surgery.pruning.deferred.planning import Remasked, plan_pruning, prune_later
from workbench.surgery.pruning.deferred.thresholds import rankings_of

__all__ = ["Remasked", "plan_pruning", "prune_later", "rankings_of"]
