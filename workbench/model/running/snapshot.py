"""A model as it is now, which can still be run after the model has been cut. It shares the weights' memory."""

import copy
import dataclasses
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from workbench.base.interrupts import interrupt_safe
from workbench.model.running.instance import Instance, State, Wrapper, copied_state, wrapped_forward
from workbench.model.state.attention import SlimMultiheadAttention
from workbench.model.structure.tree import class_forward, unwrap


class Snapshot:
    """The attributes of every module, in eval mode, with stand-ins for its tensors that need no gradient.

    Unless it is `faithful`, decoders keep no KV cache, and PyTorch's attention and transformers' fused experts call
    `F.linear` where we can see it.
    """

    def __init__(self, model: nn.Module, *, faithful: bool = False) -> None:
        self.root = unwrap(model)
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}
        self._instance = Instance.of(self.root, traceable=not faithful)
        with interrupt_safe(), torch.inference_mode(False):  # its tensors have no version, base or backward pass
            self._instance.substitute(self._stand_in)
        self.owners = {id(stand_in): own for own, stand_in in self._stand_ins.values()}
        self.modules = [module for module in self._instance.states if not isinstance(module, torch.jit.ScriptModule)]
        configs: dict[int, Any] = {}
        for module in self.modules:
            state = self._instance.states[module]
            state.update(_own_containers(state))
            if hasattr(config := state.get("config"), "__dict__"):
                if id(config) not in configs:
                    configs[id(config)] = copy.copy(config)
                state["config"] = configs[id(config)]
                if not faithful and getattr(config, "use_cache", None) is True:
                    vars(configs[id(config)])["use_cache"] = False
                if not faithful and "_experts_implementation_internal" in vars(config):
                    vars(configs[id(config)])["_experts_implementation_internal"] = "eager"
            if not faithful and class_forward(module) is nn.MultiheadAttention.forward:
                state.setdefault("forward", types.MethodType(SlimMultiheadAttention.forward, module))

    def values(self, tensor: Tensor) -> Tensor:
        """What stands in for one of the model's tensors."""
        return self._stand_ins[id(tensor)][1]

    def unshare(self, tensor: Tensor) -> Tensor:
        """The same, with memory of its own, so that it and the model's tensor can change apart."""
        stand_in = self.values(tensor)
        stand_in.data = stand_in.detach().clone()
        return stand_in

    def _stand_in(self, tensor: Tensor, is_written: bool) -> Tensor:
        if id(tensor) not in self._stand_ins:
            values = tensor.detach().clone() if is_written or tensor.is_inference() else tensor.detach()
            stand_in = nn.Parameter(values, False) if isinstance(tensor, nn.Parameter) else values
            self._stand_ins[id(tensor)] = (tensor, stand_in)
        return self.values(tensor)

    def instance(self, wrappers: Mapping[nn.Module, Wrapper] | None = None) -> Instance:
        """For `observing`. Each has attributes of its own, so runs that take turns cannot disturb each other."""
        states = {
            module: copied_state(state) | _own_containers(state) for module, state in self._instance.states.items()
        }
        for module, wrapper in (wrappers or {}).items():
            if module in states and not isinstance(module, torch.jit.ScriptModule):
                forward = states[module].get("forward") or types.MethodType(class_forward(module), module)
                states[module]["forward"] = wrapped_forward(module, forward, wrapper)
        return dataclasses.replace(self._instance, states=states)


def _own_containers(state: State) -> State:
    return {name: value.copy() for name, value in state.items() if type(value) in (dict, list) and name[0] != "_"}
