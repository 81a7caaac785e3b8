"""Keeping an EMA copy of a model in step with the surgery on the model."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from workbench.base.errors import WorkbenchError, quoted
from workbench.base.torch_private import registered
from workbench.model.journal.changes import Change, Resize, SetAttribute, SetBuffer, SetClass, TensorChange, Zero
from workbench.model.journal.growing import Grow
from workbench.model.journal.hooks import SetHook
from workbench.model.journal.wrapping import is_sharded_model
from workbench.model.running.context import ModelContext
from workbench.model.state.parameter_constraints import parameter_constraints
from workbench.model.structure.tree import Tree
from workbench.model.structure.wrappers import EMA_ATTRIBUTES
from workbench.tensors.chunks import has_values, shape_of
from workbench.tensors.resizing import overlaid
from workbench.tensors.shards import local, reshard

_BOUND = ("forward", "_old_forward")  # they refer to the model itself, which a copy must not


class EmaFollower:
    """The copy gets the model's new layers, cuts, loaded values and zeros. All else in it stays averaged."""

    def __init__(self, ema: Any, context: ModelContext) -> None:
        tree = context.tree()
        self._root = _find_copy(ema, tree)
        reshard(self._root)
        if is_sharded_model(self._root) != is_sharded_model(context.model):
            raise WorkbenchError("Of the model and ema, only one is sharded. Call fully_shard() on both alike.")
        twins = Tree(self._root)
        # Twins of layers that have left the model are kept while history keeps those layers, so undo finds them.
        self._twins: Any = WeakIdKeyDictionary()
        for path, layer in tree.layers.items():
            self._twins[layer.module] = twins.layers[path].module

    def follow(self, context: ModelContext, changes: Sequence[Change]) -> None:
        tree = context.tree()
        reshard(self._root)
        copied = self._mirror_layers(tree)
        for change in changes:
            if isinstance(change, SetAttribute) and change.name not in _BOUND:
                self._mirror_attribute(change, tree)
            elif isinstance(change, SetClass) and change.module in self._twins:
                self._twins[change.module].__class__ = type(change.module)
        twins = Tree(self._root)
        for change in changes:
            if isinstance(change, SetHook) and change.module in self._twins:
                table = getattr(self._twins[change.module], change.table)
                table.pop(change.key, None)
                table.update({key: hook for key, hook in change.mapping.items() if key == change.key})
            elif isinstance(change, TensorChange) and id(change.tensor) in tree.aliases:
                twin = twins.tensors.get(tree.first_name(change.tensor))
                if twin is not None and id(twin.module) not in copied:
                    self._mirror_values(change, twin.tensor)
        for kind in parameter_constraints():
            if kind.restricts_values:
                pairs = [
                    (twins.tensors[n].tensor, value) for n, value in kind.by_name(tree).items() if n in twins.tensors
                ]
                pairs = [
                    (tensor, value) for tensor, value in pairs if has_values(local(tensor)) and kind.fits(value, tensor)
                ]
                if kind.survives_averaging:
                    kind.project([tensor for tensor, _ in pairs], [value for _, value in pairs])
                for layer in twins.layers.values():  # a copy made after pruning must not cling to masks that are undone
                    kind.put(layer.module, {})

    def _mirror_layers(self, tree: Tree) -> set[int]:
        """Give each twin the twins of its original's children. Returns the ids of the modules copied just now."""
        copied: set[int] = set()
        twins = Tree(self._root)
        places = {id(layer.module): layer for layer in twins.layers.values()}
        outermost = {
            id(child.module): child.parent.module._modules.get(child.name, child.module)
            for child in twins.layers.values()
            if child.parent
        }
        for layer in tree.layers.values():
            twin = self._twins[layer.module]
            for child in layer.children:
                if child.module not in self._twins:
                    copied |= self._copy(child.module, tree, twin)
            wanted = {child.name: self._twins[child.module] for child in layer.children}
            present = {child.name: child.module for child in places[id(twin)].children} if id(twin) in places else None
            if present is None or list(present.items()) != list(wanted.items()):
                twin._modules.clear()
                twin._modules.update({name: outermost.get(id(each), each) for name, each in wanted.items()})
        return copied

    def _copy(self, module: nn.Module, tree: Tree, parent: nn.Module) -> set[int]:
        memo: dict[int, Any] = {}
        for layer in tree.layers.values():
            if (twin := self._twins.get(layer.module)) is not None:
                memo[id(layer.module)] = twin
                memo.update(
                    {id(slot.tensor): getattr(twin, slot.key) for slot in layer.tensors if hasattr(twin, slot.key)}
                )
        old, place = set(map(id, memo.values())), self._placing()
        copy.deepcopy(module, memo)
        new = [each for each in module.modules() if each not in self._twins]
        for each in new:
            twin = self._twins[each] = memo[id(each)]
            twin.training = parent.training
            for tensor in (*twin.parameters(recurse=False), *twin.buffers(recurse=False)):
                if id(tensor) not in old:
                    place(tensor)
        return {id(memo[id(each)]) for each in new}

    def _placing(self) -> Callable[[Tensor], Tensor]:
        """A function that gives a new tensor the device and dtype in which the copy keeps others like it.

        The model may be spread over devices, and its copy may be on the CPU, or in float32 while the model is not.
        """
        devices: dict[torch.device, torch.device] = {}
        dtypes: dict[torch.dtype, torch.dtype] = {}
        for module, twin in self._twins.items():
            for key, own in module._parameters.items():
                if own is not None and (other := registered(twin._parameters, key)) is not None:
                    devices.setdefault(own.device, other.device)
                    dtypes.setdefault(own.dtype, other.dtype)
        trains = any(parameter.requires_grad for parameter in self._root.parameters())

        def place(tensor: Tensor) -> Tensor:
            tensor.data = tensor.data.to(
                devices.get(tensor.device, tensor.device), dtypes.get(tensor.dtype, tensor.dtype)
            )
            if isinstance(tensor, nn.Parameter):
                tensor.requires_grad = trains and tensor.is_floating_point()
            return tensor

        return place

    def _mirror_attribute(self, change: SetAttribute, tree: Tree) -> None:
        owners = [self._twins.get(change.owner)] if isinstance(change.owner, nn.Module) else []
        for layer in tree.layers.values() if not owners else ():
            twin = self._twins[layer.module]
            owners += [getattr(twin, key, None) for key, value in vars(layer.module).items() if value is change.owner]
        for owner in owners:
            if owner is None or owner is change.owner:
                continue
            if not hasattr(change.owner, change.name):
                vars(owner).pop(change.name, None)
            elif not isinstance(value := getattr(change.owner, change.name), nn.Module):
                setattr(owner, change.name, self._twin_of(value, change, tree))

    def _twin_of(self, value: Any, change: SetAttribute, tree: Tree) -> Any:
        """A copy, except for a tensor that is tied again, which gets the twin that it has under its other name."""
        for slot in tree.aliases.get(id(value), ()):
            if (slot.module, slot.key) != (change.owner, change.name):
                return getattr(self._twins[slot.module], slot.key)
        is_ours = isinstance(change.owner, nn.Module) and change.owner in self._twins
        twin = copy.deepcopy(value, {id(change.owner): self._twins[change.owner]} if is_ours else {})
        return self._placing()(twin) if isinstance(twin, Tensor) else twin

    def _mirror_values(self, change: TensorChange, twin: Tensor) -> None:
        source, twin = local(change.tensor.detach()), local(twin)
        carried = change.carry(id(self), twin.detach())
        if carried is None and isinstance(change, Zero):
            if change.applied:
                return  # the masks are applied to the copy afterwards
            carried = torch.where(change.where.dense(twin.device), source.to(twin), twin.detach())
        if carried is not None and isinstance(change, Grow) and change.applied:
            carried = overlaid(source.to(twin, copy=True), twin.detach())
        values = (source.to(twin, copy=True) if carried is None else carried).to(twin.device)
        if isinstance(change, Resize):
            twin.data = values
        elif isinstance(change, SetBuffer):
            for module, key in change.names:
                self._twins[module]._buffers[key] = values
        else:
            twin.detach().copy_(values)


def _find_copy(ema: Any, tree: Tree) -> nn.Module:
    """The copy itself, or the one inside PyTorch's AveragedModel or timm's ModelEma."""
    wanted = {name: shape_of(tensor) for name, tensor in tree.parameters.items()}
    differences = []
    for candidate in (ema, *(getattr(ema, name, None) for name in EMA_ATTRIBUTES)):
        if isinstance(candidate, nn.Module):
            other = Tree(candidate)
            if other.root.module is tree.root.module:
                raise WorkbenchError("ema is the model itself. Give a copy of it.")
            found = {name: shape_of(tensor) for name, tensor in other.parameters.items()}
            if found == wanted and set(tree.layers) <= set(other.layers):
                return candidate
            differences = [name for name in {**wanted, **found} if wanted.get(name) != found.get(name)]
    detail = f": they differ in {quoted(differences)}" if differences else ""
    raise WorkbenchError(f"ema must be a copy of the model as it is now, or hold one as `.module`{detail}.")
