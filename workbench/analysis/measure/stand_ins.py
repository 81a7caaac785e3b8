"""Tells real example inputs from placeholders, and samples text from a causal LM where real text is short."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from workbench.analysis.measure.calibration_data import Batch
from workbench.analysis.measure.continuation import is_causal_lm, sample_continuations
from workbench.analysis.measure.padding import Padding, find_padding
from workbench.model.running.context import ModelContext
from workbench.model.running.example import Example, output_tensors
from workbench.model.running.quick_products import quick_products
from workbench.model.structure.tree import unwrap

_ROWS, _LENGTH = 16, 32  # generating takes a step for each position, however many rows there are
_SLIGHT = 0.1  # a correlation far below that of neighboring pixels or audio samples
_DRAWS = ((0.0, 1.0), (0.5, 12**-0.5))  # the mean and deviation of torch.randn and of torch.rand


def example_batch(context: ModelContext, purpose: str) -> Batch:
    example = context.require_example(purpose)
    return Batch(0, example, find_padding(context.tree(), example.inputs), example.inputs)


def main_input(example: Example) -> Tensor | None:
    """The tensor that holds the samples, as opposed to their masks or time steps."""
    if isinstance(example.inputs, Mapping) and isinstance(ids := example.inputs.get("input_ids"), Tensor):
        return ids
    return max(output_tensors(example.inputs), key=Tensor.numel, default=None)


def is_placeholder(example: Example) -> bool:
    """Whether the inputs are constant or white noise. Random token ids pass for real."""
    if (values := main_input(example)) is None or values.is_nested or values.layout != torch.strided:
        return False
    if values.is_meta or not values.numel() or bool((values == values.flatten()[0]).all()):
        return True
    if not values.is_floating_point():
        return False
    values, chance = values.detach().float(), max(_SLIGHT, 4 / values.numel() ** 0.5)  # four standard errors
    mean, deviation = float(values.mean()), float(values.std())
    # Real features need not resemble their neighbors, so rows of them must also have the moments of a random draw.
    if values.ndim < 3 and not any(max(abs(mean - m), abs(deviation - d)) < chance * d for m, d in _DRAWS):
        return False
    scaled = (values - mean) / deviation
    lines = (scaled.movedim(axis, 0) for axis in range(1, values.ndim) if values.shape[axis] > 1)
    return all(abs(float((each[1:] * each[:-1]).mean())) < chance for each in lines)


def reads_plain_text(model: nn.Module, example: Example) -> bool:
    """Whether this is a causal LM that is given token ids and their masks alone, and so can write its own inputs."""
    ids = main_input(example)
    if ids is None or ids.ndim != 2 or ids.dtype not in (torch.int32, torch.int64) or example.forward is not None:
        return False
    return is_causal_lm(model) and all(each.shape == ids.shape for each in output_tensors(example.inputs))


def sampled_text(model: nn.Module, seed: int) -> Batch:
    """Text from the model's own distribution. The same weights and seed give the same text."""
    root: Any = unwrap(model)
    config, vocabulary = root.config.get_text_config(), root.get_input_embeddings().weight.shape[0]
    marks = (getattr(config, name, None) for name in ("bos_token_id", "eos_token_id"))
    start = next((mark for mark in marks if isinstance(mark, int) and 0 <= mark < vocabulary), 0)
    positions = getattr(config, "max_position_embeddings", None) or 0
    length = positions if 1 < positions < _LENGTH else _LENGTH
    # A random second token varies the topic, or a chat model would open every row alike. Low ids are common words.
    generator = np.random.default_rng(seed)
    seconds = generator.integers(vocabulary // 100, vocabulary // 10 + _ROWS, _ROWS) % vocabulary
    prompts = [torch.tensor([start, int(second)], device="cpu") for second in seconds]
    with quick_products(model):
        ids = torch.stack(sample_continuations(model, prompts, [length] * _ROWS, generator))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return Batch(0, Example(inputs), Padding(), inputs, "generated")
