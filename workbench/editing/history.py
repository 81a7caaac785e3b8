"""The undo and redo stacks. They hold only what changed, on the CPU, and on disk past a budget."""

import os
import tempfile
import warnings
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn

from workbench.base.errors import WorkbenchError, describe_error, quoted
from workbench.base.interrupts import interrupt_safe, uninterrupted
from workbench.base.torch_private import registered
from workbench.editing.recipe import Step
from workbench.model.journal.changes import Change, SetAttribute, SetChild, SetChildren, TensorChange
from workbench.model.journal.sharing import shared_tensors
from workbench.model.journal.wrapping import is_sharded_model
from workbench.model.structure.tree import Tree
from workbench.tensors.checksum import checksums
from workbench.tensors.chunks import has_values

DEFAULT_BUDGET = 2 << 30
_ALIGNMENT = 64


class Entry:
    """One step of undo: an edit, or a transaction of several."""

    def __init__(self, steps: list[Step], changes: list[Change], model: nn.Module) -> None:
        self.steps, self.changes = steps, changes
        self.note = ""  # when it was made, if that was in mid-run
        self._model = model
        self._applied = True
        self.made_on_shards = is_sharded_model(model)
        self._parked: list[tuple[Tensor, torch.device]] = []
        self._settle()

    def _settle(self) -> None:
        for change in self.changes:
            change.settle()
        outside, inside = self._moved_modules()
        live = {id(tensor) for tensor in _tensors([self._model])} if outside or inside else set()
        known_outside = {id(tensor) for tensor in _tensors(outside)}
        in_use = live | shared_tensors() if outside else live
        self._parked = [(tensor, tensor.device) for tensor in _tensors(outside) if id(tensor) not in in_use]
        for tensor, _ in self._parked:
            tensor.grad = None
            tensor.data = tensor.data.cpu()
        arrived = (p for module in inside for p in module.parameters() if id(p) in live and id(p) not in known_outside)
        self._arrived = list(arrived)
        guarded = self._guarded()
        self._expected = list(zip(checksums(guarded), (tensor.device for tensor in guarded), strict=True))
        self.bytes_in_memory = sum(tensor.nbytes for tensor in self._stored())

    def _moved_modules(self) -> tuple[list[nn.Module], list[nn.Module]]:
        """The layers that this entry keeps out of the model, and the ones that stand in their places."""
        outside: list[object] = []
        inside: list[object] = []
        for change in self.changes:
            if isinstance(change, SetChild):
                outside.append(change.other)
                inside.append(registered(change.parent._modules, change.key))
            elif isinstance(change, SetChildren):
                outside += change.other.values()
                inside += change.parent._modules.values()
            elif isinstance(change, SetAttribute):
                outside.append(change.other)
                inside.append(getattr(change.owner, change.name, None))
        return [m for m in outside if isinstance(m, nn.Module)], [m for m in inside if isinstance(m, nn.Module)]

    def _guarded(self) -> list[Tensor]:
        """The tensors whose present values a swap would put away."""
        return [change.tensor for change in self.changes if isinstance(change, TensorChange)] + self._arrived

    def _stored(self) -> list[Tensor]:
        tensors = [tensor for change in self.changes for tensor in change.stored()] + [t for t, _ in self._parked]
        return [t for t in {id(t): t for t in tensors}.values() if has_values(t) and t.is_cpu and t.numel()]

    def moved_since(self) -> list[str]:
        """Names of the tensors that a swap would overwrite, and that training or the user has changed."""
        moved = []
        guarded = self._guarded()
        for tensor, (expected, device) in zip(guarded, self._expected, strict=True):
            comparable = tensor.detach().to(device) if has_values(tensor) and device.type != "meta" else tensor
            found: Hashable = checksums([comparable])[0]
            if found != expected:
                moved.append(tensor)
        tree = Tree(self._model) if moved else None
        return list(dict.fromkeys(tree.first_name(t) for t in moved if tree and id(t) in tree.aliases))

    def swap(self) -> list[Change]:
        """Undo the entry if it is applied, and redo it if not. Returns the changes in the order that they were made."""
        ordered = self.changes[::-1] if self._applied else list(self.changes)
        with uninterrupted():
            for tensor, device in self._parked:
                tensor.data = tensor.data.to(device, copy=self.bytes_in_memory == 0)  # copy it out of the spill file
            done = []
            try:
                for change in ordered:
                    change.swap()
                    done.append(change)
            except Exception as error:
                for change in reversed(done):
                    change.swap()
                raise WorkbenchError(
                    f"The model was changed by hand in a way that this step does not fit ({describe_error(error)})."
                ) from error
            self._applied = not self._applied
            self._settle()
        return ordered

    def spill(self) -> None:
        """Move the stored tensors to a temporary file. They stay usable, mapped from it."""
        tensors, offsets = self._stored(), []
        handle, name = tempfile.mkstemp(prefix="workbench-undo-")
        try:
            with os.fdopen(handle, "wb") as file:
                for tensor in tensors:
                    file.write(bytes(-file.tell() % _ALIGNMENT))
                    offsets.append(file.tell())
                    file.write(_in_memory_order(tensor).view(torch.uint8).numpy().data)
                size = file.tell()
            mapped = torch.from_file(name, shared=False, size=size, dtype=torch.uint8)
            for tensor, offset in zip(tensors, offsets, strict=True):
                flat = mapped[offset : offset + tensor.nbytes].view(tensor.dtype)
                tensor.data = flat.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride())
            self.bytes_in_memory = 0
        finally:
            with suppress(OSError):  # the mapping outlives the name, except on Windows
                os.unlink(name)


