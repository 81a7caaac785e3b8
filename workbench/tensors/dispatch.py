"""Intercepting ATen operators, and reading their schemas."""

import functools
from collections.abc import Callable
from typing import Any

from workbench.base.torch_private import DispatchKey, OpOverload, TorchDispatchMode

Operator = OpOverload
Handler = Callable[[Operator, tuple[Any, ...], dict[str, Any]], Any]


class Intercept(TorchDispatchMode):
    """While active, every operator is handed to `handler`, which must run it and return its result."""

    def __init__(self, handler: Handler) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first operator imports torch._dynamo, which takes seconds. Our runs are never compiled.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        # Autograd takes most composite operators apart, but not in inference mode, nor where a device has a kernel for
        # the whole, as Apple's has for `linear`. Handlers see the same parts everywhere.
        if _is_composite(func):
            with self:
                return func.decompose(*args, **(kwargs or {}))
        return self.handler(func, args, kwargs or {})


@functools.cache
def _is_composite(operator: Operator) -> bool:
    return operator.namespace == "aten" and operator.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd)


def family(operator: Operator) -> str:
    """Its name without the overload, and the same whether it works in place or not: 'add' for add_.Tensor."""
    name: str = operator._schema.name.removeprefix("aten::")
    return name.strip("_") if name.startswith("__") else name.removesuffix("_")


def argument(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> Any:
    """The value of a named argument, its default if it was left out, or None if this overload has no such argument."""
    for position, parameter in enumerate(operator._schema.arguments):
        if parameter.name == name:
            return args[position] if position < len(args) else kwargs.get(name, parameter.default_value)
    return None


def written_positions(operator: Operator) -> list[int]:
    arguments = operator._schema.arguments
    return [position for position, given in enumerate(arguments) if given.alias_info and given.alias_info.is_write]
