"""A walk through whatever a checkpoint holds, within the limits on nesting and entries."""

import re
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from workbench.base.errors import WorkbenchError, quoted
from workbench.checkpoints import limits
from workbench.checkpoints.formats.numpy_files import torch_dtype
from workbench.checkpoints.limits import OverLimit
from workbench.checkpoints.placeholder import Placeholder, label
from workbench.checkpoints.stored import StoredTensor, in_memory
from workbench.checkpoints.unreadable import is_unknown_tensor, unknown_object

_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_TRAINING_STATE = re.compile(
    r"(?i)(^|_)(optim|optimi[sz]ers?|opt|schedulers?|scaler|rng|random_states?|callbacks|loops|args|config|cfg|"
    r"hyper_parameters|metrics?|loss|losses|history)($|_)"
)


def children(value: Any) -> Mapping[Any, Any] | None:
    """What a container holds. For a pickled module, that is what its `state_dict` would visit."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, torch.nn.Module):
        return value.state_dict()
    if not isinstance(value, Placeholder):
        return None
    for fields in (vars(value), *(value._arguments or ())[:1]):  # torch.fx passes the fields as an argument
        if isinstance(fields, dict) and isinstance(fields.get("_modules"), dict):
            hidden = fields.get("_non_persistent_buffers_set") or ()
            buffers = {name: item for name, item in fields.get("_buffers", {}).items() if name not in hidden}
            found = {
                **fields.get("_parameters", {}),
                **buffers,
                **_quantized_entries(value, fields),
                **fields["_modules"],
            }
            return {name: item for name, item in found.items() if item is not None}
    if isinstance(value._state, list | tuple):
        return children(value._state)
    return vars(value) or children(value._elements)


def _quantized_entries(module: Placeholder, fields: dict[str, Any]) -> dict[str, Any]:
    """PyTorch's quantized layers keep these as plain attributes, and add them to their state dict."""
    if not module.type_name.startswith("torch.ao.nn."):
        return {}
    numbers = (key for key in ("scale", "zero_point") if isinstance(fields.get(key), int | float))
    found = {key: torch.tensor(fields[key], device="cpu") for key in numbers}
    scripts = (key for key, item in fields.items() if getattr(item, "type_name", "") == "torch.ScriptObject")
    return found | {key: (children(fields[key]) or {}).get(0) for key in scripts}


def as_stored(value: Any) -> StoredTensor | None:
    if isinstance(value, StoredTensor):
        return value
    if isinstance(value, torch.Tensor):
        return None if torch.nn.parameter.is_lazy(value) else in_memory(value)
    if isinstance(value, np.ndarray) and value.dtype.kind != "V" and (dtype := torch_dtype(value.dtype)):
        return StoredTensor(value.shape, dtype, lambda: torch.from_numpy(value.astype(value.dtype.name, order="C")))
    return unknown_object(value) if is_unknown_tensor(value) else None


class Walker:
    """Walks the contents within the limits, whatever cycles and repeats they have."""

    def __init__(self, *, in_arguments: bool = False) -> None:
        self._holds: dict[int, tuple[bool, Any]] = {}
        self._visits, self._in_arguments = 0, in_arguments

    def children(self, value: Any) -> Mapping[Any, Any] | None:
        """A named tuple is pickled as the arguments of its class, without the names of its fields."""
        found = children(value)
        return (
            children(value._arguments or ())
            if self._in_arguments and type(value) is Placeholder and not found
            else found
        )

    def holds_tensors(self, value: Any, depth: int = 0) -> bool:
        if isinstance(value, StoredTensor | torch.Tensor | np.ndarray) or is_unknown_tensor(value):
            return True
        if isinstance(value, str | int | float | None):
            return False
        if depth > limits.NESTING:
            raise OverLimit("its nesting", limits.NESTING, "levels")
        if id(value) not in self._holds:
            self._holds[id(value)] = False, value
            inside = self.children(value) or {}
            self._holds[id(value)] = any(self.holds_tensors(item, depth + 1) for item in inside.values()), value
        return self._holds[id(value)][0]

    def groups(self, entries: Mapping[Any, Any]) -> list[Any]:
        """The keys of those entries that are containers of weights."""
        return [
            key
            for key, value in entries.items()
            if not isinstance(value, StoredTensor | torch.Tensor | np.ndarray)
            and not is_unknown_tensor(value)
            and not is_training_state(key, value)
            and self.holds_tensors(value)
        ]

    def step_to(self, wanted: str, entries: Mapping[Any, Any], name: str, groups: list[Any]) -> Any:
        """The key of the entry that this dotted key leads into."""
        for key, item in entries.items():
            if f"{wanted}.".startswith(f"{label(key)}.") and self.children(item) is not None:
                return key
        offer = f"Use key={quoted(map(label, groups), 8, 'or')}." if groups else "Leave out key=."
        raise WorkbenchError(f"'{name}' has no weights under {wanted!r}. {offer}")

    def flatten(self, name: str, value: Any, into: dict[str, StoredTensor], above: tuple[int, ...] = ()) -> None:
        self._visits += 1
        if self._visits > limits.ENTRIES:
            raise OverLimit("its number of entries", limits.ENTRIES, "entries")
        if len(above) > limits.NESTING:
            raise OverLimit("its nesting", limits.NESTING, "levels")
        if (stored := as_stored(value)) is not None:
            while name in into:  # {"a.b": x, "a": {"b": y}} must lose neither
                name += "'"
            into[name] = stored
        elif id(value) not in above and self.holds_tensors(value):
            for key, item in (self.children(value) or {}).items():
                self.flatten(f"{name}.{label(key)}", item, into, (*above, id(value)))


def is_training_state(key: Any, value: Any) -> bool:
    if isinstance(value, Mapping) and "param_groups" in value:
        return True
    return isinstance(key, str) and "." not in key and bool(_TRAINING_STATE.search(key))


def count_entries(root: Any) -> None:
    pending, seen, count = [root], set(), 0
    while pending:
        value = pending.pop()
        if isinstance(value, Placeholder):
            value = [vars(value), value._arguments, value._state, value._elements]
        else:
            count += len(value) if isinstance(value, _CONTAINERS) else 0
        if count > limits.ENTRIES:
            raise OverLimit("its number of entries", limits.ENTRIES, "entries")
        for item in value.values() if isinstance(value, dict) else value if isinstance(value, _CONTAINERS) else ():
            if isinstance(item, (*_CONTAINERS, Placeholder)) and id(item) not in seen:
                seen.add(id(item))
                pending.append(item)


def tensors_in(entries: Mapping[Any, Any]) -> dict[str, StoredTensor]:
    """Every tensor at any depth, by dotted name."""
    walker, found = Walker(), dict[str, StoredTensor]()
    for key, value in entries.items():
        walker.flatten(label(key), value, found)
    return found
