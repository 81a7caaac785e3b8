"""Runs a model with stand-in tensors and attributes, and puts everything back.

Tracing and checking never write to the model's own tensors. They swap others in for the length of one run, so the
model changes only once, when a cut has been proved.
"""

import functools
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from workbench.base.interrupts import uninterrupted
from workbench.model.running.context import ModelContext
from workbench.model.running.example import unfused_attention
from workbench.model.structure.tree import Tree

# Layers that act alike in both modes as far as shapes go. Left in eval mode, they need no batch and draw no noise.
_MODELESS = (nn.modules.batchnorm._NormBase, nn.modules.dropout._DropoutNd)
_DEEPEST_NESTING = 8
Wrapper = Callable[..., Any]


@dataclass
class RunnableModel:
    """A model, the names of its parts, and the way to run it."""

    model: nn.Module
    modules: dict[str, nn.Module]
    tensors: dict[str, Tensor]  # parameters and buffers, each under its first name
    run: Callable[[], Any]

    @classmethod
    def of(cls, context: ModelContext, tree: Tree, purpose: str) -> "RunnableModel":
        example = context.require_example(purpose)
        modules = {path: layer.module for path, layer in tree.layers.items()}
        tensors = {slots[0].name: slots[0].tensor for slots in tree.aliases.values()}
        # Not through a wrapper: DDP would wait for the other ranks, and DataParallel would run copies.
        return cls(tree.root.module, modules, tensors, lambda: example.call(tree.root.module))

    def reseed(self) -> None:
        """Give every run the same noise. `observing` puts the user's random state back."""
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        for index in {tensor.get_device() for tensor in self.tensors.values() if tensor.is_cuda}:
            torch.cuda.default_generators[index].manual_seed(0)

    @functools.cached_property
    def paths(self) -> dict[nn.Module, str]:
        return {module: path for path, module in reversed(self.modules.items())}

    @functools.cached_property
    def names(self) -> dict[int, str]:
        return {id(tensor): name for name, tensor in self.tensors.items()}


def caches(module: nn.Module) -> list[str]:
    """Attributes in which a module keeps tensors that it derived from its weights."""
    dicts = {name: value for name, value in vars(module).items() if type(value) is dict and "cache" in name}
    # An empty one counts, since a run would fill it. One that holds no tensor holds settings.
    return [name for name, value in dicts.items() if not value or tensors_in(list(value.values()), objects=True)]


@contextmanager
def sandbox(specimen: RunnableModel, stand_ins: Mapping[str, Tensor], *, training: bool = False) -> Iterator[None]:
    """Inside, the model holds `stand_ins` and copies of its other buffers. Attributes set on it do not last.

    Use it inside `observing`.
    """
    saved = [(module, vars(module).copy()) for module in specimen.model.modules()]
    used: dict[str, Tensor] = {}

    def stand_in(tensor: Tensor | None, is_buffer: bool) -> Tensor | None:
        name = specimen.names.get(id(tensor))
        if tensor is None or name is None or not (is_buffer or name in stand_ins):
            return tensor
        if name not in used:
            value = stand_ins[name] if name in stand_ins else tensor.detach().clone()
            used[name] = value if is_buffer or isinstance(value, nn.Parameter) else nn.Parameter(value, False)
        return used[name]

    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))  # inference mode would hand the tracer composite operators
        stack.enter_context(torch.no_grad())
        stack.enter_context(unfused_attention())
        try:
            specimen.reseed()
            for module, _ in saved:
                state = vars(module)
                state["training"] = training and not isinstance(module, _MODELESS)
                if type(module._parameters) is dict:
                    state["_parameters"] = {key: stand_in(value, False) for key, value in module._parameters.items()}
                    state["_buffers"] = {key: stand_in(value, True) for key, value in module._buffers.items()}
                state.update({name: {} for name in caches(module)})
            yield
        finally:
            with uninterrupted():
                for module, state in saved:
                    vars(module).clear()
                    vars(module).update(state)


def wrap_forward(module: nn.Module, wrapper: Wrapper) -> None:
    """Inside a sandbox, send the module's calls to `wrapper(module, forward, args, kwargs)`."""
    forward = module.forward

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(module, forward, args, kwargs)

    wrapped.__wrapped__ = forward  # type: ignore[attr-defined]  # some models inspect the signature
    vars(module)["forward"] = wrapped


def tensors_in(value: Any, *, objects: bool = False, depth: int = _DEEPEST_NESTING) -> list[Tensor]:
    """The tensors in nested containers, and with `objects` in any other object, but never in a decoder's cache."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        members = value
    elif value is None or isinstance(value, int | float | str | nn.Module | type) or depth == 0:
        return []
    elif isinstance(value, Mapping):
        members = [member for key, member in value.items() if key not in ("past_key_values", "cache_params")]
    elif is_dataclass(value):
        members = [getattr(value, field.name, None) for field in fields(value)]
    elif objects and not hasattr(value, "get_seq_length"):
        members = list(getattr(value, "__dict__", {}).values())
    else:
        return []
    return [tensor for member in members for tensor in tensors_in(member, objects=objects, depth=max(depth - 1, 0))]
