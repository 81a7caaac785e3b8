"""A model that returns intermediate outputs. It works by hooks, so the model need not be traceable."""

import numbers
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from workbench.analysis.measure.feature_maps import FeatureMaps
from workbench.base import arguments
from workbench.base.errors import WorkbenchError, quoted
from workbench.model.journal import Journal
from workbench.model.journal.sharing import note_shared
from workbench.model.running.context import ModelContext
from workbench.model.running.example import Example, output_tensors
from workbench.model.running.observing import observing
from workbench.model.structure.tree import Layer, Tree
from workbench.surgery.assembling.stages import feature_info_stages, stage_paths, tapped_layer
from workbench.surgery.parts import copied

_running = threading.local()  # by the token of each model that is being called in this thread, what it has collected


class _StopForward(Exception):
    """Ends the forward pass once every output is collected."""


class Tap:
    """The forward hook for one output. Pickled models name this class, so it must stay as it is."""

    def __init__(self, token: str, index: int, earlier_calls: int) -> None:
        self.token, self.index, self.earlier_calls = token, index, earlier_calls

    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        collected = getattr(_running, self.token, None)
        if collected is None:
            return
        calls, outputs = collected
        calls[self.index] += 1
        if calls[self.index] == self.earlier_calls + 1 and (tensors := output_tensors(output)):
            is_last = len(outputs) == len(calls) - 1
            outputs[self.index] = tensors[0] if is_last else tensors[0].clone()  # a later layer may work in place
            if is_last:
                raise _StopForward


class FeatureModel(nn.Module):
    """Takes the inputs of the model in `.model`, and returns the outputs of the layers in `paths`.

    `channels` and `strides` have an item for each, which is None where it is not known or has no meaning.
    """

    def __init__(self, model: nn.Module, paths: Sequence[str], keys: Sequence[str] | None, call: Any = None) -> None:
        super().__init__()
        self.model, self.paths, self.training = model, list(paths), model.training
        self.channels: list[int | None] = [None] * len(paths)
        self.strides: list[int | None] = [None] * len(paths)
        self._keys, self._call, self._token = keys, call, f"taps_{secrets.token_hex(8)}"

    def forward(self, *args: Any, **kwargs: Any) -> list[Tensor] | dict[str, Tensor]:
        outputs: dict[int, Tensor] = {}
        setattr(_running, self._token, ([0] * len(self.paths), outputs))
        try:
            with _leaving_no_module_open(), suppress(_StopForward):
                self.model(*args, **kwargs) if self._call is None else self._call(self.model, *args, **kwargs)
        finally:
            setattr(_running, self._token, None)
        if missing := [path for index, path in enumerate(self.paths) if index not in outputs]:
            raise WorkbenchError(f"{quoted(missing)} did not run on these inputs, or returned no tensor.")
        listed = [outputs[index] for index in range(len(self.paths))]
        return listed if self._keys is None else dict(zip(self._keys, listed, strict=True))

    def extra_repr(self) -> str:
        return f"paths={self.paths}, channels={self.channels}, strides={self.strides}"


@contextmanager
def _leaving_no_module_open() -> Iterator[None]:
    """The tracer of torch.export lists the modules that it is in, and does not expect an exception to leave them."""
    stack: Any = {}
    if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
        from torch.fx.experimental.proxy_tensor import get_proxy_mode

        stack = getattr(getattr(get_proxy_mode(), "tracer", None), "module_stack", {})
    depth = len(stack)
    yield
    while len(stack) > depth:
        stack.popitem()


def build_features(context: ModelContext, target: Any, *, as_dict: bool, share: bool) -> FeatureModel:
    tree = context.tree()
    paths, keys = chosen_paths(context, target)
    trace = context.trace(tree)
    model = copied(tree.root.module, {}, share=arguments.flag("share", share))
    call: Callable[..., Any] | None = context.example.forward if context.example else None
    features = FeatureModel(model, paths, keys or (paths if arguments.flag("as_dict", as_dict) else None), call)
    if share:
        note_shared(tree.root.module, features)
    twin, order = Tree(model), trace.run_order if trace else None
    tapped = [tapped_layer(tree.layers[path], order) for path in paths]
    for index, layer in enumerate(tapped):
        before = order[: order.index(layer.path)] if order else []
        earlier_calls = sum(tree.layers[path].module is layer.module for path in before)
        twin.layers[layer.path].module.register_forward_hook(Tap(features._token, index, earlier_calls))
    if context.example is None or trace is None:
        stated = [feature_info_stages(tree).get(path, {}) for path in paths]
        features.channels = [each.get("num_chs") for each in stated]
        features.strides = [each.get("reduction") for each in stated]
        return features
    outputs, maps = (
        _drop_the_rest(features, Example(context.example.inputs), set(trace.run_order)),
        FeatureMaps(tree, trace),
    )
    for index, (layer, output) in enumerate(zip(tapped, outputs, strict=True)):
        axis = maps.channel_axis(layer.path, output.shape)
        features.channels[index] = None if axis is None else output.shape[axis]
        features.strides[index] = maps.stride(layer.path, output.shape)
    return features


def chosen_paths(context: ModelContext, target: Any) -> tuple[list[str], list[str] | None]:
    """The paths in the order asked for, and their keys if a dict gave them."""
    if isinstance(target, Mapping):
        found = {key: chosen_paths(context, each)[0] for key, each in target.items()}
        if not found or any(len(paths) != 1 for paths in found.values()):
            raise WorkbenchError(f"Each key of the dict must stand for one layer, but they give {found}.")
        return [paths[0] for paths in found.values()], list(found)
    if isinstance(target, list | tuple | range) and len(target):
        return [path for each in target for path in chosen_paths(context, each)[0]], None
    if target is None:
        return stage_paths(context), None
    if isinstance(target, numbers.Integral) and not isinstance(target, bool):
        stages = stage_paths(context)
        if not -len(stages) <= int(target) < len(stages):
            raise WorkbenchError(f"There is no stage {target}. The {len(stages)} stages are {quoted(stages, 12)}.")
        return [stages[int(target)]], None
    selection = context.select(target)
    if tensors := [name for name in selection.roots if name not in selection._tree.layers]:
        raise WorkbenchError(f"{quoted(tensors)} is a tensor, and has no output. Name its layer.")
    return selection.roots, None


def _run(features: FeatureModel, example: Example) -> list[Tensor]:
    if features._call is not None:
        example = Example((example.inputs,))
    with observing(features):
        return output_tensors(example.call(features))


def _drop_the_rest(features: FeatureModel, example: Example, ran: set[str]) -> list[Tensor]:
    """Put Identity in the place of layers that run only after the last output. Returns the outputs on the example."""
    tree, needed = Tree(features.model), set[int]()
    with ExitStack() as hooks:
        for module in features.model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(lambda each, _: needed.add(id(each))))
        outputs = _run(features, example)

    def unneeded(layer: Layer) -> list[Layer]:
        if any(id(each.module) in needed for each in layer.walk()) or isinstance(
            layer.module, nn.ModuleList | nn.ModuleDict
        ):
            return [found for child in layer.children for found in unneeded(child)]
        return [layer] if layer.path in ran and any(each.tensors for each in layer.walk()) else []

    journal = Journal(features.model)
    with suppress(Exception), journal.atomic():  # if the model's code reads a later layer early on, they all stay
        for layer in unneeded(tree.root):
            if layer.holder is not None:
                journal.set_child(layer.holder, layer.key, nn.Identity().train(features.training))
        torch.testing.assert_close(_run(features, example), outputs, equal_nan=True)
    return outputs
