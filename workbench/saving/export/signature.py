"""A model and its example as an exporter wants them: arguments and keywords in, tensors in plain containers out."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from workbench.base.torch_private import pytree
from workbench.model.running.example import Example
from workbench.model.structure.tree import device_of

MARK = "exported_by_workbench"  # in each file, so that the next export may replace it
Leaves = tuple[type, ...]  # what a format can hold in an output


class ExportCall(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def of(example: Example, model: nn.Module) -> "ExportCall":
        inputs = dict(example.inputs) if isinstance(example.inputs, Mapping) else example.inputs
        if example.forward is not None:
            call = ExportCall((inputs,), {})
        else:
            call = ExportCall((), inputs) if isinstance(inputs, dict) else ExportCall(_as_tuple(inputs), {})
        return call.mapped(lambda tensor: tensor.detach().to(device_of(model)))

    def mapped(self, change: Callable[[Tensor], Any]) -> "ExportCall":
        return ExportCall(*pytree.tree_map_only(Tensor, change, (self.args, self.kwargs)))

    def copy(self) -> "ExportCall":
        """A layer may work in place. And one tensor given twice would be exported as one input."""
        return self.mapped(Tensor.clone)

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in pytree.tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Tensor)]

    def run(self, module: Callable[..., Any]) -> Any:
        args, kwargs = self.copy()
        return module(*args, **kwargs)


Runner = Callable[[ExportCall], list[Tensor]]


def input_names(call: ExportCall, model: nn.Module | None) -> list[str]:
    """A name for each tensor of the call: its keyword, or its parameter in the model's `forward`, then its keys."""
    parameters = inspect.signature(model.forward).parameters.values() if model is not None else ()
    known = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    if model is None:  # a forward function takes all inputs as one
        named = call.args[0] if isinstance(call.args[0], dict) else {"inputs": call.args[0]}
    else:
        named = {known[index] if index < len(known) else f"args_{index}": arg for index, arg in enumerate(call.args)}
    return list(named_tensors({**named, **call.kwargs}))


def _as_tuple(inputs: Any) -> tuple[Any, ...]:
    return inputs if isinstance(inputs, tuple) else (inputs,)


def plain(value: Any, leaves: Leaves, dropped: list[str], name: str = "output") -> Any:
    """The `leaves` of an output in dicts, lists and tuples, which load without the model's library."""
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        entries = {key: plain(item, leaves, dropped, str(key)) for key, item in value.items()}
        return {key: item for key, item in entries.items() if item is not None}
    if isinstance(value, list | tuple):
        items = [plain(item, leaves, dropped, f"{name}[{index}]") for index, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    if value is None or isinstance(value, leaves):
        return value
    dropped.append(name)
    return None


def is_plain(value: Any, leaves: Leaves) -> bool:
    if type(value) in (dict, list, tuple):
        return all(is_plain(item, leaves) for item in (value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, leaves)


class ExportWrapper(nn.Module):
    """Calls the model as its example says, and makes its output plain."""

    def __init__(self, model: nn.Module, example: Example, leaves: Leaves) -> None:
        super().__init__()
        self.model, self.training = model, False
        self._example, self._leaves = example, leaves

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._example.forward is None:
            return plain(self.model(*args, **kwargs), self._leaves, [])
        [inputs] = args
        if isinstance(self._example.inputs, MutableMapping):  # in its own class again, such as a tokenizer's
            inputs = copy.copy(self._example.inputs)
            inputs.update(args[0])
        return plain(self._example.forward(self.model, inputs), self._leaves, [])


def named_tensors(output: Any) -> dict[str, Tensor]:
    """The tensors of a plain output, named by their keys and positions."""
    named = {}
    for route, leaf in pytree.tree_flatten_with_path(output)[0]:
        if isinstance(leaf, Tensor):
            parts = [str(getattr(step, "key", getattr(step, "idx", ""))) for step in route]
            name = "_".join(parts if isinstance(output, dict) else ["output", *parts])
            while name in named:
                name += "_"
            named[name] = leaf
    return named
