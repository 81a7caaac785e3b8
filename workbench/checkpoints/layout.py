"""Find the weights among everything that a checkpoint holds, and give them their usual names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from workbench.base.errors import quoted
from workbench.checkpoints import limits
from workbench.checkpoints.averages import EMA_KEYS, average_within, is_swapped_by_mmengine
from workbench.checkpoints.placeholder import Placeholder, label
from workbench.checkpoints.stored import StoredTensor
from workbench.checkpoints.unreadable import unknown_object, with_partitioned_marked
from workbench.checkpoints.walking import Walker, as_stored, count_entries, is_training_state
from workbench.model.structure.wrappers import without_wrappers

WEIGHT_KEYS = (
    *("state_dict", "model", "model_state_dict", "module", "model_state", "model_weights", "model_dict"),
    *("net", "net_state_dict", "network", "network_weights", "weights", "params"),
)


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


@dataclass
class FoundWeights:
    key: str = ""  # where the weights were found; empty when they are the whole file
    is_ema: bool = False
    ema_note: str | None = None  # what a user who asked for the average should know
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    extras: dict[Any, Any] = field(default_factory=dict)
    other_keys: list[str] = field(default_factory=list)
    objects: dict[str, Any] = field(default_factory=dict)  # entries of the state dict that are not tensors
    other_copy: dict[str, StoredTensor] = field(default_factory=dict)  # left out of a state dict that has an average


def _is_module(value: Any) -> bool:
    if isinstance(value, Placeholder):
        return "_modules" in vars(value) or value.type_name.startswith(("__torch__", "torch.fx."))
    return isinstance(value, torch.nn.Module)


def _walker_for(root: Any) -> Walker:
    """What objects were made from is the last resort, since any helper object may have been given a tensor."""
    for walker in (Walker(), Walker(in_arguments=True)):
        entries = walker.children(root) or {}
        if walker.groups(entries) or any(
            (stored := as_stored(item)) is not None and not _is_note(key, stored) for key, item in entries.items()
        ):
            return walker
    return Walker()


def find_weights(root: Any, name: str, *, ema: bool = False, key: str | None = None) -> FoundWeights:
    count_entries(root)
    walker, layout, is_swapped = _walker_for(root), FoundWeights(), is_swapped_by_mmengine(root)
    route: list[str] = []
    wanted = key
    value = root
    entries = walker.children(root)
    if entries is None:
        entries = {"tensor" if as_stored(root) else "value": root}
    while len(route) < limits.NESTING and (wanted or (key is None and not _is_module(value))):
        groups = walker.groups(entries)
        if wanted:
            step = walker.step_to(wanted, entries, name, groups)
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
        entries = walker.children(value) or {}
    layout.key = ".".join(route)

    # In a file with no usual key, weights and training state lie side by side.
    mixed = not route and not _is_module(value)
    groups = walker.groups(entries) if mixed else []
    nested = any("." not in label(group) for group in groups)
    tensors: dict[str, StoredTensor] = {}
    for entry, item in entries.items():
        before = len(tensors)
        stored = as_stored(item)
        if not mixed or entry in groups or (stored is not None and not (nested and _is_note(entry, stored))):
            walker.flatten(label(entry), item, tensors)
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


def _prefer_average(
    tensors: dict[str, StoredTensor], layout: FoundWeights, root: Any, name: str
) -> dict[str, StoredTensor]:
    short = without_wrappers(tensors)
    average = average_within({short[each]: tensor for each, tensor in tensors.items()}, root, name)
    if average is None:
        return tensors
    kept = set(average.tensors.values())
    layout.other_copy = {each: tensor for each, tensor in tensors.items() if tensor not in kept}
    layout.is_ema, layout.ema_note = True, average.note
    layout.key = ".".join(filter(None, (layout.key, average.key)))
    return average.tensors


def _no_average(layout: FoundWeights, key: str | None) -> str:
    if key is not None:
        return f"These are the weights under {key!r}, as key= asks, and not known to be an average."
    others = f" If {quoted(layout.other_keys, last='or')} holds some, name it with key=." if layout.other_keys else ""
    return f"The checkpoint has no averaged weights in a usual place, so these are the plain ones.{others}"


def _is_note(key: Any, tensor: StoredTensor) -> bool:
    """Whether a tensor beside a state dict is a loss or a random state rather than a weight."""
    return "." not in label(key) and (not tensor.shape or is_training_state(key, None))


def _usual_step(entries: Mapping[Any, Any], groups: list[Any], ema: bool, route: list[str]) -> Any:
    usual = (*EMA_KEYS, *WEIGHT_KEYS) if ema else (*WEIGHT_KEYS, *EMA_KEYS)
    if not groups or (route and route[-1] in usual and any(group not in usual for group in groups)):
        return None  # inside the weights, `model` is a layer's name
    if found := next((key for key in usual if key in groups), None):
        return found
    tensors = {key: stored for key, item in entries.items() if (stored := as_stored(item))}
    alone = len(groups) == 1 and all(_is_note(key, tensor) for key, tensor in tensors.items())
    return groups[0] if alone and not route and "." not in label(groups[0]) else None
