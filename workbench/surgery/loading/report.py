"""What a load did with each tensor."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from workbench.base.errors import quoted
from workbench.base.formatting import counted
from workbench.checkpoints.layer_matching import template
from workbench.checkpoints.rules import covering, paths_to
from workbench.surgery.loading.adaptations import Status
from workbench.surgery.loading.plan import LoadPlan, Transfer
from workbench.surgery.report import Report

if TYPE_CHECKING:
    import pandas as pd

_RULES_SHOWN = 10
_NAMES_SHOWN = 4


@dataclass(repr=False)
class LoadReport(Report):
    """`loaded`, `adapted`, `skipped` and `missing` hold the model's names; `unused` and `dropped`, the checkpoint's.

    `share` is the part of the model's parameters that was loaded or adapted. `rules` say how names were changed. Each
    of `proposals` is a fuller set of rules that might be right: pass it as `rename=`.
    """

    loaded: list[str] = field(default_factory=list)
    adapted: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)
    share: float = 0.0
    rules: dict[str, str] = field(default_factory=dict)
    proposals: list[dict[str, str]] = field(default_factory=list)
    _steps: list[Transfer] = field(default_factory=list)

    def table(self) -> "pd.DataFrame":
        """One row for each tensor: its status, its name in the checkpoint, and the reason."""
        import pandas as pd

        rows = [(step.name, step.status, step.source, step.reason) for step in self._steps]
        return pd.DataFrame(rows, columns=["name", "status", "source", "reason"]).set_index("name")


def percent(share: float) -> str:
    """Never rounded up to all or down to none."""
    if share in (0, 1):
        return f"{share:.0%}"
    return f"{max(math.floor(share * 1000), 1) / 10}%" if share >= 0.001 else "under 0.1%"


def rules_text(rules: dict[str, str], limit: int = _RULES_SHOWN) -> str:
    shown = [f"{old!r} → {new!r}{' (adds a prefix)' * (old == '^')}" for old, new in list(rules.items())[:limit]]
    return ", ".join(shown) + (f" and {len(rules) - limit:,} more" if len(rules) > limit else "")


def proposal_text(proposals: list[dict[str, str]]) -> str:
    """The proposals as arguments to copy."""
    return " or ".join(f"rename={rules!r}" for rules in proposals[:3])


def _names_text(names: list[str], steps: Collection[Transfer], status: Status) -> str:
    """Many names as the layers that they make up, with `*` where every block has the same."""
    if len(names) <= _NAMES_SHOWN:
        return quoted(names)
    if status in ("unused", "dropped"):
        others = {step.source for step in steps if step.source} - set(names)
    else:
        others = {step.name for step in steps if step.status not in ("unused", "dropped")} - set(names)
    paths = covering(names, others)
    counts = Counter(map(template, paths))
    elsewhere = {path for name in others for path in paths_to(template(name))}
    short = (
        template(path) if counts[template(path)] > 2 and template(path) not in elsewhere else path for path in paths
    )
    return f"{quoted(dict.fromkeys(short), 2 * _NAMES_SHOWN)} ({counted(len(names), 'tensor')})"


def describe(steps: Collection[Transfer], statuses: Iterable[Status]) -> list[str]:
    """One sentence for each status and reason."""
    groups: dict[tuple[Status, str], list[str]] = defaultdict(list)
    for step in steps:
        groups[step.status, step.reason].append(step.name)
    lead = {"missing": "Missing from the checkpoint:", "unused": "Not used by the model:", "dropped": "Dropped:"}
    sentences = []
    for wanted in statuses:
        found = [(reason, names) for (status, reason), names in groups.items() if status == wanted]
        for reason, names in found[:5]:
            sentences.append(
                f"{lead.get(wanted, wanted.capitalize())} {_names_text(names, steps, wanted)}{reason and ': '}{reason}."
            )
        if rest := sum(len(names) for _, names in found[5:]):
            sentences.append(f"{counted(rest, 'more tensor')} {wanted}: see .table().")
    return sentences


def make_report(plan: LoadPlan, dropped: list[str], share: float, origin: str, dry_run: bool) -> LoadReport:
    steps = [*plan.steps.values(), *(Transfer(name, "unused", name) for name in plan.unused)]
    steps += [Transfer(name, "dropped", name) for name in dropped]
    report = LoadReport(share=share, rules=plan.rules, proposals=plan.proposals, _steps=steps)
    for step in steps:
        getattr(report, step.status).append(step.name)
    report.reasons = {step.name: step.reason for step in steps if step.reason}
    report.changed = [*report.loaded, *report.adapted]
    statuses = ("loaded", "adapted", "skipped", "missing", "unused", "dropped")
    counts = {status: len(getattr(report, status)) for status in statuses}
    tally = ", ".join(f"{count:,} {status}" for status, count in counts.items() if count)
    verb = "Would load" if dry_run else "Loaded"
    report.summary = f"{verb} {percent(share)} of the parameters from {origin}. Tensors: {tally}."
    report.notes = [f"Renamed {rules_text(plan.rules)}."] if plan.rules else []
    report.notes += describe(steps, ("adapted", "skipped", "missing", "unused", "dropped"))
    for index, proposal in enumerate(plan.proposals[:3]):
        fresh = {old: new for old, new in proposal.items() if plan.rules.get(old) != new}
        report.notes.append(
            f"Not sure enough to rename {rules_text(fresh)}. If that is right, pass rename=report.proposals[{index}]."
        )
    report.result = {"share": share, "rules": plan.rules, "counts": counts}
    return report
