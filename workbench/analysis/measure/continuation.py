"""Samples continuations from a causal LM of transformers."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from workbench.base.errors import WorkbenchError, describe_error
from workbench.base.progress import progress
from workbench.model.running.observing import observing
from workbench.model.running.snapshot import Snapshot
from workbench.model.structure.tree import device_of, unwrap

GENERATING = "Generating calibration text"
_TOKENS_AT_ONCE = 1 << 14  # which bounds the KV cache


def is_causal_lm(model: nn.Module) -> bool:
    root = unwrap(model)
    can_generate = getattr(root, "can_generate", None)
    is_decoder = not getattr(getattr(root, "config", None), "is_encoder_decoder", True)
    return is_decoder and callable(can_generate) and bool(can_generate())


def sample_continuations(
    model: nn.Module, prompts: Sequence[Tensor], lengths: Sequence[int], generator: np.random.Generator
) -> list[Tensor]:
    """Each prompt, continued to its length from the model's own distribution."""
    waiting = iter(sorted(range(len(prompts)), key=lambda row: -lengths[row]))
    parts = [[row, *itertools.islice(waiting, _TOKENS_AT_ONCE // max(1, lengths[row]))] for row in waiting]
    snapshot, found = Snapshot(model, faithful=True), list(prompts)
    with progress(GENERATING, sum(lengths[part[0]] for part in parts)) as step:
        for part in parts:
            instance = dataclasses.replace(snapshot.instance(), seed=int(generator.integers(1 << 32)))
            try:
                with observing(instance):
                    ids = _generate(snapshot.root, [prompts[row] for row in part], lengths[part[0]], step)
            except Exception as error:
                raise WorkbenchError(f"The model's generate() fails ({describe_error(error)}).") from error
            for row, generated in zip(part, ids, strict=True):
                found[row] = generated[: lengths[row]]
    return found


def _generate(root: Any, prompts: list[Tensor], length: int, step: Callable[[], object]) -> Tensor:
    """All rows start at the end of the shortest prompt, and the others are held to theirs while those last.

    Padding on the left would take short prompts' positions past `length`, and not every model masks it.
    """
    from transformers import GenerationConfig

    prompts = [
        each.long() if len(each) else torch.zeros(1, dtype=torch.long, device="cpu") for each in prompts
    ]  # all padding
    given = pad_sequence(prompts, batch_first=True, padding_value=-1).to(device_of(root))
    start = given[:, : min(map(len, prompts))]
    for _ in range(start.shape[1]):
        step()
    if start.shape[1] >= length:
        return start.cpu()

    def draw(ids: Tensor, scores: Tensor) -> Tensor:
        """By the inverse distribution function. generate() would draw a number for every token of the vocabulary."""
        step()
        sums = scores.softmax(1).cumsum_(1)
        if sums[:, -1].isnan().any():
            raise ValueError("the logits hold NaN")
        levels = (1 - torch.rand(len(sums), 1, device=sums.device)) * sums[:, -1:]
        tokens = torch.searchsorted(sums, levels)
        if ids.shape[1] < given.shape[1]:
            prompted = given[:, ids.shape[1], None].to(tokens.device)
            tokens = prompted.where(prompted >= 0, tokens)
        return scores.scatter_(1, tokens, torch.inf)

    # generate() fills what a config leaves open from the model's own, whose temperature, penalties, banned tokens or
    # end-of-text token would bias the samples. So that is replaced too, for the length of the run.
    config = GenerationConfig(do_sample=False, max_length=length)
    for module in root.modules():
        if "generation_config" in vars(module):
            module.generation_config = config
    ids: Tensor = root.generate(
        input_ids=start,
        attention_mask=torch.ones_like(start),
        generation_config=config,
        logits_processor=[draw],
    )
    return ids.cpu()
