"""Everything in a checkpoint that is not its weights."""

import html
import math
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from workbench.base.errors import WorkbenchError
from workbench.checkpoints import limits
from workbench.checkpoints.datafile import reading
from workbench.checkpoints.limits import OverLimit
from workbench.checkpoints.placeholder import Placeholder, label, preview
from workbench.checkpoints.stored import StoredTensor

_SHOWN_PER_LEVEL = 200
_SHOWN_IN_ALL = 3000
_DEEPEST_SHOWN = 8
LONGEST_SHOWN = 100_000  # characters of one value; all of them together get ten times that


class Line(NamedTuple):
    key: str
    text: str
    inside: list["Line"]
    whole: str = ""  # the value, if `text` has no room for it


class Extras(Mapping[Any, Any]):
    """The epoch, metrics, optimizer state and so on. An entry's tensors are read when it is looked up."""

    def __init__(self, entries: Mapping[Any, Any], name: str) -> None:
        self._entries, self._name = entries, name

    def __getitem__(self, key: Any) -> Any:
        entry = self._entries[key]
        with reading(self._name):
            return _with_tensors(entry, {}, 0)

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def previews(self) -> dict[str, str]:
        return {label(key): preview(_number(value)) for key, value in self._entries.items()}

    def __repr__(self) -> str:
        lines = [f"{key}: {text}" for key, text in islice(self.previews().items(), _SHOWN_PER_LEVEL)]
        return "\n".join(lines) or "No extras."

    def lines(self) -> list[Line]:
        return _lines(self._entries, [_SHOWN_IN_ALL], [10 * LONGEST_SHOWN], 0)

    def as_data(self) -> dict[str, Any]:
        """As JSON types. A tensor, and whatever is past the limits on showing, becomes a line of text about it."""
        return {label(key): _as_data(value, [_SHOWN_IN_ALL], 0) for key, value in self._entries.items()}

    def _repr_html_(self) -> str:
        style, inside = "font: 12px/1.6 monospace", "".join(map(_html, self.lines())) or "No extras."
        return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{inside}</div>'


def _number(value: Any) -> Any:
    """A metric that was saved as a tensor or a NumPy scalar, as the number that it is. Anything else is left alone."""
    if isinstance(value, StoredTensor | Tensor) and len(value.shape) < 2 and math.prod(value.shape) == 1:
        with suppress(WorkbenchError, RuntimeError):  # getting the entry says what is wrong
            return (value.values() if isinstance(value, StoredTensor) else value).item()
    return value.item() if isinstance(value, np.generic) else value


def _lines(entries: Mapping[Any, Any], budget: list[int], characters: list[int], depth: int) -> list[Line]:
    lines = []
    shown = list(islice(entries.items(), max(0, min(_SHOWN_PER_LEVEL, budget[0]))))
    budget[0] -= len(shown)
    for key, value in shown:
        inside, nested = vars(value) if isinstance(value, Placeholder) else value, []
        if isinstance(value, list | tuple) and len(preview(value, 81)) > 80:
            inside = dict(enumerate(value))
        if isinstance(inside, Mapping) and inside and depth < _DEEPEST_SHOWN and budget[0] > 0:
            share = [budget[0] // (2 if depth == 0 else 1)]  # one large entry must leave room for the next
            budget[0] -= share[0]
            nested = _lines(inside, share, characters, depth + 1)
            budget[0] += share[0]
        text, whole = preview(value := _number(value), 80), ""
        if not nested and (text.endswith("…") or (isinstance(value, str) and "\n" in value)):
            whole = whole_text(value, max(characters[0], 1000))
            characters[0] -= len(whole)
        lines.append(Line(label(key)[:200], text, nested, whole))
    return lines + [Line("", f"… and {len(entries) - len(shown):,} more", [])] * (len(entries) > len(shown))


def whole_text(value: Any, most: int) -> str:
    """Text as it is, with its line breaks, or a long preview of anything else."""
    most = min(most, LONGEST_SHOWN)
    if not isinstance(value, str):
        return preview(value, min(most, 2000))
    return value if len(value) <= most else f"{value[:most]}\n… and {len(value) - most:,} more characters"


def _html(line: Line) -> str:
    text = f"<b>{html.escape(line.key)}</b> {html.escape(line.text)}"
    if not (line.inside or line.whole):
        return f"<div>{text}</div>"
    nested = "".join(map(_html, line.inside)) or f'<div style="white-space:pre-wrap">{html.escape(line.whole)}</div>'
    return f'<details><summary>{text}</summary><div style="margin-left:1.5em">{nested}</div></details>'


def _as_data(value: Any, budget: list[int], depth: int) -> Any:
    value = _number(value)
    if isinstance(value, str | float | None) or (isinstance(value, int) and value.bit_length() <= 1024):
        return value
    if isinstance(value, PurePath):
        return str(value)
    inside = vars(value) if isinstance(value, Placeholder) and vars(value) else value
    if not isinstance(inside, Mapping | list | tuple) or len(inside) > budget[0] or depth >= _DEEPEST_SHOWN:
        return preview(value)
    budget[0] -= len(inside)
    if isinstance(inside, Mapping):
        return {label(key): _as_data(item, budget, depth + 1) for key, item in inside.items()}
    return [_as_data(item, budget, depth + 1) for item in inside]


def _with_tensors(value: Any, done: dict[int, Any], depth: int) -> Any:
    """A copy of `value` with its tensors read. What was shared, or a cycle, still is."""
    if isinstance(value, str | int | float | None):
        return value
    if id(value) in done:
        return done[id(value)]
    if depth > limits.NESTING:
        raise OverLimit("its nesting", limits.NESTING, "levels")

    def copy(item: Any) -> Any:
        return _with_tensors(item, done, depth + 1)

    made: Any = value
    if isinstance(value, StoredTensor):
        made = value.read()
    elif isinstance(value, np.ndarray):
        made = value.copy()
    elif type(value) is tuple:
        made = tuple(map(copy, value))
    elif isinstance(value, dict):
        made = done[id(value)] = value.copy()
        for key, item in value.items():
            made[key] = copy(item)
    elif isinstance(value, list | deque):
        made = done[id(value)] = value.copy()
        made.clear()
        made.extend(map(copy, value))
    elif isinstance(value, Placeholder):
        made = done[id(value)] = Placeholder(value.type_name)
        made._arguments, made._state, made._elements = map(copy, (value._arguments, value._state, value._elements))
        vars(made).update({key: copy(item) for key, item in vars(value).items()})
    done[id(value)] = made
    return made


def has_placeholder(value: Any) -> bool:
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if isinstance(item, Placeholder):
            return True
        if isinstance(item, dict | list | tuple | set | deque) and id(item) not in seen:
            seen.add(id(item))
            pending += [*item, *item.values()] if isinstance(item, dict) else item
    return False
