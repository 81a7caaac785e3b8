"""What stands in for a pickled object, so that its class is neither imported nor run."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import torch


class Placeholder:
    """An inert record of an object. Its fields read as attributes or items: `args.lr`, `config["MODEL"]`, `vars(args)`.

    `type_name` is the class or function that the file named. Our other names begin with an underscore, so that they
    hide none of the object's fields.
    """

    __slots__ = ("__dict__", "_arguments", "_elements", "_state", "type_name")

    def __init__(self, type_name: str, arguments: tuple[Any, ...] | None = None) -> None:
        self.type_name = type_name
        self._arguments = arguments  # None for a class or function that the file names but does not call
        self._state: Any = None  # pickled state that is not a dict of fields
        self._elements: list[Any] = []  # of a subclass of list

    def __getitem__(self, key: Any) -> Any:
        return self._elements[key] if self._elements else vars(self)[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._elements or vars(self))

    def __repr__(self) -> str:
        return preview(self, 400)


def preview(value: object, width: int = 120) -> str:
    """One line about any value from a file. Its cost is bounded by `width`, whatever cycles the value holds."""
    text = ""
    for piece in _pieces(value, width):
        text += piece
        if len(text) > width:
            return text[: width - 1] + "…"
    return text


def _pieces(value: object, width: int) -> Iterator[str]:
    entries: list[tuple[str, object]]
    if isinstance(value, Placeholder):
        if value._arguments is None:
            yield value.type_name
            return
        unnamed = [*value._arguments[:width], *value._elements[:width], *[value._state] * (value._state is not None)]
        entries = [("", item) for item in unnamed]
        entries += [(f"{label(key)}=", item) for key, item in islice(vars(value).items(), width)]
        opening, closing = f"{value.type_name}(", ")"
    elif isinstance(value, Mapping):
        entries = [
            (f"{repr(key[:width]) if isinstance(key, str) else label(key)}: ", item)
            for key, item in islice(value.items(), width)
        ]
        opening, closing = "{}"
    elif isinstance(value, list | tuple | set | frozenset):
        entries = [("", item) for item in islice(value, width)]
        opening, closing = "[]" if isinstance(value, list) else "()" if isinstance(value, tuple) else "{}"
    else:
        yield _scalar(value, width)
        return
    yield opening
    for index, (prefix, item) in enumerate(entries):
        yield (", " if index else "") + prefix
        yield from _pieces(item, width)
    yield closing


def _scalar(value: object, width: int) -> str:
    if isinstance(value, str | bytes | bytearray):
        return repr(value[:width])
    if isinstance(value, int) and value.bit_length() > 1024:
        return f"<integer of {value.bit_length():,} bits>"
    if isinstance(value, torch.Tensor) and value.ndim:
        return f"tensor({str(value.dtype).removeprefix('torch.')}, {list(value.shape)})"
    return " ".join(repr(value).split())


def label(key: object) -> str:
    """A dict key as part of a dotted name."""
    if isinstance(key, Placeholder):  # not its fields, which may hold the dict that it is a key of
        return key.type_name
    if isinstance(key, tuple | frozenset):
        return f"({', '.join(map(label, islice(key, 8)))})"
    return key if isinstance(key, str) else _scalar(key, 60)
