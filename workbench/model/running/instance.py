"""A copy of every module's attributes, on which a model can run in place of its own."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from workbench.base.errors import WorkbenchError
from workbench.model.running.nested import tensors_in
from workbench.tensors.shards import reshard

State = dict[str, Any]  # a module's __dict__
# Called in place of a module's forward, with the module, its own forward, the arguments and the keywords.
Wrapper = Callable[[nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
# The containers in which nn.Module lists its tensors, children and forward hooks.
REGISTRIES = tuple(
    name
    for name, value in vars(nn.Module()).items()
    if isinstance(value, dict | set) and "backward" not in name and "state_dict" not in name
)


@dataclass(frozen=True, eq=False)
class Instance:
    """What `observing` installs. It keeps what a run sets on it, so the run can be left and taken up again.

    The modules stay the user's own objects. With copies of them, a hook, a closure or a metric that is bound to the
    model would go on running the original, unseen.
    """

    root: nn.Module
    states: dict[nn.Module, State]
    devices: frozenset[torch.device]
    training: bool = False
    traceable: bool = False  # no fused attention and no inference mode, both of which hide operators
    seed: int | None = None  # of the random numbers that a run draws

    @classmethod
    def of(cls, model: nn.Module, *, training: bool = False, **options: Any) -> "Instance":
        """The model as it is now, with its own tensors."""
        reshard(model)
        states = {module: copied_state(vars(module)) for module in model.modules()}
        for module, state in states.items():
            if not isinstance(module, torch.jit.ScriptModule):
                state["training"] = training
        parameters = dict(model.named_parameters())
        for name, parameter in parameters.items():
            if nn.parameter.is_lazy(parameter):
                raise WorkbenchError(
                    f"'{name}' is lazy, and running the model would create it. Run the model once first."
                )
        return cls(model, states, devices_of(parameters.values()), training, **options)

    def substitute(self, stand_in: Callable[[Tensor, bool], Tensor]) -> None:
        """Put `stand_in(tensor, is_written)` in the place of each tensor, and drop what was derived from them."""
        for module, state in self.states.items():
            if isinstance(module, torch.jit.ScriptModule):  # its tensors are held in C++
                continue
            written = {id(tensor) for tensor in written_tensors(module)}
            for tensors in (state["_parameters"], state["_buffers"]):
                for key, tensor in tensors.items():
                    tensors[key] = None if tensor is None else stand_in(tensor, id(tensor) in written)
            if "_flat_weights" in state:  # a recurrent layer lists its parameters again
                state["_flat_weights"] = [w if w is None else stand_in(w, False) for w in state["_flat_weights"]]
            state.update({name: {} for name in caches(module)})


def copied_state(state: State) -> State:
    return state | {name: held.copy() for name in REGISTRIES if isinstance(held := state.get(name), dict | set)}


def devices_of(tensors: Iterable[Tensor]) -> frozenset[torch.device]:
    return frozenset(tensor.device for tensor in tensors)


def written_tensors(module: nn.Module) -> list[Tensor]:
    """What a module may write as it runs: its buffers, and the rows of an embedding with `max_norm`."""
    rescaled = module._parameters.values() if vars(module).get("max_norm") is not None else ()
    return [tensor for tensor in (*module._buffers.values(), *rescaled) if tensor is not None]


def caches(module: nn.Module) -> list[str]:
    """Attributes in which a module keeps tensors that it derived from its weights."""
    dicts = {name: value for name, value in vars(module).items() if type(value) is dict and "cache" in name}
    # An empty one counts, since a run would fill it. One that holds no tensor holds settings.
    return [name for name, value in dicts.items() if not value or tensors_in(list(value.values()), objects=True)]


def wrap_forward(module: nn.Module, wrapper: Wrapper) -> None:
    """Inside `observing`, send the module's calls to `wrapper`."""
    vars(module)["forward"] = wrapped_forward(module, module.forward, wrapper)


def wrapped_forward(module: nn.Module, forward: Callable[..., Any], wrapper: Wrapper) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(module, forward, args, kwargs)

    call.__wrapped__ = forward  # type: ignore[attr-defined]  # some models inspect the signature
    return call
