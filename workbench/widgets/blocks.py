"""What a panel is made of. A block is plain data, which `static/blocks/` draws. All text stays text.

A control names the panel's trait that it edits, or "trait.key" for an entry of a dict trait. Any other value may be
`following(...)` a slider, which the browser then previews by itself.
"""

import base64
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Block = dict[str, Any]
Following = dict[str, Any]
Numbers = Sequence[float] | NDArray[Any] | Following

MOST_ROWS = 200  # of a table, a list of bars or a drop-down list


def following(trait: str, positions: Sequence[float] | NDArray[Any], values: Iterable[Any]) -> Following:
    """The one of `values` whose position is nearest to the trait's value."""
    return {"follows": trait, "positions": positions, "values": list(values)}


def text(content: str | Following, tone: Literal["", "heading", "muted", "warning"] = "") -> Block:
    return {"type": "text", "text": content, "tone": tone}


def headline(name: str, *figures: str) -> tuple[Block, Block]:
    """A name, and figures that wrap only between one another."""
    return text(name, "heading"), text(" · ".join(figure.replace(" ", "\N{NO-BREAK SPACE}") for figure in figures))


def code(source: str, *, placeholder: str = "") -> Block:
    """Source with a Copy button."""
    return {"type": "code", "text": source, "placeholder": placeholder}


def facts(items: Mapping[str, str | Following]) -> Block:
    """Large figures, each over its label."""
    return {"type": "facts", "items": [[label, value] for label, value in items.items()]}


def row(*blocks: Block | None) -> Block:
    """Blocks side by side, wrapping in a narrow pane."""
    return {"type": "row", "blocks": [block for block in blocks if block]}


def stack(*blocks: Block | None, hidden: bool | Following = False) -> Block:
    return {"type": "stack", "blocks": [block for block in blocks if block], "hidden": hidden}


def details(title: str, *blocks: Block | None) -> Block:
    """Blocks that are folded away until the title is clicked."""
    return {"type": "details", "title": title, "blocks": [block for block in blocks if block]}


def button(
    label: str, action: str, *arguments: Any, primary: bool = False, disabled: bool = False, hint: str = ""
) -> Block:
    """Calls the panel's `@action` method of that name with the arguments, which must be plain data."""
    options = {"primary": primary, "disabled": disabled, "hint": hint}
    return {"type": "button", "label": label, "action": [action, *arguments], **options}


def slider(
    trait: str, label: str, low: float = 0, high: float = 1, step: float = 0.01, *, percent: bool = True
) -> Block:
    return {"type": "slider", "trait": trait, "label": label, "range": [low, high, step], "percent": percent}


def choice(trait: str, label: str, options: Iterable[Any] | Mapping[Any, str]) -> Block:
    """A drop-down list of values, or of values with their labels."""
    pairs = options.items() if isinstance(options, Mapping) else ((value, str(value)) for value in options)
    return {"type": "choice", "trait": trait, "label": label, "options": [list(pair) for pair in pairs]}


def tabs(trait: str, names: Iterable[str]) -> Block:
    return {"type": "tabs", "trait": trait, "options": list(names)}


def number(trait: str, label: str, *, whole: bool = False, optional: bool = False, placeholder: str = "") -> Block:
    """A number, which may be typed as 1e-3. If it is `optional`, an empty field is None."""
    options = {"whole": whole, "optional": optional, "placeholder": placeholder}
    return {"type": "number", "trait": trait, "label": label, **options}


def entry(trait: str, label: str, *, placeholder: str = "") -> Block:
    return {"type": "entry", "trait": trait, "label": label, "placeholder": placeholder}


def checkbox(trait: str, label: str) -> Block:
    return {"type": "checkbox", "trait": trait, "label": label}


def editable(value: float | None, label: str, action: str, *arguments: Any) -> Block:
    """A number for a table's cell. Changing it calls the action with the arguments and the new value."""
    return {"type": "editable", "value": value, "label": label, "action": [action, *arguments]}


def table(
    headings: Sequence[str], rows: Iterable[Sequence[Any]], *, label: str, left: int = 1, current: int | None = None
) -> Block:
    """A cell is text or a block. The first `left` columns align left. The `current` row is marked and kept in view."""
    return {"type": "table", "headings": headings, "rows": list(rows), "label": label, "left": left, "current": current}


def bars(
    labels: Sequence[str], shares: Numbers, *, label: str, after: Numbers | None = None, texts: Any = None
) -> Block:
    """A bar from 0 to 1 for each label, with a second color up to `after`. `texts` default to percentages."""
    return {"type": "bars", "labels": labels, "shares": shares, "after": after, "texts": texts, "label": label}


def histogram(
    counts: Numbers,
    low: float,
    high: float,
    *,
    label: str,
    marked: Numbers | None = None,
    log: bool = False,
    grid: Sequence[float] = (),
) -> Block:
    """Even bins from `low` to `high`. `marked` is the part of each count to draw in the second color.

    `grid` has the values at which to draw upright lines.
    """
    options = {"marked": marked, "log": log, "grid": grid}
    return {"type": "histogram", "counts": counts, "range": [low, high], "label": label, **options}


def series(name: str, x: Numbers, y: Numbers, *, dashed: bool = False, chosen: int | Following | None = None) -> Block:
    """One line for `lines`. The point with the index `chosen` is drawn large."""
    return {"name": name, "x": x, "y": y, "dashed": dashed, "chosen": chosen}


def lines(
    each: Sequence[Block],
    *,
    x_label: str,
    y_label: str,
    log: bool = False,
    action: str | None = None,
    marks: Sequence[tuple[float, str]] = (),
) -> Block:
    """A line chart. A click on a point calls the action with the index of the series and of the point.

    `marks` are upright lines, each with its x and its text.
    """
    options = {"log": log, "action": action, "marks": marks}
    return {"type": "lines", "series": each, "x_label": x_label, "label": y_label, **options}


def heat_map(
    rows: Sequence[str],
    columns: Sequence[str],
    shades: Sequence[Sequence[float | None]],
    texts: Sequence[Sequence[str]],
    *,
    label: str,
    chosen: Sequence[tuple[int, int]] = (),
    action: str | None = None,
) -> Block:
    """Shades run from 0 to 1, and None is a locked cell. A click calls the action with the row and the column."""
    cells = {"shades": shades, "texts": texts, "chosen": chosen}
    return {"type": "heat_map", "rows": rows, "columns": columns, **cells, "label": label, "action": action}


def image(shades: NDArray[Any], *, label: str) -> Block:
    """A matrix of shades from 0 to 1, as pixels."""
    pixels = base64.b64encode((shades * 255).round().astype(np.uint8).tobytes()).decode()
    return {"type": "image", "pixels": pixels, "shape": shades.shape, "label": label}
