"""Plain data as Python source. Text only ever appears inside string literals."""

import json
import keyword
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from workbench.model.structure.selection import Spec


class Code(str):
    """Source that we wrote, to be put in as it is."""


def literal(value: Any) -> str:
    if isinstance(value, Code):
        return value
    if isinstance(value, str):
        return json.dumps(value) if value.isascii() else repr(value)
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, Mapping):
        if set(value) == {"callable"}:
            return identifier(str(value["callable"]))
        return "{" + ", ".join(f"{literal(key)}: {literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
    return repr(value)


def identifier(name: str) -> str:
    """A variable name for something that the user has to supply."""
    cleaned = re.sub(r"\W", "_", name, flags=re.ASCII).strip("_") or "function"
    return f"my_{cleaned}" if keyword.iskeyword(cleaned) or cleaned[0].isdigit() else cleaned


def call(function: str, positional: Iterable[Any] = (), keywords: Mapping[str, Any] | None = None) -> Code:
    parts = [literal(value) for value in positional]
    for name, value in (keywords or {}).items():
        plain = name.isidentifier() and not keyword.iskeyword(name)
        parts.append(f"{name}={literal(value)}" if plain else f"**{literal({name: value})}")
    return Code(f"{function}({', '.join(parts)})")


def target_code(spec: Spec) -> Code:
    if isinstance(spec, list):
        return target_code(spec[0]) if len(spec) == 1 else Code(literal([target_code(part) for part in spec]))
    if isinstance(spec, dict):
        exclude = {"exclude": target_code(spec["exclude"])} if "exclude" in spec else {}
        return call("wb.select", map(target_code, spec["select"]), exclude)
    name = spec.removeprefix("class:torch.nn.")
    if name != spec and isinstance(getattr(nn, name, None), type):
        return Code(f"nn.{name}")
    return Code(literal(spec))
