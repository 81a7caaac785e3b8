"""Which attributes a module's code mentions. This only narrows a search: what is found is still checked by a run."""

import functools
import inspect
import types
from typing import Any

from torch import nn

from workbench.model.structure.layer_sizes import has_stock_forward

_CALL_DEPTH = 2
_NOT_RUN = ("__init__", "extra_repr", "__repr__")


def names_in_code(module: nn.Module) -> frozenset[str]:
    """Every name in its methods, apart from the constructor, and in the functions that it holds or calls."""
    kind: type = type(module)
    # Functions that an instance holds are read afresh: in a cache, a closure would keep its model alive.
    held = [getattr(value, "func", None) or getattr(value, "__func__", value) for value in _callables(module)]
    return _names_in_class(kind).union(*(_names_in_function(function, 0) for function in _functions(held)))


def _callables(module: nn.Module) -> list[Any]:
    return [value for value in vars(module).values() if callable(value)]


def asks_for_its_mode(module: nn.Module) -> bool:
    """Whether it may take another branch in training. PyTorch's own layers keep their shapes in both modes."""
    if "forward" in vars(module) or module._forward_hooks or module._forward_pre_hooks:
        return True
    return not has_stock_forward(module) and "training" in names_in_code(module)


@functools.cache
def _names_in_class(kind: type) -> frozenset[str]:
    members = [
        getattr(member, "fget", None) or getattr(member, "__func__", member)
        for base in kind.__mro__[: kind.__mro__.index(nn.Module)]
        for name, member in vars(base).items()
        if name not in _NOT_RUN
    ]
    return frozenset().union(*(_names_in_function(function, _CALL_DEPTH) for function in _functions(members)))


def _functions(values: list[Any]) -> set[types.FunctionType]:
    found = {value for value in values if isinstance(value, types.FunctionType)}
    return found | {inner for value in found if isinstance(inner := inspect.unwrap(value), types.FunctionType)}


def _names_in_function(function: types.FunctionType, depth: int) -> frozenset[str]:
    names, pending = set[str](), [function.__code__]
    while pending:
        code = pending.pop()
        names.update(code.co_names)
        pending += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    called = _functions([function.__globals__.get(name) for name in names]) if depth else set()
    return frozenset(names).union(*(_names_in_function(each, depth - 1) for each in called))
