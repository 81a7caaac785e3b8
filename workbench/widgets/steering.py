"""What panels show of steering: the changes made in mid-run, and the line that a loop needs for them."""

from typing import Any

from workbench.training.watching import Watcher
from workbench.widgets import blocks
from workbench.widgets.blocks import MOST_ROWS, Block


def steered_table(watcher: Watcher | None) -> Block | None:
    if watcher is None or not watcher.steered:
        return None
    rows = [[f"{each.step:,}", blocks.text(each.code)] for each in watcher.steered[-MOST_ROWS:]]
    return blocks.table(["Before step", "Change"], rows, label="Steered in mid-run", left=2)


def without_controls(drawn: list[Block]) -> list[Block]:
    """The drawing of a panel whose clicks cannot reach the running loop."""
    why = "To use these controls while your own loop runs, keep watcher = wb.watch(…) and add this between its steps:"
    return [blocks.stack(blocks.text(why, "muted"), blocks.code("await watcher.steer()")), *map(_disabled, drawn)]


def _disabled(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_disabled(each) for each in value]
    if not isinstance(value, dict) or "type" not in value:
        return value
    if value["type"] in ("button", "editable", "group_options"):
        return value | {"disabled": True}
    if value["type"] in ("lines", "heat_map", "rate_plot", "rate_curve"):
        return value | dict.fromkeys({"action", "drag"} & value.keys())
    return {key: _disabled(each) for key, each in value.items()}
