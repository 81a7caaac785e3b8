"""Finding the tensors in whatever a module takes, returns or keeps."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor, nn

_DEEPEST_NESTING = 8


def tensors_in(value: Any, *, objects: bool = False, depth: int = _DEEPEST_NESTING) -> list[Tensor]:
    """The tensors in nested containers, and with `objects` in any other object, but never in a decoder's cache."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        members = value
    elif value is None or isinstance(value, int | float | str | nn.Module | type) or depth == 0:
        return []
    elif isinstance(value, Mapping):
        members = [member for key, member in value.items() if key not in ("past_key_values", "cache_params")]
    elif is_dataclass(value):
        members = [getattr(value, field.name, None) for field in fields(value)]
    elif objects and not hasattr(value, "get_seq_length"):
        members = list(getattr(value, "__dict__", {}).values())
    else:
        return []
    return [tensor for member in members for tensor in tensors_in(member, objects=objects, depth=max(depth - 1, 0))]
