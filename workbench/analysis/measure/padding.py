"""Which positions of a batch are padding, and which rows of an activation those are."""

import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from workbench.model.structure.tree import Tree

_MARK_REAL = ("attention_mask", "decoder_attention_mask")
_MARK_PADDING = ("padding_mask", "pad_mask")  # as in src_key_padding_mask


@dataclass(frozen=True)
class Padding:
    """Masks of shape (batch, length) that are True at real tokens."""

    masks: tuple[Tensor, ...] = ()
    decoder_masks: tuple[Tensor, ...] = ()
    sequence_first: bool = False  # settles the layout when there are as many sequences as positions

    @property
    def count(self) -> int:
        return sum(int((~mask).sum()) for mask in (*self.masks, *self.decoder_masks))

    def real_rows(
        self, positions: Sequence[int], *, in_decoder: bool, sequence_first: bool | None = None
    ) -> Tensor | None:
        """Flat flags for an activation with these leading sizes, or None if no mask lines up with it."""
        size, flipped = math.prod(positions), self.sequence_first if sequence_first is None else sequence_first
        for mask in (*self.decoder_masks, *self.masks) if in_decoder else (*self.masks, *self.decoder_masks):
            layouts = (mask.T, mask) if flipped else (mask, mask.T)
            if tuple(positions) == (mask.numel(),):
                return layouts[0].flatten()
            for layout in layouts:
                if tuple(positions[:2]) == layout.shape:
                    return layout.flatten().repeat_interleave(size // mask.numel())
        return None


def find_padding(tree: Tree, inputs: Any, given: Tensor | None = None) -> Padding:
    """From a given mask, a mask among the inputs, or else token ids that are an embedding's `padding_idx`."""
    modules = [layer.module for layer in tree.layers.values()]
    sequence_first = any(isinstance(module, nn.MultiheadAttention) and not module.batch_first for module in modules)
    if given is not None:
        return Padding((given.cpu() != 0,), (), sequence_first)
    named = {
        name: value.cpu()
        for name, value in _by_name(tree.root.module, inputs).items()
        if isinstance(value, Tensor) and value.ndim == 2
    }
    masks = {name: value > 0 for name, value in named.items() if name in _MARK_REAL}
    masks |= {name: value == 0 for name, value in named.items() if name.endswith(_MARK_PADDING)}
    table = next((module for module in modules if isinstance(module, nn.Embedding)), None)
    # transformers attends to every token that no mask hides, whatever its id.
    if not masks and table is not None and table.padding_idx is not None and not hasattr(tree.root.module, "config"):
        ids = next((value for value in named.values() if value.dtype in (torch.int32, torch.int64)), None)
        masks = {} if ids is None else {"ids": ids != table.padding_idx}
    for_decoder = {name: masks.pop(name) for name in list(masks) if name.startswith(("decoder", "tgt"))}
    decoder_masks = tuple(for_decoder.values()) or _from_decoder_tokens(tree.root.module, named)
    return Padding(tuple(masks.values()), decoder_masks, sequence_first)


def _from_decoder_tokens(model: nn.Module, named: dict[str, Tensor]) -> tuple[Tensor, ...]:
    """A causal decoder needs no mask for padding at the end, so batches for an encoder-decoder seldom have one."""
    config = getattr(model, "config", None)
    tokens = named.get("decoder_input_ids", named.get("labels"))
    if not getattr(config, "is_encoder_decoder", False) or tokens is None or tokens.is_floating_point():
        return ()
    real, pad = tokens >= 0, getattr(config, "pad_token_id", None)
    is_last_label = "decoder_input_ids" not in named and pad == getattr(config, "eos_token_id", None)
    if pad is not None and not is_last_label:
        real &= tokens != pad
    real[:, :1] = True  # the start token, which may be the one that pads
    return (real.flip(1).cumsum(1).flip(1) > 0,)


def _by_name(model: nn.Module, inputs: Any) -> dict[str, Any]:
    if isinstance(inputs, Mapping):
        return {str(name): value for name, value in inputs.items()}
    values = inputs if isinstance(inputs, tuple) else (inputs,)
    try:
        names = list(inspect.signature(model.forward).parameters)
    except (TypeError, ValueError):
        names = []
    return {names[position] if position < len(names) else str(position): value for position, value in enumerate(values)}
