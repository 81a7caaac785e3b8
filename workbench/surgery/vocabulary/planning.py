"""Which tokens a trimmed vocabulary keeps, and why."""

import dataclasses
import itertools
import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from workbench.base.errors import WorkbenchError, describe_error
from workbench.base.formatting import counted
from workbench.integrations.tokenizing.matching import require_own
from workbench.integrations.tokenizing.source import SourceTokenizer
from workbench.model.running.context import ModelContext
from workbench.model.structure.targets import Target
from workbench.surgery.vocabulary import data
from workbench.surgery.vocabulary.tables import TokenTables

_USAGE = "Use trim_vocabulary(tokenizer, texts), or trim_vocabulary(ids=[...])."


@dataclasses.dataclass(frozen=True)
class TrimPlan:
    tables: TokenTables
    reasons: dict[str, set[int]]  # each id under the first that applies
    id_names: tuple[frozenset[str], frozenset[str]]
    tokenizer: SourceTokenizer | None
    texts: list[str]
    encoded: list[list[int]]

    @property
    def kept(self) -> list[int]:
        return sorted(itertools.chain(*self.reasons.values()))


def plan_trim(
    context: ModelContext, tokenizer: Any, texts: Any, ids: Any, target: Target | None, exact: bool
) -> TrimPlan:
    if isinstance(tokenizer, list | tuple | range | set | frozenset | Tensor | np.ndarray) and texts is ids is None:
        tokenizer, ids = None, tokenizer
    texts = _listed("texts", [texts] if isinstance(texts, str) and _is_text(texts) else texts)
    ids = _listed("ids", ids)
    if texts and all(isinstance(each, numbers.Integral) for each in texts):
        texts, ids = [], [*texts, *ids]
    source = None if tokenizer is None else SourceTokenizer(tokenizer)
    for number, text in enumerate(texts):
        if not isinstance(text, str):
            raise WorkbenchError(f"texts must be strings, but number {number} is a {type(text).__name__}.")
    if not (ids or any(texts)) or (texts and source is None):
        raise WorkbenchError(f"{'Texts need a tokenizer' if any(texts) else 'There are no texts or ids'}. {_USAGE}")
    tables = TokenTables.find(context, target)
    size, encoded = tables.size, []
    for index in ids:
        if isinstance(index, bool) or not isinstance(index, numbers.Integral) or not 0 <= int(index) < size:
            raise WorkbenchError(f"ids must be whole numbers from 0 to {size - 1:,}, but one is {index!r:.40}.")
    wanted = {"the given ids": set(map(int, ids))}
    if source is not None:
        require_own(source, size, tables.configs)
        encoded = source.encode(texts)
        wanted["the texts"] = set(itertools.chain(*encoded))
        if (last := max(wanted["the texts"], default=0)) >= size:
            raise WorkbenchError(
                f"This tokenizer is not the model's: it gives token {last:,} for the texts, and the embedding has "
                f"{size:,} rows. If you have added tokens, call resize_embedding first. Nothing was changed."
            )
        wanted["special tokens"] = source.special_ids()
        wanted["the chat template"] = set(itertools.chain(*source.encode(list(source.template_texts()))))
    wanted["the model and its configs"] = tables.needed_ids()
    names = data.id_names(context, tables)
    wanted |= data.tokens_in_data(context, names, size)
    if source is not None:
        wanted["spelling any text"] = source.subwords.alphabet()
        wanted["BPE merges"] = source.subwords.with_merges(set().union(*wanted.values()))
    reasons: dict[str, set[int]] = {}
    for reason, needed in wanted.items():
        if new := {index for index in needed if index < size}.difference(*reasons.values()):
            if exact and reason != "the given ids":
                raise WorkbenchError(
                    f"Exactly these ids are to stay, which would drop {counted(len(new), 'token')} needed for "
                    f"{reason}, such as {min(new)}. Give data without them, or trim afresh with the tokenizer and "
                    "the texts. exact=False keeps them too, and gives other ids."
                )
            reasons[reason] = new
    return TrimPlan(tables, reasons, names, source, texts, encoded)


def _is_text(text: str) -> bool:
    return not os.path.isfile(text)  # or the model would keep only the tokens of a path


def _listed(name: str, values: Any) -> list[Any]:
    if values is None:
        return []
    if isinstance(values, Tensor | np.ndarray):
        return list(values.reshape(-1).tolist())
    if isinstance(values, str | bytes | Mapping | os.PathLike) or not (
        isinstance(values, Iterable) or hasattr(values, "__getitem__")
    ):
        hint = " For a file, pass its lines." if isinstance(values, str | os.PathLike) else ""
        raise WorkbenchError(f"{name} must be a list or another iterable, but it is a {type(values).__name__}.{hint}")
    try:
        return list(values)
    except Exception as error:
        raise WorkbenchError(f"Reading the {name} failed ({describe_error(error)}).") from error
