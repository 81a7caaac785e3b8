"""What `slim` tells its user."""

import html
from collections import Counter
from dataclasses import dataclass, field

from workbench.analysis.channels.grouping import KINDS, CoupledGroup
from workbench.base.errors import quoted
from workbench.base.formatting import counted, saving, short_number
from workbench.surgery.report import Report

_CHECKS = {
    "zeroing": "it equals the model with those units zeroed",
    "renormalised zeroing": "where a width crosses a norm, it equals the zeroed model once the norm ignores the zeros",
    "permutation": "a permutation of that width leaves the output unchanged",
    "barred routing": "it equals the full model with those experts barred from routing",
    "shapes": "its shapes fit; a model without weights allows no more",
}
_LISTED_ROWS = 300


@dataclass(repr=False)
class SlimReport(Report):
    """Pairs are (before, after). Multiply-adds are for one run on the example inputs."""

    removed: dict[str, list[int]] = field(default_factory=dict)  # for each group, the units that went
    sizes: dict[str, tuple[int, int]] = field(default_factory=dict)
    kept: dict[str, dict[int, list[int]]] = field(default_factory=dict)  # for each tensor and axis
    skipped: dict[str, str] = field(default_factory=dict)  # groups of the target that were left alone, and why
    checks: list[str] = field(default_factory=list)
    error: float = 0.0
    parameters: tuple[int, int] = (0, 0)
    multiply_adds: tuple[int, int] = (0, 0)

    def _repr_html_(self) -> str:
        rows = [(name, f"{before:,} → {after:,}") for name, (before, after) in self.sizes.items()]
        rows += [(name, f"left alone: {reason}") for name, reason in self.skipped.items()]
        cells = "".join(
            f'<tr><td style="text-align:left"><code>{html.escape(name)}</code></td>'
            f'<td style="text-align:left">{html.escape(text)}</td></tr>'
            for name, text in rows[:_LISTED_ROWS]
        )
        table = f"<details><summary>{counted(len(rows), 'group')}</summary><table>{cells}</table></details>"
        return super()._repr_html_().removesuffix("</div>") + (table if rows else "") + "</div>"


def summarize(report: SlimReport, groups: list[CoupledGroup]) -> str:
    totals: Counter[str] = Counter()
    for group in groups:
        totals[group.kind] += len(report.removed[group.name])
    nouns = {"model width": "channel of model width"}
    plurals = {"model width": "channels of model width"}
    parts = [
        counted(totals[kind], nouns.get(kind, kind[:-1]), plurals.get(kind, kind)) for kind in KINDS if totals[kind]
    ]
    what = " and ".join([", ".join(parts[:-1]), parts[-1]] if len(parts) > 1 else parts)
    return f"Removed {what} from {counted(len(groups), 'group')}. {totals_text(report)}"


def totals_text(report: SlimReport) -> str:
    """What a cut saved, and how it was checked."""
    parameters = f"Parameters: {_change(*report.parameters)}."
    if not report.checks:
        return f"{parameters} Not checked, since the model does not run without weights."
    checks = "; ".join(_CHECKS[name] for name in report.checks)
    error = "" if report.checks == ["shapes"] else f" (largest relative error {report.error:.0e})"
    return f"{parameters} Multiply-adds: {_change(*report.multiply_adds)}. Checked: {checks}{error}."


def _change(before: int, after: int) -> str:
    return f"{short_number(before)} → {short_number(after)}{saving(before, after)}"


def skipped_notes(
    inexact: list[CoupledGroup], locked: dict[CoupledGroup, str], rounded: list[CoupledGroup]
) -> list[str]:
    notes = []
    if inexact:
        notes.append(
            f"Left {quoted(group.name for group in inexact)} alone: {inexact[0].inexact}, so removing is not the same "
            "as zeroing. Pass inexact=True to cut there too."
        )
    notes += [f"{group.name!r} is locked: {reason}." for group, reason in list(locked.items())[:3]]
    if len(locked) > 3:
        notes.append(f"{counted(len(locked) - 3, 'more group')} locked; the report's .skipped says why.")
    if rounded:
        notes.append(f"In {quoted(group.name for group in rounded)}, the nearest legal number to remove is none.")
    return notes
