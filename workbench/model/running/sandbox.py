"""Old names, until the last callers have moved to `observing`."""

from collections.abc import Mapping
from contextlib import AbstractContextManager

from torch import Tensor

from workbench.model.running.instance import caches, wrap_forward
from workbench.model.running.nested import tensors_in
from workbench.model.running.observing import observing
from workbench.model.running.runnable import RunnableModel

__all__ = ["RunnableModel", "caches", "sandbox", "tensors_in", "wrap_forward"]


def sandbox(
    specimen: RunnableModel, stand_ins: Mapping[str, Tensor], *, training: bool = False
) -> AbstractContextManager[None]:
    return observing(specimen.instance(stand_ins, training=training))
