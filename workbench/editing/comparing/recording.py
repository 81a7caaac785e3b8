"""One run of a model, with a copy of what every call of every layer returned."""

import errno
import tempfile
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn

from workbench.base.errors import WorkbenchError, describe_error
from workbench.checkpoints.stored import plain, raw_bytes
from workbench.model.running.example import Example
from workbench.model.running.nested import tensors_in
from workbench.model.running.observing import observing, unfused_attention
from workbench.model.running.trace import next_place
from workbench.model.structure.tree import Layer, Tree
from workbench.tensors.batches import named_tensors
from workbench.tensors.checksum import checksums
from workbench.tensors.chunks import empty_tensor
from workbench.tensors.comparing import TF32_EPS

IN_MEMORY = 1 << 27  # bytes of outputs; past this they all go to a temporary file


class Output(NamedTuple):
    key: str  # its place in a tuple or a dict
    shape: tuple[int, ...]
    dtype: torch.dtype
    offset: int
    nans: int


class OutputStore(tempfile.SpooledTemporaryFile[bytes]):
    """Equal values are kept once: a block returns what its last layer did, and two models agree until they part."""

    def __init__(self) -> None:
        super().__init__(IN_MEMORY, prefix="workbench-compare-")
        self._known: dict[Hashable, tuple[int, int]] = {}
        self._size = 0

    def keep(self, key: str, tensor: Tensor) -> Output:
        values = plain(tensor.to_padded_tensor(0) if tensor.is_nested else tensor).detach().cpu()
        data = raw_bytes(values.reshape(-1)).data
        identity = values.dtype, xxhash.xxh3_128_digest(data)
        if identity not in self._known:
            if self._size + len(data) > IN_MEMORY:
                self.rollover()
            self.seek(self._size)
            self.write(data)
            self._known[identity] = self._size, int(values.isnan().count_nonzero())
            self._size += len(data)
        return Output(key, tuple(values.shape), values.dtype, *self._known[identity])

    def values(self, output: Output) -> Tensor:
        values = empty_tensor(output.shape, output.dtype)
        self.seek(output.offset)
        self.readinto(raw_bytes(values.view(-1)).data)
        return values


@dataclass(eq=False)
class Call:
    layer: Layer
    outputs: list[Output]
    eps: float  # of the coarsest arithmetic up to here
    kept: list[dict[int, Tensor]] = field(default_factory=list)  # for each output, what a cut left of its axes


@dataclass
class Recording:
    """`calls` are in the order in which they end, so a block comes after its layers."""

    tree: Tree
    calls: list[Call] = field(default_factory=list)
    weights: dict[str, list[Any]] = field(default_factory=dict)  # the checksums of each layer's own parameters
    first_nan: str | None = None
    nan_in_inputs: bool = False


def record(
    tree: Tree, example: Example, store: OutputStore, who: str, disturb: Callable[[int, Any], Any] | None = None
) -> Recording:
    """`disturb` is given the number and the result of each call, and may return another result."""
    if meta := next((name for name, tensor in tree.parameters.items() if tensor.is_meta), None):
        raise WorkbenchError(f"{who} cannot be run, since {meta!r} is on the meta device. Load its weights first.")
    recorder = _OutputRecorder(tree, store, disturb)
    with observing(tree.model), unfused_attention():
        for paths in tree.places.values():
            module = tree.layers[paths[0]].module
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                module.register_forward_pre_hook(recorder.enter, with_kwargs=True)
                module.register_forward_hook(recorder.leave)
        try:
            output = example.call(tree.root.module)
            if not any(call.layer is tree.root for call in recorder.found.calls):  # forward= called another method
                recorder.add(tree.root, output)
        except Exception as error:
            if isinstance(error, OSError) and error.errno == errno.ENOSPC:
                raise WorkbenchError("The layers' outputs fill the temporary folder. Use smaller inputs.") from error
            place = f"in layer {path!r}" if (path := recorder.running[-1].path) else "in its forward"
            raise WorkbenchError(f"{who} rejects the example inputs {place} ({describe_error(error)}).") from error
    if disturb is None:
        sums = dict(zip(map(id, tree.parameters.values()), checksums(list(tree.parameters.values())), strict=True))
        for path, layer in tree.layers.items():
            recorder.found.weights[path] = [sums[id(slot.tensor)] for slot in layer.tensors if slot.is_parameter]
    return recorder.found


class _OutputRecorder:
    def __init__(self, tree: Tree, store: OutputStore, disturb: Callable[[int, Any], Any] | None) -> None:
        self.found = Recording(tree)
        self.running = [tree.root]
        self._store, self._disturb = store, disturb
        self._visits: Counter[str] = Counter()
        self._eps = 0.0

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        found, caller = self.found, self.running[-1]
        if found.first_nan is None and not found.nan_in_inputs and any(map(_has_nan, tensors_in((args, kwargs)))):
            found.nan_in_inputs = not self._visits
            found.first_nan = None if found.nan_in_inputs else caller.path  # its own code made it, between two layers
        self.running.append(found.tree.layers[next_place(found.tree, module, caller.path, self._visits)])

    def leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        while (layer := self.running.pop()).module is not module:
            pass  # the model caught an error from a layer, which so never left
        if self._disturb and (disturbed := self._disturb(len(self.found.calls), output)) is not None:
            output = disturbed
        self.add(layer, output)
        return output

    def add(self, layer: Layer, output: Any) -> None:
        found, keys = self.found, {id(tensor): key for key, tensor in named_tensors(output)}
        tensors = tensors_in(output, objects=True)
        outputs = [self._store.keep(keys.get(id(each), f"#{n}"), each) for n, each in enumerate(tensors)]
        self._eps = max([self._eps, *map(_eps, tensors)])
        found.calls.append(Call(layer, outputs, self._eps))
        if found.first_nan is None and not found.nan_in_inputs and any(each.nans for each in outputs):
            found.first_nan = layer.path


def _has_nan(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.layout == torch.strided and bool(tensor.isnan().any())


def _eps(tensor: Tensor) -> float:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return 0.0
    return max(torch.finfo(tensor.dtype).eps, TF32_EPS * (tensor.is_cuda and tensor.dtype == torch.float32))
