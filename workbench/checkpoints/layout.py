"""Find the weights among everything that a checkpoint holds, and give them their usual names."""

import re
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from workbench.base.errors import WorkbenchError, quoted
from workbench.checkpoints import limits
from workbench.checkpoints.averages import EMA_KEYS, average_within, is_swapped_by_mmengine
from workbench.checkpoints.formats.numpy_files import torch_dtype
from workbench.checkpoints.limits import OverLimit
from workbench.checkpoints.placeholder import Placeholder, label
from workbench.checkpoints.stored import StoredTensor, in_memory
from workbench.checkpoints.unreadable import is_unknown_tensor, unknown_object, with_partitioned_marked
from workbench.model.structure.wrappers import without_wrappers

WEIGHT_KEYS = (
    *("state_dict", "model", "model_state_dict", "module", "model_state", "model_weights", "model_dict"),
    *("net", "net_state_dict", "network", "network_weights", "weights", "params"),
)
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


def _packed_objects(tensors: Mapping[str, StoredTensor]) -> dict[str, Any]:
    """The entries that the state dict of a pickled model's quantized linear layers would have."""
    found: dict[str, Any] = {}
    for name, weight in tensors.items():
        if name.endswith("_packed_params._packed_params.0"):
            packed = name.removesuffix(".0")
            found[packed] = weight, tensors.get(f"{packed}.1")
            found[f"{packed.rpartition('.')[0]}.dtype"] = (
                torch.float16 if weight.dtype.is_floating_point else weight.dtype
            )
    return found


def as_stored(value: Any) -> StoredTensor | None:
    if isinstance(value, StoredTensor):
        return value
    if isinstance(value, torch.Tensor):
        return None if torch.nn.parameter.is_lazy(value) else in_memory(value)
    if isinstance(value, np.ndarray) and value.dtype.kind != "V" and (dtype := torch_dtype(value.dtype)):
        return StoredTensor(value.shape, dtype, lambda: torch.from_numpy(value.astype(value.dtype.name, order="C")))
    return unknown_object(value) if is_unknown_tensor(value) else None


@dataclass
class Layout:
    key: str = ""  # where the weights were found; empty when they are the whole file
    is_ema: bool = False
    ema_note: str | None = None  # what a user who asked for the average should know
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    extras: dict[Any, Any] = field(default_factory=dict)
    other_keys: list[str] = field(default_factory=list)
    objects: dict[str, Any] = field(default_factory=dict)  # entries of the state dict that are not tensors
    other_copy: dict[str, StoredTensor] = field(default_factory=dict)  # left out of a state dict that has an average


class _Search:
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
            and not _is_training_state(key, value)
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


def _is_training_state(key: Any, value: Any) -> bool:
    if isinstance(value, Mapping) and "param_groups" in value:
        return True
    return isinstance(key, str) and "." not in key and bool(_TRAINING_STATE.search(key))


def _is_module(value: Any) -> bool:
    if isinstance(value, Placeholder):
        return "_modules" in vars(value) or value.type_name.startswith(("__torch__", "torch.fx."))
    return isinstance(value, torch.nn.Module)


def _search_for(root: Any) -> _Search:
    """What objects were made from is the last resort, since any helper object may have been given a tensor."""
    for search in (_Search(), _Search(in_arguments=True)):
        entries = search.children(root) or {}
        if search.groups(entries) or any(
            (stored := as_stored(item)) is not None and not _is_note(key, stored) for key, item in entries.items()
        ):
            return search
    return _Search()


def _count_entries(root: Any) -> None:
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
    search, found = _Search(), dict[str, StoredTensor]()
    for key, value in entries.items():
        search.flatten(label(key), value, found)
    return found


