"""Example inputs, and running a model on them without leaving a trace."""

import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from workbench.base.errors import WorkbenchError
from workbench.model.running.weightless import weightless_run
from workbench.model.structure.tree import device_of
from workbench.tensors.chunks import has_values
from workbench.tensors.shards import reshard


@dataclass(frozen=True, eq=False)
class Example:
    """Inputs for a model, and optionally `forward(model, inputs)` for a model that is called in another way."""

    inputs: Any
    forward: Callable[[Any, Any], Any] | None = None

    def __post_init__(self) -> None:
        if self.forward is not None and not callable(self.forward):
            raise WorkbenchError(f"forward must be a function of the model and the inputs, not {self.forward!r}.")

    def call(self, model: nn.Module) -> Any:
        """Run the model as it is now, on copies of the inputs, since a layer may work in place."""
        device = device_of(model)
        inputs = dict(self.inputs) if isinstance(self.inputs, Mapping) and not self.forward else self.inputs
        inputs = pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().to(device, copy=True), inputs)
        if self.forward is not None:
            return self.forward(model, inputs)
        if isinstance(inputs, dict):
            return model(**inputs)
        return model(*inputs) if isinstance(inputs, tuple) else model(inputs)


def output_tensors(output: Any) -> list[Tensor]:
    """The tensors in whatever a layer returned, main one first."""
    if isinstance(output, Tensor):
        return [output]
    if isinstance(output, Mapping):
        output = list(output.values())
    elif hasattr(output, "__dataclass_fields__"):
        output = [getattr(output, name) for name in output.__dataclass_fields__]
    return [tensor for part in output for tensor in output_tensors(part)] if isinstance(output, list | tuple) else []


@contextmanager
def observing(model: nn.Module, *, training: bool = False, gradients: bool = False) -> Iterator[None]:
    """Run the model inside this to leave its modes, buffers, gradients and the random state as they were."""
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise WorkbenchError(f"'{name}' is lazy, and running the model would create it. Run the model once first.")
    reshard(model)
    modules = list(model.modules())
    states = [(module, module.training, dict(vars(module)), dict(module._buffers)) for module in modules]
    changeable: list[Any] = [*model.buffers(), *(m.weight for m in modules if getattr(m, "max_norm", None) is not None)]
    values = [(tensor, tensor.detach().clone()) for tensor in changeable if _is_readable(tensor)]
    grads = [(parameter, parameter.grad) for parameter in model.parameters()] if gradients else []
    try:
        with ExitStack() as stack:
            stack.enter_context(keeping_random_state(model))
            stack.enter_context(torch.set_grad_enabled(gradients))
            if "torch._dynamo" in sys.modules:  # a compiled model would compile again for our hooks
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if device_of(model) == torch.device("meta"):
                stack.enter_context(weightless_run())
            for module in modules:
                module.training = training
            for parameter, _ in grads:
                parameter.grad = None
            yield
    finally:
        reshard(model)
        moved = {id(tensor) for tensor, before in values if _put_back(tensor, before)}
        for module, mode, attributes, buffers in states:
            module.training = mode
            now = dict(module._buffers)
            if _identities(now) != _identities(buffers) or not moved.isdisjoint(map(id, buffers.values())):
                _rewind(module, attributes, buffers)
        for parameter, grad in grads:
            parameter.grad = grad


def _put_back(tensor: Tensor, before: Tensor) -> bool:
    """Whether it had changed."""
    if tensor.shape != before.shape:
        tensor.data = before
    elif not torch.equal(tensor, before):
        tensor.data.copy_(before)
    else:
        return False
    return True


def _identities(buffers: Mapping[str, object]) -> dict[str, int]:
    return {name: id(buffer) for name, buffer in buffers.items()}


def _rewind(module: nn.Module, attributes: dict[str, Any], buffers: Mapping[str, Tensor | None]) -> None:
    """Attributes go back with the buffers, since they may describe them, as the length of a cached table does."""
    for name in dict(module._buffers).keys() - buffers.keys():
        delattr(module, name)
    for name in vars(module).keys() - attributes.keys():
        del vars(module)[name]
    vars(module).update(attributes)
    for name, buffer in buffers.items():  # those of a scripted module are no dict
        module._buffers[name] = buffer


def _is_readable(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and has_values(tensor)


@contextmanager
def keeping_random_state(model: nn.Module) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = {parameter.device for parameter in model.parameters()}
    try:
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(devices=[]))
            for device in devices:
                if device.type not in ("cpu", "meta"):
                    stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def unfused_attention() -> Iterator[None]:
    """Turn off the path on which PyTorch's transformer layers run as one operator and skip their sublayers."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)
