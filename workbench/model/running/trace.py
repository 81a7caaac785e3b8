"""One run of a model on its example inputs: output shapes, multiply-adds, and what was called from where."""

import math
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from workbench.base.errors import WorkbenchError, describe_error
from workbench.model.running.example import Example, output_tensors
from workbench.model.running.observing import observing, unfused_attention
from workbench.model.running.skipped_products import for_shapes
from workbench.model.structure.tree import Layer, Tree
from workbench.tensors.chunks import Shape

if TYPE_CHECKING:
    from torch.utils.flop_counter import FlopCounterMode


@dataclass
class Trace:
    """By layer path. A layer that ran twice has its last shape and the cost of both calls."""

    run_order: list[str] = field(default_factory=list)
    input_shapes: dict[str, Shape] = field(default_factory=dict)
    output_shapes: dict[str, Shape] = field(default_factory=dict)
    multiply_adds: Counter[str] = field(default_factory=Counter)  # with all that is under the layer
    calls: Counter[tuple[str, str]] = field(default_factory=Counter)  # (layer, torch function that it called itself)
    outputs: list[Shape] = field(default_factory=list)


class RunError(WorkbenchError):
    """The model raised. `where` continues a sentence: "in layer 'fc' (RuntimeError: ...)"."""

    def __init__(self, where: str) -> None:
        super().__init__(
            f"The model rejects the example inputs {where}. Give a tensor, a tuple of arguments or a dict of "
            "keywords, or forward=fn(model, inputs)."
        )
        self.where = where


def trace(tree: Tree, example: Example) -> Trace:
    return for_shapes(tree.model, lambda: _trace(tree, example), example)


def _trace(tree: Tree, example: Example) -> Trace:
    counter = flop_counter()
    recorder = _Recorder(tree, counter.get_total_flops)
    with observing(tree.model), unfused_attention():
        for paths in tree.places.values():
            module = tree.layers[paths[0]].module
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                module.register_forward_pre_hook(recorder.enter)
                module.register_forward_hook(recorder.leave)
        try:
            with counter, recorder:
                output = example.call(tree.root.module)  # not the wrapper: DDP would wait for the other ranks
        except Exception as error:
            path = recorder.running[-1].path
            raise RunError(f"{f'in layer {path!r}' if path else 'in its forward'} ({describe_error(error)})") from error
    recorder.charge()
    recorder.trace.outputs = [tuple(tensor.shape) for tensor in output_tensors(output)]
    return recorder.trace


def flop_counter() -> "FlopCounterMode":
    from torch.utils.flop_counter import FlopCounterMode  # slow to import

    counter = FlopCounterMode(display=False, custom_mapping=_missing_formulas())
    counter.mod_tracker = _NoTracker()  # type: ignore[assignment]
    return counter


class _NoTracker(nullcontext[None]):
    """In place of the counter's own module hooks, which fail on a view of a parameter made without gradients."""

    parents = frozenset(["Global"])


class _Recorder(TorchFunctionMode):
    def __init__(self, tree: Tree, flops_so_far: Callable[[], int]) -> None:
        super().__init__()
        self.trace = Trace()
        self.running: list[Layer] = [tree.root]
        self._tree = tree
        self._flops_so_far = flops_so_far
        self._charged = 0
        self._visits: Counter[str] = Counter()

    def __torch_function__(self, func: Any, types: Collection[type], args: Any = (), kwargs: Any = None) -> Any:
        self.trace.calls[self.running[-1].path, getattr(func, "__name__", "").rstrip("_")] += 1
        return func(*args, **(kwargs or {}))

    def charge(self) -> None:
        """Put the work since the last hook on the running layer and its parents."""
        total = self._flops_so_far()
        layer: Layer | None = self.running[-1]
        while layer is not None and total > self._charged:
            self.trace.multiply_adds[layer.path] += (total - self._charged) // 2
            layer = layer.parent
        self._charged = total

    def enter(self, module: nn.Module, args: Any) -> None:
        self.charge()
        path = next_place(self._tree, module, self.running[-1].path, self._visits)
        self.running.append(self._tree.layers[path])
        self.trace.run_order.append(path)
        _note_shape(self.trace.input_shapes, path, args)

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self.charge()
        while (layer := self.running.pop()).module is not module:
            pass  # the model caught an error from a layer, which so never left
        _note_shape(self.trace.output_shapes, layer.path, output)


def next_place(tree: Tree, module: nn.Module, caller: str, visits: Counter[str]) -> str:
    """The path to count a call under. For a shared module, it is the next of its places under the caller."""
    paths = tree.places[id(module)]
    path = min([path for path in paths if path.startswith(caller + ".")] or paths, key=visits.__getitem__)
    visits[path] += 1
    return path


def main_shape(value: Any) -> Shape | None:
    """That of the first tensor in it that is not a scalar."""
    tensors = [tensor for tensor in output_tensors(value) if not tensor.is_nested]
    return tuple(next((tensor for tensor in tensors if tensor.ndim), tensors[0]).shape) if tensors else None


def _note_shape(shapes: dict[str, Shape], path: str, value: Any) -> None:
    if (shape := main_shape(value)) is not None:
        shapes[path] = shape


def _missing_formulas() -> dict[Any, Callable[..., int]]:
    """Operators that PyTorch's counter leaves out. Each formula gets shapes in place of tensors."""

    def attention(query: Shape, key: Shape, value: Shape, *_: Any, **__: Any) -> int:
        return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])

    def recurrent_layer(inputs: Shape, input_weight: Shape, hidden_weight: Shape, *_: Any, **__: Any) -> int:
        return 2 * math.prod(inputs[:-1]) * (math.prod(input_weight) + math.prod(hidden_weight))

    def recurrent_stack(inputs: Shape, weights: list[Shape], *_: Any, **__: Any) -> int:
        return 2 * math.prod(inputs[:-1]) * sum(math.prod(shape) for shape in weights if len(shape) == 2)

    def grouped_product(left: Shape, right: Shape, *_: Any, **__: Any) -> int:
        return 2 * math.prod(left) * right[-1] // (left[0] if len(left) > len(right) else 1)

    aten = torch.ops.aten
    # Fused experts. transformers defines its operator on import, for devices that lack PyTorch's.
    grouped = getattr(aten, "_grouped_mm", None), getattr(torch.ops.transformers, "grouped_mm_fallback", None)
    return {
        **{operator: grouped_product for operator in grouped if operator is not None},
        aten._scaled_dot_product_flash_attention_for_cpu: attention,
        aten.mkldnn_rnn_layer: recurrent_layer,
        aten._cudnn_rnn: recurrent_stack,
    }
