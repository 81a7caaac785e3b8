"""The tree that tensor names imply, for when there is no model to ask."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

MOST_SECTIONS = 30
_DEEPEST = 32
_SEPARATOR = re.compile(r"[./]")  # Flax and Keras use slashes


@dataclass
class _Node:
    item: int | None = None
    children: dict[str, "_Node"] = field(default_factory=dict)


class NameTree:
    """Rows in tree order, from the root in row 0. A row's `item` is the index of the name that ends there, if any."""

    def __init__(self, names: Iterable[str]) -> None:
        root = _Node()
        for index, name in enumerate(names):
            *path, last = (part.replace(".", "·") or "''" for part in _SEPARATOR.split(name, _DEEPEST))
            node = root
            for part in path:
                node = node.children.get(part) or node.children.setdefault(part, _Node())
            while last in node.children and node.children[last].item is not None:
                last += "'"
            node.children.setdefault(last, _Node()).item = index
        self.paths: list[str] = []
        self.labels: list[str] = []
        self.parents: list[int] = []
        self.depths: list[int] = []
        self.items: list[int | None] = []
        self.ends: list[int] = []  # the row after each row's last descendant
        self._add(root, "", -1)
        self.row_of = {path: row for row, path in enumerate(self.paths)}

    def _add(self, node: _Node, label: str, parent: int) -> None:
        row = len(self.paths)
        self.paths.append(f"{self.paths[parent]}.{label}" if parent > 0 else label)
        self.labels.append(label)
        self.parents.append(parent)
        self.depths.append(self.depths[parent] + 1 if row else 0)
        self.items.append(node.item)
        self.ends.append(0)
        for name, child in node.children.items():
            self._add(child, name, row)
        self.ends[row] = len(self.paths)

    def __len__(self) -> int:
        return len(self.paths)

    def under(self, row: int) -> list[int]:
        """The items at and below a row."""
        return [item for item in self.items[row : self.ends[row]] if item is not None]

    def picked(self, paths: Sequence[str]) -> list[int]:
        """The items below these paths, or all of them if no path is in the tree."""
        rows = sorted(self.row_of[path] for path in paths if path in self.row_of) or [0]
        return list(dict.fromkeys(item for row in rows for item in self.under(row)))

    def top_rows(self, most: int) -> list[int]:
        """As many whole levels as fit in `most` rows, but at least down to where the tree first branches."""
        counts = [0] * (max(self.depths) + 1)
        for depth in self.depths[1:]:
            counts[depth] += 1
        depth = 1
        while depth + 1 < len(counts) and (
            counts[depth] == 1 == max(counts[: depth + 1]) or sum(counts[: depth + 2]) <= most
        ):
            depth += 1
        return self.rows_to(depth)

    def indented(self, rows: Iterable[int]) -> list[tuple[int, str]]:
        return [(self.depths[row], self.labels[row]) for row in rows]

    def rows_to(self, depth: int) -> list[int]:
        return [row for row in range(1, len(self)) if self.depths[row] <= depth]


def sections_of(names: Sequence[str]) -> list[tuple[str, ...]]:
    """For each layer, the part of the model that it is in. The largest part is split for as long as there is room."""
    paths = [name.split(".") for name in names]
    sections, unsplit = [tuple(path[:1]) for path in paths], set()
    while sizes := Counter(section for section in sections if section not in unsplit):
        largest, size = sizes.most_common(1)[0]
        if 3 * size <= len(names) and len(names) > MOST_SECTIONS:
            break
        finer = [tuple(p[: len(s) + 1]) if s == largest else s for p, s in zip(paths, sections, strict=True)]
        if finer == sections or (len(set(finer)) > 4 * MOST_SECTIONS and 2 * size < len(names)):
            unsplit.add(largest)
        else:
            sections = finer
    return sections
