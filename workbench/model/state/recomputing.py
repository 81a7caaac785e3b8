"""A forward pass that keeps only its inputs, and runs again in the backward pass.

It stands in for `forward` on the instance. A wrapper module would change the class and the names of the parameters.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from workbench.model.structure.kinds import runs_in_order
from workbench.model.structure.tree import class_forward


class Recomputed:
    """Checkpoints a whole block or, with `every`, each run of so many layers of a sequence.

    Pickled models name this class, so its module and its fields must stay as they are.
    """

    def __init__(self, module: nn.Module, every: int | None, flatten: bool, skip_last: bool) -> None:
        self.module, self.every, self.flatten, self.skip_last = module, every, flatten, skip_last

    @property
    def __signature__(self) -> inspect.Signature:
        """transformers reads the signature of `forward` to decide what to pass."""
        return inspect.signature(self._plain())

    def _plain(self) -> Callable[..., Any]:
        return functools.partial(class_forward(self.module), self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._plain()(*args, **kwargs)
        if self.every is None:
            return _checkpointed(self._plain(), [self.module], args, kwargs)
        [value] = (*args, *kwargs.values())
        segments, rest = self.segments()
        for layers in segments:
            value = _checkpointed(functools.partial(_in_order, layers), layers, (value,), {})
        return _in_order(rest, value)

    def segments(self) -> tuple[list[list[nn.Module]], list[nn.Module]]:
        """The checkpointed runs of layers, and what follows them."""
        layers, every = _members(self.module, self.flatten), self.every or 1
        count = max(len(layers) - self.skip_last, 0)
        return [layers[start : min(start + every, count)] for start in range(0, count, every)], layers[count:]


def forward_attribute(module: nn.Module) -> str:
    """Where a module's forward is overridden. accelerate's hooks take `forward`, and call the earlier one from it."""
    return "_old_forward" if "_hf_hook" in vars(module) and "_old_forward" in vars(module) else "forward"


def recomputed(module: nn.Module) -> Recomputed | None:
    forward = vars(module).get(forward_attribute(module))
    return forward if isinstance(forward, Recomputed) else None


def _members(sequence: nn.Module, flatten: bool) -> list[nn.Module]:
    members: list[nn.Module] = []
    for layer in sequence._modules.values():
        if layer is not None:
            is_plain = runs_in_order(layer) and not (layer._forward_hooks or layer._forward_pre_hooks)
            members += _members(layer, flatten) if flatten and is_plain else [layer]
    return members


def _in_order(layers: Sequence[nn.Module], value: Any) -> Any:
    for layer in layers:
        value = layer(value)
    return value


def _checkpointed(function: Callable[..., Any], layers: Sequence[nn.Module], args: Any, kwargs: Any) -> Any:
    modules = [module for layer in layers for module in layer.modules()]
    if _starts_in_place(modules):
        function = functools.partial(_on_a_copy, function)
    if torch.compiler.is_compiling():
        return checkpoint(function, *args, use_reentrant=False, **kwargs)
    named = {name: value for name, value in kwargs.items() if isinstance(value, Tensor)}
    lent = [(module, key, vars(module)[key]) for module in modules for key in module._parameters if key in vars(module)]
    # Tensors go through `checkpoint`. The rest is held here: as it is for the first run, and as it was for the second.
    others = (
        [None if isinstance(each, Tensor) else each for each in args],
        {n: v for n, v in kwargs.items() if n not in named},
    )
    first, as_they_were, names = [others], _snapshot(others), list(named)

    def run(*tensors: Tensor) -> Any:
        is_first = bool(first)
        positional, keywords = first.pop() if is_first else _snapshot(as_they_were)
        given = [held if tensor is None else tensor for held, tensor in zip(positional, tensors, strict=False)]
        keywords = {**keywords, **dict(zip(names, tensors[len(positional) :], strict=True))}
        if is_first:
            return function(*given, **keywords)
        with _second_run(modules, lent):
            return function(*given, **keywords)

    tensors = [each if isinstance(each, Tensor) else None for each in args]
    return checkpoint(run, *tensors, *named.values(), use_reentrant=False)


def _starts_in_place(modules: list[nn.Module]) -> bool:
    """An in-place activation at the start would overwrite the very input that is being kept."""
    for module in modules:
        if getattr(module, "inplace", False) is True:
            return True
        if module._parameters and not module._modules:
            break
    return False


def _on_a_copy(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*(each.clone() if isinstance(each, Tensor) else each for each in args), **kwargs)


def _snapshot(value: Any) -> Any:
    """Containers are copied and tensors are not. DenseNet appends to its list of inputs, and attention to its cache."""
    if type(value) in (list, tuple):
        return type(value)(map(_snapshot, value))
    if type(value) is dict:
        return {key: _snapshot(item) for key, item in value.items()}
    if hasattr(value, "__dict__") and any("Cache" in base.__name__ for base in type(value).__mro__):
        twin = copy.copy(value)
        vars(twin).update(_snapshot(vars(value)))
        return twin
    return value


@contextmanager
def _second_run(modules: list[nn.Module], lent: list[tuple[nn.Module, str, Tensor]]) -> Iterator[None]:
    """Running statistics must not count the batch twice, and weights that LoRA had lent must be there again."""
    counting = [module for module in modules if module.training and "running_mean" in module._buffers]
    buffers = [dict(module._buffers) for module in counting]
    for module in counting:
        module._buffers.update({key: each.clone() for key, each in module._buffers.items() if each is not None})
    for module, key, weight in lent:
        vars(module)[key] = weight
    try:
        yield
    finally:
        for module, own in zip(counting, buffers, strict=True):
            module._buffers.update(own)
        for module, key, _ in lent:
            vars(module).pop(key, None)
