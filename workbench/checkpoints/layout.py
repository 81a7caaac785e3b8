"""Find the weights among everything that a checkpoint holds, and give them their usual names."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from workbench.base.errors import WorkbenchError, quoted
from workbench.checkpoints import limits
from workbench.checkpoints.formats.numpy_files import torch_dtype
from workbench.checkpoints.limits import OverLimit
from workbench.checkpoints.placeholder import Placeholder, label
from workbench.checkpoints.stored import StoredTensor, in_memory

WEIGHT_KEYS = (
    *("state_dict", "model", "model_state_dict", "module", "model_state", "model_weights", "model_dict"),
    *("net", "net_state_dict", "network", "network_weights", "weights", "params"),
)
EMA_KEYS = (
    *("state_dict_ema", "model_ema", "ema_state_dict", "model_ema_state_dict", "ema_model_state_dict"),
    *("ema_model", "ema", "params_ema", "net_ema"),
)
_TRAINING_STATE = re.compile(
    r"(?i)(^|_)(optim|optimi[sz]ers?|opt|schedulers?|scaler|rng|random_states?|callbacks|loops|args|config|cfg|"
    r"hyper_parameters|metrics?|loss|losses|history)($|_)"
)
WRAPPER_PARTS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


def without_wrappers(names: Iterable[str]) -> dict[str, str]:
    """Each name without the parts that wrappers add. If that would merge two names, none changes."""
    clean = {name: WRAPPER_PARTS.sub("", name) if "_mod" in name else name for name in names}
    # `module` is also an ordinary name, so it goes only when it leads every name. AveragedModel adds one buffer.
    while (inner := [name for name in clean.values() if name != "n_averaged"]) and all(
        name.startswith("module.") for name in inner
    ):
        clean = {name: short.removeprefix("module.") for name, short in clean.items()}
    return clean if len(set(clean.values())) == len(clean) else {name: name for name in clean}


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
            found = {**fields.get("_parameters", {}), **buffers, **fields["_modules"]}
            return {name: item for name, item in found.items() if item is not None}
    if isinstance(value._state, list | tuple):
        return children(value._state)
    return vars(value) or children(value._elements)


def as_stored(value: Any) -> StoredTensor | None:
    if isinstance(value, StoredTensor):
        return value
    if isinstance(value, torch.Tensor):
        return None if torch.nn.parameter.is_lazy(value) else in_memory(value)
    if isinstance(value, np.ndarray) and value.dtype.kind != "V" and (dtype := torch_dtype(value.dtype)):
        return StoredTensor(value.shape, dtype, lambda: torch.from_numpy(value.astype(value.dtype.name, order="C")))
    return None


@dataclass
class Layout:
    key: str = ""  # where the weights were found; empty when they are the whole file
    is_ema: bool = False
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    extras: dict[Any, Any] = field(default_factory=dict)
    other_keys: list[str] = field(default_factory=list)
    objects: dict[str, Any] = field(default_factory=dict)  # entries of the state dict that are not tensors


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
        if isinstance(value, StoredTensor | torch.Tensor | np.ndarray):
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


def find_weights(root: Any, name: str, *, ema: bool = False, key: str | None = None) -> Layout:
    search, layout = _search_for(root), Layout()
    route: list[str] = []
    wanted = key
    value = root
    entries = search.children(root)
    if entries is None:
        entries = {"tensor" if as_stored(root) else "value": root}
    while len(route) < limits.NESTING and (wanted or (key is None and not _is_module(value))):
        groups = search.groups(entries)
        step = search.step_to(wanted, entries, name, groups) if wanted else _usual_step(entries, groups, ema, route)
        if step is None:
            break
        wanted = wanted and wanted[len(label(step)) + 1 :]
        layout.other_keys += [".".join([*route, label(other)]) for other in groups if other != step]
        layout.extras |= {other: item for other, item in entries.items() if other != step}
        layout.is_ema |= step in EMA_KEYS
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
        if len(tensors) == before and not _is_module(value):
            layout.extras.setdefault(entry, item)
    if ema and not layout.is_ema and key is None:
        tensors = _prefer_flat_ema(tensors, layout)
    short = without_wrappers([*tensors, *(name for name in layout.objects if "." in name)])
    layout.tensors = {short[name]: tensor for name, tensor in tensors.items()}
    layout.objects = {short.get(name, name): item for name, item in layout.objects.items()}
    if "n_averaged" in layout.tensors and (layout.is_ema or layout.tensors.keys() != tensors.keys()):
        layout.extras.setdefault("n_averaged", layout.tensors.pop("n_averaged"))
    return layout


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


def _prefer_flat_ema(tensors: dict[str, StoredTensor], layout: Layout) -> dict[str, StoredTensor]:
    """A training module that owns both copies saves them in one state dict, as `model.*` and `model_ema.*`."""
    for key in EMA_KEYS:
        averaged = {name[len(key) + 1 :]: tensor for name, tensor in tensors.items() if name.startswith(f"{key}.")}
        if averaged and 3 * len(averaged) >= len(tensors):  # a small part is a layer that happens to be called `ema`
            layout.is_ema, layout.key = True, f"{layout.key}.{key}".lstrip(".")
            return averaged
    return tensors
