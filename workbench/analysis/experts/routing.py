"""Follows a router's scores through the operators of a run, to see its choices or to bar experts from them."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from workbench.analysis.experts.finding import Mixture
from workbench.model.running.context import ModelContext
from workbench.model.running.example import output_tensors
from workbench.model.running.observing import observing
from workbench.tensors.dispatch import Intercept, Operator, argument, family

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
_CHOICES = ("topk", "sort", "argmax", "max")
_NORMALIZERS = ("_softmax", "_log_softmax")
_NOISE = ("randn_like", "rand_like")


@dataclass
class RouterCall:
    mixture: Mixture
    size: int
    tokens: int
    chosen: Tensor | None = None  # (tokens, top-k); None if no operator picks a few, as in a dense mixture
    is_final: bool = False  # `chosen` came from a top-k, so a later maximum adds nothing
    top_k: int = 1  # the most that any one choice takes
    groups: int = 1
    top_groups: int = 0
    per_group: int = 1  # how many of its experts make a group's score

    def note_choice(self, indices: Tensor, *, is_top_k: bool) -> None:
        indices = indices.reshape(self.tokens, indices.numel() // max(1, self.tokens)).clone()
        if is_top_k or self.chosen is None:
            self.chosen, self.is_final = indices, is_top_k
        elif not self.is_final:  # one maximum after another
            self.chosen = torch.cat([self.chosen, indices], 1)
        self.top_k = max(self.top_k, indices.shape[1])


@dataclass(frozen=True)
class Limits:
    """What a router needs to be left with. Its `groups` are equal runs of experts, and must stay equal."""

    top_k: int
    groups: int
    fewest: int

    def __str__(self) -> str:
        if self.groups == 1:
            return f"its router picks the top {self.top_k} for each token"
        return (
            f"its router picks the top {self.top_k} from {self.groups} equal groups, "
            f"and needs {self.fewest // self.groups} in each"
        )


@dataclass
class RouterWatcher:
    """A handler for `Intercept`. It knows the routers' matrices, and nothing of what a cut does.

    `barred` experts lose every choice and get no probability. With `exact`, routing does not depend on how many experts
    there are: sums are taken in float64, the lower index wins a tie, and there is no gating noise.
    """

    mixtures: Sequence[Mixture]
    barred: Mapping[Mixture, Sequence[int]] = field(default_factory=dict)
    exact: bool = False
    calls: list[RouterCall] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._weights: Any = WeakIdKeyDictionary()
        self._scores: Any = WeakIdKeyDictionary()  # tensors with a value for each token and expert
        self._sorted: Any = WeakIdKeyDictionary()  # all experts in order, of which the code takes the first few
        for mixture in self.mixtures:
            for slot in mixture.routers:
                self._weights[slot.tensor] = mixture

    def __call__(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, inputs = family(operator), output_tensors(args)
        weight = next((each for each in inputs if each in self._weights), None)
        if name in _PRODUCTS and inputs[-1] in self._weights:
            return self._logits(self._weights[inputs[-1]], operator, args, kwargs)
        scores = next((each for each in inputs if each in self._scores), None)
        if scores is not None and scores is args[0] and name in _CHOICES + _NORMALIZERS:
            return self._choose(self._scores[scores], operator, args, kwargs)
        if name == "topk" and self.calls and args[0].is_floating_point():
            call = self.calls[-1]
            if call.groups > 1 and not call.is_final and args[0].numel() == call.tokens * call.groups:
                call.top_groups = args[1]
        result = operator(*args, **kwargs)
        if name == "slice" and args[0] in self._sorted and result.shape[-1] < args[0].shape[-1]:
            self._sorted[args[0]].note_choice(result, is_top_k=True)
        if scores is not None and self.exact and name in _NOISE:
            result.fill_(0.5)
        for known, source in ((self._weights, weight), (self._scores, scores)):
            for output in output_tensors(result) if source is not None else ():
                if source is not None and output.numel() == source.numel() and output.is_floating_point():
                    known[output] = known[source]
        return result

    def _logits(self, mixture: Mixture, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        logits = self._summed(operator, args, kwargs)
        call = RouterCall(mixture, logits.shape[-1], math.prod(logits.shape[:-1]))
        self.calls.append(call)
        logits = self._bar(call, logits)
        self._scores[logits] = call
        return logits

    def _summed(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        result: Tensor = operator(*args, **kwargs)
        if not self.exact or result.is_meta:
            return result
        wide = [each.to("cpu").double() if isinstance(each, Tensor) else each for each in args]
        if family(operator) in _NORMALIZERS:
            wide[2] = False  # half_to_float
        return result.copy_(operator(*wide, **kwargs).to(result.dtype))

    def _bar(self, call: RouterCall, scores: Tensor) -> Tensor:
        if not (gone := self.barred.get(call.mixture)):
            return scores
        flags = torch.zeros(call.size, dtype=torch.bool, device="cpu")
        flags[list(gone)] = True
        shape = scores.shape[-1:] if scores.shape[-1] == call.size else scores.shape[-2:]
        # Not -inf, which a mask would turn into NaN.
        return scores.masked_fill(flags.view(shape).to(scores.device), torch.finfo(scores.dtype).min / 4)

    def _choose(self, call: RouterCall, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, scores, dim = family(operator), args[0], argument(operator, args, kwargs, "dim")
        is_whole = scores.shape[-1] == call.size
        if dim not in (-1, scores.ndim - 1) or not (is_whole or math.prod(scores.shape[-2:]) == call.size):
            return operator(*args, **kwargs)
        args = (self._bar(call, scores), *args[1:])
        if name in _NORMALIZERS:
            normalized = self._summed(operator, args, kwargs)
            self._scores[normalized] = call
            return normalized
        count, result = args[1] if name == "topk" else 1, operator(*args, **kwargs)
        if self.exact and name in ("topk", "sort"):
            descending = argument(operator, args, kwargs, "largest" if name == "topk" else "descending")
            ranked = args[0].sort(dim=-1, descending=descending, stable=True)
            result = tuple(each[..., : result[0].shape[-1]].contiguous() for each in ranked)
        if not is_whole:
            call.groups, call.per_group = scores.shape[-2], max(call.per_group, count)
        elif name == "sort":
            self._sorted[result[1]] = call
        else:
            call.note_choice(output_tensors(result)[-1], is_top_k=name == "topk")
        return result


def picked(call: RouterCall) -> Tensor | None:
    """Flags of shape (tokens, experts), on the CPU."""
    if call.chosen is None or call.chosen.is_meta:
        return None
    return torch.zeros(call.tokens, call.size, dtype=torch.bool, device="cpu").scatter_(1, call.chosen.cpu(), True)


def routing_limits(mixtures: Sequence[Mixture], context: ModelContext) -> dict[Mixture, Limits]:
    """From a run. A mixture whose router was not seen has none."""
    watcher, tree = RouterWatcher(mixtures), context.tree()
    with observing(context.model), Intercept(watcher):
        with suppress(Exception):  # on the meta device, code that reads its router's choice stops there
            context.require_example("Routing").call(tree.root.module)
        for mixture in mixtures:
            weight = mixture.routers[0].tensor
            for leading in ((1, 2), (2,)) if weight.is_meta else ():
                if all(call.mixture is not mixture for call in watcher.calls):
                    with suppress(Exception):
                        mixture.block.module(weight.new_empty(*leading, weight.numel() // mixture.size))
    found: dict[Mixture, Limits] = {}
    for call in watcher.calls:
        flags = picked(call)
        top_k = max(call.top_k, 1 if flags is None or not call.tokens else int(flags.sum(1).max()))
        each = max(call.per_group, math.ceil(top_k / (call.top_groups or call.groups)))
        limits = Limits(top_k, call.groups, each * call.groups)
        found[call.mixture] = max(limits, found.get(call.mixture, limits), key=lambda limits: limits.fewest)
    return found
