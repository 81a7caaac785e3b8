"""How much a training step keeps for its backward pass."""

import torch
from torch import Tensor

from workbench.measure.example import Example, observing
from workbench.surgery import kinds
from workbench.surgery.tree import Tree


def kept_bytes(tree: Tree, example: Example | None) -> int | None:
    """The tensors that autograd saves in one forward pass, apart from the model's own. None if it cannot be run."""
    if example is None:
        return None
    storages: dict[int, torch.UntypedStorage] = {}

    def note(tensor: Tensor) -> None:
        if tensor.layout == torch.strided:
            storages[tensor.untyped_storage()._cdata] = tensor.untyped_storage()

    try:
        with observing(tree.model, training=True, gradients=True):
            for module in filter(kinds.has_running_statistics, tree.model.modules()):
                module.training = False  # an example batch of one would fail
            with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
                example.call(tree.root.module)
        own = {slot.tensor.untyped_storage()._cdata for slot in tree.tensors.values()}
    except Exception:  # some models train only with labels
        return None
    return sum(storage.nbytes() for key, storage in storages.items() if key not in own)
