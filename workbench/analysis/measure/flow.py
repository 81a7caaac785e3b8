"""The data flow of one run: every call, and which calls feed it.

Calls are seen as the model's code makes them. What feeds what is read from the ATen operators below them, whose
schemas say which tensors they write, so that work in place and through views is followed too.
"""

import dataclasses
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from workbench.analysis.measure.call_watching import CallKey, CallWatcher
from workbench.model.running.context import ModelContext
from workbench.model.running.example import Example
from workbench.model.running.nested import tensors_in
from workbench.model.running.observing import observing, unfused_attention
from workbench.model.running.trace import Trace, flop_counter, main_shape
from workbench.model.structure.kinds import is_leaf
from workbench.model.structure.tree import Tree, join
from workbench.tensors.batches import call_with, named_tensors
from workbench.tensors.chunks import Shape
from workbench.tensors.dispatch import Intercept, Operator, family, written_positions


@dataclasses.dataclass(eq=False, slots=True)
class FlowCall:
    """A layer that calls other layers has `children`, and only they have `sources`."""

    key: CallKey
    kind: Literal["input", "layer", "function", "output"]
    type: str  # the layer's class, or the function
    parent: "FlowCall | None"
    number: int  # in the order in which calls begin
    name: str = ""
    children: "list[FlowCall]" = dataclasses.field(default_factory=list)
    sources: "list[FlowCall]" = dataclasses.field(default_factory=list)
    shape: Shape | None = None
    output_bytes: int = 0
    activation_bytes: int = 0  # of the outputs, what is new memory; with children, their sum
    multiply_adds: int = 0
    passed_as: str = ""  # as which side argument, such as "attention_mask", a layer first got its result

    def walk(self) -> "Iterator[FlowCall]":
        """This call and all within it, in the order of the run."""
        pending = [self]
        while pending:
            yield (call := pending.pop())
            pending += reversed(call.children)


class _KeptFlow:
    trace: Trace | None = None
    root: FlowCall


def flow_of(context: ModelContext, tree: Tree, *, again: bool = False) -> FlowCall:
    """The run on the example inputs, as a call that holds all others. It is kept until the structure changes."""
    example, kept = context.require_example("The flow"), context.attachment(_KeptFlow)
    if (trace := context.trace(tree)) is not kept.trace or again:
        kept.root, kept.trace = _record(tree, example), trace
    return kept.root


def _record(tree: Tree, example: Example) -> FlowCall:
    counter = flop_counter()
    recorder = _FlowRecorder(tree, counter.get_total_flops)

    def forward(model: Any, inputs: Any) -> None:
        recorder.note_inputs(inputs, () if example.forward else _argument_names(model.__class__))
        recorder.note_outputs(example.forward(model, inputs) if example.forward else call_with(model, inputs))

    with observing(tree.model), unfused_attention(), counter, Intercept(recorder.operate):
        recorder.run(Example(example.plain_inputs, forward))
    return _finished(recorder.root, tree)


class _Write(NamedTuple):
    call: FlowCall
    offset: int
    shape: Shape
    strides: Shape


class _StorageHistory(NamedTuple):
    maker: FlowCall | None  # None for a weight
    writes: list[_Write]


