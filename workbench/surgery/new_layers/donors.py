"""A new layer that is part of another model is copied, so that later edits and training leave that model alone."""

import gc
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from workbench.integrations import configs
from workbench.model.structure.tree import Tree, unwrap
from workbench.surgery import parts


def copies_of_borrowed(given: Mapping[str, nn.Module], tree: Tree) -> dict[str, nn.Module]:
    """A copy of each given module that holds tensors of another model. All else in it is shared with the original."""
    if not (new := {id(each) for module in given.values() for each in _tensors(module)} - tree.aliases.keys()):
        return {}
    donors = _donors(new, {id(each) for module in given.values() for each in module.modules()}, given, tree)
    borrowed = new & {id(tensor) for donor in donors for tensor in _tensors(donor)}
    theirs = {id(each): each for donor in donors for each in donor.modules() if id(each) not in tree.places}
    # A hook may be bound to any part of the donor, which must not be copied along.
    memo: dict[int, Any] = dict(theirs)
    chosen = {path: module for path, module in given.items() if not borrowed.isdisjoint(map(id, _tensors(module)))}
    for module in chosen.values():
        memo |= configs.shared_configs(module) | {
            id(each): each for each in _tensors(module) if id(each) not in borrowed
        }
        for each in module.modules():
            if id(each) in theirs or not borrowed.isdisjoint(map(id, _tensors(each))):
                memo.pop(id(each), None)
            else:
                memo[id(each)] = each
    return {path: parts.copied(module, memo) for path, module in chosen.items()}


def _donors(tensors: set[int], inside: set[int], given: Mapping[str, nn.Module], tree: Tree) -> list[nn.Module]:
    """The other models that hold any of these tensors. A module does not know its parents, so ask the collector."""
    alive = [each for each in gc.get_objects() if issubclass(type(each), nn.Module) and "_modules" in vars(each)]
    children = {id(child) for module in alive for child in module._modules.values()}
    whole = {id(unwrap(module)) for module in given.values()}
    return [
        root
        for root in alive
        if id(root) not in children and id(root) not in inside and id(unwrap(root)) not in whole
        if parts.is_callable_layer(root)  # a bare list is only where the user keeps new layers
        if not tensors.isdisjoint(map(id, _tensors(root))) and tree.root.module not in root.modules()
    ]


def _tensors(module: nn.Module) -> list[Tensor]:
    held = (own for each in module.modules() for own in (*each._parameters.values(), *each._buffers.values()))
    return [tensor for tensor in held if tensor is not None]
