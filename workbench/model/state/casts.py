"""The hooks that cast inputs and outputs around a model in half precision."""

from typing import Any

import torch
from torch import nn

from workbench.model.structure.tree import Tree
from workbench.tensors.batches import to_precision


class CastInputs:
    """A forward pre-hook. Pickled models name this class and the next, so they must stay as they are."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return to_precision((args, kwargs), self.dtype)


class CastOutput:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        return to_precision(output, self.dtype)


def half_dtype(tree: Tree) -> torch.dtype | None:
    """The dtype that `HalfModel` has given the model, if it has."""
    hooks = tree.root.module._forward_pre_hooks.values()
    return next((hook.dtype for hook in hooks if isinstance(hook, CastInputs)), None)
