"""Runs of a model that stop before chosen layers, so that all batches can move through it together.

Each run is a coroutine. While they all wait before a layer, that layer can be measured and changed, and they then go
on through the changed layer. So one pass serves any architecture, with no need to know its blocks.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch
from greenlet import GreenletExit, greenlet
from torch import Tensor, nn

from workbench.analysis.measure.calibration_data import Batch
from workbench.base.torch_private import pytree
from workbench.model.running.example import output_tensors
from workbench.model.running.observing import observing
from workbench.model.running.quick_products import quick_products
from workbench.model.running.snapshot import Snapshot


class StopForward(BaseException):
    """Raise it to end `call_pending` early. The model's own `except Exception` does not catch it."""


class Run:
    """One batch on its way through a snapshot. Close it after use."""

    def __init__(
        self, snapshot: Snapshot, batch: Batch, stops: Collection[nn.Module], watched: Collection[nn.Module] = ()
    ) -> None:
        self.batch, self._root = batch, snapshot.root
        self.inputs: dict[nn.Module, Tensor] = {}  # of the watched modules that it has reached
        self._stops, self._watched = stops, watched
        self._instance = snapshot.instance(dict.fromkeys([*stops, *watched], self._arrive))
        self._at: nn.Module | None = None  # None is the start
        self._call: tuple[Callable[..., Any], Any, Any] | None = (batch.example.call, (snapshot.root,), {})
        self._result: list[Any] = []
        self._in_pending_call = False
        self._modes: _Modes | None = None
        self._coroutine = greenlet(lambda: batch.example.call(snapshot.root))

    def reach(self, module: nn.Module | None, order: Mapping[nn.Module | None, int]) -> bool:
        """Go on to a stop. False if this batch takes another way."""
        while self._call is not None and order[self._at] < order[module]:
            with self._turn():
                self._call = None
                self._coroutine.switch()
        return self._call is not None and self._at is module

    def call_pending(
        self,
        mode: AbstractContextManager[Any],
        *,
        keep_result: bool = False,
        copy: Callable[[Tensor], Tensor] | None = torch.clone,
    ) -> None:
        """Make the call that the run is waiting at, under `mode`. `keep_result` lets the run go on with its result."""
        assert self._call is not None
        forward, args, kwargs = self._call
        if copy:  # it may work in place
            args, kwargs = pytree.tree_map_only(Tensor, copy, (args, kwargs))
        self._in_pending_call = True
        try:
            with self._turn(), suppress(StopForward), mode:
                result = forward(*args, **kwargs)
                self._result = [result] if keep_result else []
        finally:
            self._in_pending_call = False

    def close(self) -> None:
        if self._coroutine:
            with self._turn():
                self._coroutine.throw(GreenletExit)
        self._call = None
        self._result.clear()
        self.inputs.clear()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        products = quick_products(self._root, shared=False)
        with products, observing(self._instance), ExitStack() as stack, self.batch.blamed():
            if self._modes is not None:
                stack.callback(_Modes().restore)
                self._modes.restore()
            yield

    def _arrive(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self._in_pending_call:
            if module in self._watched:
                self.inputs[module] = output_tensors((args, kwargs))[0]
            if module in self._stops:
                self._at, self._call, self._modes = module, (forward, args, kwargs), _Modes()
                assert self._coroutine.parent is not None
                self._coroutine.parent.switch()
                if self._result:
                    return self._result.pop()
        return forward(*args, **kwargs)


class _Modes:
    """What a model may have switched on around the layer at which it stops. Coroutines share a thread's settings."""

    def __init__(self) -> None:
        accelerator = torch.accelerator.current_accelerator()
        devices = ["cpu", *([accelerator.type] if accelerator else [])]
        self._gradients = torch.is_grad_enabled()
        self._autocast = [(each, torch.is_autocast_enabled(each), torch.get_autocast_dtype(each)) for each in devices]

    def restore(self) -> None:
        torch.set_grad_enabled(self._gradients)
        for device, enabled, dtype in self._autocast:
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)
