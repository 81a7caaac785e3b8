"""timm's text format for the widths of a pruned model: `name:[64, 3, 7, 7]` entries joined by `***`."""

import re
from pathlib import Path

from torch import nn

from workbench.base.errors import WorkbenchError
from workbench.base.files import OverwriteRule, PathLike, as_path, atomic_write
from workbench.model.structure.tree import Tree
from workbench.tensors.chunks import Shape

LARGEST_FILE = 64 << 20
_ENTRY = re.compile(r"([^\s:\[\]]+)\s*:\s*\[\s*((?:[0-9]{1,12}\s*,\s*){0,15}(?:[0-9]{1,12}\s*)?)\]")
_BEGINS_WITH_ENTRY = re.compile(r"\s*[\w.\-]+\s*:\s*\[", re.ASCII)


def is_shape_file(path: Path) -> bool:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return path.suffix.lower() == ".txt" or is_shape_text(file.read(4096))
    except OSError:
        return False  # a folder, a URL or a missing file: opening it as a checkpoint says which


def is_shape_text(text: str) -> bool:
    return bool(_BEGINS_WITH_ENTRY.match(text[:4096]))


def read_shapes(path: Path) -> dict[str, Shape]:
    if path.stat().st_size > LARGEST_FILE:
        raise WorkbenchError(f"'{path}' is larger than a shape file may be, {LARGEST_FILE >> 20} MB. Is it one?")
    try:
        return parse_shapes(path.read_text(encoding="utf-8-sig"), f"'{path}'")
    except UnicodeDecodeError as error:
        raise WorkbenchError(f"'{path}' is not UTF-8 text. Save the shape file as UTF-8.") from error


def parse_shapes(text: str, source: str) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    entries = [entry.strip() for entry in re.split(r"\*\*\*|(?<=\])\s*[\r\n]", text)]
    for number, entry in enumerate(filter(None, entries), 1):
        if not (match := _ENTRY.fullmatch(entry)):
            raise WorkbenchError(
                f"Entry {number} of {source} is {entry[:80]!r}. It should look like conv1.weight:[64, 3, 7, 7], "
                "with *** between entries."
            )
        shape = tuple(int(size) for size in re.findall("[0-9]+", match[2]))
        if shapes.setdefault(match[1], shape) != shape:
            raise WorkbenchError(f"{source} gives {match[1]!r} two shapes, {shapes[match[1]]} and {shape}. Keep one.")
    if not shapes:
        raise WorkbenchError(f"{source} holds no shapes. Write one with workbench.save_shapes(model, path).")
    return shapes


def _is_ours(path: Path) -> bool:
    """timm's format has no room for a mark, so this goes by the exact layout, with no line break anywhere."""
    entries = (f"{name}:{list(shape)}" for name, shape in read_shapes(path).items())
    return "***".join(entries).encode() == path.read_bytes()


def save_shapes(model: nn.Module, path: PathLike, *, overwrite: bool = False) -> Path:
    """Write the shapes of a model's tensors in timm's format, for `resize_to` or for timm itself.

    It replaces an earlier file of its own, and any other only with `overwrite`.
    """
    entries = []
    for name, slot in Tree(model).tensors.items():
        if slot.key not in slot.module._non_persistent_buffers_set:
            entries.append(f"{name}:{list(slot.tensor.shape)}")
            if "***" in name or not _ENTRY.fullmatch(entries[-1]):
                raise WorkbenchError(f"A shape file cannot hold the name {name!r}. Use wb.save() for this model.")
    with atomic_write(path, OverwriteRule("a shape file", _is_ours, overwrite)) as partial:
        partial.write_text("***".join(entries), encoding="utf-8")
    return as_path(path)
