"""The head of a model that no library describes: which layers it is, and what a new one keeps of the old."""

from typing import Any

from torch import nn
from torch.nn.utils import parametrizations, parametrize

from workbench.base.errors import WorkbenchError
from workbench.model.running.context import ModelContext
from workbench.model.running.probing import with_inputs
from workbench.model.state.lora_layer import LoRA
from workbench.model.structure import kinds
from workbench.model.structure.heads import declared_heads, find_heads, is_evident, likeliest_heads, output_width
from workbench.model.structure.layer_sizes import has_stock_forward
from workbench.model.structure.tree import Layer, Tree
from workbench.model.structure.weights import Weights, computing_steps

_RESIZED = ("weight", "weight_g", "weight_v", "bias")
_PATCHES = ("forward", "_old_forward", "_hf_hook", "weight")  # they are bound to the old layer


def runnable_if_in_doubt(context: ModelContext, tree: Tree) -> ModelContext | None:
    """The model with inputs, the user's or synthetic ones, unless it is plain what its head is."""
    if declared_heads(tree) or (context.example is None and is_evident(find_heads(tree), tree)):
        return None
    return with_inputs(context)


def heads_in_run(runnable: ModelContext, tree: Tree) -> list[Layer]:
    """The layer that runs last need not be the classifier, where other layers make outputs too."""
    heads, weights = find_heads(tree, runnable.run_order(tree)), runnable.weights(tree)
    last = weights.observed().last if heads else ()
    owners = dict.fromkeys(weights.owner(slot)[0] for name, slot in tree.tensors.items() if name in last)
    outputs = [layer for layer in owners if kinds.is_quantizable(layer.module)]
    if set(outputs) <= set(heads) or heads[0] not in outputs:  # as with a cosine, which is no matrix product
        return heads
    found = likeliest_heads(outputs, tree)
    if whole := next((each for each in found if all(other[0] in each for other in found)), None):
        return whole
    shown = ", ".join(f"'{layer.path}' ({output_width(layer.module):,} outputs)" for layer, *_ in found)
    raise WorkbenchError(
        f"Several layers make the model's outputs, and nothing says which scores the classes: {shown}. "
        f"Name one or a list of them, as in target={found[0][0].path!r}."
    )


def is_special(head: Layer, tree: Tree) -> bool:
    """Whether a plain layer would compute another function: it has weight norm, or a `forward` of its own."""
    info = Weights(tree).of_layer(head)
    if info is None or info.packed or not (isinstance(head.module, nn.Linear) or kinds.is_conv(head.module)):
        return False
    if info.computed:
        return info.computed == "weight norm"
    return not has_stock_forward(head.module)


def made_like(old: nn.Module, new: nn.Module) -> nn.Module:
    """Gives a new plain layer the class of a special one, with all that it adds, and its weight norm."""
    if not has_stock_forward(old):
        new.__class__ = parametrize.type_before_parametrizations(old)
        vars(new).update({key: value for key, value in vars(old).items() if key not in (*vars(new), *_PATCHES)})
        new._parameters.update({k: p for k, p in old._parameters.items() if k not in _RESIZED})
        new._buffers.update(old._buffers)
        new._non_persistent_buffers_set.update(old._non_persistent_buffers_set)
        children = {key: each for key, each in old._modules.items() if not isinstance(each, LoRA)}
        new._modules.update({key: each for key, each in children.items() if key != "parametrizations"})
    step: Any
    for step in computing_steps(old, "weight"):
        (parametrizations.weight_norm if isinstance(step, nn.Module) else nn.utils.weight_norm)(new, dim=step.dim)
    return new
