"""The memory of a training step, for any choice of what trains."""

import math
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from workbench.base.errors import WorkbenchError, describe_error
from workbench.base.torch_private import pytree
from workbench.model.running.example import Example
from workbench.model.running.training_mode import observing_training
from workbench.model.structure.selection import Selection
from workbench.model.structure.tree import Tree
from workbench.tensors.batches import call_with
from workbench.tensors.chunks import element_count
from workbench.tensors.shards import local
from workbench.training.optimizer_probe import fresh_state

Trainable = frozenset[str]  # names of parameters
_PROBE_SIZES = (2, 3, 5, 7, 11, 13)  # distinct primes, so that the shape of a moment tells which axes it follows
_DEEPEST_NESTING = 8


class StepMemory(NamedTuple):
    """Bytes, beside the weights. `activations` is None if the model was not run."""

    gradients: int
    optimizer_state: int
    activations: int | None

    @property
    def total(self) -> int:
        return self.gradients + self.optimizer_state + (self.activations or 0)


def trainable_names(tree: Tree, *, freeze: Selection | None = None, unfreeze: Selection | None = None) -> Trainable:
    """What would train after freezing one selection, and then unfreezing another."""
    frozen, thawed = (set(map(id, each.parameters.values() if each else ())) for each in (freeze, unfreeze))
    return frozenset(
        name
        for name, each in tree.parameters.items()
        if (each.requires_grad and id(each) not in frozen)
        or (id(each) in thawed and (each.is_floating_point() or each.is_complex()))
    )


def step_memory(
    tree: Tree, trainable: Trainable, optimizers: Sequence[Optimizer], activations: int | None = None
) -> StepMemory:
    """With no optimizer, the state is that of Adam."""
    parameters = [tree.parameters[name] for name in trainable]
    sizes = _StateSizes(optimizers)
    return StepMemory(sum(map(_bytes, parameters)), sum(map(sizes.of, parameters)), activations)


def _bytes(tensor: Tensor) -> int:
    return element_count(local(tensor)) * tensor.dtype.itemsize


class _StateSizes:
    """An optimizer's state for a parameter: what it holds, or else what another of its class makes for a small one."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._homes = {id(p): (each, g) for each in optimizers for g in each.param_groups for p in g["params"]}
        # One that is frozen now would join the parameters that are like it.
        self._by_rank = {
            p.ndim: self._homes[id(p)] for each in optimizers for g in each.param_groups for p in g["params"]
        }
        self._fallback = (optimizers[-1], optimizers[-1].param_groups[0]) if optimizers else None
        self._probes: dict[tuple[int, int, torch.dtype], Mapping[str, Any] | None] = {}

    def of(self, parameter: Tensor) -> int:
        if nn.parameter.is_lazy(parameter):
            return 0
        if home := self._homes.get(id(parameter)) or self._by_rank.get(parameter.ndim, self._fallback):
            optimizer, group = home
            if state := optimizer.state.get(parameter):
                return sum(map(_bytes, _leaves(state)))
            shape, key = _PROBE_SIZES[: parameter.ndim], (id(group), parameter.ndim, parameter.dtype)
            if key not in self._probes:
                self._probes[key] = fresh_state(optimizer, group, shape, parameter.dtype)
            if (probe := self._probes[key]) is not None and len(shape) == parameter.ndim:
                axes = list(zip(shape, local(parameter).shape, strict=True))
                return sum(_scaled(moment, axes) * moment.element_size() for moment in _leaves(probe))
        return 2 * _bytes(parameter)


def _leaves(state: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(state) if isinstance(leaf, Tensor)]


def _scaled(moment: Tensor, axes: list[tuple[int, int]]) -> int:
    return math.prod(real for length in moment.shape for probe, real in axes if length % probe == 0)


@dataclass(eq=False)
class _Saved:
    """Stands in the graph for a tensor that the backward pass would need, so that measuring costs no memory."""

    memory: tuple[object, int] | None


def activation_bytes(tree: Tree, trainable: Collection[str], example: Example) -> int:
    """What a forward pass in training mode leaves in memory for the backward pass, with its output."""
    known: Any = WeakIdKeyDictionary()  # by storage: a token and the size, or None for what is there without the step
    alive: weakref.WeakSet[_Saved] = weakref.WeakSet()

    def note(tensor: Tensor, *, counts: bool = True) -> _Saved:
        if (tensor := local(tensor)).layout != torch.strided:
            return _Saved(None)
        storage = tensor.untyped_storage()
        alive.add(saved := _Saved(known.setdefault(storage, (object(), storage.nbytes()) if counts else None)))
        return saved

    def run(model: nn.Module, inputs: Any) -> Any:
        for tensor in (*_tensors(inputs), *model.parameters(), *model.buffers()):
            note(tensor, counts=False)
        if example.forward is not None:
            return example.forward(model, inputs)
        return call_with(model, inputs)

    def refuse(_: object) -> Tensor:
        raise RuntimeError("it runs a backward pass of its own")

    is_keywords = isinstance(example.inputs, Mapping) and example.forward is None
    with observing_training(tree.model, gradients=True), ExitStack() as stack:
        for name, parameter in tree.parameters.items():
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(name in trainable)
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(note, refuse))
        try:
            output = Example(dict(example.inputs) if is_keywords else example.inputs, run).call(tree.root.module)
        except Exception as error:
            raise WorkbenchError(
                f"The activations cannot be measured: in training mode, the model fails ({describe_error(error)}). "
                "If it needs labels, put them in the example inputs, or pass batch= and loss=."
            ) from error
        returned = [note(tensor) for tensor in _tensors(output)]
        return sum(size for _, size in {each.memory for each in (*alive, *returned) if each.memory})


def _tensors(value: Any, depth: int = _DEEPEST_NESTING) -> Iterator[Tensor]:
    """With those of a decoder's cache, which a model may fill even as it trains."""
    if isinstance(value, Tensor):
        yield value
    elif depth and not isinstance(value, nn.Module | type):
        members = value if isinstance(value, list | tuple | Mapping) else getattr(value, "__dict__", ())
        for member in members.values() if isinstance(members, Mapping) else members:
            yield from _tensors(member, depth - 1)
