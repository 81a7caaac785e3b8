"""The text and HTML forms of a workbench, which a saved notebook shows where no widget can run."""

import html

from workbench.surgery.report import short_number
from workbench.surgery.tree import Layer
from workbench.views.outline import Outline, shape_text

MAX_ROWS = 40
_HEADINGS = ("Layer", "Type", "Output", "Params", "")


def _rows(outline: Outline) -> tuple[list[tuple[int, list[str]]], int]:
    """The top levels of the tree, as many as fit, as (depth, cells); and how many rows had to be left off."""
    level = shown = outline.tree.root.children
    while True:
        level = [child for layer in level for child in layer.children]
        if not level or len(shown) + len(level) > MAX_ROWS:
            break
        shown = shown + level
    ordered = sorted(shown, key=lambda layer: outline.row_of[layer.path])
    return [(layer.path.count("."), _cells(outline, layer)) for layer in ordered[:MAX_ROWS]], len(ordered) - MAX_ROWS


def _cells(outline: Outline, layer: Layer) -> list[str]:
    row = outline.row_of[layer.path]
    partly = 0 < outline.trainable[row] < outline.parameters[row]
    marks = (
        ["frozen"] * outline.is_frozen(row) + ["partly frozen"] * partly + ["shared"] * bool(outline.shared_with(row))
    )
    output = outline.trace.output_shapes.get(layer.path) if outline.trace else None
    size = short_number(outline.parameters[row]) if outline.parameters[row] else ""
    return [layer.name, type(layer.module).__name__, shape_text(output), size, ", ".join(marks)]


def as_text(outline: Outline) -> str:
    rows, hidden = _rows(outline)
    table = [["  " * depth + cells[0], *cells[1:]] for depth, cells in rows]
    widths = [max((len(cells[column]) for cells in table), default=0) for column in range(len(_HEADINGS))]
    lines = [" · ".join(outline.headline())]
    for cells in table:
        padded = [
            cell.rjust(w) if n == 3 else cell.ljust(w)
            for n, (cell, w) in enumerate(zip(cells, widths, strict=True))
            if w
        ]
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines + [f"… and {hidden:,} more"] * (hidden > 0))


def as_html(outline: Outline) -> str:
    rows, hidden = _rows(outline)

    def line(tag: str, cells: list[str]) -> str:
        sides = ("left", "left", "left", "right", "left")
        inner = (f'<{tag} style="text-align:{s}">{html.escape(c)}</{tag}>' for c, s in zip(cells, sides, strict=True))
        return f"<tr>{''.join(inner)}</tr>"

    body = [line("td", ["\N{EM SPACE}" * depth + cells[0], *cells[1:]]) for depth, cells in rows]
    body += [line("td", [f"… and {hidden:,} more", "", "", "", ""])] * (hidden > 0)
    headline = html.escape(" · ".join(outline.headline()))
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{headline}</b></p>'
        f"<table><thead>{line('th', list(_HEADINGS))}</thead><tbody>{''.join(body)}</tbody></table></div>"
    )
