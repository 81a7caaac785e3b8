"""A new layer that is part of another model is copied, so that later edits and training leave that model alone."""

import gc
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from workbench.integrations import configs
from workbench.model.structure.reordering import layer_indices
from workbench.model.structure.tree import Tree, own_tensors, unwrap
from workbench.surgery import parts
from workbench.surgery.new_layers import blueprints
from workbench.tensors.chunks import shape_of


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


def twin_of(new: nn.Module, tree: Tree) -> str | None:
    """The path of a layer that differs from `new` only in its values and its layer index."""
    alike = (layer for layer in tree.layers.values() if type(layer.module) is type(new))
    return next((layer.path for layer in alike if _is_twin(layer.module, new)), None)


def _is_twin(ours: nn.Module, new: nn.Module) -> bool:
    def tensors(module: nn.Module) -> dict[str, Any]:
        return {
            key: each if each is None else shape_of(each)
            for key, each in (*module._parameters.items(), *module._buffers.items())
        }

    def settings(module: nn.Module) -> dict[str, Any]:
        apart = {"training", *layer_indices(module)}
        return {key: each for key, each in vars(module).items() if key[0] != "_" and key not in apart}

    if isinstance(new, torch.jit.ScriptModule):  # one class stands for any code
        return False
    if type(ours) is not type(new) or list(ours._modules) != list(new._modules) or tensors(ours) != tensors(new):
        return False
    if any(each._forward_hooks or each._forward_pre_hooks for each in (ours, new)):
        return False
    left, right = settings(ours), settings(new)
    if left.keys() != right.keys() or not all(_is_same(left[key], right[key]) for key in left):
        return False
    children = zip(ours._modules.values(), new._modules.values(), strict=True)
    return all(a is b or (a is not None and b is not None and _is_twin(a, b)) for a, b in children)


def _is_same(left: object, right: object) -> bool:
    """Also for a helper object that is no more than its attributes, such as diffusers' attention processors."""
    if type(left) is type(right) and type(left).__new__ is object.__new__ and hasattr(left, "__dict__"):
        ours, theirs = vars(left), vars(right)
        return ours.keys() == theirs.keys() and all(_is_same_value(ours[key], theirs[key]) for key in ours)
    return _is_same_value(left, right)


def _is_same_value(left: object, right: object) -> bool:
    return left is right or (blueprints.is_plain(left) and blueprints.is_plain(right) and left == right)


def _donors(tensors: set[int], inside: set[int], given: Mapping[str, nn.Module], tree: Tree) -> list[nn.Module]:
    """The other models that hold any of these tensors."""
    whole = {id(unwrap(module)) for module in given.values()}
    return [
        root
        for root in _roots_holding(tensors)
        if id(root) not in inside and id(unwrap(root)) not in whole and tree.root.module not in root.modules()
        if parts.is_callable_layer(root)  # a bare list is only where the user keeps new layers
    ]


def _roots_holding(tensors: set[int]) -> list[nn.Module]:
    """A module does not know its parents, so ask the collector. No method of an unrelated module is called."""
    alive = [each for each in gc.get_objects() if issubclass(type(each), nn.Module) and "_modules" in vars(each)]
    parents: dict[int, list[nn.Module]] = {}
    for module in alive:
        for child in module._modules.values():
            parents.setdefault(id(child), []).append(module)
    pending = [each for each in alive if not tensors.isdisjoint(map(id, own_tensors(each)))]
    above: dict[int, nn.Module] = {}
    while pending:
        if id(module := pending.pop()) not in above:
            above[id(module)] = module
            pending += parents.get(id(module), ())
    return [module for key, module in above.items() if key not in parents]


def _tensors(module: nn.Module) -> list[Tensor]:
    return [tensor for each in module.modules() for tensor in own_tensors(each)]
