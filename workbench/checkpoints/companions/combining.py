"""Find the groups among a checkpoint's tensors, and read each as one weight unless the model holds its parts."""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from workbench.base.errors import WorkbenchError, quoted
from workbench.checkpoints.companions.adapters import find_adapters
from workbench.checkpoints.companions.group import Group, Origin
from workbench.checkpoints.companions.quantized import find_quantized
from workbench.checkpoints.companions.reparametrized import find_reparametrized
from workbench.checkpoints.stored import StoredTensor, Tensors


class FittedWeights(NamedTuple):
    tensors: dict[str, StoredTensor]
    together: list[list[str]]  # parts that the model holds as they are: of each list, load all or none


def find_groups(tensors: Tensors, origin: Origin) -> list[Group]:
    """Adapters come last, since the weight under one may be a group itself."""
    groups, taken = [], set[str]()
    for group in (*find_quantized(tensors, origin), *find_reparametrized(tensors)):
        if taken.isdisjoint(group.parts) and (group.name in group.parts or group.name not in tensors):
            groups.append(group)
            taken.update(group.parts)
    return groups + list(find_adapters(combined(tensors, groups), origin))


def combined(tensors: Tensors, groups: Iterable[Group]) -> dict[str, StoredTensor]:
    """Each of these groups under its plain name, in the place of its parts."""
    groups = list(groups)
    mains = {group.main: group for group in groups}
    parts = {name for group in groups for name in group.parts}
    result: dict[str, StoredTensor] = {}
    for name, tensor in tensors.items():
        if name in mains:
            group = mains.get(mains[name].name, mains[name])  # an adapter on top of it
            result[group.name] = group
        elif name not in parts:
            result[name] = tensor
    return result


def after_dropping(tensors: Tensors, groups: list[Group], dropped: Collection[str]) -> tuple[Tensors, list[Group]]:
    """A weight takes its companions with it. A companion cannot go alone, though a whole adapter can."""
    gone = set(dropped)
    for group in reversed(groups):
        if group.name in gone or (group.optional and group.main in gone):
            gone.update(group.parts)
    for group in groups:
        lost = [name for name in group.parts if name in gone]
        if lost and lost not in (list(group.parts), group.optional):
            raise WorkbenchError(
                f"drop= leaves out {quoted(lost)}, without which {quoted(n for n in group.parts if n not in gone)} "
                f"cannot be read ({group.kind}). Drop all of them, or none."
            )
    kept = {name: tensor for name, tensor in tensors.items() if name not in gone}
    return kept, [group for group in groups if gone.isdisjoint(group.parts)]


def fitted(tensors: Tensors, groups: list[Group], model_names: Iterable[str]) -> FittedWeights:
    """In the form that a model with these state dict keys takes."""
    if not groups and not any("base_layer." in name for name in tensors):
        return FittedWeights(dict(tensors), [])
    endings = {ending for name in model_names for ending in _endings(name)}
    held = [(group, _spelling_in(endings, group)) for group in groups]
    names = {old: new for _, spelling in held for old, new in (spelling or {}).items()}
    result = combined(tensors, (group for group, spelling in held if spelling is None))
    together = [[spelling[name] for name in group.optional or group.parts] for group, spelling in held if spelling]
    return FittedWeights(
        unwrapped({names.get(name, name): tensor for name, tensor in result.items()}, endings), together
    )


def unwrapped(tensors: dict[str, StoredTensor], model_names: Collection[str] = ()) -> dict[str, StoredTensor]:
    """Without the `base_layer` that peft puts into names, where the adapter is gone and the model has none either."""
    if any(name.startswith("base_layer.") for name in model_names):
        return tensors
    adapted = {name.partition("lora_")[0] for name in tensors if "lora_" in name}
    names = {
        name: layer + leaf
        for name in tensors
        for layer, wrapper, leaf in [name.rpartition("base_layer.")]
        if wrapper and layer not in adapted and layer + leaf not in tensors
    }
    return {names.get(name, name): tensor for name, tensor in tensors.items()}


def _endings(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def _spelling_in(endings: set[str], group: Group) -> dict[str, str] | None:
    """The model's names for the parts, or None if it has a plain weight there.

    Names may still lack or have a prefix, so the model's layer is the one whose path ends most like the group's.
    """

    def distance(name: str) -> float:
        within_layer = _endings(name)[: group.name.count(".") + 1]
        return next((skipped for skipped, ending in enumerate(within_layer) if ending in endings), math.inf)

    def nearest(spelling: dict[str, str]) -> float:
        telling = [name for name in group.optional or group.parts if name != group.name]
        return min((distance(spelling[name]) for name in telling), default=math.inf)

    best = min([{name: name for name in group.parts}, *group.spellings], key=nearest)
    return best if nearest(best) <= min(distance(group.name), len(group.name)) else None
