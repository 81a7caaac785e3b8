"""YAML and JSON as people type them, to plain data and back."""

import json
import re
from contextlib import suppress
from typing import Any

import yaml

from workbench.base.errors import WorkbenchError

MAX_BYTES = 64 << 20
MAX_NESTING = 64

# Comments, and not a count or a hash, so that a recipe can be edited by hand.
FIRST_LINE = '# A workbench recipe. Keep its "end of recipe" line, which shows that the file is whole.\n'
LAST_LINE = "# end of recipe\n"
UNFINISHED = "# unfinished write\n"  # autosave appends behind this line, and then overwrites it

# A large model's cuts hold millions of indices. A node for each would take a minute and a gigabyte.
# PyYAML's emitter is as slow on the base64 of stored weights.
_LONG, _AS_IT_IS = 256, "!text"
# In a request, `target: 1.10` is a path and not a number. The first set holds at any depth, the second for options.
_TEXT_KEYS = {"target", "name", "select", "exclude", "pattern"}
_TEXT_OPTIONS = {
    "before",
    "after",
    "also_train",
    "frozen",
    "rename",
    "drop",
    "first_conv",
    "classifier",
    "key",
    "sha256",
}
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?$")
_BASE64 = re.compile(r"[A-Za-z0-9+/]+=*")
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULLS = ("", "~", "null")
_SPECIAL_FLOATS = {".inf": float("inf"), "-.inf": float("-inf"), ".nan": float("nan")}


class CutShort(WorkbenchError):
    """The file starts as ours do, and lacks their last line."""


def parse(raw: bytes) -> Any:
    try:
        text = yaml.reader.Reader(raw).prefix(len(raw)).strip("\ufeff\0")
    except yaml.reader.ReaderError as error:
        raise WorkbenchError("it is not UTF-8 or UTF-16 text. Is it a checkpoint, or in another encoding?") from error
    text = re.split(rf"\n{UNFINISHED.strip()}\r?\n", text, maxsplit=1)[0]
    text = re.sub(r"^```\w*[ \t]*(?=\r?$)", "", text, flags=re.M)  # a Markdown fence
    if FIRST_LINE.strip() in text and LAST_LINE.strip() not in text:
        raise CutShort(
            f"it was cut short: it lacks the line {LAST_LINE.strip()!r} that it was saved with. Copy or save it "
            "again. If you removed that line yourself, put it back at the end."
        )
    try:
        if text.lstrip().startswith("{"):  # YAML reads neither JSON's surrogate pairs nor its Infinity
            with suppress(ValueError):  # YAML reads JSON with comments, and gives the better message otherwise
                return _checked(json.loads(text, object_pairs_hook=_unique), 0)
        return _Reader(text).document()
    except RecursionError as error:
        raise WorkbenchError(f"it is nested more than {MAX_NESTING} deep.") from error
    except yaml.YAMLError as error:
        if "nesting depth" in str(error):  # libyaml looks ahead, and may reach its own limit first
            raise WorkbenchError(f"it is nested more than {MAX_NESTING} deep.") from error
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        hint = " Put a pattern that starts with * in quotes." if "alias" in str(error) else ""
        hint += " Indent with spaces: YAML allows no tabs." if re.search(r"^ *\t", text, re.M) else ""
        hint += " Retype its no-break spaces as ordinary ones." if "\xa0" in text else ""
        hint += " Start a comment with #, not //." if re.search(r"^[ \t]*//", text, re.M) else ""
        raise WorkbenchError(
            f"it is not valid YAML or JSON{where}: {getattr(error, 'problem', error)}.{hint}"
        ) from error


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise WorkbenchError(f"the key {key!r} is given twice.")
        found[key] = value
    return found


def _checked(value: Any, depth: int) -> Any:
    if depth > MAX_NESTING:
        raise RecursionError
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _checked(item, depth + 1)
    return value


class _Reader:
    """Builds data from PyYAML's events. Its own loader reads `1e-3` as text and `2:4` as 124, and expands aliases."""

    def __init__(self, text: str) -> None:
        self._events = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))

    def document(self) -> Any:
        documents = [
            self._value(next(self._events), 0, ())
            for event in self._events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
        documents = [document for document in documents if document is not None]
        if len(documents) > 1:
            raise WorkbenchError("it holds more than one YAML document.")
        return documents[0] if documents else None

    def _value(self, event: Any, depth: int, keys: tuple[str, ...]) -> Any:
        if depth > MAX_NESTING:
            raise RecursionError
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent) or event.tag not in (None, "!"):
            raise WorkbenchError(
                f"line {line} has a YAML alias or tag, and a recipe is plain data. "
                "Write the value out, and put a pattern that starts with * in quotes."
            )
        if isinstance(event, yaml.ScalarEvent):
            return event.value if event.style else _scalar(event.value, _is_text(keys))
        items, pairs = [], []
        while not isinstance(inner := next(self._events), yaml.CollectionEndEvent):
            if isinstance(event, yaml.SequenceStartEvent):
                items.append(self._value(inner, depth + 1, keys))
            elif isinstance(inner, yaml.ScalarEvent):
                pairs.append((inner.value, self._value(next(self._events), depth + 1, (*keys, inner.value))))
            else:
                raise WorkbenchError(f"the mapping at line {line} has a key that is not plain text.")
        return items if isinstance(event, yaml.SequenceStartEvent) else _unique(pairs)


def _is_text(keys: tuple[str, ...]) -> bool:
    """For the value under these keys, from the top of the file."""
    return len(keys) > 2 and keys[1] == "request" and (keys[-1] in _TEXT_KEYS or keys[2] in _TEXT_OPTIONS)


def _scalar(text: str, as_text: bool) -> Any:
    word = text.lower()
    if word in _NULLS:
        return None
    if not as_text and _NUMBER.match(text) and len(text) < 400:
        digits = text.replace("_", "")
        return int(digits) if digits.lstrip("+-").isdigit() else float(digits)
    return text if as_text else {**_WORDS, **_SPECIAL_FLOATS}.get(word, text)


class _Writer(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def process_tag(self) -> None:
        if getattr(self.event, "tag", None) != _AS_IT_IS:
            super().process_tag()

    def process_scalar(self) -> None:
        if isinstance(self.event, yaml.ScalarEvent) and self.event.tag == _AS_IT_IS:
            self.write_indicator(self.event.value, need_whitespace=True)  # write_plain visits each character
        else:
            super().process_scalar()

    def represent_text(self, text: str) -> yaml.Node:
        if len(text) > _LONG and _BASE64.fullmatch(text) and _scalar(text, False) == text:
            return self.represent_scalar(_AS_IT_IS, text)
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if _scalar(text, False) == text else "'")

    def represent_items(self, items: list[Any]) -> yaml.Node:
        if len(items) > _LONG and all(type(item) is int for item in items):
            return self.represent_scalar(_AS_IT_IS, str(items))
        flat = not any(isinstance(item, dict | list) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=flat)


_Writer.add_representer(str, _Writer.represent_text)
_Writer.add_representer(list, _Writer.represent_items)


def to_yaml(data: Any) -> str:
    return yaml.dump(data, Dumper=_Writer, sort_keys=False, allow_unicode=True, width=110)
