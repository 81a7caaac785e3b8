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
from workbench.model.structure.tree import unwrap

_ROWS, _LENGTH = 16, 32  # generating takes a step for each position, however many rows there are
_FEWEST_VALUES = 256  # to judge by
_CORRELATED = 0.25  # four standard errors of the correlation of that many independent values


def example_batch(context: ModelContext, purpose: str) -> Batch:
    example = context.require_example(purpose)
    return Batch(0, example, find_padding(context.tree(), example.inputs), example.inputs)


def main_input(example: Example) -> Tensor | None:
    """The tensor that holds the samples, as opposed to their masks or time steps."""
    if isinstance(example.inputs, Mapping) and isinstance(ids := example.inputs.get("input_ids"), Tensor):
        return ids
    return max(output_tensors(example.inputs), key=Tensor.numel, default=None)


def is_placeholder(example: Example) -> bool:
    """Whether the inputs are constant, or are white noise in the shape of an image or a signal.

    Rows of features and token ids have no neighbours to compare, so random ones pass for real.
    """
    if (values := main_input(example)) is None or values.is_nested or values.layout != torch.strided:
        return False
    if values.is_meta or not values.numel() or bool((values == values.flatten()[0]).all()):
        return True
    if not values.is_floating_point() or values.ndim < 3 or values.numel() < _FEWEST_VALUES:
        return False
    centred = values.detach().float() - values.detach().float().mean()
    pairs = (centred.movedim(axis, 0) for axis in range(1, values.ndim) if values.shape[axis] > 1)
    return all(abs(float((each[1:] * each[:-1]).mean() / centred.square().mean())) < _CORRELATED for each in pairs)


def reads_plain_text(model: nn.Module, example: Example) -> bool:
    """Whether this is a causal LM that is given token ids and their masks alone, and so can write its own inputs."""
    ids = main_input(example)
    if ids is None or ids.ndim != 2 or ids.dtype not in (torch.int32, torch.int64) or example.forward is not None:
        return False
    return is_causal_lm(model) and all(each.shape == ids.shape for each in output_tensors(example.inputs))


def sampled_text(model: nn.Module, seed: int) -> Batch:
    """Text from the model's own distribution, with no prompt. The same weights and seed give the same text."""
    root: Any = unwrap(model)
    config, vocabulary = root.config.get_text_config(), root.get_input_embeddings().weight.shape[0]
    marks = (getattr(config, name, None) for name in ("bos_token_id", "eos_token_id"))
    start = next((mark for mark in marks if isinstance(mark, int) and 0 <= mark < vocabulary), 0)
    positions = getattr(config, "max_position_embeddings", None) or 0
    length = positions if 1 < positions < _LENGTH else _LENGTH
    prompts = [torch.tensor([start], device="cpu")] * _ROWS
    ids = torch.stack(sample_continuations(model, prompts, [length] * _ROWS, np.random.default_rng(seed)))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return Batch(0, Example(inputs), Padding(), inputs, "generated")
