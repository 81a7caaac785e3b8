"""The model under surgery, with what is known about it."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

from torch import nn

from workbench.base.errors import WorkbenchError
from workbench.model.journal import Journal
from workbench.model.running.example import Example
from workbench.model.running.trace import Trace, trace
from workbench.model.running.weight_axes import see_weights
from workbench.model.structure.experts import SeenWeights
from workbench.model.structure.rate_plan import RatePlan
from workbench.model.structure.selection import Selection, Spec
from workbench.model.structure.targets import Resolver, Target
from workbench.model.structure.tree import Tree, current_tree
from workbench.model.structure.weights import Weights
from workbench.tensors.chunks import shape_of
from workbench.tensors.shards import reshard

T = TypeVar("T")


class ModelContext:
    """A model, its example inputs and its learning rates. Every question is answered from the live model."""

    def __init__(self, model: nn.Module, inputs: Any = None, forward: Callable[[Any, Any], Any] | None = None) -> None:
        if not isinstance(model, nn.Module):
            hint = " To look into a state dict, use workbench.open_checkpoint()." if isinstance(model, Mapping) else ""
            raise WorkbenchError(f"The model must be a torch.nn.Module, but it is a {type(model).__name__}.{hint}")
        self.model = model
        self.example = None if inputs is None and forward is None else Example(inputs, forward)
        self.rates = RatePlan()
        self._traced: tuple[Hashable, Example, Trace] | None = None
        self._seen: tuple[Trace, SeenWeights] | None = None
        self._attachments: dict[type, Any] = {}

    def attachment(self, kind: type[T]) -> T:
        """State that a feature keeps about this model, such as calibration data. It is made on first use."""
        if kind not in self._attachments:
            self._attachments[kind] = kind()
        found: T = self._attachments[kind]
        return found

    def tree(self) -> Tree:
        reshard(self.model)
        return current_tree(self.model)

    def weights(self, tree: Tree | None = None) -> Weights:
        """What each weight is. The model is run on the example inputs if its classes leave that open."""
        current = tree or self.tree()
        return Weights(current, functools.partial(self._seen_weights, current))

    def _seen_weights(self, tree: Tree) -> SeenWeights:
        if self.example is None or (traced := self.trace_if_it_runs(tree)) is None:
            return SeenWeights()
        if self._seen is None or self._seen[0] is not traced:
            self._seen = traced, see_weights(tree, self.example)
        return self._seen[1]

    def resolver(self, tree: Tree | None = None) -> Resolver:
        current = tree or self.tree()
        return Resolver(current, lambda: self.run_order(current), self.weights(current))

    def select(self, *targets: Target | None, exclude: Target | None = None) -> Selection:
        return self.resolver().select(*targets, exclude=exclude)

    def spec(self, target: Target | None) -> Spec:
        """A target as plain data, for an edit's request."""
        return self.resolver().spec(target)

    def set_example(self, inputs: Any, forward: Callable[[Any, Any], Any] | None) -> None:
        """Take new inputs, if the model accepts them."""
        if inputs is None and forward is None:
            self.example = None
            return
        example, tree = Example(inputs, forward or (self.example.forward if self.example else None)), self.tree()
        self._traced = (structure_signature(tree), example, trace(tree, example))
        self.example = example

    def require_example(self, purpose: str) -> Example:
        if self.example is None:
            raise WorkbenchError(f"{purpose} needs example inputs. Use Workbench(model, inputs) or wb.set_inputs().")
        return self.example

    def trace(self, tree: Tree | None = None, *, again: bool = False) -> Trace | None:
        """A run on the example inputs, if there are any. It is kept until the structure changes."""
        if self.example is None:
            return None
        tree = tree or self.tree()
        signature = structure_signature(tree)
        if again or self._traced is None or self._traced[:2] != (signature, self.example):
            self._traced = (signature, self.example, trace(tree, self.example))
        return self._traced[2]

    def forget_trace(self) -> None:
        self._traced = None

    def trace_if_it_runs(self, tree: Tree) -> Trace | None:
        """For callers that can do without: the model may be in mid-transaction, or have been broken by hand."""
        try:
            return self.trace(tree)
        except WorkbenchError:
            return None

    def run_order(self, tree: Tree) -> Sequence[str]:
        traced = self.trace_if_it_runs(tree)
        return traced.run_order if traced else ()

    def note_moves(self, moves: Mapping[str, str | None], journal: Journal) -> None:
        """Tell the context that layers have new paths, or None if they are gone, so that their rates follow."""
        plan = self.rates.with_scopes([entry.scope and entry.scope.moved(moves) for entry in self.rates.entries])
        if plan is not self.rates:
            journal.set_attribute(self, "rates", plan)


def structure_signature(tree: Tree) -> Hashable:
    layers = tuple((path, id(layer.module), type(layer.module)) for path, layer in tree.layers.items())
    tensors = tuple((name, shape_of(slot.tensor), slot.tensor.dtype) for name, slot in tree.tensors.items())
    return hash((layers, tensors))
