"""Finding the layer whose output goes into a norm, and nowhere else."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from workbench.model.running.example import Example, output_tensors
from workbench.model.running.observing import observing
from workbench.model.structure import kinds
from workbench.model.structure.kinds import runs_in_order
from workbench.model.structure.tree import Layer, Tree

Feeders = dict[str, Layer | str]  # by the norm's path: the layer, or why there is none
_NONE_BEFORE = "its input does not come straight from one conv or linear layer"


def feeders_by_order(norms: list[Layer]) -> Feeders:
    """With no inputs, only neighbors in a Sequential are sure to feed each other."""
    found: Feeders = {}
    for norm in norms:
        siblings = norm.parent.children if norm.parent and runs_in_order(norm.parent.module) else [norm]
        before = siblings[siblings.index(norm) - 1] if siblings.index(norm) else None
        is_sure = before is not None and kinds.is_conv(before.module)
        found[norm.path] = before if before and is_sure else "only example inputs can show what feeds it"
    return found


@dataclass
class _LayerOutput:
    tensor: Tensor  # kept alive, so that its id stays its own
    source: nn.Module
    readers: set[nn.Module | None] = field(default_factory=set)  # None stands for anything but a norm


class _Readers(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.outputs: dict[int, _LayerOutput] = {}
        self.sources: dict[nn.Module, set[nn.Module | None]] = {}
        self._norm: nn.Module | None = None

    def __torch_function__(self, func: Any, types: Collection[type], args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if output_tensors(result) or getattr(func, "__name__", "") == "__setitem__":  # asking for a shape reads nothing
            self.read([args, kwargs])
        return result

    def read(self, values: Any) -> None:
        for tensor in output_tensors(values):
            if id(tensor) in self.outputs:
                self.outputs[id(tensor)].readers.add(self._norm)

    def made(self, module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            self.outputs[id(output)] = _LayerOutput(output, module)

    def enter(self, norm: nn.Module, args: Any) -> None:
        known = self.outputs.get(id(args[0])) if args else None
        # A linear layer's channels are on the last axis, and a norm's on the second.
        fits = known is not None and (kinds.is_conv(known.source) or known.tensor.ndim == 2)
        self.sources.setdefault(norm, set()).add(known.source if known and fits else None)
        self._norm = norm

    def leave(self, *_: Any) -> None:
        self._norm = None


def feeders_by_running(tree: Tree, example: Example, norms: list[Layer]) -> Feeders:
    readers = _Readers()
    with observing(tree.model):
        for module in filter(kinds.is_quantizable, tree.model.modules()):
            module.register_forward_hook(readers.made)
        for norm in norms:
            norm.module.register_forward_pre_hook(readers.enter)
            norm.module.register_forward_hook(readers.leave)
        with readers:
            readers.read(example.call(tree.root.module))
    read_by: dict[nn.Module, set[nn.Module | None]] = {}
    for output in readers.outputs.values():
        read_by.setdefault(output.source, set()).update(output.readers)
    found: Feeders = {}
    for norm in norms:
        sources = list(readers.sources.get(norm.module, ()))
        if len(sources) != 1 or sources[0] is None:
            found[norm.path] = _NONE_BEFORE if sources else "it does not run on the example inputs"
        elif read_by[sources[0]] != {norm.module}:
            found[norm.path] = "the output of the layer before it is also used elsewhere"
        else:
            found[norm.path] = tree.layers[tree.places[id(sources[0])][0]]
    return found
