"""Running a large model without its matrix products, where only shapes matter, or only that it runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from workbench.base.interrupts import interrupt_safe
from workbench.model.running import quick_products
from workbench.model.running.example import Example, is_calling
from workbench.model.running.instance import caches
from workbench.model.running.nested import tensors_in
from workbench.tensors.dispatch import Intercept, Operator

T = TypeVar("T")
_READS = frozenset({"tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__"})  # with no operator


class _NeedsValues(BaseException):
    """It is no Exception, so that the model's code does not swallow it."""


def for_shapes(model: nn.Module, run: Callable[[], T], example: Example) -> T:
    """`run()`, with zeros for large products. It is repeated with them if it fails, or if it may depend on values."""
    # Hooks, caches and the user's own `forward` could keep the zeros.
    if example.forward is None and quick_products.is_large(model) and not any(map(_may_keep_values, model.modules())):
        guard = _Guard()
        with suppress(Exception, _NeedsValues), interrupt_safe(), Intercept(guard.compute), guard:
            return run()
    with quick_products.quick_products(model):
        return run()


@contextmanager
def without_products() -> Iterator[None]:
    """For a backward pass whose gradients nobody reads. What checkpointing computes again stays as it was."""

    def compute(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return operator(*args, **kwargs) if torch.is_grad_enabled() else _compute(operator, args, kwargs)

    with interrupt_safe(), Intercept(compute):
        yield


def _may_keep_values(module: nn.Module) -> bool:
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return bool(caches(module)) or any(
        not str(getattr(hook, "__module__", "")).startswith("workbench.") for hook in hooks
    )


def _is_skipped(operator: Operator, args: tuple[Any, ...]) -> bool:
    if operator not in quick_products.MATRIX_PRODUCTS or not quick_products.are_matrices(args):
        return False
    left, right = args[-2:]
    largest = max(left.numel(), right.numel(), len(left) * right.shape[1])
    return bool(right.is_floating_point() and largest >= quick_products.LARGE_WEIGHT and len(left) * right.shape[1])


def _compute(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not _is_skipped(operator, args):
        return operator(*args, **kwargs)
    left, right = args[-2:]
    # NumPy's zeros cost nothing until they are read, and a weight's gradient never is.
    return torch.from_numpy(np.zeros((len(left), right.shape[1] * right.itemsize), np.uint8)).view(right.dtype)


class _Guard(TorchFunctionMode):
    """The zeros can only reach floats. To steer the run, one has to become an index, a flag or a Python number."""

    has_skipped = False

    def compute(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.has_skipped = self.has_skipped or _is_skipped(operator, args)
        result = _compute(operator, args, kwargs)
        if self.has_skipped and not (_stays_float(result) and operator.namespace == "aten"):
            self._refuse_floats(args, kwargs)
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.has_skipped and getattr(func, "__name__", "") in _READS:
            self._refuse_floats(args)
        return func(*args, **(kwargs or {}))

    def _refuse_floats(self, *given: Any) -> None:
        if is_calling.get() and any(map(_stays_float, tensors_in(given))):
            raise _NeedsValues


def _stays_float(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() or value.is_complex()
    return isinstance(value, list | tuple) and all(each is None or _stays_float(each) for each in value)
