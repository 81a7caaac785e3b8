"""Cheaper products for the checks of a large model on the CPU.

One edit runs the model about ten times, mostly on the same values. Each run still goes through all of the model's code,
but a product of the same weight with the same bits is computed once.
"""

import contextvars
import functools
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workbench.base.interrupts import interrupt_safe
from workbench.model.running.nested import tensors_in
from workbench.model.running.training_mode import storage_address
from workbench.tensors.checksum import checksums
from workbench.tensors.chunks import CPU_CHUNK, total_elements
from workbench.tensors.dispatch import Intercept, Operator, written_positions

LARGE_MODEL = 1 << 25  # values. In a smaller one, watching every operator costs more than it saves.
LARGE_WEIGHT = 1 << 17
_BUDGET = 1 << 28  # bytes of results
_FEWEST_ROWS = 8  # with fewer, converting a weight costs more than the product
_aten = torch.ops.aten
MATRIX_PRODUCTS = (_aten.mm.default, _aten.addmm.default)
_PRODUCTS = frozenset({*MATRIX_PRODUCTS, _aten.bmm.default, _aten.convolution.default})
_written_positions = functools.cache(written_positions)


class _Result(NamedTuple):
    values: Tensor
    storages: list[Any]  # of the weights, so that no other tensor gets their addresses
    run: object


class _KnownProducts:
    def __init__(self) -> None:
        self.results: OrderedDict[Hashable, _Result] = OrderedDict()
        self.written: set[int | None] = set()  # the addresses of weights that a run has written to
        self._room = _BUDGET

    def keep(self, key: Hashable, result: _Result) -> None:
        """Only earlier runs make room, or a run that does not fit would push out its own start."""
        size = result.values.nbytes
        while self._room < size <= _BUDGET and self.results and next(iter(self.results.values())).run is not result.run:
            self._room += self.results.popitem(last=False)[1].values.nbytes
        if size <= self._room:
            self.results[key] = result._replace(values=result.values.clone())
            self._room -= size


_memory = contextvars.ContextVar[_KnownProducts | None]("memory", default=None)
_is_active = contextvars.ContextVar("is_active", default=False)


def is_large(model: nn.Module) -> bool:
    """And made of ordinary tensors on the CPU."""
    parameters = list(model.parameters())
    return total_elements(parameters) >= LARGE_MODEL and all(map(is_plain, parameters))


def is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and storage_address(tensor) is not None


@contextmanager
def remembering_products() -> Iterator[None]:
    """The runs under `quick_products` in this block share results. Between them, write weights only by the journal."""
    token = _memory.set(_KnownProducts())
    try:
        yield
    finally:
        _memory.reset(token)


@contextmanager
def quick_products(model: nn.Module, *, shared: bool = True) -> Iterator[None]:
    """Enter it before `observing`, while the model has its own tensors. Runs that never repeat are not `shared`."""
    memory = _memory.get() if shared else None
    widens = _lacks_half_arithmetic() and any(each.dtype == torch.bfloat16 for each in model.parameters())
    if _is_active.get() or not ((memory or widens) and is_large(model)):
        yield
        return
    with interrupt_safe(), ExitStack() as stack:
        stack.callback(_is_active.reset, _is_active.set(True))
        stack.enter_context(Intercept(_ProductRun(model, memory).compute))
        yield


def _lacks_half_arithmetic() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


class _ProductRun:
    def __init__(self, model: nn.Module, memory: _KnownProducts | None) -> None:
        self._memory = memory
        self._weights: dict[int | None, list[Tensor]] = {}
        for each in model.parameters() if memory else ():
            if each.numel() >= LARGE_WEIGHT and not each.is_inference():  # which has no version counter
                self._weights.setdefault(storage_address(each), []).append(each)
        self._token = object()

    def compute(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        memory = self._memory
        if operator not in _PRODUCTS:
            if memory and _written_positions(operator):  # a write through `.data` leaves the version counter alone
                targets = [args[at] if at < len(args) else kwargs for at in _written_positions(operator)]
                memory.written.update(self._weights.keys() & map(storage_address, tensors_in(targets)))
            return operator(*args, **kwargs)
        tensors = [each for each in args if isinstance(each, Tensor)]
        if kwargs or not all(map(is_plain, tensors)):
            return operator(*args, **kwargs)
        weights = [each for each in tensors if storage_address(each) in self._weights]
        if not (memory and weights and memory.written.isdisjoint(map(storage_address, weights))):
            return _product(operator, args)
        key = (operator, *map(self._describe, args))
        if (known := memory.results.pop(key, None)) is not None:
            memory.results[key] = known._replace(run=self._token)
            return known.values.clone()
        values = _product(operator, args)
        memory.keep(key, _Result(values, [each.untyped_storage() for each in weights], self._token))
        return values

    def _describe(self, value: Any) -> Hashable:
        if not isinstance(value, Tensor):
            return repr(value)
        if owners := self._weights.get(address := storage_address(value)):
            place = address, value.storage_offset(), value.shape, value.stride(), value.dtype
            return place, *(each._version for each in owners)
        return value.stride(), *checksums([value])


def are_matrices(args: tuple[Any, ...]) -> bool:
    """Whether these arguments of `mm` or `addmm` fit. Any others go to PyTorch, for its own error."""
    *bias, left, right = args
    return (
        all(is_plain(each) and each.dtype == right.dtype for each in args)
        and left.ndim == right.ndim == 2
        and left.shape[1] == len(right)
        and all(each.shape == right.shape[1:] for each in bias)
    )


def _product(operator: Operator, args: tuple[Any, ...]) -> Tensor:
    """Without bfloat16 instructions, PyTorch also adds up in float32, but takes many times as long."""
    if (
        operator in MATRIX_PRODUCTS
        and args[-1].dtype == torch.bfloat16
        and _lacks_half_arithmetic()
        and are_matrices(args)
    ):
        *bias, left, right = args
        if len(left) >= _FEWEST_ROWS and right.numel() >= LARGE_WEIGHT:
            step = max(1, 2 * CPU_CHUNK // len(right), min(len(left), 1024))  # columns, which stay in the cache
            result: Tensor = left.new_empty(len(left), right.shape[1])
            wide = left.float()
            for start in range(0, right.shape[1], step):
                part = torch.mm(wide, right[:, start : start + step].float())
                result[:, start : start + step] = part + bias[0][start : start + step] if bias else part
            return result
    found: Tensor = operator(*args)
    return found
