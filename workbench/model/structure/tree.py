"""A model's layers and tensors by name. Names ignore the wrappers that parallelism and compilation add."""

import contextvars
import functools
import itertools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workbench.base.errors import WorkbenchError, did_you_mean
from workbench.base.torch_private import registered
from workbench.model.structure.wrappers import COMPILED, WRAPPED_CHILD

MAX_DEPTH = 200
MAX_LAYERS = 1_000_000


@functools.lru_cache(maxsize=4096)
def class_names(cls: type) -> frozenset[str]:
    """The short and the qualified name of a class and its bases. Matching by name needs no import."""
    return frozenset(name for base in cls.__mro__ for name in (base.__name__, qualified_name(base)))


def qualified_name(cls: type) -> str:
    if getattr(nn, cls.__name__, None) is cls:
        return f"torch.nn.{cls.__name__}"
    return f"{cls.__module__}.{cls.__qualname__}"


def own_tensors(module: nn.Module) -> list[Tensor]:
    """Its parameters and buffers, without those of its children. No method of the module is called."""
    return [each for each in (*module._parameters.values(), *module._buffers.values()) if each is not None]


def class_forward(module: nn.Module) -> Any:
    """The `forward` that its class defines. None for TorchScript, whose class raises when asked."""
    return getattr(type(module), "forward", None)


@functools.lru_cache(maxsize=4096)
def _wrapper_key(cls: type) -> str | None:
    return next((key for name, key in WRAPPED_CHILD.items() if name in class_names(cls)), None)


def _wrapped(module: nn.Module) -> tuple[str, nn.Module] | None:
    key = _wrapper_key(type(module))  # type: ignore[arg-type]
    if key is None or (inner := registered(module._modules, key)) is None:
        return None
    return key, inner


def unwrap(module: nn.Module) -> nn.Module:
    while inside := _wrapped(module):
        module = inside[1]
    return module


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def is_within(name: str, path: str) -> bool:
    return not path or name == path or name.startswith(path + ".")


@dataclass(slots=True, eq=False)
class Layer:
    """One place in the tree. A module that is used under several parents has a place under each."""

    path: str
    module: nn.Module
    parent: "Layer | None"
    holder: nn.Module | None  # with `key`, where a replacement goes: the parent, or a wrapper
    key: str
    children: "list[Layer]"
    tensors: "list[Slot]"

    @property
    def name(self) -> str:
        return self.path[len(self.parent.path) :].lstrip(".") if self.parent else ""

    def walk(self) -> "Iterator[Layer]":
        """This layer and all under it, parents first."""
        pending = [self]
        while pending:
            layer = pending.pop()
            yield layer
            pending += reversed(layer.children)

    def ancestors(self) -> "list[Layer]":
        """Nearest first."""
        return [self.parent, *self.parent.ancestors()] if self.parent else []

    def parameters(self) -> "list[Slot]":
        return [slot for layer in self.walk() for slot in layer.tensors if slot.is_parameter]


class Slot(NamedTuple):
    """One name of a parameter or a buffer. A tied tensor has several."""

    name: str
    module: nn.Module
    path: str
    key: str
    tensor: Tensor
    is_parameter: bool


def is_saved(slot: Slot) -> bool:
    """Whether the state dict has it."""
    return slot.is_parameter or slot.key not in slot.module._non_persistent_buffers_set


