"""Skips the part of a model that runs before the changed tensors, by remembering what its layers returned.

It works inside any function of the model, such as the user's metric, because it knows a call by its inputs.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from workbench.base.torch_private import pytree
from workbench.model.running.example import output_tensors
from workbench.model.running.instance import wrap_forward
from workbench.tensors.checksum import checksums

CallAddress = tuple[int, ...]  # for each level of nested calls, how many came before it
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)


@dataclass
class _Memory:
    """Of one outermost call."""

    read: dict[int, int] = field(default_factory=dict)  # for the id of each of the model's tensors, its turn
    outputs: dict[CallAddress, tuple[Any, int, int]] = field(
        default_factory=dict
    )  # with the turns so far, and the bytes


@dataclass
class _Frame:
    place: CallAddress
    calls: int = 0
    is_pure: bool = True  # so far, it has done nothing but compute its output


class Reuse(TorchFunctionMode):
    def __init__(self, model: nn.Module, budget: int) -> None:
        super().__init__()
        self._model, self._budget, self._bytes = model, budget, 0
        self._memories: dict[Hashable, _Memory] = {}
        self._memory: _Memory | None = None  # None once a changed tensor has been read
        self._frames: list[_Frame] = []
        self._changed: set[int] = set()
        self._own: set[int] = set()
        self._turns = 0
        self._seen: set[int] = set()  # the model's tensors that any run was seen to read

    @property
    def saw_changes(self) -> bool:
        """False if a changed tensor may have been read out of sight, as by TorchScript. The run is then void."""
        return self._changed <= self._seen

    @contextmanager
    def before(self, changed: Iterable[Tensor]) -> Iterator[None]:
        """Inside, what runs before these tensors are read is remembered, or recalled. Only they may have changed.

        Use it inside `observing`.
        """
        self._changed = {id(tensor) for tensor in changed}
        self._own = {id(tensor) for tensor in (*self._model.parameters(), *self._model.buffers())}
        for memory in self._memories.values():
            first = min((turn for key, turn in memory.read.items() if key in self._changed), default=len(memory.read))
            self._forget(memory, [place for place, (_, turns, _) in memory.outputs.items() if turns > first])
        with ExitStack() as stack:
            for module in self._model.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    wrap_forward(module, self._call)
                if getattr(config := vars(module).get("config"), "use_cache", None) is True:
                    stack.callback(setattr, config, "use_cache", True)
                    config.use_cache = False  # type: ignore[union-attr]  # a block that fills a KV cache has to run
            with self:
                yield
        if not self.saw_changes:
            for memory in self._memories.values():
                self._forget(memory, list(memory.outputs))

    def __torch_function__(self, func: Any, types: Collection[type], args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_watching = self._memory is not None or not self.saw_changes
        if is_watching and (isinstance(result, Tensor) or getattr(func, "__name__", "") != "__get__"):
            for key in filter(self._own.__contains__, map(id, output_tensors((args, kwargs)))):
                if self._frames:
                    self._seen.add(key)
                if self._memory is not None:
                    self._memory.read.setdefault(key, len(self._memory.read))
                    self._turns = max(self._turns, self._memory.read[key] + 1)
                    self._memory = None if key in self._changed else self._memory
        return result

    def _call(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self._frames:
            self._memory, self._turns = self._memory_for(module, args, kwargs), 0
        outer = self._frames[-1] if self._frames else _Frame(())
        frame, outer.calls = _Frame((*outer.place, outer.calls)), outer.calls + 1
        outer.is_pure &= not (module._forward_hooks or module._forward_pre_hooks)
        if self._memory is not None and (known := self._memory.outputs.get(frame.place)):
            self._turns = max(self._turns, known[1])
            return _copied(known[0])
        state, versions = dict(vars(module)), _versions((args, kwargs)) if self._memory else []
        self._frames.append(frame)
        try:
            result = forward(*args, **kwargs)
        finally:
            self._frames.pop()
            self._memory = self._memory if self._frames else None
        if self._memory is not None:
            kept = len(state) == len(vars(module)) and all(vars(module).get(k) is v for k, v in state.items())
            outer.is_pure &= frame.is_pure and kept
            if frame.is_pure and kept and _is_data((*args, *kwargs.values()), closed=True):
                self._remember(self._memory, frame.place, result, versions == _versions((args, kwargs)))
        return result

    def _memory_for(self, module: nn.Module, args: Any, kwargs: Any) -> _Memory | None:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        if not _is_data(leaves) or torch.is_grad_enabled() or module.training:
            return None
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        others = [leaf for leaf in leaves if not isinstance(leaf, Tensor)]
        return self._memories.setdefault((id(module), str(structure), *others, *checksums(tensors)), _Memory())

    def _remember(self, memory: _Memory, place: CallAddress, result: Any, inputs_intact: bool) -> None:
        size = sum(tensor.nbytes for tensor in output_tensors(result) if not tensor.is_nested)
        if inputs_intact and _is_data(pytree.tree_leaves(result)) and self._bytes + size <= self._budget:
            self._forget(memory, [inner for inner in memory.outputs if inner[: len(place)] == place])
            memory.outputs[place] = (_copied(result), self._turns, size)
            self._bytes += size

    def _forget(self, memory: _Memory, places: list[CallAddress]) -> None:
        self._bytes -= sum(memory.outputs.pop(place)[2] for place in places)


def _is_data(values: Iterable[Any], *, closed: bool = False) -> bool:
    """Tensors and plain values. A list or a dict is not, since the layer may add to it; a tuple may be if `closed`."""
    return all(
        isinstance(value, (Tensor, *_PLAIN)) or (closed and isinstance(value, tuple) and _is_data(value, closed=True))
        for value in values
    )


def _versions(value: Any) -> list[Hashable]:
    """They change when a tensor is written to. Inference mode keeps no count of that."""
    return [checksums([tensor])[0] if tensor.is_inference() else tensor._version for tensor in output_tensors(value)]


def _copied(value: Any) -> Any:
    """What follows may work in place."""
    return pytree.tree_map_only(Tensor, torch.clone, value)