def find_weights(root: Any, name: str, *, ema: bool = False, key: str | None = None) -> Layout:
    _count_entries(root)
    search, layout, is_swapped = _search_for(root), Layout(), is_swapped_by_mmengine(root)
    route: list[str] = []
    wanted = key
    value = root
    entries = search.children(root)
    if entries is None:
        entries = {"tensor" if as_stored(root) else "value": root}
    while len(route) < limits.NESTING and (wanted or (key is None and not _is_module(value))):
        groups = search.groups(entries)
        if wanted:
            step = search.step_to(wanted, entries, name, groups)
        else:
            step = _usual_step(entries, groups, ema and not is_swapped, route)
        if step is None:
            break
        wanted = wanted and wanted[len(label(step)) + 1 :]
        layout.other_keys += [".".join([*route, label(other)]) for other in groups if other != step]
        layout.extras |= {other: item for other, item in entries.items() if other != step}
        layout.is_ema |= step == "state_dict" if is_swapped else step in EMA_KEYS
        route.append(label(step))
        value = entries[step]
        entries = search.children(value) or {}
    layout.key = ".".join(route)

    # In a file with no usual key, weights and training state lie side by side.
    mixed = not route and not _is_module(value)
    groups = search.groups(entries) if mixed else []
    nested = any("." not in label(group) for group in groups)
    tensors: dict[str, StoredTensor] = {}
    for entry, item in entries.items():
        before = len(tensors)
        stored = as_stored(item)
        if not mixed or entry in groups or (stored is not None and not (nested and _is_note(entry, stored))):
            search.flatten(label(entry), item, tensors)
        if stored is None and isinstance(entry, str) and "_" in entry:  # `_extra_state`, `_packed_params`
            layout.objects[entry] = item
        if len(tensors) == before and _stands_for_a_weight(entry, item):
            tensors[entry] = unknown_object(item)
            layout.objects.pop(entry, None)
        elif len(tensors) == before and not _is_module(value):
            layout.extras.setdefault(entry, item)
    if is_swapped and route == ["ema_state_dict"] and "steps" in tensors:
        layout.extras.setdefault("steps", tensors.pop("steps"))
        layout.ema_note = "mmengine keeps the raw weights under 'ema_state_dict', and the average under 'state_dict'."
    elif ema and key is None:
        tensors = _prefer_average(tensors, layout, root, name)
    if ema and not layout.is_ema and not layout.ema_note:
        layout.ema_note = _no_average(layout, key)
    tensors = with_partitioned_marked(tensors)
    layout.objects = _packed_objects(tensors) | layout.objects
    short = without_wrappers([*tensors, *(name for name in layout.objects if "." in name)])
    layout.tensors = {short[name]: tensor for name, tensor in tensors.items()}
    layout.objects = {short.get(name, name): item for name, item in layout.objects.items()}
    if "n_averaged" in layout.tensors and (layout.is_ema or layout.tensors.keys() != tensors.keys()):
        layout.extras.setdefault("n_averaged", layout.tensors.pop("n_averaged"))
    return layout


def _stands_for_a_weight(key: Any, value: Any) -> bool:
    """Whether it is an object under a name that a state dict would give a tensor."""
    if not isinstance(value, Placeholder) or _is_module(value) or not isinstance(key, str):
        return False
    return ("." in key or key in ("weight", "bias")) and not key.endswith(("_extra_state", "_packed_params"))


def _prefer_average(tensors: dict[str, StoredTensor], layout: Layout, root: Any, name: str) -> dict[str, StoredTensor]:
    short = without_wrappers(tensors)
    average = average_within({short[each]: tensor for each, tensor in tensors.items()}, root, name)
    if average is None:
        return tensors
    kept = set(average.tensors.values())
    layout.other_copy = {each: tensor for each, tensor in tensors.items() if tensor not in kept}
    layout.is_ema, layout.ema_note = True, average.note
    layout.key = ".".join(filter(None, (layout.key, average.key)))
    return average.tensors


def _no_average(layout: Layout, key: str | None) -> str:
    if key is not None:
        return f"These are the weights under {key!r}, as key= asks, and not known to be an average."
    others = f" If {quoted(layout.other_keys, last='or')} holds some, name it with key=." if layout.other_keys else ""
    return f"The checkpoint has no averaged weights in a usual place, so these are the plain ones.{others}"


def _is_note(key: Any, tensor: StoredTensor) -> bool:
    """Whether a tensor beside a state dict is a loss or a random state rather than a weight."""
    return "." not in label(key) and (not tensor.shape or _is_training_state(key, None))


def _usual_step(entries: Mapping[Any, Any], groups: list[Any], ema: bool, route: list[str]) -> Any:
    usual = (*EMA_KEYS, *WEIGHT_KEYS) if ema else (*WEIGHT_KEYS, *EMA_KEYS)
    if not groups or (route and route[-1] in usual and any(group not in usual for group in groups)):
        return None  # inside the weights, `model` is a layer's name
    if found := next((key for key in usual if key in groups), None):
        return found
    tensors = {key: stored for key, item in entries.items() if (stored := as_stored(item))}
    alone = len(groups) == 1 and all(_is_note(key, tensor) for key, tensor in tensors.items())
    return groups[0] if alone and not route and "." not in label(groups[0]) else None
