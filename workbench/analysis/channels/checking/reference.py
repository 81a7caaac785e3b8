"""What a cut must equal: the model at full size, with the removed units zeroed."""

from collections import Counter, defaultdict
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from workbench.analysis.channels.analysis import Analysis, Removal
from workbench.analysis.channels.computed_weights import select
from workbench.analysis.channels.tracing.fields import Field, Flags, Indices, survivors
from workbench.analysis.channels.tracing.ledger import Axis
from workbench.analysis.channels.tracing.rules.reductions import LAYER_NORMS, MIXING, STATISTICS
from workbench.analysis.channels.tracing.trace import ForwardPass
from workbench.model.running.instance import wrap_forward
from workbench.model.running.nested import tensors_in
from workbench.model.running.observing import observing
from workbench.model.structure.layer_sizes import is_watched
from workbench.tensors.dispatch import Intercept, Operator, family


@dataclass
class Expected:
    """One call of a module, with the tensors that it must take and give after the cut. None is not compared."""

    inputs: list[Tensor | None]
    position: int  # of the matching call in the trace
    outputs: list[Tensor | None] = field(default_factory=list)
    result: Any = None  # what it returned, with those outputs in place
    inside: list[nn.Module] = field(default_factory=list)  # the calls that it made


@dataclass
class MaskedReference:
    calls: dict[nn.Module, list[Expected]] = field(default_factory=dict)
    outputs: list[Tensor] = field(default_factory=list)


