"""The only way in which an edit touches a model."""

from collections.abc import Hashable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from workbench.base.errors import WorkbenchError
from workbench.base.interrupts import interrupt_safe, raise_pending_interrupt, uninterrupted
from workbench.base.torch_private import registered
from workbench.model.journal import changes
from workbench.model.journal.changes import ABSENT, Change
from workbench.model.state.constraints import Constraint, Stored, V, constraint_named
from workbench.model.state.grid import Grid
from workbench.model.state.grids import GRIDS
from workbench.model.state.held_norms import FROZEN_STATISTICS
from workbench.model.state.held_rows import FROZEN_ROWS
from workbench.model.state.masks import MASKS
from workbench.model.state.parameter_constraints import ParameterConstraint, parameter_constraints
from workbench.model.structure.tree import Slot, Tree, current_tree
from workbench.tensors.bitmask import BitMask, marked_values, zero_marked
from workbench.tensors.deferred import Deferred, IndexSelected, deferred_of
from workbench.tensors.resizing import keep_indices

_OUTDATE_TREE = (changes.SetChild, changes.SetChildren, changes.SetParameter, changes.SetBuffer, changes.SetItem)


class Journal:
    """Makes changes to one model and remembers how to take them back.

    `dry_run` tells an edit that all will be rolled back, so it may skip slow writes that its report does not need.
    With `reversible=False` the zeroing of weights saves no values; it must then be the last thing that an edit does.
    """

    def __init__(self, model: nn.Module, *, reversible: bool = True) -> None:
        self.model = model
        self.changes: list[Change] = []
        self.dry_run = False
        self._reversible = reversible
        self._tree: Tree | None = None

    # Scopes

    @contextmanager
    def atomic(self) -> Iterator[None]:
        """Roll back what was done in this block if it raises or is interrupted."""
        start, self._tree = len(self.changes), None
        with interrupt_safe(), editing_mode(self.model):
            try:
                yield
                raise_pending_interrupt()
            except BaseException:
                self.roll_back(start)
                raise

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Roll back what was done in this block, always."""
        with interrupt_safe():
            start, reversible, self._reversible = len(self.changes), self._reversible, True
            try:
                yield
            finally:
                self.roll_back(start)
                self._reversible = reversible

    @contextmanager
    def as_before(self, start: int) -> Iterator[None]:
        """Inside, the model is as it was before the changes from `start` on. Make no change inside."""
        taken_back: list[Change] = []
        with interrupt_safe():
            try:
                with uninterrupted():
                    for change in reversed(self.changes[start:]):
                        self._swap(change)
                        taken_back.append(change)
                yield
            finally:
                with uninterrupted():
                    for change in reversed(taken_back):
                        self._swap(change)

    def roll_back(self, start: int = 0) -> None:
        with uninterrupted():
            while len(self.changes) > start:
                self._swap(self.changes.pop())

    def record(self, change: Change) -> None:
        """Apply a change. An edit with a new kind of state can bring its own subclass of `Change`."""
        with uninterrupted():
            self._swap(change)
            self.changes.append(change)

    def _swap(self, change: Change) -> None:
        change.swap()
        if isinstance(change, _OUTDATE_TREE) or (
            isinstance(change, changes.SetAttribute) and isinstance(change.other, nn.Module | Tensor)
        ):
            self._tree = None

    # Structure and settings

    def set_attribute(self, owner: object, name: str, value: Any) -> None:
        """Set an attribute of a module, a config or anything else. Give a new list or dict; do not edit the old."""
        if isinstance(owner, nn.Module) and isinstance(value, nn.Parameter):
            self.record(changes.SetParameter(owner, name, value, self.model))
        else:
            self.record(changes.SetAttribute(owner, name, value))

    def delete_attribute(self, owner: object, name: str) -> None:
        self.record(changes.SetAttribute(owner, name, ABSENT))

    def set_item(self, mapping: MutableMapping[Any, Any], key: Hashable, value: Any) -> None:
        self.record(changes.SetItem(mapping, key, value))

    def set_child(self, parent: nn.Module, key: str, child: nn.Module) -> None:
        """Put `child` in the place of an existing child, or under a new key after the others."""
        refuse_scripted(parent)
        if registered(parent._modules, key) is None:
            self.set_children(parent, {**parent._modules, key: child})
        else:
            self.record(changes.SetChild(parent, key, child, self.model))

    def set_children(self, parent: nn.Module, children: Mapping[str, nn.Module | None]) -> None:
        """Give `parent` exactly these children, in this order."""
        refuse_scripted(parent)
        self.record(changes.SetChildren(parent, children, self.model))

    def set_trainable(self, parameter: Tensor, trainable: bool) -> None:
        if parameter.requires_grad != trainable:
            self.record(changes.SetTrainable(parameter, trainable))

    # Constraints

    def constraints(self, tensor: Tensor) -> dict[ParameterConstraint[Any], Any]:
        found = {kind: kind.of(self._current_tree(), tensor) for kind in parameter_constraints()}
        return {kind: value for kind, value in found.items() if value is not None}

    def constrain(self, kind: Constraint[V], owner: Tensor | nn.Module, value: V | None) -> None:
        """Give a parameter or a layer this constraint, or with None free it. No weight changes now."""
        for module, key in kind.places(self._current_tree(), owner):
            own = kind.on(module)
            if own.pop(key, None) is not value:
                if isinstance(owner, Tensor):
                    refuse_scripted(module)
                self.record(changes.SetConstraints(kind, module, own if value is None else {**own, key: value}))

    def restore_constraints(self, stored: Stored) -> list[str]:
        """Give the model exactly these, of the kinds that are listed. Returns the names that one did not fit."""
        misfits = []
        for name, values in stored.items():
            kind = constraint_named(name)
            owners = kind.owners(self._current_tree())
            decoded = {key: kind.decode(values[key], owners[key]) for key in values if key in owners}
            misfits += [key for key in values if decoded.get(key) is None]
            for key, owner in owners.items():
                self.constrain(kind, owner, decoded.get(key))
        return misfits

    def mask(self, tensor: Tensor) -> BitMask | None:
        return MASKS.of(self._current_tree(), tensor)

    def set_mask(self, tensor: Tensor, mask: BitMask | None) -> None:
        self.constrain(MASKS, tensor, mask)

    def grid(self, tensor: Tensor) -> Grid | None:
        return GRIDS.of(self._current_tree(), tensor)

    def hold_rows(self, parameter: Tensor, rows: Tensor | None) -> None:
        self.constrain(FROZEN_ROWS, parameter, rows)

    def hold_statistics(self, norm: nn.Module, held: bool) -> None:
        self.constrain(FROZEN_STATISTICS, norm, True if held else None)

    # Values

    def write(self, tensor: Tensor, values: Tensor) -> None:
        """Overwrite a tensor with values of the same shape. They take its dtype and device."""
        if values.shape != tensor.shape:
            raise ValueError(f"Cannot write {tuple(values.shape)} into {tuple(tensor.shape)}.")
        if tensor.layout == torch.strided and any(
            size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        ):  # an expanded tensor has no room for them
            return self.assign(tensor, values.to(tensor, copy=True, memory_format=torch.contiguous_format))
        self.defer(tensor, None)
        slots = self._current_tree().aliases.get(id(tensor), [])  # even TorchScript takes new values
        self.record(changes.Write(_first_place(tensor, slots), values.detach()))

    def assign(self, tensor: Tensor, values: Tensor) -> None:
        """Make a tensor become `values`, of any shape, dtype and device. A mask that no longer fits is dropped."""
        for kind, value in self.constraints(tensor).items():
            if not kind.fits(value, values):
                is_resized = values.shape != tensor.shape and values.numel() and values.is_floating_point()
                self.constrain(kind, tensor, kind.reshaped(value, values.shape) if is_resized else None)
        self.defer(tensor, None)
        self.record(changes.Resize(self._place(tensor), values.detach(), None))

    def replace_buffer(self, buffer: Tensor, values: Tensor) -> None:
        """Put another tensor under every name of a buffer."""
        self.record(changes.SetBuffer([(slot.module, slot.key) for slot in self._slots(buffer)], values.detach()))

    def keep(self, tensor: Tensor, kept: Mapping[int, Sequence[int] | Tensor]) -> None:
        """Keep only these indices along these axes. Constraints, optimizer moments and an EMA copy are cut alike."""
        indices = {axis: torch.as_tensor(chosen, dtype=torch.long, device="cpu") for axis, chosen in kept.items()}
        constraints, deferred = self.constraints(tensor), deferred_of(tensor)
        self.defer(tensor, deferred and IndexSelected(deferred, indices))
        self.record(changes.Resize(self._place(tensor), keep_indices(tensor, indices), indices))
        for kind, value in constraints.items():
            self.constrain(kind, tensor, kind.cut(value, indices))

    def defer(self, tensor: Tensor, values: Deferred | None) -> None:
        """Say what a tensor on the meta device will hold, or that this is no longer known."""
        if values is not deferred_of(tensor):
            self.record(changes.SetDeferred(tensor, values))

    def zero(self, tensors: Sequence[Tensor], where: Sequence[BitMask]) -> None:
        """Write zeros at the marked positions."""
        saved = marked_values(tensors, where) if self._reversible else []
        made = [
            changes.Zero(self._place(tensor), positions, values)
            for tensor, (positions, values) in zip(tensors, saved, strict=False)
            if len(values)
        ]
        with uninterrupted():
            self.changes += made
            zero_marked(tensors, where)

    def _current_tree(self) -> Tree:
        if self._tree is None:
            self._tree = current_tree(self.model)
        return self._tree

    def _slots(self, tensor: Tensor) -> list[Slot]:
        slots = self._current_tree().aliases.get(id(tensor), [])
        for slot in slots:
            refuse_scripted(slot.module)
        return slots

    def _place(self, tensor: Tensor) -> tuple[Mapping[str, Any], str]:
        return _first_place(tensor, self._slots(tensor))


def _first_place(tensor: Tensor, slots: list[Slot]) -> tuple[Mapping[str, Any], str]:
    for slot in slots:
        return slot.module._parameters if slot.is_parameter else slot.module._buffers, slot.key
    return {"tensor": tensor}, "tensor"  # not in the model's tree, such as a plain tensor attribute


def refuse_scripted(module: nn.Module) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise WorkbenchError(
            f"This {module.original_name} is compiled TorchScript, which cannot be edited. "
            "Edit the Python model, and script it afterwards. wb.load() reads the weights of a scripted file."
        )


def editing_mode(model: nn.Module) -> AbstractContextManager[object]:
    """Tensors made in inference mode can never train, and a model that was made in it can only be changed in it."""
    wanted = any(not is_lazy(parameter) and parameter.is_inference() for parameter in islice(model.parameters(), 1))
    return nullcontext() if wanted == torch.is_inference_mode_enabled() else torch.inference_mode(wanted)
