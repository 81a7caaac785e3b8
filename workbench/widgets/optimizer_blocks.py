"""The explorer's tab for a saved optimizer."""

import math
from collections.abc import Collection, Iterator

from workbench.base.formatting import bytes_text, counted
from workbench.checkpoints.optimizer_state import ParameterState
from workbench.views.checkpoint_outline import READ_UNASKED
from workbench.views.optimizer_outline import OptimizerOutline, rate_of, shown_name
from workbench.widgets import blocks
from workbench.widgets.blocks import MOST_ROWS, Block

_MOST_FIGURES = 8


def states_shown(outline: OptimizerOutline, picked: Collection[str] | None) -> list[ParameterState]:
    return [state for state in outline.states if picked is None or state.name in picked]


def optimizer_blocks(outline: OptimizerOutline, states: list[ParameterState]) -> Iterator[Block]:
    if outline.problem:
        yield blocks.text(outline.problem, "warning")
        return
    is_proved = all(state.evidence in ("recorded", "shape") for state in outline.states)
    yield blocks.text(outline.pairing_text(), "muted" if is_proved else "warning")
    if not states:
        yield blocks.text("No state is known to belong to what is picked.", "muted")
        return
    shown = states[:MOST_ROWS]
    if is_too_much := (unread := outline.unread_bytes(shown)) > READ_UNASKED:
        yield blocks.button(f"Read {bytes_text(unread)}", "read_optimizer", primary=True)
    figures = [{} if is_too_much else outline.figures(state) for state in shown]
    keys = list(dict.fromkeys(key for each in figures for key in each if key != "not_finite"))[:_MOST_FIGURES]
    is_several = len({state.optimizer for state in outline.states}) > 1
    rows = [
        [
            shown_name(state) + (f" ⚠ {each['not_finite']:,} NaN or Inf" if each.get("not_finite") else ""),
            f"{state.optimizer}: " * is_several + str(state.group),
            *map(_number_text, [rate_of(state), *(each.get(key, math.nan) for key in keys)]),
        ]
        for state, each in zip(shown, figures, strict=True)
    ]
    yield blocks.table(["Parameter", "Group", "lr", *(key[:40] for key in keys)], rows, label="Optimizer state")
    more = f" Pick a smaller part to see {counted(len(states) - len(shown), 'more parameter')}." * (
        len(states) > len(shown)
    )
    yield blocks.text(f"An array is shown as the root mean square of its finite values.{more}", "muted")


def _number_text(value: float) -> str:
    return "" if math.isnan(value) else f"{value:,.0f}" if value % 1 == 0 and value < 1e12 else f"{value:.3g}"
