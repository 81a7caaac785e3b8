"""Finds where a model multiplies by each weight, in what order, and what happens to the result."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from workbench.analysis.calibration.products import Product, base_of, owner_of, recognize, unstacked
from workbench.analysis.calibration.residual_scales import ResidualScale, gain_of
from workbench.analysis.calibration.weight_uses import ExecutionOrder, WeightUse, agreed
from workbench.analysis.measure.calibration_data import Batch, Calibration
from workbench.model.running.example import output_tensors
from workbench.model.running.observing import observing
from workbench.model.running.quick_products import quick_products
from workbench.model.running.snapshot import Snapshot

_BATCHES_SEARCHED = 8  # for weights that only some inputs reach, such as experts
_ADDITIONS = (torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__, Tensor.__radd__)
_SCALINGS = (torch.mul, Tensor.mul, Tensor.mul_, Tensor.__mul__, Tensor.__imul__, Tensor.__rmul__)


def trace_weight_uses(snapshot: Snapshot, weights: Mapping[str, Tensor], calibration: Calibration) -> ExecutionOrder:
    """A weight that is not among the uses did not run, or ran in an operator that is no plain product."""
    names = {id(weight): name for name, weight in weights.items()}
    uses: dict[int, WeightUse] = {}
    called: list[nn.Module | None] = [None]
    read_elsewhere: set[int] = set()
    for batch in calibration.batches[:_BATCHES_SEARCHED]:
        tracer = WeightUseTracer(snapshot, names, uses, batch)
        instance = snapshot.instance(dict.fromkeys(snapshot.modules, tracer.enter))
        with quick_products(snapshot.root, shared=False), observing(instance), batch.blamed(), tracer:
            batch.example.call(snapshot.root)
        tracer.finish()
        read_elsewhere |= tracer.read_elsewhere
        _merge(called, list(tracer.calls))
        if len(uses.keys() | read_elsewhere) == len(names):
            break
    order = {module: position for position, module in enumerate(called)}
    found = sorted(uses.values(), key=lambda use: order[use.module])
    shared = Counter(id(tensor) for use in found for tensor in (use.bias, use.norm_mean))
    for use in found:
        use.has_other_readers |= id(use.weight) in read_elsewhere
        use.bias, use.norm_mean = (each if shared[id(each)] == 1 else None for each in (use.bias, use.norm_mean))
        if (
            (layer := use.module) is not None
            and not layer._modules
            and use.call_count == 1
            and not use.has_other_readers
        ):
            use.is_plain = [own is use.weight for own in layer.parameters() if own.ndim > 1] == [True]
        use.residual = use.residual if use.is_plain else None
    return ExecutionOrder(agreed(found, calibration), order)


def _merge(known: list[nn.Module | None], found: list[nn.Module]) -> None:
    """Put each new module after the one that ran before it."""
    seen = set(known)
    for before, module in zip([None, *found], found, strict=False):
        if module not in seen:
            known.insert(len(known) if known[-1] is before else known.index(before) + 1, module)


class _Output(NamedTuple):
    use: WeightUse
    version: int
    calls: int  # how many had begun
    residual_scale: ResidualScale = ResidualScale()  # what has been done to it since

    def channel_axis(self, view: Tensor) -> int:
        """Counted from the end."""
        return 1 - (view if self.residual_scale.moves_channels else self.use.weight).ndim

    def fits(self, view: Tensor) -> bool:
        """Whether the view still has the channels on an axis of their own."""
        axis, layout = self.channel_axis(view), self.use.layout
        if self.use.weight.ndim > 2 and view._base is not None and view.shape[axis:] != view._base.shape[axis:]:
            return False
        return view.ndim >= -axis and view.shape[axis] == layout.groups * layout.outputs


class WeightUseTracer(TorchFunctionMode):
    def __init__(self, snapshot: Snapshot, names: Mapping[int, str], uses: dict[int, WeightUse], batch: Batch) -> None:
        super().__init__()
        self.calls: Counter[nn.Module] = Counter()
        self.read_elsewhere: set[int] = set()
        self._owners, self._names, self._uses, self._elements = snapshot.owners, names, uses, batch.elements
        self._running: list[nn.Module] = []
        self._call_counts: Counter[WeightUse] = Counter()
        self._outputs: Any = WeakIdKeyDictionary()  # by the tensor that holds a product's output
        self._inputs: Any = WeakIdKeyDictionary()  # a module's input: the module, its version, the number of the call

    def enter(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.calls[module] += 1
        for tensor in output_tensors((args, kwargs))[:1]:
            self._inputs.setdefault(tensor, []).append((module, tensor._version, len(self.calls)))
        self._running.append(module)
        try:
            return forward(*args, **kwargs)
        finally:
            self._running.pop()

    def __torch_function__(self, func: Any, types: Collection[type], args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (in_parts := unstacked(func, args, kwargs, self._owners, self._names)) is not None:
            with self:
                return in_parts()
        scaled = None
        if func in _ADDITIONS and len(args) == 2 and not kwargs and isinstance(args[1], Tensor):
            self._note_addition(args[0], args[1])
            self._note_addition(args[1], args[0])
        elif func in _SCALINGS and len(args) == 2 and not kwargs:
            scaled = self._scaled(args[0], args[1]) or self._scaled(args[1], args[0])
        elif func is F.batch_norm:
            self._note_norm(args[0], args[1] if len(args) > 1 else kwargs["running_mean"])
        result = func(*args, **kwargs)
        if scaled is not None and isinstance(result, Tensor):
            self._outputs[base_of(result)] = scaled._replace(version=result._version)
        product = recognize(func, args, kwargs, self._owners)
        if product is not None and id(product.weight) in self._names:
            self._note_product(product, result)
        elif (results := output_tensors(result)) and owner_of(results[0], self._owners) is None:
            self.read_elsewhere |= {id(owner_of(each, self._owners)) for each in output_tensors((args, kwargs))}
            self.read_elsewhere &= self._names.keys()
        return result

    def _note_product(self, product: Product, output: Tensor) -> None:
        key, bias = id(product.weight), owner_of(product.bias, self._owners)
        if product.layout.is_stack or (
            bias is not None and bias.shape != (product.layout.groups * product.layout.outputs,)
        ):
            bias = None
        use = self._uses.setdefault(
            key, WeightUse(self._names[key], product.weight, product.layout, list(self._running), bias=bias)
        )
        pairs = zip(use.callers, self._running, strict=False)
        use.callers = use.callers[: next((i for i, (a, b) in enumerate(pairs) if a is not b), len(self._running))]
        use.has_other_readers |= use.layout != product.layout
        use.bias = bias if bias is use.bias else None
        use.bytes_per_element = max(use.bytes_per_element, max(product.input.nbytes, output.nbytes) / self._elements)
        self._call_counts[use] += 1
        if product.layout.is_stack:  # another batch may reach every expert
            use.call_count = max(use.call_count, product.layout.groups)
        else:
            self._outputs[base_of(output)] = _Output(use, output._version, len(self.calls))

    def _made(self, tensor: object) -> _Output | None:
        """The output that this is, with nothing but a `ResidualScale` between."""
        if not isinstance(tensor, Tensor):
            return None
        base = base_of(tensor)
        made: _Output | None = self._outputs.get(base)
        if made is None or made.version != tensor._version or tensor.numel() != base.numel():
            return None
        if not made.residual_scale.moves_channels and (tensor is base or tensor.is_contiguous()) and made.fits(tensor):
            return made
        if made.use.weight.ndim != 2 or tensor.ndim < 3 or not tensor.movedim(1, -1).is_contiguous():
            return None
        moved = made._replace(residual_scale=replace(made.residual_scale, moves_channels=True))
        return moved if moved.fits(tensor) else None

    def _scaled(self, branch: Any, factor: object) -> _Output | None:
        if (made := self._made(branch)) is None or made.residual_scale.gain is not None:
            return None
        gain = gain_of(factor, made.channel_axis(branch), self._owners)
        return None if gain is None else made._replace(residual_scale=replace(made.residual_scale, gain=gain))

    def _note_norm(self, tensor: Tensor, mean: Tensor | None) -> None:
        if (
            (made := self._made(tensor))
            and made.residual_scale.gain is None
            and made.channel_axis(tensor) == 1 - tensor.ndim
        ):
            made.use.norm_mean = owner_of(mean, self._owners)

    def _note_addition(self, branch: Tensor, stream: Tensor) -> None:
        if (made := self._made(branch)) and branch.shape == stream.shape:
            for module, version, number in self._inputs.get(stream, []):
                if version == stream._version and number <= made.calls and self.calls[module] == 1:
                    made.use.residual, made.use.residual_scale = module, made.residual_scale

    def finish(self) -> None:
        for use, count in self._call_counts.items():
            use.call_count = max(use.call_count, count)
            repeated = (position for position, module in enumerate(use.callers) if self.calls[module] > 1)
            use.callers = use.callers[: next(repeated, len(use.callers))]
            if use.call_count > 1:
                use.norm_mean = None
            if use.residual is not None and self.calls[use.residual] > 1:
                use.residual = None
