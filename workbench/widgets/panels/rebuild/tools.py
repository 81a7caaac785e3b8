"""What the tools of the Rebuild tab share."""

import ast
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import traitlets
from torch import nn

from workbench.base.errors import WorkbenchError
from workbench.surgery.new_layers.adapters import ADAPTERS
from workbench.surgery.python_code import literal
from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.panel import Panel

T = TypeVar("T")
_MAX_TEXT = 2000
_LAYERS = (
    *("Dropout", "Dropout2d", "Linear", "Conv1d", "Conv2d", "ConvTranspose2d", "BatchNorm1d", "BatchNorm2d"),
    *("LayerNorm", "RMSNorm", "GroupNorm", "ReLU", "GELU", "SiLU", "Tanh", "Sigmoid", "Flatten"),
    *("AdaptiveAvgPool2d", "AvgPool2d", "MaxPool2d", "Upsample"),
)


class Tools(Panel):
    """`adapter` names a new layer, and `adapter_options` is its arguments as they would stand in a call."""

    adapter = traitlets.Unicode("Dropout").tag(sync=True)
    adapter_options = traitlets.Unicode("").tag(sync=True)

    _suggested = ("", "")  # an adapter, and the options that were filled in for it
    _kept: Mapping[str, tuple[Hashable, Any]] = {}

    def _remembered(self, tool: str, question: Hashable, compute: Callable[[], T]) -> T:
        """A tool's last slow result stays until the model or the question changes."""
        key = question, self.live.editor.revision
        if tool not in self._kept or self._kept[tool][0] != key:
            self._kept = {**self._kept, tool: (key, compute())}
        result: T = self._kept[tool][1]
        return result

    def _picked_layers(self, purpose: str) -> list[str]:
        if not (paths := [name for name in self.selection.roots if name and name in self.outline.tree.layers]):
            raise NothingPicked(f"Pick a layer in the tree to {purpose}.")
        return paths

    def _adapter_form(self, width: int | None, shape: Sequence[int] = ()) -> Block:
        """Until the user types their own, the options are the least that fits `width` channels."""
        if self.adapter != self._suggested[0] or self.adapter_options == self._suggested[1]:
            is_preset = not self._suggested[0] and self.adapter_options
            self._suggested = self.adapter, _suggestion(self.adapter, width, shape)
            self.adapter_options = self.adapter_options if is_preset else self._suggested[1]
        return blocks.stack(
            blocks.choice("adapter", "Layer", dict.fromkeys([*_LAYERS, *ADAPTERS, self.adapter]).keys()),
            blocks.entry("adapter_options", "Arguments", placeholder="name=value, …"),
        )

    def _adapter_arguments(self) -> dict[str, Any]:
        try:
            if len(self.adapter_options) > _MAX_TEXT:
                raise ValueError
            call = ast.parse(f"f({self.adapter_options})", mode="eval").body
            if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or call.args:
                raise ValueError
            return {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
        except (SyntaxError, ValueError, TypeError, RecursionError) as error:
            raise WorkbenchError(
                "Write the arguments by name, with plain values, as in: out_channels=64, kernel_size=(3, 1)"
            ) from error


class NothingPicked(WorkbenchError):
    """No fault, so it is shown as a hint."""


def _suggestion(adapter: str, width: int | None, shape: Sequence[int]) -> str:
    """Arguments with which the layer takes this input, and keeps its shape if it can."""
    factory = ADAPTERS.get(adapter) or getattr(nn, adapter, nn.Identity)
    values: dict[str, Any] = {"p": 0.1} if adapter.startswith("Dropout") else {}
    if factory is nn.Upsample:  # its signature has defaults for all, yet it runs only with a size or a factor
        values["scale_factor"] = 2
    if shape and factory in (nn.Linear, nn.LayerNorm, nn.RMSNorm):
        width = shape[-1]  # they work on the last axis, wherever the channels are
    elif len(shape) > 2 and (adapter not in ADAPTERS or adapter == "ConvReg"):
        width = shape[1]
    for name, parameter in inspect.signature(factory).parameters.items():
        if parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            is_width = name.endswith(("channels", "features", "shape", "dim", "width"))
            halves = "Pool" in adapter and name == "kernel_size" and min(shape[2:], default=2) > 1
            values[name] = (width or 1) if is_width else 2 if halves else 1
    return ", ".join(f"{name}={literal(value)}" for name, value in values.items())
