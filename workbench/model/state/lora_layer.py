"""A low-rank update to a layer's weight.

It is a child of the layer, named `lora`, or `<key>_lora` for a stack of experts, and works through hooks. The layer so
keeps its class, its keys, its mask and its ties. Pickled models name the class and the three hooks here, so they must
stay as they are.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from workbench.base.torch_private import registered
from workbench.model.state.grid import Grid
from workbench.model.structure import kinds
from workbench.tensors.casting import arithmetic_dtype

CHILD = "lora"
UNMERGED = "workbench_unmerged_v1."  # starts the extra keys of a file in which the updates are merged


class LoRA(nn.Module):
    """The factors `A` and `B`, in the shapes that peft gives them. The weight gains `alpha / rank * B @ A`.

    With `lent`, the layer is lent the whole updated weight during each call. That serves a layer whose weight is read
    by its parent, or used in a way of its own. With `sparse`, the update passes over the zeros of the weight, so a
    merge keeps both the output and the sparsity. With `stack_input_axis`, each expert has factors of its own.
    If it `rounds`, the updated weight is put on the layer's grid, with a straight-through gradient. A merge then keeps
    both the output and the grid.
    """

    sparse = is_stack = rounds = False  # as in the pickles of the first release
    grid: Grid | None = None  # kept up to date by `GRIDS`

    def __init__(
        self,
        layer: Any,
        key: str,
        rank: int,
        alpha: float,
        dropout: float,
        lent: bool,
        sparse: bool = False,
        stack_input_axis: int | None = None,
    ) -> None:
        super().__init__()
        self.key, self.dropout, self.lent, self.sparse = key, dropout, lent, sparse
        self.scale = alpha / rank  # it stays, should `slim` cut the rank
        self.is_embedding, self.is_stack = kinds.is_embedding(layer), stack_input_axis is not None
        self.transposed = self.is_embedding or kinds.is_transposed_linear(layer) or stack_input_axis == 1
        if not lent and hasattr(layer, "in_features"):  # a quantized weight has the shape of its packed codes
            shape = [layer.out_features, layer.in_features][:: -1 if self.transposed else 1]
        else:
            shape = list(layer.get_parameter(key).shape)
        experts = shape[: self.is_stack]
        outputs, *inputs = shape[self.is_stack :][:: -1 if self.transposed else 1]
        self.A = nn.Parameter(torch.empty(*experts, rank, *inputs, device="cpu"))
        self.B = nn.Parameter(torch.empty(*experts, outputs, rank, *[1] * (len(inputs) - 1), device="cpu"))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """One factor is zero, so the layer starts as it was."""
        if self.is_embedding:
            nn.init.zeros_(self.A)
            nn.init.normal_(self.B)
        else:
            nn.init.kaiming_uniform_(self.A.flatten(0, 1) if self.is_stack else self.A, a=math.sqrt(5))
            nn.init.zeros_(self.B)

    def updated(self, weight: Tensor, factors: Sequence[Tensor] = ()) -> Tensor:
        """The weight with the update in it, summed in float32 or better. `factors` stand in for `A` and `B`."""
        exact = arithmetic_dtype(weight.dtype)
        a, b = (each.flatten(1 + self.is_stack).to(weight.device, exact) for each in factors or (self.A, self.B))
        update = b @ a * self.scale
        update = (update.mT if self.transposed else update).reshape(weight.shape)
        update = update * (weight != 0) if self.sparse else update
        summed = (weight.to(exact) + update).to(weight.dtype)
        if self.grid is None or weight.is_meta:
            return summed
        return self.grid.moved(weight, update.detach()) + (summed - summed.detach())

    def forward(self, inputs: Tensor, layer: Any) -> Tensor:
        if self.is_embedding:
            return functional.embedding(inputs, self.A.T, layer.padding_idx) @ self.B.T * self.scale
        inputs = functional.dropout(inputs.to(self.A.dtype), self.dropout, self.training)
        if self.A.ndim == 2:
            return functional.linear(functional.linear(inputs, self.A), self.B) * self.scale
        pointwise = (functional.conv1d, functional.conv2d, functional.conv3d)[self.A.ndim - 3]
        return pointwise(layer._conv_forward(inputs, self.A, None), self.B) * self.scale

    def extra_repr(self) -> str:
        return f"rank={self.A.shape[self.is_stack]}, scale={self.scale:g}, dropout={self.dropout:g}"


def lora_of(module: nn.Module) -> LoRA | None:
    child = registered(module._modules, CHILD)
    return child if isinstance(child, LoRA) else None


def adapters_of(module: nn.Module) -> dict[str, LoRA]:
    """By their names as children. Only a layer with stacks of experts has several."""
    return {name: child for name, child in module._modules.items() if isinstance(child, LoRA)}


def add_update(layer: nn.Module, args: Any, kwargs: Any, output: Tensor | None) -> Tensor | None:
    if output is None or (lora := lora_of(layer)) is None:
        return output
    update: Tensor = lora(args[0] if args else next(iter(kwargs.values())), layer)
    return output + update.to(output.dtype)


def _lent(caller: nn.Module) -> list[tuple[nn.Module, LoRA]]:
    return [(layer, lora) for layer in caller.modules() for lora in adapters_of(layer).values() if lora.lent]


def lend_weights(caller: nn.Module, args: Any) -> None:
    """An instance attribute is found before a parameter of the same name."""
    for layer, lora in _lent(caller):
        layer.__dict__[lora.key] = lora.updated(layer._parameters[lora.key])  # type: ignore[arg-type]


def take_weights_back(caller: nn.Module, *_: Any) -> None:
    for layer, lora in _lent(caller):
        layer.__dict__.pop(lora.key, None)
