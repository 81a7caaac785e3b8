"""Each expert's share of the tokens, and what it adds to its block's output: routing weight times output norm."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from workbench.analysis.channels.scores import Scores
from workbench.analysis.experts.finding import Mixture
from workbench.analysis.experts.routing import RouterWatcher, picked
from workbench.analysis.measure.calibration_data import Batch
from workbench.base.progress import progress
from workbench.base.torch_private import pytree
from workbench.model.running.context import ModelContext
from workbench.model.running.example import output_tensors
from workbench.model.running.instance import wrap_forward
from workbench.model.running.observing import observing
from workbench.model.structure.tree import Layer, Slot
from workbench.tensors.comparing import relative_error, tolerance
from workbench.tensors.dispatch import Intercept
from workbench.tensors.ranks import from_all_ranks

PartForward = Callable[..., Any]


@dataclass
class Usage:
    """Sums over the real tokens, for each expert."""

    routed: Scores
    contribution: Scores
    tokens: int = 0

    @property
    def shares(self) -> Scores:
        """Of the tokens. They add up to top-k, and are NaN if nothing was measured."""
        return self.routed / (self.tokens or np.nan)

    @property
    def scores(self) -> Scores:
        return self.contribution / max(1, self.tokens)


class _PartCall(NamedTuple):
    forward: PartForward
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


def measure_usage(
    mixtures: Sequence[Mixture], batches: Sequence[Batch], context: ModelContext, *, across_ranks: bool = False
) -> dict[Mixture, Usage]:
    found = {each: Usage(np.zeros(each.size), np.zeros(each.size)) for each in mixtures}
    root = context.tree().root.module
    with progress("Routing" if len(batches) > 2 else None, len(batches), unit="batch") as advance:
        for batch in batches:
            with observing(context.model), batch.blamed():
                reruns: list[Mixture] = []
                for mixture, usage in found.items():
                    _Meter(mixture, usage, batch, reruns).install()
                batch.example.call(root)
            advance()
    if across_ranks:
        ranks = from_all_ranks([(u.routed, u.contribution, u.tokens) for u in found.values()])
        totals: list[Any] = [map(sum, zip(*own, strict=True)) for own in zip(*ranks, strict=True)]
        found = {mixture: Usage(*total) for mixture, total in zip(found, totals, strict=True)}
    return found


def _copies(value: Any) -> Any:
    return pytree.tree_map_only(Tensor, Tensor.clone, value)


def _rows(output: Any) -> Tensor:
    main = output_tensors(output)[0]
    return main.reshape(-1, main.shape[-1])


def _norms(rows: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows.float(), dim=-1)
    return norms.cpu()


class _Meter:
    """Measures one mixture on one batch, inside `observing`. Nothing is counted while any mixture is in `reruns`."""

    def __init__(self, mixture: Mixture, usage: Usage, batch: Batch, reruns: list[Mixture]) -> None:
        self._mixture, self._usage, self._batch, self._reruns = mixture, usage, batch, reruns
        self._calls: dict[nn.Module, list[_PartCall]] = defaultdict(list)
        self._silent: set[nn.Module] = set()

    def install(self) -> None:
        mixture = self._mixture
        for layer in (*mixture.stacked, *(child for each in mixture.lists for child in each.children)):
            if layer is not mixture.block:
                wrap_forward(layer.module, self._part)
        wrap_forward(mixture.block.module, self._block)

    def _part(self, module: nn.Module, forward: PartForward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A listed expert is not run again on the same tokens, or the cost would grow with the square of their number.
        known = next((call for call in self._calls[module] if self._is_repeat(call, args, kwargs)), None)
        output = forward(*args, **kwargs) if known is None else _copies(known.output)
        if not self._reruns:
            self._calls[module].append(_PartCall(forward, args, kwargs, _copies(output)))
        return pytree.tree_map_only(Tensor, torch.zeros_like, output) if module in self._silent else output

    def _is_repeat(self, call: _PartCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if not self._reruns or self._mixture.stacked or kwargs or call.kwargs or len(args) != 1 or len(call.args) != 1:
            return False
        return isinstance(args[0], Tensor) and torch.equal(args[0], call.args[0])

    def _block(self, module: nn.Module, forward: PartForward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._reruns:
            return forward(*args, **kwargs)
        given, watcher = _copies((args, kwargs)), RouterWatcher([self._mixture])
        with Intercept(watcher):
            output = forward(*args, **kwargs)
        self._reruns.append(self._mixture)
        if (sizes := self._by_slot()) is None:
            with suppress(RuntimeError, IndexError, ValueError):  # the block cannot run twice, as with a KV cache
                sizes = self._by_silencing(_PartCall(forward, given[0], given[1], output))
        self._reruns.pop()
        self._calls.clear()
        self._silent = set()
        if sizes is None:
            return output
        choices = [each for each in map(picked, watcher.calls) if each is not None and each.shape == sizes.shape]
        routed = functools.reduce(Tensor.logical_or, choices) if choices else sizes > 0
        real = self._batch.padding.real_rows([len(sizes)], in_decoder="decoder" in self._mixture.name)
        if real is not None:
            routed, sizes = routed[real], sizes[real]
        self._usage.routed += routed.sum(0).numpy()
        self._usage.contribution += sizes.double().sum(0).numpy()
        self._usage.tokens += len(sizes)
        return output

    def _by_slot(self) -> Tensor | None:
        """Stacked experts that are handed each token's top-k indices and weights run once for each of the k columns.

        That costs one more pass, however many experts there are. None if the parts do not add up to the whole.
        """
        calls = [call for each in self._calls.values() for call in each]
        if self._mixture.lists or len(calls) != 1:
            return None
        forward, args, kwargs, output = calls[0]
        indices = [each for each in output_tensors((args, kwargs)) if not each.is_floating_point()]
        whole = _rows(output)
        if len(indices) != 1 or indices[0].shape[:-1] != whole.shape[:1]:
            return None

        def column(slot: int, tensor: Tensor) -> Tensor:
            return tensor[:, slot : slot + 1].clone() if tensor.shape == indices[0].shape else tensor

        sizes, total = torch.zeros(len(whole), self._mixture.size, dtype=torch.float32, device="cpu"), 0 * whole.float()
        try:
            for slot in range(indices[0].shape[1]):
                own, keywords = pytree.tree_map_only(Tensor, functools.partial(column, slot), (args, kwargs))
                part = _rows(forward(*own, **keywords))
                sizes.scatter_add_(1, column(slot, indices[0]).long().cpu(), _norms(part)[:, None])
                total += part
        except (RuntimeError, IndexError, ValueError):  # the layer has fixed its top-k
            return None
        return sizes if relative_error(total, whole.float()) <= tolerance([whole.dtype], [whole]) else None

    def _by_silencing(self, call: _PartCall) -> Tensor:
        """For any other block: how far its output moves when one expert gives zeros."""

        def rerun(expert: int | None) -> Tensor:
            args, kwargs = _copies((call.args, call.kwargs))
            with self._silenced(expert), torch.random.fork_rng(devices=[]):  # the same gating noise each time
                return _rows(call.forward(*args, **kwargs)).float()

        with ExitStack() as stack:
            for layer in self._mixture.stacked:  # rows are zeroed in copies
                held = layer.module._parameters
                stack.callback(held.update, dict(held))
                held.update({slot.key: nn.Parameter(slot.tensor.clone(), False) for slot in self._stacks(layer)})
            whole = rerun(None)
            return torch.stack([_norms(whole - rerun(expert)) for expert in range(self._mixture.size)], 1)

    def _stacks(self, layer: Layer) -> list[Slot]:
        routers = {id(slot.tensor) for slot in self._mixture.routers}
        own = [slot for slot in layer.tensors if slot.is_parameter and self._mixture.axes.get(slot.name) == 0]
        return [slot for slot in own if slot.tensor.ndim > 1 and id(slot.tensor) not in routers]

    @contextmanager
    def _silenced(self, expert: int | None) -> Iterator[None]:
        stacked = self._mixture.stacked if expert is not None else []
        slots = [slot for layer in stacked for slot in self._stacks(layer)]
        for slot in slots:
            getattr(slot.module, slot.key)[expert] = 0
        self._silent = set() if expert is None else {layer.module for layer in self._mixture.members(expert)}
        yield
        for slot in slots:
            getattr(slot.module, slot.key)[expert] = slot.tensor[expert]
