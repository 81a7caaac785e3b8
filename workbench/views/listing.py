"""A headline, a table and notes, as text for a terminal or as static HTML for a saved notebook."""

import html
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from workbench.views.name_tree import NameTree

MOST_ROWS = 40
_WIDEST = 100


@dataclass
class Listing:
    """Each line has a name, with its depth from 1, and `cells`. Columns in `numeric` align right; empty ones go."""

    headline: Sequence[str]
    names: Sequence[tuple[int, str]]
    headings: Sequence[str]
    cells: Sequence[Sequence[str]]
    numeric: Collection[str]
    notes: Sequence[str] = ()
    tints: Sequence[str] = field(default_factory=list)  # a CSS color for each row, or ""

    def _columns(self, indent: str) -> list[list[str]]:
        names = [indent * (depth - 1) + _cut(printable(name)) for depth, name in self.names]
        columns = [["Name", *names]] if names else []
        for index, heading in enumerate(self.headings):
            if any(texts := [line[index] for line in self.cells]):
                columns.append([heading, *(_cut(printable(text)) for text in texts)])
        return columns

    def text(self, *, headings: bool = True) -> str:
        padded = []
        for column in self._columns("  "):
            texts = column if headings else column[1:]
            width = max(map(len, texts))
            padded.append([text.rjust(width) if column[0] in self.numeric else text.ljust(width) for text in texts])
        table = ["  ".join(line).rstrip() for line in zip(*padded, strict=True)]
        return "\n".join([printable(" · ".join(self.headline)), *table, *map(printable, self.notes)])

    def html(self) -> str:
        columns = self._columns("\N{EM SPACE}")
        sides = ["right" if column[0] in self.numeric else "left" for column in columns]
        lines = []
        for index, line in enumerate(zip(*columns, strict=True)):
            tag, tint = "td" if index else "th", self.tints[index - 1] if index and self.tints else ""
            cells = (
                f'<{tag} style="text-align:{s}">{html.escape(t)}</{tag}>' for t, s in zip(line, sides, strict=True)
            )
            lines.append((f'<tr style="background:{tint}">' if tint else "<tr>") + "".join(cells) + "</tr>")
        table = f"<table><thead>{lines[0]}</thead><tbody>{''.join(lines[1:])}</tbody></table>" if lines else ""
        notes = "".join(
            f'<div style="white-space:pre-wrap">{html.escape(printable(note))}</div>' for note in self.notes
        )
        headline = html.escape(printable(" · ".join(self.headline)))
        return f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{headline}</b></p>{table}{notes}</div>'


def chosen_rows(tree: NameTree, depth: int | None) -> tuple[list[int], list[str]]:
    """The rows down to a depth, or by default as many as make a short list; and a note if some were cut off."""
    if depth is not None:
        return tree.rows_to(depth), []
    return first_rows(tree.top_rows(MOST_ROWS))


def first_rows(rows: list[int]) -> tuple[list[int], list[str]]:
    return rows[:MOST_ROWS], [f"… and {len(rows) - MOST_ROWS:,} more rows"] * (len(rows) > MOST_ROWS)


def printable(text: str) -> str:
    """With control characters spelt out, so that a name in a file cannot steer a terminal."""
    return text if text.isprintable() else "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)


def _cut(text: str) -> str:
    return text if len(text) <= _WIDEST else f"{text[: _WIDEST - 1]}…"
