"""Which tokens BPE, WordPiece and Unigram need besides those that they emit. From the "model" of a tokenizer.json."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from workbench.base.errors import WorkbenchError

_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's. Spelt in bytes, it would not be decoded to a space.


class Subwords:
    def __init__(self, model: dict[str, Any]) -> None:
        if model["type"] not in ("BPE", "WordPiece", "Unigram"):
            raise WorkbenchError(
                f"A {model['type']} tokenizer has no subwords, so with fewer tokens it could not encode all that it "
                "does now. BPE, WordPiece and Unigram can be trimmed. To cut the model alone, pass only ids=."
            )
        self._model = model
        self._prefix, self._suffix = (
            model.get(key) or "" for key in ("continuing_subword_prefix", "end_of_word_suffix")
        )
        vocab = model["vocab"]
        self.ids: dict[str, int] = vocab if isinstance(vocab, dict) else {t: i for i, (t, _) in enumerate(vocab)}

    @property
    def unknown(self) -> int | None:
        return self._model.get("unk_id", self.ids.get(self._model.get("unk_token") or ""))

    def alphabet(self) -> set[int]:
        """The tokens with which any text can be spelt that the whole vocabulary can encode."""
        has_bytes = self._model.get("byte_fallback")
        letters, longer = set[str](), []
        for token in self.ids:
            if len(self._bare(token)) <= 1 or (has_bytes and _BYTE.fullmatch(token)):
                letters.add(token)
            else:
                longer.append(token)
        if self._model["type"] != "BPE":  # BPE starts from letters. The others can match one inside a longer token.
            letters |= {token for token in longer if not letters.issuperset(self._spelling(token))}
        if has_bytes:
            letters -= {token for token in letters if self._is_left_to_bytes(token)}
        found = {self.ids[token] for token in letters}
        if self._model["type"] == "Unigram":  # the lowest score sets the penalty for an unknown letter
            scores = [score for _, score in self._model["vocab"]]
            found.add(scores.index(min(scores)))
        if self.unknown is not None:  # transformers' classes rebuild Unigram with a fixed unk_id, which must not move
            found.update(range(self.unknown + 1) if self._model["type"] == "Unigram" else [self.unknown])
        return found

    def _is_left_to_bytes(self, token: str) -> bool:
        is_rare = not token.isascii() and token != _SPACE
        return is_rare and all(f"<0x{byte:02X}>" in self.ids for byte in token.encode())

    def _bare(self, token: str) -> str:
        return token.removeprefix(self._prefix).removesuffix(self._suffix)

    def _spelling(self, token: str) -> list[str]:
        """One symbol for each letter, with the marks of its place in a word."""
        if not (self._prefix or self._suffix):
            return list(token)
        symbols = [self._prefix + letter for letter in self._bare(token)]
        if symbols and not token.startswith(self._prefix):
            symbols[0] = symbols[0].removeprefix(self._prefix)
        if symbols and token.endswith(self._suffix):
            symbols[-1] += self._suffix
        return symbols

    @functools.cached_property
    def _ranks(self) -> dict[tuple[str, str], int]:
        pairs = (each.split(" ") if isinstance(each, str) else each for each in self._model.get("merges", ()))
        return {(left, right): rank for rank, (left, right) in enumerate(pairs)}

    def _merged(self, left: str, right: str) -> str:
        return left + right[len(self._prefix) :]

    @functools.cached_property
    def _parts(self) -> dict[str, list[str]]:
        found = defaultdict[str, list[str]](list)
        for pair in self._ranks:
            found[self._merged(*pair)] += pair
        return found

    def with_merges(self, ids: Collection[int]) -> set[int]:
        """These, and the tokens through which BPE builds them. It then makes the same merges, in the same order."""
        pending = [token for token, index in self.ids.items() if index in ids] if self._ranks else []
        seen = set(pending)
        while pending:
            new = set(self._built_from(pending.pop())) - seen
            seen |= new
            pending += new
        return {*ids, *(self.ids[token] for token in seen if token in self.ids)}

    def _built_from(self, token: str) -> Iterable[str]:
        """The two parts of its last merge. If its spelling does not show that, those of each merge that gives it."""
        if len(parts := self._parts.get(token, [])) <= 2:
            return parts
        symbols, never = self._spelling(token), len(self._model["merges"])
        while len(symbols) > 1:
            rank, at = min((self._ranks.get(pair, never), at) for at, pair in enumerate(itertools.pairwise(symbols)))
            if rank == never:
                break
            if len(symbols) == 2:
                return symbols
            symbols[at : at + 2] = [self._merged(*symbols[at : at + 2])]
        return parts

    def trimmed(self, new_ids: dict[int, int]) -> dict[str, Any]:
        model = dict(self._model)
        if model["type"] == "Unigram":
            model["vocab"] = [entry for index, entry in enumerate(model["vocab"]) if index in new_ids]
            model["unk_id"] = None if self.unknown is None else new_ids[self.unknown]
            return model
        vocab = model["vocab"] = {token: new_ids[index] for token, index in self.ids.items() if index in new_ids}
        if "merges" in model:
            model["merges"] = [pair for pair in self._ranks if vocab.keys() >= {*pair, self._merged(*pair)}]
        return model
