"""A layer's settings: the plain attributes that its forward pass reads and never writes, such as `eps`."""

import dis
import functools
import inspect
import re
import types
from typing import Any

from torch import nn

from workbench.model.structure.size_attributes import is_settings

# These say where and how a model runs, not what it computes, so the model that is restored into keeps its own.
_ENVIRONMENT = re.compile(r"checkpoint|device|implementation|world_size|local_rank|^rank$|^training$")
_LONGEST = 256  # of a list or a text


def is_stock(module: nn.Module) -> bool:
    return getattr(nn, type(module).__name__, None) is type(module)


def settings_of(module: nn.Module) -> dict[str, Any]:
    """As JSON. A function is {"function": its name}, and the numbers in a config have dotted names."""
    kind: type = type(module)
    read, found = _read_only(kind), dict[str, Any]()
    for name, value in vars(module).items():
        # A parent may read it, as with `num_heads`.
        is_fixed = is_stock(module) or (type(value) in (int, float) and not _is_ever_written(kind, name))
        if name not in read and (name[0] == "_" or not is_fixed):
            continue
        if isinstance(value, types.FunctionType | types.BuiltinFunctionType):
            found |= {} if hasattr(kind, name) else {name: {"function": value.__name__}}
        elif _is_plain(value):
            found |= {} if isinstance(value, str) and name[0] == "_" else {name: _as_json(value)}
        elif is_settings(value) and not isinstance(value, dict):
            inner = ((key, each) for key, each in vars(value).items() if key in read and key[0] != "_")
            found |= {f"{name}.{key}": each for key, each in inner if each is None or type(each) in (bool, int, float)}
    return {name: value for name, value in found.items() if not _ENVIRONMENT.search(name)}


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return type(value) in (list, tuple) and len(value) <= _LONGEST and all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float) or (type(value) is str and len(value) <= _LONGEST)


def _as_json(value: Any) -> Any:
    return list(map(_as_json, value)) if isinstance(value, list | tuple) else value


@functools.lru_cache(maxsize=4096)
def _read_only(kind: type) -> frozenset[str]:
    """The attributes that `forward`, and the methods and properties that it uses, load and never store."""
    read, written, pending = {"forward"}, set[str](), ["forward"]
    while pending:
        name = pending.pop()
        for base in _own_bases(kind):
            loads, stores = _attributes_in(vars(base).get(name))
            pending += loads - read
            read |= loads
            written |= stores
    return frozenset(read - written)


@functools.lru_cache(maxsize=4096)
def _is_ever_written(kind: type, name: str) -> bool:
    """By any method but the constructor."""
    methods = (member for base in _own_bases(kind) for key, member in vars(base).items() if key != "__init__")
    return any(name in _attributes_in(method, only=name)[1] for method in methods)


def _own_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if base not in (nn.Module, object)]


def _attributes_in(member: Any, only: str = "") -> tuple[set[str], set[str]]:
    """Those that a method or a property loads, and those that it stores. `only` skips code that lacks that name."""
    function = member.fget if isinstance(member, property) else member
    function = inspect.unwrap(function) if isinstance(function, types.FunctionType) else None
    codes = [function.__code__] if isinstance(function, types.FunctionType) else []
    loads, stores = set(), set()
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
        for instruction in dis.get_instructions(code) if not only or only in code.co_names else ():
            if instruction.opname == "STORE_ATTR":
                stores.add(instruction.argval)
            elif instruction.opname.startswith("LOAD") and instruction.opname.endswith(("_ATTR", "_METHOD")):
                loads.add(instruction.argval)
    return loads, stores
