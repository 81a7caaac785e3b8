"""What a load did with each tensor."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, get_args

from workbench.base.errors import quoted
from workbench.base.formatting import counted, percent
from workbench.checkpoints.layer_matching import template
from workbench.checkpoints.rules import covering, paths_to
from workbench.surgery.loading.adaptations import Status
from workbench.surgery.loading.plan import LoadPlan, Transfer
from workbench.surgery.report import Report

if TYPE_CHECKING:
    import pandas as pd

_RULES_SHOWN = 10
_NAMES_SHOWN = 4
_OF_THE_CHECKPOINT = ("unreadable", "unused", "dropped")
STATUSES: tuple[Status, ...] = get_args(Status)


@dataclass(repr=False)
class LoadReport(Report):
    """`loaded`, `adapted`, `skipped` and `missing` hold the model's names; the other lists, the checkpoint's.

    `share` is the part of the model's parameters that now holds saved values. `rules` say how names were changed. Each
    of `proposals` is a fuller set of rules that might be right: pass it as `rename=`. `is_ema` is true if the weights
    are averaged ones. If the load had a `target`, all of this is about those layers alone.
    """

    loaded: list[str] = field(default_factory=list)
    adapted: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)
    share: float = 0.0
    rules: dict[str, str] = field(default_factory=dict)
    proposals: list[dict[str, str]] = field(default_factory=list)
    is_ema: bool = False
    target: list[str] = field(default_factory=list)
    _steps: list[Transfer] = field(default_factory=list)
    _unfilled_body: list[str] = field(default_factory=list)  # skipped or missing, and not part of a head
    _cautions: list[str] = field(default_factory=list)  # the notes that no list of tensors shows

    @property
    def complete(self) -> bool:
        """Whether every tensor of the model or target holds its saved values as they are, and none was unreadable."""
        return not (self.adapted or self.skipped or self.missing or self.unreadable)

    def table(self) -> "pd.DataFrame":
        """One row for each tensor: its status, its name in the checkpoint, and the reason."""
        import pandas as pd

        rows = [(step.name, step.status, ", ".join(step.sources) or None, step.reason) for step in self._steps]
        return pd.DataFrame(rows, columns=["name", "status", "source", "reason"]).set_index("name")


def rules_text(rules: dict[str, str], limit: int = _RULES_SHOWN) -> str:
    shown = [f"{old!r} → {new!r}{' (adds a prefix)' * (old == '^')}" for old, new in list(rules.items())[:limit]]
    return ", ".join(shown) + (f" and {len(rules) - limit:,} more" if len(rules) > limit else "")


def proposal_text(proposals: list[dict[str, str]]) -> str:
    """The proposals as arguments to copy."""
    return " or ".join(f"rename={rules!r}" for rules in proposals[:3])


def _names_text(names: list[str], steps: Collection[Transfer], status: Status, outside: Iterable[str]) -> str:
    """Many names as the layers that they make up, with `*` where every block has the same."""
    if len(names) <= _NAMES_SHOWN:
        return quoted(names)
    if status in _OF_THE_CHECKPOINT:
        others = {source for step in steps for source in step.sources} - set(names)
    else:
        others = {step.name for step in steps if step.status not in _OF_THE_CHECKPOINT} - set(names)
    others |= set(outside) - set(names)
    paths = covering(names, others)
    counts = Counter(map(template, paths))
    elsewhere = {path for name in others for path in paths_to(template(name))}
    short = (
        template(path) if counts[template(path)] > 2 and template(path) not in elsewhere else path for path in paths
    )
    return f"{quoted(dict.fromkeys(short), 2 * _NAMES_SHOWN)} ({counted(len(names), 'tensor')})"


def describe(steps: Collection[Transfer], statuses: Iterable[Status], outside: Collection[str] = ()) -> list[str]:
    """One sentence for each status and reason."""
    groups: dict[tuple[Status, str], list[str]] = defaultdict(list)
    for step in steps:
        groups[step.status, step.reason].append(step.name)
    lead = {"missing": "Missing from the checkpoint:", "unused": "Not used by the model:", "dropped": "Dropped:"}
    lead["unreadable"] = "Cannot read"
    sentences = []
    for wanted in statuses:
        found = [(reason, names) for (status, reason), names in groups.items() if status == wanted]
        for reason, names in found[:5]:
            listed = _names_text(names, steps, wanted, outside)
            sentences.append(f"{lead.get(wanted, wanted.capitalize())} {listed}{reason and ': '}{reason}.")
        if rest := sum(len(names) for _, names in found[5:]):
            sentences.append(f"{counted(rest, 'more tensor')} {wanted}: see .table().")
    return sentences


def problems_text(plan: LoadPlan) -> str:
    """What keeps a load from being exact, with the proposals that might mend it. Empty if nothing does."""
    masked = (plan.steps[name] for name in plan.masked_out)
    steps = [*plan.steps.values(), *plan.leftovers]
    problems = describe(steps, ("unreadable", "skipped", "missing", "unused"), plan.outside)
    problems += describe(list(masked), ["adapted"], plan.outside)
    advice = [f"This would match more: {proposal_text(plan.proposals)}."] if problems and plan.proposals else []
    return " ".join(problems + advice)


def make_report(
    plan: LoadPlan, share: float, origin: str, target: list[str], *, is_ema: bool, dry_run: bool
) -> LoadReport:
    steps = [*plan.steps.values(), *plan.leftovers]
    report = LoadReport(target=target, share=share, rules=plan.rules, proposals=plan.proposals, is_ema=is_ema)
    report._steps, report._cautions = steps, plan.notes
    for step in steps:
        getattr(report, step.status).append(step.name)
    report.reasons = {step.name: step.reason for step in steps if step.reason}
    report.changed = [*report.loaded, *report.adapted]
    counts = {status: len(getattr(report, status)) for status in STATUSES}
    tally = ", ".join(f"{count:,} {status}" for status, count in counts.items() if count and status != "loaded")
    verb = "Would load" if dry_run else "Loaded"
    # Tensors are counted too, since all the norms of a model may be under 0.1% of its parameters.
    tensors = f"{len(report.changed):,} of {counted(len(plan.steps), 'tensor')}"
    lead = f"{verb} only {quoted(target, 3)}:" if target else verb
    whose = "the target's" if target else "the"
    report.summary = f"{lead} {percent(share, 1)} of {whose} parameters and {tensors} from {origin}."
    report.summary += f" Tensors: {tally}." if tally else ""
    report.notes = [f"Renamed {rules_text(plan.rules)}."] if plan.rules else []
    report.notes += plan.notes
    conversions = Counter(step.reason for step in steps if step.status == "loaded" and step.sources and step.reason)
    report.notes += [f"{counted(count, 'tensor')} {how}." for how, count in conversions.items()]
    report.notes += describe(steps, STATUSES[1:], plan.outside)
    for index, proposal in enumerate(plan.proposals[:3]):
        fresh = {old: new for old, new in proposal.items() if plan.rules.get(old) != new}
        report.notes.append(
            f"Not sure enough to rename {rules_text(fresh)}. If that is right, pass rename=report.proposals[{index}]."
        )
    report.result = {"share": share, "rules": plan.rules, "counts": counts, "is_ema": is_ema}
    return report
