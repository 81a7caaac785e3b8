"""A model as it is now, which can still be run after the model has been cut. It shares the weights' memory."""

import copy
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from workbench.base.interrupts import uninterrupted
from workbench.model.running.example import keeping_random_state, unfused_attention
from workbench.model.state.attention import SlimMultiheadAttention
from workbench.model.structure.tree import unwrap

State = dict[str, Any]
# Called in place of a module's forward, with the module, its own forward, the arguments and the keywords.
Wrapper = Callable[[nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class Snapshot:
    """The attributes of every module, in eval mode, with stand-ins for its tensors that need no gradient.

    Unless it is `faithful`, decoders keep no cache, and PyTorch's attention calls `F.linear` where we can see it.
    """

    def __init__(self, model: nn.Module, *, faithful: bool = False) -> None:
        self.root = unwrap(model)
        self._faithful = faithful
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}
        self._configs: dict[int, Any] = {}
        self.modules = [module for module in self.root.modules() if not isinstance(module, torch.jit.ScriptModule)]
        self._states = {module: self._state_of(module) for module in self.modules}
        self.owners = {id(stand_in): own for own, stand_in in self._stand_ins.values()}

    def values(self, tensor: Tensor) -> Tensor:
        """What stands in for one of the model's tensors."""
        return self._stand_ins[id(tensor)][1]

    def unshare(self, tensor: Tensor) -> Tensor:
        """The same, with memory of its own, so that it and the model's tensor can change apart."""
        stand_in = self.values(tensor)
        stand_in.data = stand_in.detach().clone()
        return stand_in

    def _stand_in(self, tensor: Tensor | None, *, shared: bool) -> Tensor | None:
        if tensor is None:
            return None
        if id(tensor) not in self._stand_ins:
            with torch.inference_mode(False):  # a tensor from that mode has no version, no base and no backward pass
                values = tensor.detach() if shared and not tensor.is_inference() else tensor.detach().clone()
                stand_in = nn.Parameter(values, False) if isinstance(tensor, nn.Parameter) else values
            self._stand_ins[id(tensor)] = (tensor, stand_in)
        return self.values(tensor)

    def _state_of(self, module: nn.Module) -> State:
        state = _own_containers(vars(module))
        constant = getattr(module, "max_norm", None) is None  # such an embedding rescales its rows as it runs
        state["_parameters"] = {key: self._stand_in(each, shared=constant) for key, each in module._parameters.items()}
        state["_buffers"] = {key: self._stand_in(each, shared=False) for key, each in module._buffers.items()}
        state["_modules"], state["training"] = dict(module._modules), False
        if "_flat_weights" in state:  # a recurrent layer lists its parameters again
            state["_flat_weights"] = [self._stand_in(each, shared=True) for each in state["_flat_weights"]]
        if hasattr(config := state.get("config"), "__dict__"):
            if id(config) not in self._configs:
                self._configs[id(config)] = copy.copy(config)
            state["config"] = self._configs[id(config)]
            if not self._faithful and getattr(config, "use_cache", None) is True:
                vars(self._configs[id(config)])["use_cache"] = False
        if not self._faithful and type(module).forward is nn.MultiheadAttention.forward:
            state.setdefault("forward", types.MethodType(SlimMultiheadAttention.forward, module))
        return state

    def instance(self, wrappers: Mapping[nn.Module, Wrapper] | None = None) -> "Instance":
        """Each instance has attributes of its own, so runs that take turns cannot disturb each other."""
        states = {module: _own_containers(state) for module, state in self._states.items()}
        for module, wrapper in (wrappers or {}).items():
            if module in states:
                forward = states[module].get("forward") or types.MethodType(type(module).forward, module)
                states[module]["forward"] = _wrapped(module, forward, wrapper)
        return Instance(states)


class Instance:
    def __init__(self, states: dict[nn.Module, State]) -> None:
        self._states = states

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Inside, the model's modules are those of the snapshot."""
        own = [(module, vars(module)) for module in self._states]
        try:
            for module, state in self._states.items():
                object.__setattr__(module, "__dict__", state)
            yield
        finally:
            with uninterrupted():
                for module, state in own:
                    object.__setattr__(module, "__dict__", state)


def _own_containers(state: State) -> State:
    return {
        name: value.copy() if type(value) in (dict, list) and name[0] != "_" else value for name, value in state.items()
    }


def _wrapped(module: nn.Module, forward: Callable[..., Any], wrapper: Wrapper) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(module, forward, args, kwargs)

    call.__wrapped__ = forward  # type: ignore[attr-defined]  # some models inspect the signature
    return call


@contextmanager
def quietly(model: nn.Module, *, gradients: bool = False) -> Iterator[None]:
    """Run snapshots inside this. Unlike `observing`, it lets the model be edited meanwhile."""
    with ExitStack() as stack:
        stack.enter_context(keeping_random_state(model))
        stack.enter_context(torch.inference_mode(False))  # in inference mode a view does not know its base
        stack.enter_context(torch.set_grad_enabled(gradients))
        stack.enter_context(unfused_attention())
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
