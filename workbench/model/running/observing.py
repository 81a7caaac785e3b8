"""The one way to run a model without changing it.

A run works on copies of the modules' attributes, so modes, hooks and wrapped forwards need no undoing: the originals
are put back whole. An interrupt cannot land while they are being exchanged, nor while PyTorch's own settings are.
"""

import random
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from workbench.base.interrupts import interrupt_safe, uninterrupted
from workbench.base.torch_private import is_dynamo_loaded
from workbench.model.running.instance import Instance, devices_of, written_tensors
from workbench.model.running.weightless import weightless_run
from workbench.model.structure.tree import device_of
from workbench.tensors.chunks import has_values
from workbench.tensors.shards import reshard

_SAMPLED = 4  # values of each parameter


@contextmanager
def observing(model: nn.Module | Instance, *, training: bool = False, gradients: bool = False) -> Iterator[None]:
    """Run the model inside this. No mode, attribute, forward hook, buffer, gradient or random state is left changed.

    Given an instance, the model's modules are inside as that has them, in its mode. Make no edit inside.
    """
    with interrupt_safe(), ExitStack() as stack:
        instance = model if isinstance(model, Instance) else Instance.of(model, training=training)
        scripted = [module for module in instance.states if isinstance(module, torch.jit.ScriptModule)]
        if instance is not model:
            stack.enter_context(_following_rewritten_weights(instance))
        # An instance has copies of the tensors that a run writes, except in TorchScript.
        stack.enter_context(_keeping_values(scripted if instance is model else instance.states))
        stack.enter_context(_installed(instance))
        for module in scripted:
            stack.callback(setattr, module, "training", module.training)
            module.training = instance.training
            for name, buffer in module._buffers.items():
                stack.callback(module._buffers.__setitem__, name, buffer)
        for parameter in instance.root.parameters() if gradients else ():
            stack.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        stack.callback(reshard, instance.root)

        stack.enter_context(_forked_generators(instance.devices, instance.seed))
        if instance.traceable:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(unfused_attention())
        stack.enter_context(torch.set_grad_enabled(gradients))
        if is_dynamo_loaded():  # a compiled model would compile again for our hooks
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if device_of(instance.root) == torch.device("meta"):
            stack.enter_context(weightless_run())
        yield


@contextmanager
def _installed(instance: Instance) -> Iterator[None]:
    own = [(module, vars(module)) for module in instance.states]
    try:
        for module, state in instance.states.items():
            object.__setattr__(module, "__dict__", state)
        yield
    finally:
        with uninterrupted():
            for module, state in own:
                object.__setattr__(module, "__dict__", state)


@contextmanager
def _keeping_values(modules: Iterable[nn.Module]) -> Iterator[None]:
    tensors = {id(tensor): tensor for module in modules for tensor in written_tensors(module)}
    saved = [(tensor, tensor.detach().clone()) for tensor in tensors.values() if has_values(tensor)]
    try:
        yield
    finally:
        with uninterrupted():
            for tensor, before in saved:
                if tensor.shape != before.shape:
                    tensor.data = before
                elif not torch.equal(tensor, before):
                    tensor.data.copy_(before)


@contextmanager
def _following_rewritten_weights(instance: Instance) -> Iterator[None]:
    """A few models rescale their own weights on a run and note that in an attribute, as RWKV does in eval mode.

    Keeping a copy of all weights would double the memory. So the note is kept, or each run would rescale them again.
    """
    parameters = [each for each in instance.root.parameters() if has_values(each)]
    before = _first_bytes(parameters)
    try:
        yield
    finally:
        if _first_bytes(parameters) != before:
            for module, state in instance.states.items():
                for name, value in state.items():
                    if isinstance(value, int | float) and name != "training" and "hook" not in name:  # hooks do go
                        vars(module)[name] = value


def _first_bytes(tensors: Iterable[Tensor]) -> list[list[int]]:
    """A sample of the values, joined by device and dtype. A version counter would miss a write through `.data`."""
    parts: dict[Any, list[Tensor]] = {}
    for tensor in tensors:
        count = min(_SAMPLED, tensor.numel()) if tensor.is_contiguous() else min(1, tensor.numel())
        parts.setdefault((tensor.device, tensor.dtype), []).append(tensor.data.as_strided((count,), (1,)))
    return [torch.cat(each).view(torch.uint8).tolist() for each in parts.values()]


@contextmanager
def keeping_random_state(model: nn.Module) -> Iterator[None]:
    with interrupt_safe(), _forked_generators(devices_of(model.parameters())):
        yield


@contextmanager
def _forked_generators(devices: Collection[torch.device], seed: int | None = None) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        accelerators = [device for device in devices if device.type not in ("cpu", "meta")]
        for device in accelerators:
            stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            for device in accelerators:  # torch.manual_seed would also seed the devices that were not forked
                with suppress(NotImplementedError):  # a backend with no generator of its own
                    state = torch.Generator(device).manual_seed(seed).get_state()
                    torch.get_device_module(device).set_rng_state(state, device)
        yield


@contextmanager
def unfused_attention() -> Iterator[None]:
    """Turn off the path on which PyTorch's transformer layers run as one operator and skip their sublayers."""
    with interrupt_safe(), ExitStack() as stack:
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        yield
