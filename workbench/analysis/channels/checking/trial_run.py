"""One run of the cut model, in which each module is compared with the reference as it finishes.

A module that fails is run again, alone, with other values for its integer attributes. So the search costs one
pass over the model however deep it is, and a failure is known to lie in one module's own code.
"""

import itertools
import types
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from workbench.analysis.channels.checking.guard import guarded_attention
from workbench.analysis.channels.checking.reference import Expected, MaskedReference
from workbench.analysis.channels.tracing.trace import ForwardPass
from workbench.base.errors import describe_error
from workbench.base.torch_private import ConvNd
from workbench.model.running.instance import wrap_forward
from workbench.model.running.nested import tensors_in
from workbench.model.running.observing import observing
from workbench.model.running.runnable import RunnableModel
from workbench.model.state.attention import SlimMultiheadAttention
from workbench.model.structure import size_attributes
from workbench.model.structure.layer_sizes import has_stock_forward, is_watched
from workbench.model.structure.size_attributes import SizeChanges, Sizes
from workbench.tensors.comparing import relative_error

_MAX_FAILED_SEARCHES = 2  # after this many instances of a class fail every attempt, the others are not searched


@dataclass
class Failure:
    module: nn.Module
    position: int  # how far the run had come, counted as the trace counts
    cause: str
    record: ForwardPass


@dataclass
class CandidateCut:
    """A cut that is being tried. A trial run fills in `sizes`."""

    tensors: dict[str, Tensor]
    layer_sizes: dict[nn.Module, Sizes]  # follow from the shapes
    sizes: dict[nn.Module, Sizes]  # guessed or searched for
    changes: dict[nn.Module, SizeChanges]
    drop_ins: list[nn.Module]
    settled: set[nn.Module] = field(default_factory=set)
    error: float = 0.0  # the largest that was accepted


@dataclass
class SearchMemo:
    """The outcome of the attribute search for each class, so that its other instances try that first."""

    solutions: dict[type, dict[str, int]] = field(default_factory=dict)  # which option each attribute took
    failed_searches: Counter[type] = field(default_factory=Counter)


class _MismatchError(Exception):
    pass


class _StopTrial(BaseException):
    """Ends the run. It is no Exception, so that neither the model's code nor a caller's search swallows it."""


