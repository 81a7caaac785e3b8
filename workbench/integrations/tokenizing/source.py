"""A user's tokenizer, read once and never changed, and the trimmed one that is made from it."""

import contextlib
import copy
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from workbench.base.errors import WorkbenchError, describe_error
from workbench.base.progress import progress
from workbench.integrations.tokenizing.subwords import Subwords

Json = dict[str, Any]

_CHUNK = 1024  # texts
_STEPS = ("normalizer", "pre_tokenizer", "model", "post_processor", "decoder")
_SETTINGS = ("padding_side", "truncation_side", "model_max_length", "model_input_names", "chat_template")
_ROLES = (["user"], ["user", "assistant", "user"], ["system", "user", "assistant", "user"])


def backend_of(tokenizer: Any) -> Any:
    """The `tokenizers.Tokenizer` that it is or has, or None. It runs no code of other objects."""
    for kind in type(tokenizer).__mro__:
        if kind.__module__ == "tokenizers" and kind.__name__ == "Tokenizer":
            return tokenizer
        if kind.__module__.startswith("transformers.") and "backend_tokenizer" in vars(kind):
            return tokenizer.backend_tokenizer
    return None


class SourceTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        if (backend := backend_of(tokenizer)) is None:
            hint = " Pass its .tokenizer." if backend_of(getattr(tokenizer, "tokenizer", None)) else ""
            raise WorkbenchError(
                "tokenizer must be a fast tokenizer of transformers or a tokenizers.Tokenizer, but it is a "
                f"{type(tokenizer).__name__}.{hint or ' For any other, pass the ids to keep: ids=[...].'}"
            )
        self.given, self._backend = tokenizer, backend
        try:
            self._json: Json = json.loads(backend.to_str())
        except Exception as error:  # as with a step that is written in Python
            raise WorkbenchError(f"The tokenizer cannot be copied ({describe_error(error)}).") from error
        self.subwords = Subwords(self._json["model"])
        self.added = {each["content"]: each["id"] for each in self._json["added_tokens"]}
        self.ids = self.subwords.ids | self.added

    def special_ids(self) -> set[int]:
        """Added tokens, and those that the tokenizer names or puts in by itself."""
        found = {*self.added.values(), *getattr(self.given, "all_special_ids", ())}

        def note(index: int) -> int:
            found.add(index)
            return index

        _with_ids(self._json, note)
        return found - {None}

    def template_texts(self) -> Iterator[str]:
        """Chats, for the words that a template writes around the messages."""
        templates = getattr(self.given, "chat_template", None)
        for template in templates.values() if isinstance(templates, dict) else filter(None, [templates]):
            for roles in _ROLES:
                chat = [{"role": role, "content": "a"} for role in roles]
                with contextlib.suppress(Exception):  # a template may forbid a role
                    yield self.given.apply_chat_template(
                        chat, chat_template=template, tokenize=False, add_generation_prompt=True
                    )

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return _encode(self._backend, texts)

    def trimmed(self, kept: Sequence[int], size: int) -> Any:
        """A tokenizer of the same class with these ids. Added tokens past the model's `size` stay past it."""
        beyond = sorted(index for index in self.added.values() if index >= size)
        new_ids = {old: new for new, old in enumerate([*kept, *beyond])}
        description = _with_ids(self._json, new_ids.__getitem__) | {"model": self.subwords.trimmed(new_ids)}
        new = type(self._backend).from_str(json.dumps(description))
        new.encode_special_tokens = self._backend.encode_special_tokens
        if self.given is not self._backend:
            new = self._wrapped(new, new_ids)
        if new.get_vocab() != {token: new_ids[index] for token, index in self.ids.items() if index in new_ids}:
            raise WorkbenchError(
                f"{type(new).__name__} numbers its tokens by a rule of its own, so it would not match the trimmed "
                "model. Pass its .backend_tokenizer."
            )
        return new

    def _wrapped(self, backend: Any, new_ids: dict[int, int]) -> Any:
        """Through its own files, so that the class works out again whatever it derives from the ids."""
        with tempfile.TemporaryDirectory() as name:
            try:
                self.given.save_pretrained(name)
                folder = Path(name)
                for file in filter(is_tokenizer_file, folder.iterdir()):
                    if file.name != "tokenizer_config.json":
                        file.unlink()
                backend.save(str(folder / "tokenizer.json"))
                settings = json.loads((folder / "tokenizer_config.json").read_text("utf-8"))
                if added := settings.get("added_tokens_decoder"):
                    settings["added_tokens_decoder"] = {new_ids[int(index)]: each for index, each in added.items()}
                (folder / "tokenizer_config.json").write_text(json.dumps(settings), "utf-8")
                new = type(self.given).from_pretrained(name)
            except Exception as error:
                raise WorkbenchError(
                    f"{type(self.given).__name__} cannot be built with fewer tokens ({describe_error(error)}). "
                    "Pass its .backend_tokenizer."
                ) from error
        new.name_or_path = ""
        for key in _SETTINGS:  # saving forgets what was set after loading
            setattr(new, key, copy.deepcopy(getattr(self.given, key)))
        for key in _STEPS:
            setattr(new.backend_tokenizer, key, getattr(backend, key))
        return new


def encode_with(tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    return _encode(backend_of(tokenizer), texts)


def _encode(backend: Any, texts: Sequence[str]) -> list[list[int]]:
    """In full and with no dropout, whatever the tokenizer was last set to do."""
    if backend.truncation or backend.padding or getattr(backend.model, "dropout", None):
        splits, backend = backend.encode_special_tokens, copy.deepcopy(backend)
        backend.encode_special_tokens = splits
        backend.no_truncation()
        backend.no_padding()
        if hasattr(backend.model, "dropout"):
            backend.model.dropout = None
    found = []
    with progress("Tokenizing", len(texts), unit="text") as advance:
        for start in range(0, len(texts), _CHUNK):
            chunk = list(texts[start : start + _CHUNK])
            try:
                found += [each.ids for each in backend.encode_batch(chunk)]
            except Exception as error:
                raise WorkbenchError(f"The tokenizer cannot encode the texts ({describe_error(error)}).") from error
            advance(len(chunk))
    return found


def _with_ids(description: Json, new_id: Callable[[int], int]) -> Json:
    """A tokenizer.json with every id outside its model replaced."""

    def processor(step: Json) -> Json:
        new = {key: [step[key][0], new_id(step[key][1])] for key in ("cls", "sep") if key in step}
        specials = {n: s | {"ids": list(map(new_id, s["ids"]))} for n, s in step.get("special_tokens", {}).items()}
        more = {"special_tokens": specials, "processors": list(map(processor, step.get("processors", ())))}
        return step | new | {key: value for key, value in more.items() if value}

    padding, post = description["padding"], description["post_processor"]
    return description | {
        "added_tokens": [each | {"id": new_id(each["id"])} for each in description["added_tokens"]],
        "padding": padding and padding | {"pad_id": new_id(padding["pad_id"])},
        "post_processor": post and processor(post),
    }


def is_tokenizer_file(file: Path) -> bool:
    """Whether a file in a model's folder can hold token ids."""
    starts = ("tokenizer", "vocab", "merges", "added_tokens", "special_tokens", "tekken")
    return file.name.startswith(starts) or file.suffix in (".model", ".spm", ".tiktoken")
