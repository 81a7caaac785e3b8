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
    """For the layer that is defined first. If another could feed it, then also for the first that none could feed."""
    layers = [module for module in model.modules() if isinstance(module, ConvNd | nn.Linear | nn.Embedding)]
    made = {getattr(each, name, None) for each in layers for name in ("out_features", "out_channels", "embedding_dim")}
    unfed = [each for each in layers if getattr(each, "in_features", getattr(each, "in_channels", -1)) not in made]
    for first in dict.fromkeys(layers[:1] + unfed[:1]):
        yield from _inputs_for(first, model)


def _inputs_for(first: Any, model: nn.Module) -> Iterator[Any]:
    generator = torch.Generator().manual_seed(0)
    if isinstance(first, nn.Embedding):
        tokens = torch.randint(first.num_embeddings, (2, 8), generator=generator, device="cpu")
        yield tokens
        yield {"input_ids": tokens, "decoder_input_ids": tokens}
        return
    shapes: list[tuple[int, ...]] = []
    if isinstance(first, nn.Linear):
        shapes = [(2, first.in_features), (2, 8, first.in_features)]
    else:
        sides = {1: [1024, 16000], 2: [64, 32, 28, 224, *_declared_sides(model)], 3: [16, 32]}[len(first.kernel_size)]
        shapes = [(1, first.in_channels, *[side] * len(first.kernel_size)) for side in dict.fromkeys(sides)]
    for shape in shapes:
        yield torch.randn(shape, generator=generator, device="cpu").to(next(first.parameters()).dtype)


def _declared_sides(model: nn.Module) -> Iterator[int]:
    for module in model.modules():
        for name in ("img_size", "image_size"):
            side = vars(module).get(name)
            if isinstance(side := side[0] if isinstance(side, tuple | list) and side else side, int):
                yield side
