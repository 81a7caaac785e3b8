"""A state dict with LoRA merged, which the model's library loads, and from which training resumes exactly.

Beside the merged weights it holds the factors and all else that trains, as they are. Those are numbered, since
transformers converts any key that contains the name of a weight.
"""

import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from workbench.base.errors import WorkbenchError
from workbench.integrations import configs
from workbench.model.journal import Journal
from workbench.model.state.lora_layer import UNMERGED, LoRA
from workbench.model.structure import kinds
from workbench.model.structure.tree import Layer, Tree, join
from workbench.model.structure.weights import Weights

_NAMES = "names"


def _adapters(tree: Tree) -> Iterator[tuple[Layer, LoRA, str, list[str]]]:
    """Each with the layer that it adapts, and the names of the weight and of the factors."""
    for path, layer in tree.layers.items():
        if isinstance(lora := layer.module, LoRA) and layer.parent:
            yield layer.parent, lora, join(layer.parent.path, lora.key), [join(path, "A"), join(path, "B")]


def obstacle(model: nn.Module) -> str:
    weights = Weights(Tree(model))
    for _, _, name, _ in _adapters(weights.tree):
        if name not in weights.tree.tensors or weights[name].obstacle:
            return f"the update of add_lora cannot be merged into {name!r}, which is quantized or computed"
    return ""


@torch.no_grad()
def merged(model: nn.Module, state: dict[str, Any], journal: Journal, *, resumable: bool) -> dict[str, Any]:
    """`state` is empty on the ranks that write nothing. The journal gets the changes that the config needs."""
    tree, result = Tree(model), dict(state)
    unmerged = {name: None for name, slot in tree.tensors.items() if slot.tensor.requires_grad and name in state}
    for layer, lora, name, factors in _adapters(tree):
        if name not in state:
            continue
        if state[name].is_meta:
            raise WorkbenchError(f"Nothing was saved: {name!r} has no values in memory to take the update of add_lora.")
        result[name] = lora.updated(state[name], [result.pop(each) for each in factors]).cpu()
        unmerged |= dict.fromkeys(factors)
        aliases = tree.aliases[id(tree.tensors[name].tensor)]
        if any(s.module is not layer.module for s in aliases) and any(kinds.is_embedding(s.module) for s in aliases):
            configs.untie_embeddings(layer, journal)
    if resumable and unmerged:
        result |= {f"{UNMERGED}{index}": state[name].to("cpu", copy=True) for index, name in enumerate(unmerged)}
        result[UNMERGED + _NAMES] = torch.frombuffer(bytearray(json.dumps(list(unmerged)), "utf-8"), dtype=torch.uint8)
    return result


class LoadsMerged:
    """Stands in for `_load_from_state_dict` on one model. Pickled models name this class, so it must stay as it is."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def __call__(self, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        extras = {key.rpartition(UNMERGED)[2]: state.pop(key) for key in list(state) if UNMERGED in key}
        if _NAMES in extras:
            names = json.loads(bytes(extras[_NAMES].tolist()))
            self._unmerge(state, prefix, {name: extras[str(index)] for index, name in enumerate(names)})
        type(self.model)._load_from_state_dict(self.model, state, prefix, *args, **kwargs)

    @torch.no_grad()
    def _unmerge(self, state: dict[str, Any], prefix: str, unmerged: dict[str, Tensor]) -> None:
        """Subtracting the update would round, so a frozen weight that explains the merged one stays as it is."""
        tree = Tree(self.model)
        for _, lora, name, names in _adapters(tree):
            if prefix + name not in state or name in unmerged or not all(each in unmerged for each in names):
                continue
            own, factors = tree.tensors[name].tensor.detach(), [unmerged[each] for each in names]
            saved = state[prefix + name].to(own)
            rounding = 4 * torch.finfo(own.dtype).eps * float(saved.abs().max())
            stays = own.shape == saved.shape and float((lora.updated(own, factors) - saved).abs().max()) <= rounding
            state[prefix + name] = own if stays else lora.updated(saved, [-factors[0], factors[1]]).cpu()
        state.update({prefix + name: tensor for name, tensor in unmerged.items()})
