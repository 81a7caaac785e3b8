"""Auxiliary heads that run only in training, whatever they are called."""

from typing import Any

import torch
from torch import Tensor, nn

from workbench.model.running.context import ModelContext
from workbench.model.running.nested import tensors_in
from workbench.model.running.probing import with_inputs
from workbench.model.running.training_mode import observing_training
from workbench.model.structure import kinds
from workbench.model.structure.heads import output_width
from workbench.model.structure.tree import Layer, Tree


def training_only_heads(context: ModelContext, tree: Tree, heads: list[Layer]) -> list[Layer]:
    """Layers as wide as the head that run only in training, and reach the output through no other weighted layer."""
    if not kinds.is_quantizable(heads[0].module):
        return []
    weighted = {layer.module: layer for layer in tree.layers.values() if kinds.is_quantizable(layer.module)}
    known, width = {head.module for head in heads}, output_width(heads[0].module)
    alike = [module for module in weighted if module not in known and output_width(module) == width]
    if not alike or (runnable := with_inputs(context)) is None or runnable.example is None:
        return []
    ran = {tree.layers[path].module for path in runnable.run_order(tree)}
    if not ran or not (idle := [module for module in alike if module not in ran]):
        return []
    leaves: list[tuple[nn.Module, Tensor]] = []

    def cut(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        if module not in idle:
            return output.detach()
        leaves.append((module, output.detach().requires_grad_()))
        return leaves[-1][1].clone()

    with torch.inference_mode(False), observing_training(tree.root.module, gradients=True):
        for module in weighted:
            module.register_forward_hook(cut)
        try:
            outputs = [each.sum() for each in tensors_in(runnable.example.call(tree.root.module)) if each.requires_grad]
        except Exception:  # training may need targets, which the example inputs lack
            return []
        if not leaves or not outputs:
            return []
        gradients = torch.autograd.grad(outputs, [leaf for _, leaf in leaves], allow_unused=True)
    reaching = {module for (module, _), gradient in zip(leaves, gradients, strict=True) if gradient is not None}
    return [layer for layer in tree.layers.values() if layer.module in reaching]
