"""Which layers the model calls in both modes. In training, Mamba hands their weights to a fused kernel instead."""

from collections import Counter
from contextlib import AbstractContextManager
from typing import Any

from workbench.model.running.context import ModelContext
from workbench.model.running.example import Example
from workbench.model.running.observing import observing
from workbench.model.running.training_mode import observing_training
from workbench.model.structure import kinds
from workbench.model.structure.tree import Tree


def always_called(context: ModelContext, tree: Tree) -> list[str] | None:
    """The run order, less the layers whose weight other code takes only in training. None without a run.

    The kernel may be missing on this device, and the layer be called after all, so it is the reads that are counted.
    """
    if context.example is None or (trace := context.trace_if_it_runs(tree)) is None:
        return None
    try:
        taken = _read_outside(tree, context.example, observing_training(tree.model))
        taken -= _read_outside(tree, context.example, observing(tree.model)) if taken else set()
    except Exception:  # training may need targets, which the example inputs lack
        taken = set()
    return [path for path in trace.run_order if path not in taken]


def _read_outside(tree: Tree, example: Example, mode: AbstractContextManager[None]) -> set[str]:
    """The linear and conv layers whose `weight` is read while they are not running."""
    depths, read = Counter[str](), set[str]()

    class Parameters(dict[str, Any]):
        path = ""

        def __getitem__(self, key: str) -> Any:
            if key == "weight" and not depths[self.path]:
                read.add(self.path)
            return super().__getitem__(key)

    with mode:
        for path, layer in tree.layers.items():
            if kinds.is_quantizable(layer.module) and type(layer.module._parameters) is dict:
                vars(layer.module)["_parameters"] = watched = Parameters(layer.module._parameters)
                watched.path = path
                layer.module.register_forward_pre_hook(lambda *_, path=path: depths.update([path]), prepend=True)
                layer.module.register_forward_hook(lambda *_, path=path: depths.subtract([path]))
        example.call(tree.root.module)
    return read
