"""Running a model in training mode without changing it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from workbench.base.interrupts import uninterrupted
from workbench.base.torch_private import NormBase
from workbench.model.running.observing import observing


@contextmanager
def observing_training(model: nn.Module, *, gradients: bool = False) -> Iterator[None]:
    """As `observing`. Norms stay in eval mode, where they need no batch and wait for no other rank."""
    with observing(model, training=True, gradients=gradients):
        for module in model.modules():
            if isinstance(module, NormBase):
                vars(module)["training"] = False
        guard = KeepsWritten(model)
        try:
            with guard:
                yield
        finally:
            guard.restore()


class KeepsWritten(TorchFunctionMode):
    """Some layers write their parameters as they train, as a codebook with a moving average does.

    A copy of all would double the memory, so one is made of each just before the first write to it.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._saved: list[tuple[Tensor, Tensor, Tensor]] = []
        held = (each for module in model.modules() for each in (*module._parameters.values(), *vars(module).values()))
        self._unwritten: dict[int | None, list[Tensor]] = {}
        for tensor in {id(each): each for each in held if isinstance(each, Tensor) and storage_address(each)}.values():
            self._unwritten.setdefault(storage_address(tensor), []).append(tensor)

    def restore(self) -> None:
        with uninterrupted():
            for tensor, memory, before in self._saved:
                tensor.data = memory.copy_(before)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if (name.endswith("_") and not name.endswith("__")) or name in _WRITERS or "out" in kwargs:
            written = kwargs.get("out", args[0] if args else kwargs.get("tensor"))
            for tensor in self._unwritten.pop(storage_address(written), ()):
                self._saved.append((tensor, tensor.data, tensor.data.clone()))
        return func(*args, **kwargs)


_WRITERS = frozenset({"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"})


def storage_address(value: Any) -> int | None:
    is_plain = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_nested
    return value.untyped_storage().data_ptr() if is_plain else None