class TrialRun:
    def __init__(
        self,
        runnable: RunnableModel,
        record: ForwardPass,
        reference: MaskedReference,
        candidate: CandidateCut,
        memo: SearchMemo,
        limit: float | None,
    ) -> None:
        """`limit` is the relative error to allow, or None to compare only shapes."""
        self.runnable, self.record, self.reference = runnable, record, reference
        self.candidate, self.memo, self.limit = candidate, memo, limit
        self.failures: list[Failure] = []
        self.outputs: list[Tensor] = []
        self.begun: list[nn.Module] = []
        self.counts: Counter[nn.Module] = Counter()
        self.position = 0
        self.originals: dict[nn.Module, dict[str, Any]] = {}
        self.verified: tuple[Tensor, int, Tensor] | None = None

    def run(self) -> list[Failure]:
        candidate = self.candidate
        with observing(self.runnable.instance(candidate.tensors, training=self.record.training)), guarded_attention():
            for module, sizes in candidate.layer_sizes.items():
                vars(module).update(sizes)
            for module in candidate.drop_ins:
                vars(module)["forward"] = types.MethodType(SlimMultiheadAttention.forward, module)
            for module, sizes in candidate.sizes.items():
                self._set(module, sizes)
            for module in filter(is_watched, self.runnable.paths):
                wrap_forward(module, self._call)
            try:
                self.outputs = tensors_in(self.runnable.run(), objects=True)
                # Where shapes depend on values, as a detector's do, only the reference says what they must be.
                shapes = [tuple(output.shape) for output in self.reference.outputs] or self.record.output_shapes
                if [tuple(output.shape) for output in self.outputs] != shapes:
                    raise _MismatchError("the model's output changes its shape")
                self._compare(self.outputs, list(self.reference.outputs) or None, "the model's output")
            except _StopTrial:
                pass
            except (MemoryError, torch.OutOfMemoryError):  # no fault of the cut's
                raise
            except Exception as error:
                if not self.failures:
                    self.failures.append(Failure(self.runnable.model, self.position, _cause(error), self.record))
        return self.failures

    def _set(self, module: nn.Module, sizes: Sizes) -> None:
        originals = self.originals.setdefault(module, {})
        vars(module).update(originals)
        attributes = size_attributes.as_attributes(module, sizes)
        originals.update({name: vars(module)[name] for name in attributes})
        vars(module).update(attributes)

    def _compare(self, tensors: list[Tensor], wanted: list[Tensor | None] | None, what: str) -> None:
        if wanted is not None and len(tensors) != len(wanted):
            raise _MismatchError(f"{what} holds another number of tensors")
        for tensor, expected in zip(tensors, wanted or [], strict=False):
            last = self.verified
            if expected is None or (last and last[0] is tensor and last[1] == tensor._version and last[2] is expected):
                continue
            if tensor.shape != expected.shape:
                raise _MismatchError(f"{what} has the shape {tuple(tensor.shape)}, not {tuple(expected.shape)}")
            if self.limit is not None:
                if (error := relative_error(tensor, expected)) > self.limit:
                    raise _MismatchError(f"{what} differs from the zeroed model's by {error:.2g} of its size")
                self.candidate.error = max(self.candidate.error, error)
            self.verified = (tensor, tensor._version, expected)

    def _call(self, module: nn.Module, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        calls, count = self.reference.calls.get(module, []), self.counts[module]
        expected = calls[count] if count < len(calls) else None
        inputs = tensors_in((args, kwargs))
        if expected:  # the caller made a wrong input, so this error goes to the caller
            self._compare(inputs, expected.inputs, f"the input of {self.runnable.paths[module]!r}")
            self.position = expected.position + 1
        self._begin([module])
        changes = self.candidate.changes.get(module)
        if changes is None and has_stock_forward(module) and not module._modules:
            return self._checked(module, forward(*args, **kwargs), expected)

        searching = changes is not None and module not in self.candidate.settled
        rewind = self._checkpoint((args, kwargs) if searching else (), inputs, expected)
        start, furthest, first_error = self.candidate.sizes.get(module, {}), 0, None
        error_so_far = self.candidate.error
        for sizes in self._attempts(module, start, changes) if changes and searching else [start]:
            if first_error:
                rewind()
                self.candidate.error = error_so_far
            if sizes is not start or first_error:
                self._set(module, sizes)
            try:
                result = self._checked(module, forward(*args, **kwargs), expected)
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                if self.position > furthest or not first_error:
                    furthest, first_error = self.position, _cause(error)
                continue
            self.candidate.settled.add(module)
            if sizes != start and changes:
                self._memoize(module, sizes, changes)
            return result

        self.failures.append(Failure(module, furthest, str(first_error), self.record))
        self.memo.failed_searches[type(module)] += searching
        if expected is None or type(expected.result) not in (Tensor, tuple, list):
            raise _StopTrial
        # Carry on from the right answer, to find the other failures in the same run.
        rewind()
        self._begin(expected.inside)
        return expected.result.clone() if isinstance(expected.result, Tensor) else expected.result

    def _checked(self, module: nn.Module, result: Any, expected: Expected | None) -> Any:
        if expected:
            self._compare(tensors_in(result), expected.outputs, "its output")
            plain = isinstance(module, nn.Linear | ConvNd) and has_stock_forward(module)
            if self.limit and plain and (right := expected.outputs[0]) is not None:
                # Go on from the reference's values, so that rounding never adds up and the limit can be tight.
                result.copy_(right)
                self.verified = (result, result._version, right)
        return result

    def _begin(self, modules: list[nn.Module]) -> None:
        self.begun += modules
        for module in modules:
            self.counts[module] += 1

    def _checkpoint(self, arguments: Any, inputs: list[Tensor], expected: Expected | None) -> Callable[[], None]:
        """A function that undoes an attempt: the calls it made, and what it did to its arguments, such as a cache."""
        begun, position, versions = len(self.begun), self.position, [tensor._version for tensor in inputs]
        containers = [(container, container.copy()) for container in _containers(arguments, 6)]

        def rewind() -> None:
            self.counts.subtract(self.begun[begun:])
            del self.begun[begun:]
            self.position = position
            for container, contents in containers:
                container.clear()
                container.update(contents) if isinstance(container, dict) else container.extend(contents)
            for tensor, version, right in zip(inputs, versions, expected.inputs if expected else [], strict=False):
                if tensor._version != version and right is not None:
                    tensor.copy_(right)

        return rewind

    def _attempts(self, module: nn.Module, start: Sizes, changes: SizeChanges) -> Iterator[Sizes]:
        solution = self.memo.solutions.get(type(module))
        if solution is None:
            yield start
        choices = self._candidates(module, changes)
        if solution is not None:
            picked = {name: values[solution.get(name, 0) % len(values)] for name, values in choices.items()}
            yield {name: v for name, v in (start | picked).items() if name not in choices or v != choices[name][0]}
            yield start
        cut_short = self.memo.failed_searches[type(module)] >= _MAX_FAILED_SEARCHES and solution is None
        yield from itertools.islice(size_attributes.attempts(start, choices), 3 if cut_short else None)

    def _candidates(self, module: nn.Module, changes: SizeChanges) -> dict[str, list[Any]]:
        self._set(module, {})
        fixed = self.candidate.layer_sizes.get(module, {})
        return {
            name: values for name, values in size_attributes.candidates(module, changes).items() if name not in fixed
        }

    def _memoize(self, module: nn.Module, sizes: Sizes, changes: SizeChanges) -> None:
        choices = self._candidates(module, changes)
        self._set(module, sizes)
        self.candidate.sizes[module] = sizes
        self.memo.solutions[type(module)] = {
            name: values.index(sizes[name]) for name, values in choices.items() if sizes.get(name) in values
        }


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, _MismatchError) else describe_error(error)


def _containers(value: Any, depth: int) -> Iterator[Any]:
    """The lists and dicts within a value, the attributes of plain objects among them."""
    if size_attributes.is_settings(value) and not isinstance(value, dict):
        value = vars(value)
    if depth and isinstance(value, dict | list | tuple):
        if type(value) in (dict, list):
            yield value
        for member in value.values() if isinstance(value, dict) else value:
            yield from _containers(member, depth - 1)
