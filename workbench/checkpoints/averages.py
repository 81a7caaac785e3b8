"""Where training libraries keep the exponential moving average (EMA) of the weights."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from workbench.checkpoints.stored import StoredTensor

EMA_KEYS = (
    *("state_dict_ema", "model_ema", "ema_state_dict", "model_ema_state_dict", "ema_model_state_dict"),
    *("ema_model", "ema", "params_ema", "net_ema"),
)
_Tensors = dict[str, StoredTensor]


class Average(NamedTuple):
    tensors: _Tensors
    key: str = ""  # to add to the state dict's own
    note: str | None = None


def is_swapped_by_mmengine(root: Any) -> bool:
    """Its EMAHook saves the average as `state_dict`, and the raw weights as `ema_state_dict`."""
    if not isinstance(root, Mapping) or "state_dict" not in root or not ("meta" in root or "message_hub" in root):
        return False
    return isinstance(root.get("ema_state_dict"), Mapping) and "steps" in root["ema_state_dict"]


def average_within(tensors: _Tensors, root: Any, name: str) -> Average | None:
    """The average, if one state dict holds both copies."""
    if twins := _twins(tensors, "ema_", "_"):
        return _of_mmcv(tensors, twins, root, name)
    for key in EMA_KEYS:
        prefix = f"{key}."
        if twins := _twins(tensors, prefix, ""):  # latent diffusion
            return Average(_replaced(tensors, twins, prefix), key)
        averaged = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
        # A small part is the average of a part, or a layer that happens to be called `ema`.
        if any(tensor.shape for tensor in averaged.values()) and 3 * len(averaged) >= len(tensors):
            return Average(averaged, key)
        if twins := _twins(tensors, prefix, "."):
            return Average(_replaced(tensors, twins, prefix), key)
    return None


def _twins(tensors: _Tensors, prefix: str, dot: str) -> dict[str, str]:
    """The name of each tensor's copy, where copies start with `prefix` and have `dot` in place of dots."""
    copies = {name for name, tensor in tensors.items() if name.startswith(prefix) and tensor.shape}
    originals = [name for name in tensors if not name.startswith(prefix)] if copies else []
    found = []
    for owner in dict.fromkeys(["", *(name[: name.find(".") + 1] for name in originals)]):
        paths = {name: name.removeprefix(owner) for name in originals if name.startswith(owner)}
        twins = {name: prefix + path.replace(".", dot) for name, path in paths.items()}
        twins = {name: twin for name, twin in twins.items() if twin in tensors}
        fit = all(tensors[name].shape == tensors[twin].shape for name, twin in twins.items())
        if fit and copies <= set(twins.values()) and any("." in paths[name] for name in twins):
            found.append((owner != "model.", twins))
    found.sort(key=lambda each: each[0])
    # Two networks of one architecture, neither of them `model`, leave it open whose average this is.
    return found[0][1] if len(found) == 1 or (found and not found[0][0]) else {}


def _replaced(tensors: _Tensors, twins: Mapping[str, str], prefix: str) -> _Tensors:
    """What has no average, such as a buffer or a frozen encoder, stays as it is."""
    copies = set(twins.values())
    return {
        name: tensors[twins.get(name, name)]
        for name in tensors
        if name not in copies and not (prefix.endswith(".") and name.startswith(prefix))
    }


def _of_mmcv(tensors: _Tensors, twins: dict[str, str], root: Any, name: str) -> Average:
    """Its hook swaps the two copies at the end of each epoch, and the file does not say whether it has."""
    meta = root.get("meta") if isinstance(root, Mapping) else None
    meta = meta if isinstance(meta, Mapping) else {}
    by_iteration = "IterBasedRunner" in str(meta.get("config")) or "iter_" in name.replace("\\", "/").split("/")[-1]
    if "epoch" in meta and not by_iteration:
        note = "mmcv swaps the two copies before it saves an epoch, so the plain names are taken as the average."
        copies = set(twins.values())
        return Average({name: tensor for name, tensor in tensors.items() if name not in copies}, note=note)
    note = "The ema_* tensors are taken as the average. In a file from the end of an epoch, mmcv has the two swapped."
    return Average(_replaced(tensors, twins, "ema_"), note=note)
