"""Token ids and attention heads that a config or a model's generation settings refer to."""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from workbench.base.errors import WorkbenchError, describe_error, quoted
from workbench.integrations.configs.fields import GENERATION
from workbench.model.journal import Journal
from workbench.model.structure.reordering import Reordering
from workbench.model.structure.tree import Layer

_ALIGNMENT = "alignment_heads"  # Whisper's [layer, head] pairs of cross-attention, for word timestamps
_TOKENS = re.compile(r"_token_(ids?|index)$|suppress_tokens$|_words_ids$")
# These only stop, ban or fill generated text. The model puts the others into its own inputs, or looks for them there.
_OPTIONAL = re.compile(r"(bos|eos|sep|cls|unk)_token_id$|suppress_tokens$|_words_ids$")


def _alignment_heads(model: nn.Module) -> Any:
    return getattr(vars(model).get(GENERATION), _ALIGNMENT, None) or ()


def after_reordering(model: nn.Module, path: str, reordering: Reordering) -> dict[str, Any]:
    if not path.endswith("decoder.layers") or not (heads := _alignment_heads(model)):
        return {}
    sources = reordering.sources
    return {f"{GENERATION}.{_ALIGNMENT}": [[sources.index(layer), head] for layer, head in heads if layer in sources]}


def after_cut(owner: Layer, kept: Mapping[str, Mapping[int, Any]]) -> dict[str, Any]:
    """`kept` has the indices that stay, by tensor and axis."""
    heads, found = _alignment_heads(owner.module), []
    for index, head in heads:
        attention = next(e for e in owner.walk() if e.path.endswith(f"decoder.layers.{index}.encoder_attn"))
        rows, size = kept.get(f"{attention.path}.q_proj.weight", {}).get(0), vars(attention.module)["head_dim"]
        staying = list(range(head + 1)) if rows is None else [int(row) // size for row in rows[::size]]
        found += [[index, staying.index(head)]] if head in staying else []
    return {f"{GENERATION}.{_ALIGNMENT}": found} if found != [list(each) for each in heads] else {}


def drop_token_ids(holders: Mapping[str, Any], gone: range, journal: Journal, *, refuse: bool) -> list[str]:
    """Take the ids of tokens that no longer exist out of these configs. Returns a note on it.

    `holders` are by the name that a user would type. With `refuse`, an id that the model needs raises an error.
    """
    dropped = []
    for label, holder in holders.items():
        for name, value in list(vars(holder).items()):
            if name[0] == "_" or not _TOKENS.search(name) or (kept := _without(value, gone)) == value:
                continue
            cause = "the model needs it"
            if _OPTIONAL.search(name) or (label == GENERATION and name == "pad_token_id"):
                try:
                    journal.set_attribute(holder, name, kept)
                except Exception as error:
                    cause = f"the config cannot do without it ({describe_error(error)})"
                else:
                    dropped.append(f"{label}.{name}")
                    continue
            if refuse:
                raise WorkbenchError(
                    f"{label}.{name} is {value}, which {gone.start:,} tokens would cut off, and {cause}. "
                    "First set it to a token that stays."
                )
    if not dropped:
        return []
    return [f"Tokens that are gone were taken out of {quoted(dropped, 8)}. Set the ids of your new tokenizer there."]


def _without(value: Any, gone: range) -> Any:
    """An id, a list of ids, or a list of sequences of ids."""
    if type(value) is int:
        return None if value in gone else value
    if not isinstance(value, list | tuple):
        return value
    kept = type(value)(item for item in value if _without(item, gone) == item)
    return kept if kept or not value else None
