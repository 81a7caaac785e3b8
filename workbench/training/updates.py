"""What optimizer steps do to each layer, and which layers have stalled or are exploding."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from workbench.model.structure.tree import Tree
from workbench.tensors.shards import is_sharded, local
from workbench.training.gradient_norms import combined, tensor_norms
from workbench.training.optimizers import parameter_ids

COPY_BUDGET = 256 << 20  # bytes. Past it, large tensors are compared on an even sample of their elements.
_ALWAYS_WHOLE = 1 << 16  # elements
# A layer that starts at zero, as LoRA's B does, doubles in a step, and a norm's gains of 1 move little for their size.
# So a verdict takes a layer's root mean square to be no lower, or no higher, than this.
_USUAL_WEIGHT = 0.05
_EXPLODING_RATIO, _STALLED_RATIO = 0.1, 1e-6
_EXPLODING_GRADIENT = 1e3  # times the weights
_VANISHED_GRADIENT = 1e-10  # a hundredth of Adam's epsilon

Status = Literal["", "stalled", "exploding"]


class LayerStep(NamedTuple):
    """A layer's own parameters at one step. A norm is None if there was no gradient, or no optimizer."""

    size: int
    gradient_norm: float | None
    weight_norm: float
    update_norm: float | None

    @property
    def update_ratio(self) -> float:
        if self.update_norm is None:
            return math.nan
        return self.update_norm / self.weight_norm if self.weight_norm else math.inf if self.update_norm else 0.0


class LayerUpdate(NamedTuple):
    """A layer over the latest samples: medians, and a `status` with its `reason` if something is amiss."""

    gradient_norm: float
    weight_norm: float
    update_ratio: float
    status: Status
    reason: str


class StepMeter:
    """Measures one step of each of some optimizers, from the weights before and after it."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer], p: float) -> None:
        self._model, self._optimizers, self._p = model, optimizers, p
        self._parameters: dict[str, Tensor] = {}  # those that the step under way is measured on
        self._copies: dict[str, tuple[int, Tensor]] = {}
        self._places: dict[str, tuple[str, int]] = {}
        self._gradients: dict[str, float] = {}
        self._weights: dict[str, float] = {}
        self._updates: dict[str, float] = {}

    def before(self, optimizer: Optimizer) -> None:
        tree, own = Tree(self._model), parameter_ids([optimizer])
        elsewhere = parameter_ids(self._optimizers) - own
        self._parameters = {
            name: each
            for name, each in tree.parameters.items()
            if (each.requires_grad or each.grad is not None) and not (each.is_meta or nn.parameter.is_lazy(each))
            if id(each) not in elsewhere and name not in self._places
        }
        self._places |= {name: (tree.tensors[name].path, each.numel()) for name, each in self._parameters.items()}
        self._weights |= zip(self._parameters, tensor_norms(self._parameters.values(), 2), strict=True)
        stepped = {name: each for name, each in self._parameters.items() if id(each) in own}
        stride = math.ceil(sum(local(each).nbytes for each in stepped.values()) / COPY_BUDGET)
        strides = {name: _stride(each, stride) for name, each in stepped.items()}
        self._copies = {name: (strides[name], _every(strides[name], each).clone()) for name, each in stepped.items()}

    def read_gradients(self) -> None:
        gradients = {name: each.grad for name, each in self._parameters.items() if each.grad is not None}
        self._gradients |= zip(gradients, tensor_norms(gradients.values(), self._p), strict=True)

    def after(self) -> None:
        moves = (copy.sub_(_every(stride, self._parameters[name])) for name, (stride, copy) in self._copies.items())
        for (name, (_, copy)), norm in zip(self._copies.items(), tensor_norms(moves, 2), strict=True):
            self._updates[name] = norm * math.sqrt(self._places[name][1] / max(copy.numel(), 1))
        self._parameters, self._copies = {}, {}

    def layers(self) -> dict[str, LayerStep]:
        names: dict[str, list[str]] = defaultdict(list)
        order = Tree(self._model).parameters if len(self._optimizers) > 1 else self._places
        for name in (name for name in order if name in self._places):
            names[self._places[name][0]].append(name)

        def norm(norms: dict[str, float], members: list[str], p: float = 2) -> float | None:
            found = [norms[name] for name in members if name in norms]
            return combined(found, p) if found else None

        return {
            path: LayerStep(
                sum(self._places[name][1] for name in members),
                norm(self._gradients, members, self._p),
                norm(self._weights, members) or 0.0,
                norm(self._updates, members),
            )
            for path, members in names.items()
        }


def _stride(parameter: Tensor, wanted: int) -> int:
    """One that shares no factor with the shape, so that the sample falls evenly on rows and columns."""
    if parameter.numel() <= _ALWAYS_WHOLE or is_sharded(parameter) or parameter.is_sparse:
        return 1
    while math.gcd(wanted, parameter.numel()) != 1:
        wanted += 1
    return wanted


def _every(stride: int, parameter: Tensor) -> Tensor:
    return parameter.detach() if stride == 1 else parameter.detach().reshape(-1)[::stride]


def summarize(readings: Sequence[tuple[int, dict[str, LayerStep]]], p: float) -> dict[str, LayerUpdate]:
    """The layers of the last reading. Each reading comes with its step's number."""
    summary = {}
    for path, last in readings[-1][1].items() if readings else ():
        seen = [(step, layers[path]) for step, layers in readings if path in layers]
        gradient = _median([each.gradient_norm or 0.0 for _, each in seen])
        # A warm-up may start at a rate of zero, and a layer behind zeros gets no gradient at first.
        later = [each for step, each in seen if step > 1]
        ratio = _median([each.update_ratio for each in later or [last]])
        status, reason = _verdict([each for _, each in seen], later, p)
        summary[path] = LayerUpdate(gradient, last.weight_norm, ratio, status, reason)
    return summary


def _median(values: list[float]) -> float:
    return values[-1] if math.isnan(values[-1]) else statistics.median_low(v for v in values if not math.isnan(v))


def _verdict(steps: list[LayerStep], later: list[LayerStep], p: float) -> tuple[Status, str]:
    last = steps[-1]
    usual = _USUAL_WEIGHT * math.sqrt(last.size)
    if not math.isfinite(last.gradient_norm or 0.0):
        return "exploding", "its gradient is NaN or infinite"
    if not math.isfinite(last.weight_norm + (last.update_norm or 0.0)):
        return "exploding", "its weights are NaN or infinite"
    if not last.size:
        return "", ""
    moved = _median([(each.update_norm or 0.0) / max(each.weight_norm, usual) for each in steps])
    if moved > _EXPLODING_RATIO:
        return "exploding", "a step changes it by over a tenth"
    per_element = last.size ** (1 / p)
    gradient = _median([(each.gradient_norm or 0.0) / max(each.weight_norm, usual) for each in steps])
    if gradient * math.sqrt(last.size) / per_element > _EXPLODING_GRADIENT:
        return "exploding", "its gradient is over 1,000 times its weights"
    if not later:
        return "", ""
    if all(each.gradient_norm is None for each in later):
        return "stalled", "it gets no gradient"
    if last.update_norm is None:
        return "stalled", "no watched optimizer has it"
    if all((each.gradient_norm or 0.0) < _VANISHED_GRADIENT * per_element for each in later):
        return "stalled", "its gradient has vanished"
    if all((each.update_norm or 0.0) <= _STALLED_RATIO * min(each.weight_norm, usual) for each in later):
        return "stalled", "a step changes it by under a millionth"
    return "", ""
