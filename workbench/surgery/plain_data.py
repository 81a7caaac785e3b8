"""The values of a request or a result as JSON types, and back. Functions and classes are named."""

import itertools
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from workbench.base.errors import WorkbenchError


def callable_name(value: object) -> str:
    name = getattr(value, "__name__", type(value).__name__)
    return "my_function" if name == "<lambda>" else str(name)


def as_data(value: Any, callables: dict[str, Callable[..., Any]] | None = None) -> Any:
    """A value as JSON types. Callables become their names, and are added to `callables`.

    There, a second one of the same name becomes "name#2", and so on.
    """
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    if isinstance(value, Mapping):
        return {str(key): as_data(item, callables) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [as_data(item, callables) for item in value]
    if callable(value):
        first, named = callable_name(value), {} if callables is None else callables
        names = (first if number == 1 else f"{first}#{number}" for number in itertools.count(1))
        return {"callable": next(name for name in names if named.setdefault(name, value) is value)}
    raise WorkbenchError(f"A {type(value).__name__} cannot go into a recipe. Use numbers, text, lists or a function.")


def from_data(value: Any, callables: Mapping[str, Callable[..., Any]]) -> Any:
    if isinstance(value, list):
        return [from_data(item, callables) for item in value]
    if not isinstance(value, dict):
        return value
    if set(value) != {"callable"}:
        return {key: from_data(item, callables) for key, item in value.items()}
    name = str(value["callable"])
    name = name if name in callables else name.partition("#")[0]  # one factory may serve for all of its name
    if name not in callables:
        raise WorkbenchError(f"It uses {name!r}, which a recipe only names. Pass callables={{{name!r}: ...}}.")
    return callables[name]
