"""Whether a tokenizer is a model's own."""

import json
from pathlib import Path
from typing import Any, NoReturn

from workbench.base.errors import WorkbenchError
from workbench.integrations.tokenizing.source import SourceTokenizer

_SPARE, _MULTIPLE = 0.05, 64  # tables are padded by up to this share, or up to a round size


def require_own(tokenizer: SourceTokenizer, rows: int, configs: list[Any]) -> None:
    """`configs` are those that count these `rows` of the token embedding."""
    count = max(tokenizer.ids.values()) + 1
    is_padded = rows - count <= _SPARE * rows or (rows % _MULTIPLE == 0 and rows - count < min(2 * _MULTIPLE, count))
    if max(tokenizer.subwords.ids.values()) >= rows or not is_padded:
        advice = "Use the one that the model came with, or after a trim the one from its report."
        _refuse(f"it has {count:,} tokens, and the embedding has {rows:,} rows", advice)
    for name in filter(None, (getattr(config, "name_or_path", "") for config in configs)):
        own = _saved_tokens(name)
        if (1 - _SPARE) * rows <= len(own) <= rows:  # or an edit has changed the vocabulary since
            ours = {index: token for token, index in tokenizer.ids.items()}
            other = [index for index, token in own.items() if ours.get(index, token) != token]
            if len(other) > _SPARE * rows:  # reserved tokens are often renamed
                _refuse(
                    f"its token {other[0]} is {ours.get(other[0])!r}, which is {own[other[0]]!r} in '{name}'",
                    'If you have trained the model for it since, set model.config.name_or_path = "".',
                )
            return
    # Configs are often wrong about one of these, so any that fits will do.
    named = {
        key: index
        for config in configs
        for key in ("pad_token_id", "bos_token_id", "eos_token_id")
        if type(index := getattr(config, key, None)) is int and 0 <= index < rows
        if getattr(tokenizer.given, key, None) is not None
    }
    if named and tokenizer.special_ids().isdisjoint(named.values()):
        key, index = named.popitem()
        _refuse(
            f"its {key} is {getattr(tokenizer.given, key)}, and the config's is {index}",
            "If the config is wrong, set its ids first.",
        )


def _refuse(cause: str, advice: str) -> NoReturn:
    raise WorkbenchError(f"This tokenizer is not the model's: {cause}. {advice} Nothing was changed.")


def _saved_tokens(name: str) -> dict[int, str]:
    """By id, from the tokenizer.json that the model came with, if that is on this machine."""
    try:
        from huggingface_hub import try_to_load_from_cache

        file = Path(name, "tokenizer.json") if Path(name).is_dir() else try_to_load_from_cache(name, "tokenizer.json")
        vocab = json.loads(Path(str(file)).read_text("utf-8"))["model"]["vocab"]
        if isinstance(vocab, dict):
            return {index: token for token, index in vocab.items()}
        return {index: token for index, (token, _) in enumerate(vocab)}
    except (ImportError, OSError, ValueError, LookupError, TypeError):
        return {}
