"""One operator that has just run, as its rule sees it."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from workbench.analysis.channels.tracing.fields import Field, varying
from workbench.analysis.channels.tracing.ledger import Ledger
from workbench.tensors.dispatch import Operator, argument

BY_POSITION = "the code picks it out by position"


@dataclass(slots=True)
class TracedTensor:
    """What the trace knows about a tensor."""

    fields: list[Field]
    shape: tuple[int, ...]
    weight: bool  # made from parameters, buffers and constants alone
    positions_in: list[Field] = field(default_factory=list)  # it holds indices into these, which lock once it is used
    inexact: list[tuple[Field, str]] = field(default_factory=list)  # for the ledger, once it is used


@dataclass(slots=True)
class OpCall:
    operator: Operator
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Tensor]
    outputs: list[Tensor]
    traced_inputs: dict[int, TracedTensor]  # of the inputs, from before the operator ran
    ledger: Ledger
    given: dict[int, list[Field]] = field(default_factory=dict)
    sizes: list[Field] = field(default_factory=list)  # stretches of an axis whose length is one of the arguments
    costs: list[tuple[int, list[Field]]] = field(default_factory=list)  # multiply-adds, and the fields they scale with
    mixed: list[Field] = field(default_factory=list)  # fields that a statistic was taken across
    inexact: list[tuple[Field, str]] = field(default_factory=list)  # for the ledger, once an output is used
    positions_in: list[Field] = field(default_factory=list)  # the second output holds indices into these

    def arg(self, name: str) -> Any:
        return argument(self.operator, self.args, self.kwargs, name)

    def fields(self, tensor: Tensor) -> list[Field]:
        traced = self.traced_inputs.get(id(tensor))
        return traced.fields if traced else []

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        """Its shape before the operator ran, which an in-place view changes."""
        traced = self.traced_inputs.get(id(tensor))
        return traced.shape if traced else tuple(tensor.shape)

    def is_weight(self, tensor: Tensor) -> bool:
        traced = self.traced_inputs.get(id(tensor))
        return traced is not None and traced.weight

    def axes(self, dims: int | Iterable[int] | None, tensor: Tensor) -> list[int]:
        """Axis numbers counted from the front. As in PyTorch, none at all means every axis."""
        ndim = len(self.shape(tensor))
        listed = [dims] if isinstance(dims, int) else list(dims or range(ndim))
        return [dim % ndim for dim in listed] if ndim else []

    def pin(self, tensor: Tensor, axes: Collection[int], reason: str) -> list[Field]:
        """The fields of `tensor` that are left when `axes` must keep their size."""
        return self.ledger.pin(self.fields(tensor), axes, reason)

    def give(self, fields: Iterable[Field], output: int | None = None) -> None:
        """Attach fields to one output, or to all."""
        live = []
        for candidate in fields:
            if varying(candidate):
                live.append(candidate)
            else:
                self.ledger.lock([candidate], BY_POSITION)
        for position in range(len(self.outputs)) if output is None else [output]:
            self.given[position] = live


OperatorRule = Callable[[OpCall], None]
RULES: dict[str, OperatorRule] = {}


def rule(names: str) -> Callable[[OperatorRule], OperatorRule]:
    """Register a function as the rule for the operator families in `names`, which spaces separate."""

    def register(function: OperatorRule) -> OperatorRule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def lock_everything(op: OpCall) -> None:
    """The rule for an operator that has none."""
    lock_inputs(op, f"no rule can follow it through the operator {op.name!r}")


def lock_inputs(op: OpCall, reason: str) -> None:
    for tensor in op.inputs:
        op.ledger.lock(op.fields(tensor), reason)