class Tree:
    """The structure of a model at one moment. `layers` and `tensors` are in definition order."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise WorkbenchError(f"The model must be a torch.nn.Module, but it is a {type(model).__name__}.")
        self.model = model
        self.layers: dict[str, Layer] = {}
        self.tensors: dict[str, Slot] = {}
        self.memo: dict[Hashable, Any] = {}  # for what others work out from the whole structure
        self.root = self._add("", model, None, None, "", set())

    def _add(
        self, path: str, module: nn.Module, parent: Layer | None, holder: nn.Module | None, key: str, above: set[int]
    ) -> Layer:
        if len(above) > MAX_DEPTH or len(self.layers) >= MAX_LAYERS:
            raise WorkbenchError(f"A model may have up to {MAX_LAYERS:,} layers, nested up to {MAX_DEPTH} deep.")
        beside: list[tuple[nn.Module, str, nn.Module | None]] = []
        while inside := _wrapped(module):
            beside += [(module, name, child) for name, child in module._modules.items() if name != inside[0]]
            if inside[0] != COMPILED:  # a compiled wrapper keeps calling the module that it was made for
                holder, key = module, inside[0]
            module = inside[1]
        layer = self.layers[path] = Layer(path, module, parent, holder, key, [], [])
        prefix = path + "." if path else ""
        for is_parameter, tensors in ((True, module._parameters), (False, module._buffers)):
            for name, tensor in tensors.items():
                if tensor is not None:
                    slot = self.tensors[prefix + name] = Slot(prefix + name, module, path, name, tensor, is_parameter)
                    layer.tensors.append(slot)
        if module._modules or beside:
            above.add(id(module))
            for owner, name, child in [(module, name, child) for name, child in module._modules.items()] + beside:
                if child is not None and id(child) not in above:
                    layer.children.append(self._add(prefix + name, child, layer, owner, name, above))
            above.discard(id(module))
        return layer

    def layer(self, path: str) -> Layer:
        if not isinstance(path, str) or path not in self.layers:
            raise WorkbenchError(f"No layer is named {path!r}.{did_you_mean(str(path), self.layers)}")
        return self.layers[path]

    @functools.cached_property
    def aliases(self) -> dict[int, list[Slot]]:
        """Every slot of each tensor, by the tensor's id."""
        found: dict[int, list[Slot]] = {}
        for slot in self.tensors.values():
            found.setdefault(id(slot.tensor), []).append(slot)
        return found

    @functools.cached_property
    def places(self) -> dict[int, list[str]]:
        """Every path of each module, by the module's id."""
        found: dict[int, list[str]] = {}
        for path, layer in self.layers.items():
            found.setdefault(id(layer.module), []).append(path)
        return found

    @functools.cached_property
    def parameters(self) -> dict[str, Tensor]:
        """Each parameter once, under its first name."""
        return distinct(slot for slot in self.tensors.values() if slot.is_parameter)

    def first_name(self, tensor: Tensor) -> str:
        return self.aliases[id(tensor)][0].name

    def layers_in(self, names: frozenset[str]) -> list[Layer]:
        return [self.layers[name] for name in self._in_order(names, "layers")]

    def slots_in(self, names: frozenset[str]) -> list[Slot]:
        return [self.tensors[name] for name in self._in_order(names, "tensors")]

    def _in_order(self, names: frozenset[str], kind: str) -> list[str]:
        """A few names cost little, however large the tree."""
        every = getattr(self, kind)
        if 8 * len(names) > len(every):
            return [name for name in every if name in names]
        if kind not in self.memo:
            self.memo[kind] = {name: position for position, name in enumerate(every)}
        return sorted((name for name in names if name in every), key=self.memo[kind].__getitem__)


_unchanging = contextvars.ContextVar[Tree | None]("unchanging", default=None)


def current_tree(model: nn.Module) -> Tree:
    known = _unchanging.get()
    return known if known is not None and known.model is model else Tree(model)


@contextmanager
def unchanging(tree: Tree | None) -> Iterator[None]:
    """A promise that the structure stays as it is in this block, so that `current_tree` need not walk the model."""
    token = _unchanging.set(tree)
    try:
        yield
    finally:
        _unchanging.reset(token)


def distinct(slots: "Iterator[Slot] | list[Slot]") -> dict[str, Tensor]:
    """Each tensor once, under the first of the given names."""
    first: dict[int, Slot] = {}
    for slot in slots:
        first.setdefault(id(slot.tensor), slot)
    return {slot.name: slot.tensor for slot in first.values()}


def device_of(model: nn.Module) -> torch.device | None:
    """The device of the first parameter or buffer, if there is one."""
    return next((tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())), None)