def perturbed_constants(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Noisy stand-ins for parameters that are still constant. Behind a zero weight, any wrong cut would pass."""
    generator = torch.Generator().manual_seed(0)
    found = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, nn.Parameter) and tensor.is_floating_point() and tensor.numel() and not tensor.is_meta:
            values = tensor.detach()
            first = values[(0,) * values.ndim].item()
            if first == values[(-1,) * values.ndim].item() and bool((values == first).all()):
                fan_in = values[0].numel() if values.ndim > 1 else 1
                scale = 0.2 * abs(first) if abs(first) > 1e-3 else 0.2 / fan_in**0.5
                noise = torch.rand(values.shape, generator=generator, device="cpu").sub_(0.5).mul_(scale).add_(first)
                found[name] = noise.to(values)
    return found


def with_units_zeroed(analysis: Analysis, removal: Removal, values: dict[str, Tensor]) -> dict[str, Tensor]:
    """`values`, with zeros in the weights that read the removed units.

    The weights that produce those units are left alone, so if they reach the output by any other way, it shows.
    """
    gone = analysis.gone(removal)
    tensors = dict(values)
    copied = set()
    for axis in _readers(analysis, removal, computed=False):
        tensor = tensors.get(axis.tensor, analysis.runnable.tensors[axis.tensor]).detach()
        if tensor.is_floating_point() and gone[axis.start : axis.stop].any():
            stays = _stays(tensor, axis, gone)
            tensors[axis.tensor] = tensor.mul_(stays) if axis.tensor in copied else tensor * stays
            copied.add(axis.tensor)
    return tensors


def _readers(analysis: Analysis, removal: Removal, *, computed: bool) -> list[Axis]:
    """Zeros in the `v` of weight norm would rescale the rest, just as a wrong cut does. So the result is zeroed."""
    weights, found = analysis.runnable.weights, []
    vectors = (weights.singular_vectors_of(weights[axis.tensor].slot) for group in removal for axis in group.members)
    estimates = {slot.name for each in vectors if each for slot in each[:2]}
    for axis in dict.fromkeys(axis for group in removal for axis in group.readers if axis.tensor not in estimates):
        info = weights[axis.tensor]
        layer, key = weights.owner(info.slot)
        is_weight = info.computed and (info.axes or weights.gain_of(info.slot))
        if is_weight and (not info.is_parametrized or getattr(layer.module, key).shape == info.slot.tensor.shape):
            found += [axis] * computed
        elif info.computed != "weight norm":
            found += [axis] * (not computed)
    return found


def _stays(weight: Tensor, axis: Axis, gone: Flags) -> Tensor:
    shape = [-1 if dim == axis.dim else 1 for dim in range(weight.ndim)]
    return torch.from_numpy(~gone[axis.start : axis.stop]).to(weight).view(shape)


def _zero_result(axis: Axis, gone: Flags, module: nn.Module, args: Any, weight: Tensor) -> Tensor:
    return weight * _stays(weight, axis, gone)


def _zero_attribute(axis: Axis, gone: Flags, key: str, module: nn.Module, args: Any) -> None:
    vars(module)[key] = _zero_result(axis, gone, module, args, vars(module)[key])


class ReferenceRecorder:
    """Runs the zeroed model, and keeps what each module took and gave, less the removed units."""

    def __init__(self, analysis: Analysis, record: ForwardPass, removal: Removal, gone: Flags) -> None:
        self.computed = _readers(analysis, removal, computed=True)
        self.runnable, self.record, self.gone = analysis.runnable, record, gone
        self.reference = MaskedReference(defaultdict(list))
        self.traced: dict[nn.Module, list[int]] = defaultdict(list)
        for position, call in enumerate(record.calls):
            self.traced[call.module].append(position)
        self.scopes = [self.runnable.model]
        self.begun: list[nn.Module] = []
        self.mixings: Counter[nn.Module] = Counter()
        self.last: dict[int, tuple[Tensor, int, Tensor | None]] = {}

    def run(self, stand_ins: dict[str, Tensor], *, inexact: bool) -> MaskedReference:
        with observing(self.runnable.instance(stand_ins, training=self.record.training)):
            for axis in self.computed:
                info = self.runnable.weights[axis.tensor]
                if info.is_parametrized:
                    info.slot.module.register_forward_hook(partial(_zero_result, axis, self.gone))
                else:  # after the hook that computes it
                    key = self.runnable.weights.owner(info.slot)[1]
                    info.slot.module.register_forward_pre_hook(partial(_zero_attribute, axis, self.gone, key))
            for module in filter(is_watched, self.runnable.paths):
                wrap_forward(module, self._call)
            with Intercept(self._operator) if inexact else nullcontext():
                self.reference.outputs = tensors_in(self.runnable.run(), objects=True)
        return self.reference

    def _call(self, module: nn.Module, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        calls, traced = self.reference.calls[module], self.traced.get(module)
        if not traced:  # with other values, a router may pick an expert that the trace never saw
            return forward(*args, **kwargs)
        position = traced[min(len(calls), len(traced) - 1)]
        call = self.record.calls[position]
        expected = Expected(self._cut(tensors_in((args, kwargs)), call.inputs), position)
        calls.append(expected)
        self.begun.append(module)
        start = len(self.begun)
        self.scopes.append(module)
        result = forward(*args, **kwargs)
        self.scopes.pop()
        outputs = tensors_in(result)
        expected.outputs, expected.inside = self._cut(outputs, call.outputs), self.begun[start:]
        expected.result = with_tensors(result, dict(zip(map(id, outputs), expected.outputs, strict=True)))
        return result

    def _cut(self, tensors: list[Tensor], fields: list[list[Field]]) -> list[Tensor | None]:
        if len(tensors) != len(fields):
            return [None] * len(tensors)
        return [self._cut_one(tensor, own) for tensor, own in zip(tensors, fields, strict=True)]

    def _cut_one(self, tensor: Tensor, fields: list[Field]) -> Tensor | None:
        if not fields or tensor.is_inference():
            return None  # no cut reaches it
        seen = self.last.get(id(tensor))
        if seen is None or seen[1] != tensor._version:
            kept = _kept(tensor, fields, self.gone)
            cut = None if kept is None else select(tensor, kept) if kept else tensor.clone()
            if len(self.last) > 8:  # one module's output is usually the next one's input
                self.last.pop(next(iter(self.last)))
            seen = self.last[id(tensor)] = (tensor, tensor._version, cut)
        return seen[2]

    def _operator(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Take each norm's statistics over the units that stay, as the cut model will."""
        name, scope = family(operator), self.scopes[-1]
        if name not in MIXING or not (traced := self.record.mixed.get(scope)):
            return operator(*args, **kwargs)
        self.mixings[scope] += 1
        source, *rest = args
        kept = _kept(source, traced[(self.mixings[scope] - 1) % len(traced)], self.gone)
        if not kept:
            return operator(*args, **kwargs)
        narrow = select(source, kept)
        if name in LAYER_NORMS.split():
            offset = source.ndim - len(rest[0])
            own = {axis - offset: indices for axis, indices in kept.items()}
            rest = [narrow.shape[offset:], *[select(each, own) if torch.is_tensor(each) else each for each in rest[1:]]]
        elif name == "native_group_norm":
            affine = [None if each is None else select(each, {0: kept[1]}) for each in rest[:2]]
            rest = [*affine, rest[2], narrow.shape[1], *rest[4:]]
        result = operator(narrow, *rest, **kwargs)
        if name in STATISTICS.split():
            return result
        wide = result if isinstance(result, Tensor) else result[0]
        for axis, indices in kept.items():
            zeros = wide.new_zeros([*wide.shape[:axis], source.shape[axis], *wide.shape[axis + 1 :]])
            wide = zeros.index_copy_(axis, torch.from_numpy(indices).to(wide.device), wide)
        return wide if isinstance(result, Tensor) else (wide, *result[1:])


def _kept(tensor: Tensor, fields: list[Field], gone: Flags) -> dict[int, Indices] | None:
    """None if the fields do not fit, because the tensor's shape depends on its values."""
    stays = survivors(fields, gone)
    if any(axis >= tensor.ndim or len(flags) != tensor.shape[axis] for axis, flags in stays.items()):
        return None
    return {axis: np.flatnonzero(flags) for axis, flags in stays.items()}


def with_tensors(value: Any, replacements: dict[int, Tensor | None]) -> Any:
    if isinstance(value, Tensor):
        replacement = replacements.get(id(value))
        return value if replacement is None else replacement
    if type(value) in (tuple, list):
        return type(value)(with_tensors(item, replacements) for item in value)
    return value
