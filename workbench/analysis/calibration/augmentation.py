"""Synthetic calibration text from a causal LM, for when there is too little real text to refit the widest layer.

A refit needs no labels, since the teacher gives the targets. It only needs inputs that are varied enough.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from workbench.analysis.calibration.sweep import bytes_while_waiting
from workbench.analysis.calibration.weight_uses import ExecutionOrder
from workbench.analysis.measure.calibration_data import Batch, Calibration
from workbench.analysis.measure.continuation import is_causal_lm, sample_continuations
from workbench.base.errors import WorkbenchError
from workbench.base.formatting import counted
from workbench.model.running.example import Example, output_tensors
from workbench.model.structure.tree import unwrap

_TOKENS_PER_INPUT = 4  # of the widest layer. With more, synthetic text gains little.
_PASSAGE = 64  # tokens on one topic. Many short passages teach more than a few long ones, and are quicker to generate.
_RARE = 1e-3  # a token that makes up less of the text than this is no part of its style
_RENAMED = 0.5  # of the rare tokens of a prompt


class _Text(NamedTuple):
    batch: Batch
    ids: Tensor  # (samples, length)
    real: Tensor

    def rows(self) -> list[Tensor]:
        return [ids[real] for ids, real in zip(self.ids, self.real, strict=True)]


def augmented(model: nn.Module, execution: ExecutionOrder, calibration: Calibration, notes: list[str]) -> Calibration:
    """The calibration with synthetic batches after its own, if those are text and too few. The result is repeatable."""
    if not (calibration.augment and execution.uses and is_causal_lm(model)):
        return calibration
    texts = [text for batch in calibration.batches if (text := _text_of(batch))]
    templates = _templates(texts, execution, calibration) if len(texts) == len(calibration.batches) else []
    if not (shapes := [row for text in templates for row in text.rows()]):
        return calibration
    try:
        rows = iter(_generated(model, shapes, [row for text in texts for row in text.rows()], np.random.default_rng(0)))
    except WorkbenchError as error:
        notes.append(f"There is little calibration text for layers this wide, and none could be generated. {error}")
        return calibration
    extra = [
        _refilled(text, [next(rows) for _ in text.ids], number)
        for number, text in enumerate(templates, len(calibration.batches))
    ]
    notes.append(
        f"The calibration samples are few for layers this wide, so {counted(len(shapes), 'was', 'were')} "
        "synthesized, sampled from the model with their openings as prompts. To save that time, calibrate with "
        "augment=False."
    )
    return dataclasses.replace(calibration, batches=(*calibration.batches, *extra))


def _text_of(batch: Batch) -> _Text | None:
    """None unless the batch is token ids and their masks alone, with the samples first, which a model can generate."""
    inputs = batch.example.inputs
    if isinstance(inputs, Mapping):
        ids = inputs.get("input_ids")
    else:
        ids = inputs[0] if isinstance(inputs, tuple) and inputs else inputs
    if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.dtype not in (torch.int32, torch.int64):
        return None
    if batch.padding.sequence_first or batch.example.forward is not None:
        return None
    if any(each.shape != ids.shape for each in output_tensors(inputs)):
        return None
    real = next(iter(batch.padding.masks), torch.ones(ids.shape, dtype=torch.bool, device="cpu"))
    return _Text(batch, ids.cpu(), real) if real.shape == ids.shape else None


def _templates(texts: Sequence[_Text], execution: ExecutionOrder, calibration: Calibration) -> list[_Text]:
    """The batches whose shapes and masks the new ones take: as many as are needed, once each, and fit the budget."""
    tokens = [int(text.real.sum()) for text in texts]
    missing = _TOKENS_PER_INPUT * max(use.layout.inputs for use in execution.uses) - sum(tokens) * calibration.ranks
    sizes = [bytes_while_waiting(text.batch, execution.bytes_per_element(with_teacher=True)) for text in texts]
    room = calibration.activation_budget - sum(sizes)
    order = np.random.default_rng(0).permutation(len(texts)).tolist()  # they may be sorted by length
    found = []
    for position in order:
        room -= sizes[position]
        if missing <= 0 or room < 0:
            break
        missing -= tokens[position] * calibration.ranks
        found.append(texts[position])
    return found


def _generated(
    model: nn.Module, shapes: Sequence[Tensor], rows: Sequence[Tensor], generator: np.random.Generator
) -> list[Tensor]:
    """Each passage starts like the row's own but with other rare words, to keep the style and change the topic."""
    counts = torch.bincount(torch.cat(list(rows)))
    root: Any = unwrap(model)
    vocabulary = root.get_input_embeddings().weight.shape[0]
    # Some models generate nonsense unless the text starts with their BOS token.
    marked = int(len({int(row[0]) for row in rows if len(row)}) == 1)
    prompts, lengths, leads = [], [], []
    for row in shapes:
        for number, passage in enumerate(row.tensor_split(math.ceil(len(row) / _PASSAGE) or 1)):
            prompt, lead = passage[: math.ceil(len(passage) / 4)], row[: marked if number else 0]
            is_rare = counts[prompt] < _RARE * counts.sum()
            renamed = is_rare & torch.from_numpy(generator.random(len(prompt)) < _RENAMED)
            others = torch.from_numpy(generator.integers(vocabulary, size=len(prompt)))
            prompts.append(torch.cat([lead, others.where(renamed, prompt)]))
            lengths.append(len(lead) + len(passage))
            leads.append(len(lead))
    passages = sample_continuations(model, prompts, lengths, generator)
    joined = torch.cat([passage[lead:] for passage, lead in zip(passages, leads, strict=True)])
    return list(joined.split([len(row) for row in shapes]))


def _refilled(text: _Text, rows: list[Tensor], number: int) -> Batch:
    ids = text.ids.masked_scatter(text.real, torch.cat(rows).to(text.ids))
    example = text.batch.example
    inputs: Any = example.inputs
    if isinstance(inputs, Mapping):
        inputs = {**inputs, "input_ids": ids}
    else:
        inputs = (ids, *inputs[1:]) if isinstance(inputs, tuple) else ids
    return Batch(number, Example(inputs, example.forward), text.batch.padding, None, "generated")
