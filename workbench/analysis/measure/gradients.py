"""Which trainable parameters a training step would not reach, and why."""

import warnings
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from workbench.model.running.example import Example, output_tensors
from workbench.model.running.observing import observing
from workbench.model.structure import kinds
from workbench.model.structure.tree import Layer, Tree

_REENTRANT = (
    "they run under re-entrant activation checkpointing, which passes no gradient when its inputs need none, as after "
    "a frozen embedding. Use use_reentrant=False, or model.enable_input_require_grads()"
)


def unreached_parameters(tree: Tree, example: Example) -> dict[str, list[str]]:
    """Names by reason, from one forward and backward pass in training mode. The model is left as it was."""
    with_grad: dict[int, bool] = {}  # for each module that ran, whether autograd was on

    def note(module: nn.Module, args: Any) -> None:
        with_grad[id(module)] = with_grad.get(id(module), False) or torch.is_grad_enabled()

    with observing(tree.model, training=True, gradients=True), ExitStack() as stack:
        for layer in tree.layers.values():
            module = layer.module
            if kinds.has_running_statistics(module):
                module.training = False  # an example batch of one would fail
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(note)
        for parameter in tree.parameters.values():
            if hooks := parameter._post_accumulate_grad_hooks:  # one may step an optimizer, and drop the gradient
                stack.callback(hooks.update, dict(hooks))
                hooks.clear()
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")
        unreached = {name for name, parameter in tree.parameters.items() if parameter.requires_grad}
        for _ in range(3):  # stochastic depth skips layers at random
            outputs = [t for t in output_tensors(example.call(tree.root.module)) if t.requires_grad]
            torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])
            unreached = {name for name in unreached if tree.parameters[name].grad is None}
            if not unreached:
                break
    checkpointed = any("None of the inputs have requires_grad" in str(warning.message) for warning in caught)

    def reason(layer: Layer) -> str:
        if id(layer.module) not in with_grad:
            # Some layers, such as attention's output projection, are used without being called.
            if layer.parent is not None and with_grad.get(id(layer.parent.module)) is False:
                return reason(layer.parent)
            return "their layers do not run on the example inputs"
        if not with_grad[id(layer.module)]:
            return _REENTRANT if checkpointed else "they run under torch.no_grad()"
        return "the output does not depend on them, or is detached from them"

    found: dict[str, list[str]] = {}
    for name in tree.parameters:
        if name in unreached:
            found.setdefault(reason(tree.layers[tree.tensors[name].path]), []).append(name)
    return found
