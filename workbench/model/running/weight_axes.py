"""One run that shows along which axes each parameter multiplies, which choose experts, and which are at the ends."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from workbench.model.running.example import Example, output_tensors
from workbench.model.running.observing import observing, unfused_attention
from workbench.model.structure.experts import SeenWeights
from workbench.model.structure.tree import Tree
from workbench.tensors.dispatch import Intercept, Operator, family

# Where the left factor is among an operator's arguments. The right one follows it.
_PRODUCTS = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "grouped_mm_fallback": 0, "addmm": 1, "baddbmm": 1}
_OTHER_LAYERS = re.compile(r"convolution|embedding|rnn|lstm|trilinear|^(add)?mv$")
_COPIES = ("_to_copy", "clone")
_CHOICES = ("topk", "sort", "argmax", "max", "_softmax", "_log_softmax", "multinomial")


class _Part(NamedTuple):
    """A tensor that holds a parameter's values. `axes` has the parameter's axis for each of its own, or None."""

    name: str
    axes: tuple[int | None, ...]


def see_weights(tree: Tree, example: Example) -> SeenWeights:
    watcher = _Watcher(tree)
    with observing(tree.model), unfused_attention(), Intercept(watcher.run):
        output = example.call(tree.root.module)
    watcher.order.finish(output_tensors(output))
    return watcher.seen


class _Order:
    """Follows which weights each tensor came through last, to find those at the two ends of the model."""

    def __init__(self, seen: SeenWeights) -> None:
        self._seen = seen
        self._latest: Any = WeakIdKeyDictionary()  # by storage, so that a write to a view reaches its base
        self._read: set[str] = set()

    def _sources(self, tensors: list[Tensor]) -> frozenset[str]:
        return frozenset().union(*(self._latest.get(_memory(tensor), ()) for tensor in tensors))

    def carry(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if sources := self._sources(inputs):
            for output in outputs:
                self._latest[_memory(output)] = sources | self._sources([output])

    def product(self, inputs: list[Tensor], parts: list[_Part | None], outputs: list[Tensor]) -> None:
        names, sources = {part.name for part in parts if part is not None}, self._sources(inputs)
        if None in parts:  # otherwise no activation takes part
            self._seen.used |= names
            self._seen.first |= set() if sources else names
            self._read |= sources if names else set()
        for output in outputs:
            self._latest[_memory(output)] = frozenset(names or [""])  # "" is attention, or a computed weight

    def finish(self, outputs: list[Tensor]) -> None:
        for output in outputs:
            # A residual stream also holds what later layers read, so the last block of a bare backbone is no head.
            if (sources := self._sources([output]) - {""}).isdisjoint(self._read):
                self._seen.last |= sources


def _memory(tensor: Tensor) -> object:
    return tensor.untyped_storage() if type(tensor) is Tensor and tensor.layout == torch.strided else tensor


class _Watcher:
    def __init__(self, tree: Tree) -> None:
        self.seen = SeenWeights()
        self.order = _Order(self.seen)
        self._parts: Any = WeakIdKeyDictionary()
        self._scores: Any = WeakIdKeyDictionary()  # the weight whose outputs a tensor holds, one for one
        self._chosen: set[str] = set()
        for name, tensor in tree.parameters.items():
            if tensor.ndim > 1:
                self._parts[tensor] = _Part(name, tuple(range(tensor.ndim)))

    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        name = family(operator).rpartition(":")[2]
        inputs, outputs = output_tensors(args), output_tensors(result)
        if not inputs or not outputs or any(tensor.is_nested for tensor in (*inputs, *outputs)):
            return result
        parts = [self._parts.get(tensor) for tensor in inputs]
        if name in _PRODUCTS:
            self.order.product(inputs[-2:], parts[-2:], outputs)
            self.order.carry(inputs[:-2], outputs)
        elif _OTHER_LAYERS.search(name):
            self.order.product(inputs, parts, outputs)
        else:
            self.order.carry(inputs, outputs)
        if name in _PRODUCTS:
            self._note_product(args[_PRODUCTS[name]], args[_PRODUCTS[name] + 1], outputs[0])
        elif name == "convolution":
            self._note_output(self._parts.get(args[1]), outputs[0])
        elif (part := self._parts.get(inputs[0])) is not None:
            for output in outputs:
                if axes := _axes_after(operator, name, args, output, part):
                    self._parts[output] = _Part(part.name, axes)
        elif (scores := next((tensor for tensor in inputs if tensor in self._scores), None)) is not None:
            if name in _CHOICES:
                self._chosen.add(self._scores[scores])
            elif outputs[0].numel() <= scores.numel():
                self._scores[outputs[0]] = self._scores[scores]
        return result

    def _note_product(self, left: Tensor, right: Tensor, output: Tensor) -> None:
        parts = self._parts.get(left), self._parts.get(right)
        if None not in parts:  # learned queries meet a weight, or two factors make one
            return
        part = parts[0] or parts[1]
        self._note_output(part, output)
        if part is not None:
            axes = part.axes[-2:][:: -1 if part is parts[0] else 1]
            if None not in axes:
                self.seen.axes.setdefault(part.name, axes)

    def _note_output(self, part: _Part | None, output: Tensor) -> None:
        if part is not None:
            self.seen.choosers |= self._chosen
            self._scores[output] = part.name


def _axes_after(
    operator: Operator, name: str, args: tuple[Any, ...], output: Tensor, part: _Part
) -> tuple[int | None, ...] | None:
    source = args[0]
    if name in _COPIES:
        return part.axes
    if name in ("index", "index_select") and source.ndim == 3 and output.shape[-2:] == source.shape[-2:]:
        return (*[None] * (output.ndim - 2), *part.axes[-2:])  # each token's expert
    if not operator.is_view and name != "_unsafe_view":
        return None
    # A view's axis is the one of its source that has the same stride. Of merged axes, that is the innermost.
    by_stride = {
        step: axis for step, axis, size in zip(source.stride(), part.axes, source.shape, strict=True) if size > 1
    }
    return tuple(
        by_stride.get(step) if size > 1 else None for step, size in zip(output.stride(), output.shape, strict=True)
    )