class _FlowRecorder(CallWatcher):
    def __init__(self, tree: Tree, flops_so_far: Callable[[], int]) -> None:
        super().__init__(tree)
        self.root = self._running = FlowCall(CallKey("", ""), "layer", type(tree.root.module).__name__, None, 0)
        self._count, self._flops_so_far = 0, flops_so_far
        self._working: set[FlowCall] = set()  # the functions that have run an operator
        self._makers = WeakIdKeyDictionary()  # tensor: its call, and how many writes its memory had had by then
        self._memories = WeakIdKeyDictionary()
        self.paused = True  # while the inputs are copied

    def _begin(self, key: CallKey, kind: Any, type_name: str) -> FlowCall:
        self._count += 1
        call = FlowCall(key, kind, type_name, self._running, self._count)
        self._running.children.append(call)
        return call

    def note_inputs(self, inputs: Any, arguments: tuple[str, ...]) -> None:
        if not isinstance(inputs, Mapping):
            given = inputs if type(inputs) is tuple else (inputs,)
            names = arguments if len(arguments) >= len(given) > 1 else ("",) if len(given) == 1 else range(len(given))
            inputs = dict(zip(names, given, strict=False))
        for name, tensor in named_tensors(inputs):
            self._made(tensor, call := self._end_point("input", name, tensor))
            if (storage := _storage(tensor)) is not None:
                self._memories.setdefault(storage, _StorageHistory(call, []))
        self.paused = False

    def note_outputs(self, output: Any) -> None:
        self.paused = True
        named = list(named_tensors(output)) or [(str(n), t) for n, t in enumerate(tensors_in(output, objects=True))]
        for name, tensor in named:
            self._end_point("output", name, tensor).sources += self._sources(tensor)

    def _end_point(self, kind: str, name: str, tensor: Tensor) -> FlowCall:
        call = self._begin(CallKey("", f"{kind}[{name}]" if name else kind), kind, kind)
        call.shape, call.output_bytes, call.passed_as = main_shape(tensor), _bytes(tensor), name
        return call

    def entered(self, key: CallKey, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if key.function:
            self._running = self._begin(key, "function", key.function)
            return
        kind: Any = type(self.tree.layers[key.path].module)
        self._running = self._begin(key, "layer", kind.__name__)
        given = [*zip(_argument_names(kind), args, strict=False), *kwargs.items()]
        for name, value in given[1:]:
            for source in (each for tensor in tensors_in(value, depth=1) for each in self._sources(tensor)):
                source.passed_as = source.passed_as or name

    def left(self, args: tuple[Any, ...], output: Any) -> Any:
        call = self._running
        assert call.parent is not None
        self._running = call.parent
        tensors = tensors_in(args[0] if call.type == "setitem" else output)
        if call.kind == "function" and not (call.children or (call in self._working and tensors)):
            call.parent.children.pop()  # it asked for a shape or a number, or had nothing to do
            return output
        if call.type == "setitem":
            self._made(args[0], call)
        elif call.kind == "layer" and type(output) in (Tensor, nn.Parameter) and not call.children:
            # It passed a tensor on, as Identity does. An alias tells its users from the other users of that tensor.
            call.sources += self._sources(output)
            self._made(output := output.detach(), call)
        call.shape = main_shape(tensors)
        call.output_bytes = sum(map(_bytes, {id(tensor): tensor for tensor in tensors}.values()))
        for storage in {id(each): each for each in map(_storage, tensors) if each is not None}.values():
            maker = self._memories.get(storage, _StorageHistory(None, [])).maker
            call.activation_bytes += storage.nbytes() if maker and maker.number >= call.number else 0
        return output

    def operate(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.paused:
            return operator(*args, **kwargs)
        self.paused = True
        try:
            name, call, flops = family(operator), self._running, self._flops_so_far()
            result = operator(*args, **kwargs)
            given, results = tensors_in([args, kwargs]), tensors_in(result)
            if call.kind != "function":  # TorchScript, or an extension's own binding
                if not results:
                    return result
                call = self._begin(CallKey(call.key.path, name, -self._count), "function", name)
                call.shape = main_shape(results)
                call.output_bytes = sum(map(_bytes, results))
            self._working.add(call)
            call.multiply_adds += (self._flops_so_far() - flops) // 2
            if not (name.endswith("_like") or name.startswith("new_")):  # those take only a shape and a dtype
                call.sources += [source for tensor in given for source in self._sources(tensor)]
            self._note_memory(call, given, results)
            written = [args[n] if n < len(args) else list(kwargs.values()) for n in written_positions(operator)]
            for tensor in tensors_in(written):
                if (storage := _storage(tensor)) is not None:
                    self._memories[storage].writes.append(_Write(call, *_layout(tensor)))
            for tensor in tensors_in([written, results]):
                self._made(tensor, call)
            return result
        finally:
            self.paused = False

    def _note_memory(self, call: FlowCall, given: list[Tensor], results: list[Tensor]) -> None:
        for maker, tensors in ((None, given), (call, results)):
            for storage in map(_storage, tensors):
                if storage is not None and storage not in self._memories:
                    self._memories[storage] = _StorageHistory(maker, [])
                    if maker and maker is not self._running:
                        maker.activation_bytes += storage.nbytes()

    def _memory(self, tensor: Tensor) -> _StorageHistory:
        storage = _storage(tensor)
        return (storage is not None and self._memories.get(storage)) or _StorageHistory(None, [])

    def _made(self, tensor: Tensor, call: FlowCall) -> None:
        self._makers[tensor] = call, len(self._memory(tensor).writes)

    def _sources(self, tensor: Tensor) -> list[FlowCall]:
        """The call that gave this tensor, and those that have since written to it through another view."""
        memory = self._memory(tensor)
        maker, seen = self._makers.get(tensor, (memory.maker, 0))
        later = [write.call for write in memory.writes[seen:] if _may_overlap(write, tensor)]
        return [maker, *later] if maker else later


def _finished(root: FlowCall, tree: Tree) -> FlowCall:
    """Make one call of each layer that calls no other, and name them all."""
    shown_as: dict[FlowCall, FlowCall] = {}
    taken: Counter[str] = Counter()
    calls: list[FlowCall] = []
    for call in root.walk():
        calls.append(call)
        path, function, _ = call.key
        name = join(path, f"{function}()") if call.kind == "function" else function or path
        taken[name] += 1
        call.name = name if taken[name] == 1 else f"{name}#{taken[name]}"
        inner = [each for each in call.children if each.kind == "layer"]
        # A LoRA or a quantizer is part of the layer that it serves.
        is_whole = is_leaf(tree.layers[path]) and all(each.key.path.startswith(path + ".") for each in inner)
        if call is not root and (not inner or is_whole or call.kind == "function"):
            parts = list(call.walk())
            shown_as |= dict.fromkeys(parts, call)
            call.sources = [source for part in parts for source in part.sources]
            call.multiply_adds = sum(part.multiply_adds for part in parts)
            call.passed_as = next(filter(None, (part.passed_as for part in parts)), "")
            call.children = []
    for call in reversed(calls):
        sources = {shown_as[source] for source in call.sources if source in shown_as} - {call}
        call.sources = sorted(sources, key=lambda source: source.number)
        if call.children:
            call.multiply_adds = sum(child.multiply_adds for child in call.children)
            call.activation_bytes = sum(child.activation_bytes for child in call.children)
    return root


@functools.lru_cache(maxsize=1024)
def _argument_names(kind: Any) -> tuple[str, ...]:
    with suppress(AttributeError, TypeError, ValueError):  # TorchScript's forward has no signature
        parameters = list(inspect.signature(kind.forward).parameters.values())[1:]
        return tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)
    return ()


def _storage(tensor: Tensor) -> torch.UntypedStorage | None:
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return tensor.untyped_storage() if is_plain and tensor.layout == torch.strided and not tensor.is_nested else None


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _layout(tensor: Tensor) -> tuple[int, Shape, Shape]:
    return int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()


def _may_overlap(write: _Write, tensor: Tensor) -> bool:
    """Two slices of one tensor, such as its chunks, are boxes in it. Any other pair is taken to overlap."""
    offset, shape, strides = _layout(tensor)
    if strides != write.strides or 0 in strides:
        return True
    ours, theirs, above, apart = offset, write.offset, None, False
    for stride, size, other_size in sorted(zip(strides, shape, write.shape, strict=True), reverse=True):
        (start, ours), (other_start, theirs) = divmod(ours, stride), divmod(theirs, stride)
        if above is not None and max(start + size, other_start + other_size) * stride > above:
            return True  # it runs over the end of this axis, so it is no box
        apart, above = apart or start + size <= other_start or other_start + other_size <= start, stride
    return not apart
