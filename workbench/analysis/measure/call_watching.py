"""Following a run from call to call, through layers and the torch functions that they use."""

import functools
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from workbench.base.errors import describe_error
from workbench.model.running.example import Example
from workbench.model.running.instance import wrap_forward
from workbench.model.running.trace import RunError, next_place
from workbench.model.structure.tree import Tree


class CallKey(NamedTuple):
    """Tells a call from the others of its caller, in the same way in every run."""

    path: str  # of the layer that is called, or that calls the function
    function: str
    earlier: int = 0  # how many like it the caller has made


class CallWatcher(TorchFunctionMode):
    """Serves one run. Subclasses hear of each call but the model's own, and what they do meanwhile is not watched."""

    def __init__(self, tree: Tree) -> None:
        super().__init__()
        self.tree = tree
        self.paused = False
        self._open: list[tuple[str, Counter[tuple[str, str]]]] = [("", Counter())]
        self._visits: Counter[str] = Counter()
        self._failed_in: str | None = None

    def entered(self, key: CallKey, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise NotImplementedError

    def left(self, args: tuple[Any, ...], output: Any) -> Any:
        """Returns the output, or what the model should go on with in its place."""
        raise NotImplementedError

    def run(self, example: Example) -> Any:
        """Call it inside `observing`, which takes the hooks off again."""
        for path, *_ in self.tree.places.values():
            module = self.tree.layers[path].module
            if not path:
                continue
            if not isinstance(module, torch.jit.ScriptModule):
                # Outermost, since other hooks, such as LoRA's, are part of the layer.
                module.register_forward_pre_hook(self._enter_layer, prepend=True, with_kwargs=True)
                module.register_forward_hook(self._leave_layer, always_call=True)
            elif hasattr(module, "forward"):
                wrap_forward(module, self._call_script)
        try:
            with self:
                return example.call(self.tree.root.module)
        except Exception as error:
            where = f"in layer {self._failed_in!r}" if self._failed_in else "in its forward"
            raise RunError(f"{where} ({describe_error(error)})") from error

    def __torch_function__(self, func: Any, types: Collection[type], args: Any = (), kwargs: Any = None) -> Any:
        if self.paused:
            return func(*args, **(kwargs or {}))
        self._enter(self._open[-1][0], _function_name(func), args, kwargs or {})
        output = None
        try:
            output = func(*args, **(kwargs or {}))
        finally:
            output = self._leave(args, output)
        return output

    def _enter_layer(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._enter(next_place(self.tree, module, self._open[-1][0], self._visits), "", args, kwargs)

    def _leave_layer(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        self._failed_in = (self._failed_in or self._open[-1][0]) if output is None else None
        return self._leave(args, output)

    def _call_script(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._enter_layer(module, args, kwargs)
        output = None
        try:
            output = forward(*args, **kwargs)
        finally:
            output = self._leave_layer(module, args, output)
        return output

    def _enter(self, path: str, function: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        made = self._open[-1][1]
        key = CallKey(path, function, made[path, function])
        made[path, function] += 1
        self._open.append((path, Counter()))
        self.paused = True
        self.entered(key, args, kwargs)
        self.paused = False

    def _leave(self, args: tuple[Any, ...], output: Any) -> Any:
        self._open.pop()
        self.paused = True
        output = self.left(args, output)
        self.paused = False
        return output


def _function_name(function: Any) -> str:
    name = getattr(function, "__name__", "") or type(function).__name__
    if name == "__get__":  # a property, such as `T`
        name = getattr(function.__self__, "__name__", name)
    return _plain(name)


@functools.cache
def _plain(name: str) -> str:
    """The same for `a + b`, `a += b`, `1 + a` and `aten.add.Tensor`."""
    if name.startswith(("__r", "__i")) and hasattr(torch.Tensor, f"__{name[3:]}"):
        name = name[3:]
    return name.partition(".")[0].strip("_")
