"""The kinds of change. Each holds the state that the model does not have, and `swap` exchanges the two."""

from collections.abc import Hashable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workbench.base.errors import WorkbenchError
from workbench.base.torch_private import registered, swap_tensor_impl
from workbench.model.state.constraints import Constraint
from workbench.model.structure.tree import device_of
from workbench.tensors.bitmask import BitMask, marked_values, put_marked, zero_marked
from workbench.tensors.chunks import CPU_CHUNK, empty_tensor, has_values
from workbench.tensors.deferred import DEFERRED, Deferred
from workbench.tensors.resizing import keep_indices
from workbench.tensors.shards import local

ABSENT: Any = object()


class Change:
    def swap(self) -> None:
        """Apply the change if it is not applied, and take it back if it is."""
        raise NotImplementedError

    def settle(self) -> None:
        """Let go of what only an immediate rollback needs."""

    def stored(self) -> list[Tensor]:
        """Tensors that only history uses, which may therefore move to the CPU or to disk."""
        return []


class SetItem(Change):
    def __init__(self, mapping: MutableMapping[Any, Any], key: Hashable, value: Any) -> None:
        self.mapping, self.key, self.other = mapping, key, value

    def swap(self) -> None:
        current = self.mapping.get(self.key, ABSENT)
        if self.other is ABSENT:
            self.mapping.pop(self.key, None)
        else:
            self.mapping[self.key] = self.other
        self.other = current


class SetAttribute(Change):
    def __init__(self, owner: object, name: str, value: Any) -> None:
        self.owner, self.name, self.other = owner, name, value

    def swap(self) -> None:
        own = getattr(self.owner, "__dict__", {})
        inherited = self.name not in own and not hasattr(getattr(type(self.owner), self.name, None), "__set__")
        if inherited and hasattr(type(self.owner), self.name):
            current = ABSENT  # a class attribute, which shows again once ours is deleted
        else:
            current = getattr(self.owner, self.name, ABSENT)
        if self.other is not ABSENT:
            setattr(self.owner, self.name, self.other)
        elif current is not ABSENT:
            delattr(self.owner, self.name)
        self.other = current


class SetClass(Change):
    """The module keeps its identity, and with it its hooks, masks and place in every list."""

    def __init__(self, module: nn.Module, kind: type[nn.Module]) -> None:
        self.module, self.other = module, kind

    def swap(self) -> None:
        self.module.__class__, self.other = self.other, type(self.module)


class _Surroundings(NamedTuple):
    """A layer or a parameter that is out of the model misses any `train()`, `to()` or `half()`. These show them."""

    mode: bool
    device: torch.device | None
    dtype: torch.dtype | None

    @staticmethod
    def of(parent: nn.Module, near: Sequence[nn.Module]) -> "_Surroundings":
        """The device and the dtype are those of the first module in `near` that has one."""
        device = next((each for each in map(device_of, near) if each is not None), None)
        dtype = next((p.dtype for module in near for p in module.parameters() if p.is_floating_point()), None)
        is_meta = device == torch.device("meta")  # nothing can be moved off the meta device
        return _Surroundings(parent.training, None if is_meta else device, dtype)

    def bring_back(self, item: object, left: "_Surroundings | None") -> None:
        """Do to an item what has been done to the model since the item left it."""
        if left is None:
            return
        if isinstance(item, nn.Module) and self.mode != left.mode:
            item.train(self.mode)
        for now, before in ((self.device, left.device), (self.dtype, left.dtype)):
            if now is not None and now != before:
                if isinstance(item, nn.Module):
                    item.to(now)
                elif isinstance(item, Tensor):
                    item.data = item.data.to(now)


class SetParameter(SetAttribute):
    def __init__(self, module: nn.Module, name: str, parameter: nn.Parameter, model: nn.Module) -> None:
        super().__init__(module, name, parameter)
        self._near = (module, model)
        self._left: _Surroundings | None = None

    def swap(self) -> None:
        _Surroundings.of(self._near[0], self._near).bring_back(self.other, self._left)
        super().swap()
        self._left = _Surroundings.of(self._near[0], self._near)


