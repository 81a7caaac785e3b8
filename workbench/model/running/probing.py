"""Synthetic inputs, for edits that can do without the user's but are safer with some."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from workbench.base.torch_private import ConvNd
from workbench.model.running.context import ModelContext
from workbench.model.running.nested import tensors_in
from workbench.model.running.observing import observing
from workbench.model.running.runnable import RunnableModel


def with_inputs(context: ModelContext) -> ModelContext | None:
    """The context itself if it has example inputs, or else its model with synthetic ones that run, if any do."""
    if context.example is not None:
        return context
    tree = context.tree()
    for inputs in _guesses(tree.root.module):
        guessed = ModelContext(context.model, inputs)
        runnable = RunnableModel.of(guessed, tree, "")
        try:
            with observing(runnable.instance()):
                if tensors_in(runnable.run(), objects=True):
                    return guessed
        except Exception:  # any failure only means that the guess was wrong
            continue
    return None


def _guesses(model: nn.Module) -> Iterator[Any]:
    generator = torch.Generator().manual_seed(0)
    kinds = ConvNd | nn.Linear | nn.Embedding
    first = next((module for module in model.modules() if isinstance(module, kinds)), None)
    if isinstance(first, nn.Embedding):
        tokens = torch.randint(first.num_embeddings, (2, 8), generator=generator, device="cpu")
        yield tokens
        yield {"input_ids": tokens, "decoder_input_ids": tokens}
        return
    shapes: list[tuple[int, ...]] = []
    if isinstance(first, nn.Linear):
        shapes = [(2, first.in_features), (2, 8, first.in_features)]
    elif first is not None:
        sides = {1: [1024, 16000], 2: [64, 32, 28, 224, *_declared_sides(model)], 3: [16, 32]}[len(first.kernel_size)]
        shapes = [(1, first.in_channels, *[side] * len(first.kernel_size)) for side in dict.fromkeys(sides)]
    for shape in shapes:
        assert first is not None
        yield torch.randn(shape, generator=generator, device="cpu").to(next(first.parameters()).dtype)


def _declared_sides(model: nn.Module) -> Iterator[int]:
    for module in model.modules():
        for name in ("img_size", "image_size"):
            side = vars(module).get(name)
            if isinstance(side := side[0] if isinstance(side, tuple | list) and side else side, int):
                yield side
