"""Which weights get LoRA, and which layer's call has to lend them their update."""

from collections import defaultdict
from typing import NamedTuple

from torch import nn

from workbench.base.errors import quoted
from workbench.model.structure import kinds
from workbench.model.structure.heads import find_heads
from workbench.model.structure.selection import Selection
from workbench.model.structure.sparing import named_outright, spared_notes
from workbench.model.structure.targets import literal_names
from workbench.model.structure.tree import Layer
from workbench.model.structure.weights import WeightInfo
from workbench.surgery import parts
from workbench.surgery.low_rank import Factorized
from workbench.tensors.chunks import shape_of


class Targets(NamedTuple):
    weights: dict[Layer, list[WeightInfo]]  # one weight, or a layer's stacks of experts
    notes: list[str]  # what was left out, and why


def weight_key(module: nn.Module) -> str:
    return "in_proj_weight" if isinstance(module, nn.MultiheadAttention) else "weight"


def lora_targets(selection: Selection, *, as_first_release: bool = False) -> Targets:
    """Embeddings count only where they are asked for. Of a whole model, the linear layers but the head are meant.

    The first release knew nothing of experts, routers and constants.
    """
    tree, named = selection._tree, named_outright(selection)
    found: dict[Layer, list[WeightInfo]] = {}
    spared, left = [], defaultdict(list)
    for layer in parts.each_once(tree.layers[path] for path in selection.modules):
        infos = _weights_of(layer, selection)
        if not infos and not as_first_release:
            own = (selection._weights[slot] for slot in layer.tensors)
            for name in (info.slot.name for info in own if info.is_matrix and not info.computed):
                left["is not the weight of a linear, conv or embedding layer, nor a stack of experts"].append(name)
        for info in infos:
            if as_first_release and not _is_standard(layer.module):
                continue
            if info.spared and info.slot.name not in named and not as_first_release:
                spared.append(info)
            elif obstacle := _obstacle(layer, info):
                left[obstacle].append(info.slot.name)
            else:
                found.setdefault(layer, []).append(info)
    if selection.roots == [""]:
        heads = find_heads(tree)
        body = [each for each in found if each not in heads and not kinds.is_embedding(each.module)]
        chosen = [each for each in body if not kinds.is_conv(each.module)] or body or list(found)
    else:
        roots = {*literal_names(selection._spec), *selection.roots}
        chosen = [each for each in found if not kinds.is_embedding(each.module) or each.path in roots]
    notes = [f"Left out {quoted(names)}: it {why}." for why, names in left.items()]
    return Targets({layer: found[layer] for layer in chosen}, notes + spared_notes(spared))


def _is_standard(module: nn.Module) -> bool:
    return kinds.is_quantizable(module) or isinstance(module, nn.Embedding | nn.MultiheadAttention)


def _weights_of(layer: Layer, selection: Selection) -> list[WeightInfo]:
    weights = selection._weights
    own = {slot.key: weights[slot] for slot in layer.tensors}
    if stacks := [info for info in own.values() if info.role == "experts"]:
        return stacks
    info = own.get(weight_key(layer.module)) or weights.of_layer(layer)
    if info is None or not shape_of(info.slot.tensor):
        return []
    is_router = info.role == "router" and info.input_axis == 1
    return [info] if _is_standard(layer.module) or is_router or info.packed else []


def _obstacle(layer: Layer, info: WeightInfo) -> str | None:
    """The update is added to the output of a quantized layer, so only its sizes have to be known."""
    if info.packed and info.role != "experts" and hasattr(layer.module, "in_features"):
        return None
    if info.role == "experts" and info.axes is None and not info.obstacle:
        return "is a stack of experts whose input axis is unknown without example inputs"
    return info.obstacle or (None if info.slot.is_parameter else "is a buffer")


def lender_of(layer: Layer, info: WeightInfo, run_order: list[str] | None, *, masked: bool) -> str | None:
    """The layer during whose call the weight is to hold the update, or None if that can be added to the output."""
    module = layer.module
    above = (each for each in layer.ancestors() if not isinstance(each.module, Factorized))  # it may be only read too
    if caller := next((each for each in above if parts.is_callable_layer(each.module)), None):
        is_only_read = run_order is not None and layer.path not in run_order and caller.path in run_order
        if is_only_read or isinstance(caller.module, nn.MultiheadAttention) or not parts.is_callable_layer(module):
            return caller.path
    unusual = getattr(module, "groups", 1) > 1 or getattr(module, "transposed", False) or getattr(module, "max_norm", 0)
    return None if info.packed or (parts.computes_plainly(module) and not unusual and not masked) else layer.path