class SetChild(Change):
    def __init__(self, parent: nn.Module, key: str, child: nn.Module, model: nn.Module) -> None:
        self.parent, self.key, self.other = parent, key, child
        self._near = (parent, model)
        self._left: _Surroundings | None = None

    def swap(self) -> None:
        outgoing, incoming = registered(self.parent._modules, self.key), self.other
        if outgoing is None:
            raise WorkbenchError(f"The layer {self.key!r} was deleted by hand, so this edit cannot be undone.")
        _Surroundings.of(self.parent, (outgoing, *self._near)).bring_back(incoming, self._left)
        self.parent._modules[self.key] = incoming
        self.other, self._left = outgoing, _Surroundings.of(self.parent, (incoming, *self._near))


class SetChildren(Change):
    def __init__(self, parent: nn.Module, children: Mapping[str, nn.Module | None], model: nn.Module) -> None:
        self.parent, self.other = parent, dict(children)
        self._near = (parent, model)
        self._left: _Surroundings | None = None

    def swap(self) -> None:
        current, now = dict(self.parent._modules), _Surroundings.of(self.parent, self._near)
        present = {id(child) for child in current.values()}
        for child in self.other.values():
            if id(child) not in present:
                now.bring_back(child, self._left)
        self.parent._modules.clear()
        self.parent._modules.update(self.other)
        self.other, self._left = current, _Surroundings.of(self.parent, self._near)


class SetConstraints(Change):
    def __init__(self, kind: Constraint[Any], module: nn.Module, values: Mapping[str, Any]) -> None:
        self.kind, self.module, self.other = kind, module, values

    def swap(self) -> None:
        current = self.kind.on(self.module)
        self.kind.put(self.module, self.other)
        self.other = current

    def stored(self) -> list[Tensor]:
        return [self.kind.encode(value) for value in self.other.values()] if self.kind.restricts_values else []


class SetDeferred(Change):
    def __init__(self, tensor: Tensor, values: Deferred | None) -> None:
        self.tensor, self.other = tensor, values

    def swap(self) -> None:
        DEFERRED[self.tensor], self.other = self.other, DEFERRED.get(self.tensor)


class SetTrainable(Change):
    def __init__(self, parameter: Tensor, trainable: bool) -> None:
        self.parameter, self.other = parameter, trainable
        self._grad: Tensor | None = None

    def swap(self) -> None:
        # A gradient left on a frozen parameter would let the next optimizer step move it.
        grad, current = self.parameter.grad, self.parameter.requires_grad
        self.parameter.requires_grad = self.other
        self.parameter.grad = self._grad
        self.other, self._grad = current, grad

    def settle(self) -> None:
        self._grad = None


class TensorChange(Change):
    """A change of values. It finds its tensor by place, because `model.to()` puts new objects in the buffers."""

    def __init__(self, place: tuple[Mapping[str, Any], str]) -> None:
        self._place = place
        # Undoing the same step may take a parameter out of its place, if an earlier change had put it there.
        self._parameter = found if isinstance(found := registered(*place), nn.Parameter) else None
        # What tensors that mirror this one (optimizer moments, an EMA copy) held on the other side of the change.
        self.companions: dict[Hashable, Tensor] = {}

    @property
    def tensor(self) -> Tensor:
        is_out = registered(*self._place) is None
        return self._parameter if is_out and self._parameter is not None else self._in_place()

    def _in_place(self) -> Tensor:
        found: Tensor | None = registered(*self._place)
        if found is None:
            raise WorkbenchError(f"The tensor {self._place[1]!r} was deleted by hand, so this edit cannot be undone.")
        return found

    def carry(self, key: Hashable, companion: Tensor) -> Tensor | None:
        """After a swap: what a mirroring tensor should now hold, or None if the change cannot say."""
        earlier = self.companions.get(key)
        self.companions[key] = companion.to("cpu", copy=True)
        return None if earlier is None else earlier.to(companion.device, copy=True)


class Write(TensorChange):
    def __init__(self, place: tuple[Mapping[str, Any], str], values: Tensor) -> None:
        super().__init__(place)
        self.other = values

    def swap(self) -> None:
        tensor = self._in_place().detach()
        is_large = has_values(tensor) and tensor.numel() > CPU_CHUNK and tensor.is_contiguous()
        current = empty_tensor(tensor.shape, tensor.dtype).copy_(tensor) if is_large else tensor.to("cpu", copy=True)
        tensor.copy_(self.other)
        self.other = current

    def stored(self) -> list[Tensor]:
        return [self.other, *self.companions.values()]


