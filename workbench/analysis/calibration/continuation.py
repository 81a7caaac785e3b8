"""Lets a causal language model of transformers write on from prompts."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.base.progress import progress
from workbench.model.running.snapshot import Snapshot, quietly
from workbench.model.structure.tree import device_of, unwrap

_TOKENS_AT_ONCE = 1 << 14  # which bounds the cache of keys and values
_CACHE_NAMES = ("cache", "past_key_values")  # in newer and older versions of transformers


def can_continue(model: nn.Module) -> bool:
    root = unwrap(model)
    can_generate = getattr(root, "can_generate", None)
    is_decoder = not getattr(getattr(root, "config", None), "is_encoder_decoder", True)
    return is_decoder and callable(can_generate) and bool(can_generate())


def continued(
    model: nn.Module, prompts: Sequence[Tensor], lengths: Sequence[int], generator: np.random.Generator
) -> list[Tensor] | None:
    """Each prompt, sampled on to its length from the model's own distribution. None if the model cannot do that."""
    order = sorted(range(len(prompts)), key=lambda row: -lengths[row])
    parts, waiting = [], iter(order)
    for longest in waiting:
        parts.append([longest, *itertools.islice(waiting, _TOKENS_AT_ONCE // max(1, lengths[longest]))])
    snapshot, found = Snapshot(model, faithful=True), list(prompts)
    with quietly(snapshot.root), progress("Writing text", sum(lengths[part[0]] for part in parts)) as step:
        for part in parts:
            try:
                with snapshot.instance().installed():
                    ids = _sampled(snapshot.root, [prompts[row] for row in part], lengths[part[0]], generator, step)
            except Exception:  # whatever a model without such a cache raises
                return None
            for row, written in zip(part, ids, strict=True):
                found[row] = written[: lengths[row]]
    return found


def _sampled(
    root: nn.Module, prompts: list[Tensor], length: int, generator: np.random.Generator, step: Callable[[], object]
) -> Tensor:
    """All rows move a token at a time, so that none needs padding. A row follows its prompt while that lasts."""
    ids = torch.full((len(prompts), length), -1)
    for row, prompt in zip(ids, prompts, strict=True):
        row[: len(prompt)] = prompt
    ids, memory = ids.to(device_of(root)), dict[str, Any]()
    ids[:, :1].clamp_min_(0)  # a row that is all padding has no prompt
    for position in range(1, length):
        output = root(input_ids=ids[:, position - 1 : position], use_cache=True, **memory)
        if not (memory := {name: value for name, value in output.items() if name in _CACHE_NAMES}):
            raise LookupError
        if position == 1:
            for cache in memory.values():
                _reserve(cache, length)
        totals = output.logits[:, -1].float().softmax(1).cumsum(1)
        draws = torch.from_numpy(generator.random((len(ids), 1), np.float32)).to(totals) * totals[:, -1:]
        tokens = torch.searchsorted(totals, draws)[:, 0].clamp_max(totals.shape[1] - 1).to(ids)
        ids[:, position] = tokens.where(ids[:, position] < 0, ids[:, position])
        step()
    return ids.cpu()


def _reserve(cache: Any, length: int) -> None:
    """Let the cache grow in place. Copying it whole for each token would take as long as the model itself."""
    for layer in getattr(cache, "layers", ()):
        if type(layer).__name__ == "DynamicLayer" and layer.get_seq_length():
            layer.update = _appender(weakref.proxy(layer), length)  # with no cycle, the memory is freed at once


def _appender(layer: Any, length: int) -> Callable[..., tuple[Tensor, Tensor]]:
    stores = [F.pad(held, (0, 0, 0, length - held.shape[-2])) for held in (layer.keys, layer.values)]

    def update(keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start, stop = layer.keys.shape[-2], layer.keys.shape[-2] + keys.shape[-2]
        stores[0][..., start:stop, :], stores[1][..., start:stop, :] = keys, values
        layer.keys, layer.values = (store[..., :stop, :] for store in stores)
        return layer.keys, layer.values

    return update
