"""A model with the means to run it on other tensors than its own.

Tracing and checking never write to the model's tensors, so it changes only once, when a cut has been proved.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from workbench.base.interrupts import interrupt_safe
from workbench.base.torch_private import DropoutNd, NormBase
from workbench.model.running.context import ModelContext
from workbench.model.running.example import Example
from workbench.model.running.instance import Instance
from workbench.model.state.grids import stop_rounding
from workbench.model.structure.tree import Tree
from workbench.model.structure.weights import Weights

# Layers that act alike in both modes as far as shapes go. Left in eval mode, they need no batch and draw no noise.
_MODELESS = (NormBase, DropoutNd)


@dataclass
class RunnableModel:
    """A model, the names of its parts, and the way to run it."""

    model: nn.Module
    modules: dict[str, nn.Module]
    tensors: dict[str, Tensor]  # parameters and buffers, each under its first name
    run: Callable[[], Any]
    weights: Weights
    example: Example

    @classmethod
    def of(cls, context: ModelContext, tree: Tree, purpose: str) -> "RunnableModel":
        example = context.require_example(purpose)
        modules = {path: layer.module for path, layer in tree.layers.items()}
        tensors = {slots[0].name: slots[0].tensor for slots in tree.aliases.values()}
        # Not through a wrapper: DDP would wait for the other ranks, and DataParallel would run copies.
        return cls(
            tree.root.module, modules, tensors, lambda: example.call(tree.root.module), context.weights(tree), example
        )

    def instance(self, stand_ins: Mapping[str, Tensor] | None = None, *, training: bool = False) -> Instance:
        """For `observing`: the model with these tensors in place of its own. Every such run draws the same noise.

        With `stand_ins`, nothing is rounded in the run: grids fit only the model's own shapes, and rounding would
        turn the least difference between two runs into a whole step.
        """
        given, used = stand_ins or {}, dict[int, Tensor]()

        def stand_in(tensor: Tensor, is_written: bool) -> Tensor:
            name = self.names.get(id(tensor), "")
            if name not in given and not is_written:
                return tensor
            if id(tensor) not in used:
                values = given[name] if name in given else tensor.detach().clone()
                is_parameter = isinstance(tensor, nn.Parameter) and not isinstance(values, nn.Parameter)
                used[id(tensor)] = nn.Parameter(values, False) if is_parameter else values
            return used[id(tensor)]

        instance = Instance.of(self.model, training=training, traceable=True, seed=0)
        with interrupt_safe(), torch.inference_mode(False):
            instance.substitute(stand_in)
        for module, state in instance.states.items():
            if isinstance(module, _MODELESS):
                state["training"] = False
            if stand_ins is not None:
                stop_rounding(module, state)
        return instance

    @functools.cached_property
    def paths(self) -> dict[nn.Module, str]:
        return {module: path for path, module in reversed(self.modules.items())}

    @functools.cached_property
    def names(self) -> dict[int, str]:
        return {id(tensor): name for name, tensor in self.tensors.items()}
