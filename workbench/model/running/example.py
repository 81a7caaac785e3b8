"""Example inputs, and the way to call a model on them."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from workbench.base.errors import WorkbenchError
from workbench.base.torch_private import pytree
from workbench.model.structure.tree import device_of
from workbench.tensors.batches import call_with

is_calling = ContextVar("is_calling", default=False)  # tells the model's own work from ours around it


@dataclass(frozen=True, eq=False)
class Example:
    """Inputs for a model, and optionally `forward(model, inputs)` for a model that is called in another way."""

    inputs: Any
    forward: Callable[[Any, Any], Any] | None = None

    def __post_init__(self) -> None:
        if self.forward is not None and not callable(self.forward):
            raise WorkbenchError(f"forward must be a function of the model and the inputs, not {self.forward!r}.")

    @property
    def plain_inputs(self) -> Any:
        """With keywords in a dict, which pytree can see into. A `forward` function gets the class that it was given."""
        return dict(self.inputs) if isinstance(self.inputs, Mapping) and not self.forward else self.inputs

    def call(self, model: nn.Module) -> Any:
        """Run the model as it is now, on copies of the inputs, since a layer may work in place."""
        device = device_of(model)
        inputs = pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().to(device, copy=True), self.plain_inputs)
        token = is_calling.set(True)
        try:
            return call_with(model, inputs) if self.forward is None else self.forward(model, inputs)
        finally:
            is_calling.reset(token)


def output_tensors(output: Any) -> list[Tensor]:
    """The tensors in whatever a layer returned, main one first."""
    if isinstance(output, Tensor):
        return [output]
    if isinstance(output, Mapping):
        output = list(output.values())
    elif hasattr(output, "__dataclass_fields__"):
        output = [getattr(output, name) for name in output.__dataclass_fields__]
    return [tensor for part in output for tensor in output_tensors(part)] if isinstance(output, list | tuple) else []