def _in_memory_order(tensor: Tensor) -> Tensor:
    dense = tensor.detach() if tensor.is_contiguous() else torch.empty_like(tensor).copy_(tensor.detach())
    return dense.as_strided((dense.numel(),), (1,))


def _tensors(modules: Iterable[nn.Module]) -> list[Tensor]:
    found = {id(t): t for module in modules for t in (*module.parameters(), *module.buffers()) if has_values(t)}
    return list(found.values())


class History:
    def __init__(self, budget: int = DEFAULT_BUDGET) -> None:
        self.done: list[Entry] = []
        self.undone: list[Entry] = []
        self.budget = budget

    def add(self, entry: Entry) -> None:
        self.done.append(entry)
        self.undone.clear()

    def step(self, *, back: bool, force: bool) -> tuple[Entry, list[Change]]:
        verb, source, destination = ("undo", self.done, self.undone) if back else ("redo", self.undone, self.done)
        if not source:
            raise WorkbenchError(f"There is nothing to {verb}.")
        if not force and (moved := source[-1].moved_since()):
            raise TrainedSince(
                f"Training or another change has moved {quoted(moved)} since, and to {verb} "
                f"{source[-1].steps[-1].edit!r} would overwrite that. Use {verb}(force=True) to go ahead."
            )
        with uninterrupted():
            changes = source[-1].swap()
            destination.append(source.pop())
        return destination[-1], changes

    @contextmanager
    def rewound(self, steps: int, model: nn.Module) -> Iterator[None]:
        """Inside, the model is as it was after this many steps."""
        gradients, undone = [(parameter, parameter.grad) for parameter in model.parameters()], []
        with interrupt_safe():
            try:
                for entry in reversed(self.done[steps:]):
                    if entry.moved_since():
                        raise TrainedSince("Training has moved the weights since.")
                    with uninterrupted():
                        entry.swap()
                        undone.append(entry)
                yield
            finally:
                with uninterrupted():
                    for entry in reversed(undone):
                        entry.swap()
                    for parameter, gradient in gradients:
                        parameter.grad = gradient
                    self.keep_to_budget()

    @property
    def bytes_in_memory(self) -> int:
        return sum(entry.bytes_in_memory for entry in (*self.done, *self.undone))

    def keep_to_budget(self) -> None:
        excess = self.bytes_in_memory - self.budget
        for entry in (*self.undone, *self.done):
            if excess > 0 and entry.bytes_in_memory:
                excess -= entry.bytes_in_memory
                try:
                    entry.spill()
                except OSError as error:  # using more memory is better than losing the undo
                    warnings.warn(f"Undo data past history_budget stays in memory: {error.strerror}.", stacklevel=2)
                    return


class TrainedSince(WorkbenchError):
    """The step can be taken with `force=True`."""
