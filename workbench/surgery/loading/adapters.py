"""A checkpoint's LoRA factors: into the model's own adapters, at the strength that they were saved with, or refused."""

import math
import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from workbench.base.errors import WorkbenchError, quoted
from workbench.checkpoints.companions.adapters import LORA
from workbench.checkpoints.companions.group import Group
from workbench.checkpoints.stored import StoredTensor
from workbench.model.state.lora_layer import CHILD, UNMERGED, lora_of
from workbench.model.structure.tree import Tree, join
from workbench.surgery.loading.plan import FILLED, LoadPlan

_PEFT_ROOT = "base_model.model."
_IN_PEFT_MODEL = re.compile(r"(\.modules_to_save)?\.default(?=\.|$)")  # what peft leaves out of names in its files
_UP_FACTOR = re.compile(r"(.*?)\.?(?:lora\.B|lora_(?:embedding_)?B\.([^.]+)(?:\.weight)?)")


def for_own_adapters(saved: Mapping[str, StoredTensor], tree: Tree, origin: str) -> dict[str, StoredTensor]:
    """peft's factors under the names that `add_lora` gives them, and its other tensors under a PeftModel's names."""
    _refuse_a_second_update(saved, tree, origin)
    adapted = [f".{path}" for path, layer in tree.layers.items() if lora_of(layer.module)]
    copies = {_IN_PEFT_MODEL.sub("", name): name for name in tree.tensors if _is_in_peft_model(name)}
    result: dict[str, StoredTensor] = {}
    for name, tensor in saved.items():
        if not isinstance(tensor, Group) or tensor.kind != LORA:
            result[copies[name] if name in copies and copies[name] not in saved else name] = tensor
            continue
        layer = name.rpartition(".")[0]
        ending = f".{layer.removeprefix(_PEFT_ROOT)}"
        if tensor.settings is not None and any(path.endswith(ending) or ending.endswith(path) for path in adapted):
            result |= {name: tensor.parts[tensor.main]} if tensor.optional else {}
            result |= {join(layer, f"{CHILD}.{key}"): part for key, part in zip("AB", _factors(tensor), strict=False)}
        elif tensor.problem and not tensor.optional:
            raise WorkbenchError(f"Cannot load {name!r} from '{origin}': {tensor.problem}. Nothing was loaded.")
        else:
            result[name] = tensor  # merged as it is read, or else unreadable
    return result


def _is_in_peft_model(name: str) -> bool:
    """LoRA factors are renamed as a group, when they are read."""
    return bool(_IN_PEFT_MODEL.search(name)) and "lora_" not in name


def _refuse_a_second_update(saved: Mapping[str, StoredTensor], tree: Tree, origin: str) -> None:
    if any(UNMERGED in name for name in saved):
        adapters = {path: lora for path, layer in tree.layers.items() if (lora := lora_of(layer.module))}
        if trained := [path for path, lora in adapters.items() if not lora.A.is_meta and lora.A.any() and lora.B.any()]:
            raise WorkbenchError(
                f"The weights in '{origin}' have their LoRA merged, and the adapters of {quoted(trained)} would add an "
                "update on top. Load it before add_lora, or after merge_lora(). Nothing was loaded."
            )


def _factors(adapter: Group) -> list[StoredTensor]:
    return [adapter.parts[name] for name in adapter.optional or adapter.parts]


def settle_adapters(plan: LoadPlan, groups: Iterable[Group], tree: Tree, origin: str) -> None:
    """Factors must go in together, and make the update that they made where they were saved."""
    steps = {id(step.stored): step for step in plan.steps.values()}
    unused = {step.stored for step in plan.leftovers if step.status == "unused" and not step.reason}
    for adapter in (group for group in groups if group.kind == LORA):
        down, up = (steps.get(id(factor)) for factor in _factors(adapter)[:2])
        if any(factor in unused for factor in _factors(adapter)):
            raise WorkbenchError(
                f"The model has no adapter of the same rank for the LoRA factors of {adapter.name!r} in '{origin}'. "
                "Add one first, or leave them out with drop=. Nothing was loaded."
            )
        for step in (down, up):
            if step is not None and step.status not in FILLED:
                raise WorkbenchError(
                    f"The LoRA factor {quoted(step.sources)} of '{origin}' does not fit: {step.reason}. Give the "
                    "model's adapter the same rank. Nothing was loaded."
                )
        saved_scale = getattr(adapter.settings, "scale", None)
        if up and saved_scale and (scale := _scale_at(up.name, tree)) and not math.isclose(scale, saved_scale):
            ratio = saved_scale / scale
            reason = f"multiplied by {ratio:g}, since the model's adapter has another alpha"
            plan.steps[up.name] = up._replace(status="adapted", reason=reason, convert=partial(_scaled, ratio))


def _scaled(ratio: float, factor: Tensor, _: Tensor) -> Tensor:
    return factor * ratio


def _scale_at(name: str, tree: Tree) -> float | None:
    if not (found := _UP_FACTOR.fullmatch(name)):
        return None
    layer: Any = tree.layers[found[1]].module
    own = lora_of(layer)
    return own.scale if own else getattr(layer, "scaling", {}).get(found[2])