class SetBuffer(TensorChange):
    """For a sparse buffer, which cannot be written in place. It keeps the dtype and any real device that it has."""

    def __init__(self, names: Sequence[tuple[nn.Module, str]], values: Tensor) -> None:
        super().__init__((names[0][0]._buffers, names[0][1]))
        self.names, self.other = names, values

    def swap(self) -> None:
        current = self._in_place()
        device = None if current.is_meta or self.other.is_meta else current.device
        incoming, self.other = self.other.to(device, current.dtype), current
        for module, key in self.names:
            module._buffers[key] = incoming


class Zero(TensorChange):
    """Keeps only the values that it zeroes. It starts with them saved, so that many can be saved in one pass."""

    def __init__(self, place: tuple[Mapping[str, Any], str], where: BitMask, values: Tensor) -> None:
        super().__init__(place)
        self.where, self.values = where, values
        self.applied = True

    def swap(self) -> None:
        tensor = local(self._in_place()).detach()
        if self.applied:
            put_marked(tensor, self.where, self.values)
            self.values = torch.empty(0, device="cpu")
        else:
            [(where, self.values)] = marked_values([tensor], [self.where])
            zero_marked([tensor], [self.where])
            self.where = where
        self.applied = not self.applied

    def settle(self) -> None:
        self.where.leave_device()

    def stored(self) -> list[Tensor]:
        return [self.values, self.where.bits, *self.companions.values()]


class Resize(TensorChange):
    """Gives a tensor another shape or dtype, and keeps its identity, so that ties and optimizers still hold it."""

    def __init__(self, place: tuple[Mapping[str, Any], str], values: Tensor, kept: dict[int, Tensor] | None) -> None:
        super().__init__(place)
        self.other, self.kept = values, kept
        self.applied = False
        self._devices = (self.tensor.device, values.device)  # of the tensor, and of `other` when it is in use
        self._dtype = self.tensor.dtype  # as the last swap left it: another means that the model was cast since
        self._settled = False
        self._grad: Tensor | None = None
        self._original: Tensor | None = None  # for an immediate rollback: DDP's hooks hang on its autograd node

    def swap(self) -> None:
        tensor = self._in_place()
        device = self._devices[1] if tensor.device == self._devices[0] else tensor.device
        self._dtype = self.other.dtype if tensor.dtype == self._dtype else tensor.dtype
        # A copy: the stored one may be mapped from disk.
        incoming = self.other.to(device, self._dtype, copy=self._settled).detach()
        if isinstance(tensor, nn.Parameter):
            incoming = nn.Parameter(incoming, tensor.requires_grad and incoming.is_floating_point())
        incoming = incoming if self._original is None else self._original
        grad, self._devices = tensor.grad, (device, tensor.device)
        # The step of torch.utils.swap_tensors that matters. The whole of it refuses a tensor that any live graph or
        # compiled function refers to, and in a notebook there usually is one.
        swap_tensor_impl(tensor, incoming)
        if hooks := tensor._post_accumulate_grad_hooks:  # autograd's reference to them has left with the old contents
            tensor._post_accumulate_grad_hooks = hooks
        tensor.grad = self._grad
        self.other, self._grad, self._original = incoming.detach(), grad, incoming
        self.applied, self._settled = not self.applied, False

    def carry(self, key: Hashable, companion: Tensor) -> Tensor | None:
        before = self.other.shape
        if (earlier := super().carry(key, companion)) is not None:
            return earlier
        if self.applied and self.kept is not None and companion.ndim == len(before):
            # A factored moment, such as Adafactor's, has size 1 along some axes.
            return keep_indices(companion, {a: i for a, i in self.kept.items() if companion.shape[a] == before[a]})
        return None

    def settle(self) -> None:
        self._grad, self._original, self._settled = None, None, True
        if not self.other.is_meta:
            self.other = self.other.cpu()

    def stored(self) -> list[Tensor]:
        return [self.other, *self.companions.values()]
