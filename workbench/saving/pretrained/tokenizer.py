"""The tokenizer that goes with the model."""

import json
import sys
from pathlib import Path
from typing import Any

from workbench.base.errors import WorkbenchError
from workbench.integrations.tokenizing.source import backend_of
from workbench.model.running.context import ModelContext
from workbench.model.running.renumbering import last_trim
from workbench.saving.pretrained.writing import library_call

_PROBE = "Hello, world! It's 2024: naïve tokenizers differ.\n"


def matching_tokenizer(given: Any, model: Any, context: ModelContext) -> Any:
    """A tokenizer or a processor that fits the model, or None. After a trim, the default is the one that it made."""
    trim = last_trim(context.model)
    trimmed = trim.tokenizer
    chosen = trimmed if given is None else given
    if chosen is None:
        return None
    if backend_of(chosen) is chosen and "transformers" in sys.modules:
        chosen = sys.modules["transformers"].PreTrainedTokenizerFast(tokenizer_object=chosen)
    if not callable(getattr(chosen, "save_pretrained", None)):
        raise WorkbenchError(
            f"tokenizer must be a tokenizer or a processor of transformers, but it is a {type(given).__name__}. "
            "Load one with transformers.AutoTokenizer.from_pretrained(name)."
        )
    if (tokenizer := _tokenizer_in(chosen)) is None:
        return chosen
    vocabulary, rows = tokenizer.get_vocab(), _rows(model)
    if trimmed is not None and rows == trim.tokens and vocabulary != trimmed.get_vocab():
        raise WorkbenchError(
            "Nothing was written: trim_vocabulary has renumbered the tokens, and this tokenizer does not match. "
            "Pass the tokenizer of its report, or leave tokenizer out to get that one."
        )
    # Models often come with a few added tokens, such as one for padding, that have no row.
    added: dict[str, int] = getattr(tokenizer, "get_added_vocab", dict)()
    count = 1 + max((index for token, index in vocabulary.items() if token not in added), default=-1)
    if rows is not None and count > rows:
        raise WorkbenchError(
            f"Nothing was written: the tokenizer has {count:,} tokens, and the model has {rows:,}. Pass the model's "
            "own tokenizer. To get one that matches a trim, give the tokenizer to trim_vocabulary."
        )
    return chosen


def _tokenizer_in(given: Any) -> Any:
    """None for a processor of images or sound."""
    return next((each for each in (given, getattr(given, "tokenizer", None)) if hasattr(each, "get_vocab")), None)


def _rows(model: Any) -> int | None:
    config = model.config.get_text_config() if hasattr(model.config, "get_text_config") else None
    return getattr(config, "vocab_size", None)


def write_tokenizer(given: Any, staging: Path) -> None:
    with library_call("transformers", "write the tokenizer and load it back"):
        given.save_pretrained(staging)
        for file in staging.glob("tokenizer_config.json"):
            settings = json.loads(file.read_text("utf-8"))
            public = {name: value for name, value in settings.items() if not _is_local_path(name, value)}
            file.write_text(json.dumps(public, indent=2, ensure_ascii=False) + "\n", "utf-8")
        loaded = type(given).from_pretrained(staging, local_files_only=True)
        ours, theirs = _tokenizer_in(given), _tokenizer_in(loaded)
        if ours is not None and (ours.get_vocab() != theirs.get_vocab() or _ids(ours) != _ids(theirs)):
            raise WorkbenchError(
                f"Nothing was written: loaded back, the {type(given).__name__} gives other ids. Pass its "
                ".backend_tokenizer, which is saved as it is."
            )


def _is_local_path(name: str, value: object) -> bool:
    return name.endswith(("name_or_path", "_file")) and isinstance(value, str)


def _ids(tokenizer: Any) -> Any:
    try:
        return tokenizer.encode(_PROBE)
    except Exception:  # it needs more than text, such as the boxes of words
        return None
