"""What a training step keeps for its backward pass."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn

from workbench.model.running.example import Example
from workbench.model.running.observing import observing
from workbench.model.structure import kinds
from workbench.model.structure.tree import Tree

_KEEP_THEIR_OUTPUT = (nn.ReLU, nn.Tanh, nn.Sigmoid, nn.Softmax, nn.LogSoftmax)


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
            with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0, device="cpu")):
                example.call(tree.root.module)
        own = {slot.tensor.untyped_storage()._cdata for slot in tree.tensors.values()}
    except Exception:  # some models train only with labels
        return None
    return sum(storage.nbytes() for key, storage in storages.items() if key not in own)


def overwritten_outputs(tree: Tree, example: Example, paths: Sequence[str]) -> list[str]:
    """Layers under these paths whose output the backward pass needs, and the model then changes, as `y += x` does."""
    within = (each for path in paths for each in tree.layers[path].walk())
    keeping = {id(each.module): each for each in within if isinstance(each.module, _KEEP_THEIR_OUTPUT)}
    seen: list[tuple[str, Tensor, int]] = []

    def note(module: nn.Module, args: object, output: Tensor) -> None:
        seen.append((keeping[id(module)].path, output, output._version))

    if keeping:
        with suppress(Exception), observing(tree.model):  # whether it runs is checked later
            for layer in keeping.values():
                layer.module.register_forward_hook(note)
            example.call(tree.root.module)
    return list(dict.fromkeys(path for path, output, version in seen if output._version != version))
