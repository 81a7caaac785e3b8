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
    read, found = _read_only(type(module)), {}  # type: ignore[arg-type]
    for name, value in vars(module).items():
        if name not in read and (name[0] == "_" or not is_stock(module)):
            continue
        if isinstance(value, types.FunctionType | types.BuiltinFunctionType):
            found |= {} if hasattr(type(module), name) else {name: {"function": value.__name__}}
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
        members = (vars(base).get(name) for base in kind.__mro__ if base not in (nn.Module, object))
        for member in members:
            function = member.fget if isinstance(member, property) else member
            codes = [inspect.unwrap(function).__code__] if _has_code(function) else []
            for code in codes:
                codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
                for instruction in dis.get_instructions(code):
                    if instruction.opname == "STORE_ATTR":
                        written.add(instruction.argval)
                    elif instruction.opname.startswith("LOAD") and _names_attribute(instruction, read):
                        read.add(instruction.argval)
                        pending.append(instruction.argval)
    return frozenset(read - written)


def _has_code(function: Any) -> bool:
    return isinstance(function, types.FunctionType) and hasattr(inspect.unwrap(function), "__code__")


def _names_attribute(instruction: dis.Instruction, known: set[str]) -> bool:
    return instruction.opname.endswith(("_ATTR", "_METHOD")) and instruction.argval not in known
