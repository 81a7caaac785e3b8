"""The edit that removes channels, MLP units and heads."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from torch import nn

from workbench import arguments
from workbench.errors import WorkbenchError, quoted
from workbench.measure.example import observing
from workbench.surgery.channels import choosing
from workbench.surgery.channels.analysis import Analysis, Removal
from workbench.surgery.channels.committing import make_cut
from workbench.surgery.channels.cut import repeat_cut
from workbench.surgery.channels.grouping import KINDS, Group
from workbench.surgery.channels.listing import as_target
from workbench.surgery.channels.planning import Chooser, by_group, groups_for, plan
from workbench.surgery.channels.report import SlimReport, skipped_notes
from workbench.surgery.channels.sandbox import Specimen
from workbench.surgery.channels.scores import given_scores, magnitudes
from workbench.surgery.edit import Callables, Data, Edit, as_data, perform_once
from workbench.surgery.journal import Journal
from workbench.surgery.subject import Subject
from workbench.surgery.targets import Target
from workbench.surgery.tree import Tree

SCOPES = ("group", "global")


@dataclasses.dataclass(frozen=True, eq=False)
class Slim(Edit):
    kind = "slim"
    changes_structure = True
    needs_inputs = True
    target: Target | None = None
    amount: float | Mapping[str, float] | None = None
    scope: str = "group"
    only: str | list[str] | None = None
    scores: Any = None
    indices: Any = None
    multiple_of: int = 1
    inexact: bool = False

    def resolve(self, subject: Subject) -> Self:
        if (self.amount is None) == (self.indices is None):
            raise WorkbenchError("Say what to remove, with either a share, as in amount=0.25, or indices=[...].")
        scope = arguments.choice("scope", "group" if self.scope == "layer" else self.scope, SCOPES)
        multiple_of = arguments.whole_number("multiple_of", self.multiple_of, low=1)
        if self.indices is not None and (self.scores is not None or scope != "group" or multiple_of > 1):
            raise WorkbenchError("indices says exactly what to remove, so scores, scope and multiple_of do not apply.")
        amount: Any = self.amount
        if isinstance(amount, Mapping):
            if scope == "global":
                raise WorkbenchError("scope='global' ranks all groups together, so it takes a single amount.")
            amount = {str(name): _share(value) for name, value in amount.items()}
        elif amount is not None:
            amount = _share(amount)
        only = [self.only] if not isinstance(self.only, list | tuple | None) else self.only
        return dataclasses.replace(
            self,
            target=subject.spec(as_target(self.target)),
            amount=amount,
            scope=scope,
            only=None if only is None else [arguments.choice("only", kind, KINDS) for kind in only],
            scores=as_data(self.scores),
            indices=as_data(sorted(self.indices) if isinstance(self.indices, set) else self.indices),
            multiple_of=multiple_of,
            inexact=arguments.flag("inexact", self.inexact),
        )

    def apply(self, subject: Subject, journal: Journal) -> SlimReport:
        tree = subject.tree()
        with observing(subject.model):
            analysis = Analysis(Specimen.of(subject, tree, "Removing channels"))
            targeted, choose, insists = self._request(analysis, tree)
            waiting = [group for group in targeted if not group.lock and group.inexact and not self.inexact]
            allowed = [group for group in targeted if not group.lock and (self.inexact or not group.inexact)]
            outcome = plan(analysis, allowed, choose)
        locked = {group: group.lock for group in targeted if group.lock} | outcome.failed
        if len(outcome.failed) == len(allowed) or (insists and (locked or waiting)):
            raise WorkbenchError(_refusal(locked, waiting))

        report = make_cut(analysis, outcome, subject, journal)
        untouched = [group for group in allowed if group not in outcome.removal and group not in locked]
        report.skipped = {
            **{group.name: reason for group, reason in locked.items()},
            **{group.name: f"{group.inexact}, so it needs inexact=True" for group in waiting},
            **{group.name: "the nearest legal number to remove is none" for group in untouched},
        }
        surprising = {group: why for group, why in locked.items() if self.target != "" or "model's output" not in why}
        rounded = untouched if self.scope == "group" and self.amount else []
        report.notes += skipped_notes(waiting, surprising, rounded)
        if not outcome.removal:
            report.summary = "Nothing changed: at this amount, no group has a whole unit to lose."
        return report

    def _request(self, analysis: Analysis, tree: Tree) -> tuple[list[Group], Chooser, bool]:
        """The groups to cut, how to choose their units, and whether the user named each one."""
        targeted = groups_for(analysis, tree, self.target)
        if not (targeted := [group for group in targeted if self.only is None or group.kind in self.only]):
            what = "no channels of its own" if self.only is None else f"no {quoted(self.only, last='or')}"
            raise WorkbenchError(
                f"{repr(self.target) if self.target else 'The model'} makes {what} on the example inputs. "
                "wb.channel_groups() lists what can be cut."
            )
        if self.indices is not None:
            given = by_group(analysis, tree, targeted, self.indices, "indices")
            chosen = {g: choosing.given_indices(g, value) for g, value in given.items() if not g.lock}
            return list(given), lambda groups: {group: chosen[group] for group in groups}, True

        named = isinstance(self.amount, Mapping)
        share = self.amount if isinstance(self.amount, float | int) else 0.0
        amounts = by_group(analysis, tree, targeted, self.amount, "amount") if named else {}
        if self.scores is None:
            targeted = list(amounts) if named else targeted
            scores = magnitudes(analysis, [group for group in targeted if not group.lock])
        else:
            given = by_group(analysis, tree, targeted, self.scores, "scores")
            scores = {group: given_scores(group, values) for group, values in given.items()}
            if unscored := [group.name for group in amounts if group not in scores]:
                raise WorkbenchError(f"amount names {quoted(unscored)}, but scores does not. Give scores for each.")
            targeted = list(amounts if named else scores)

        def choose(groups: list[Group]) -> Removal:
            if self.scope == "global":
                wanted = choosing.shares_of_one_ranking({group: scores[group] for group in groups}, share)
            else:
                wanted = {group: group.size * (amounts[group] if named else share) for group in groups}
            return {group: choosing.lowest(group, scores[group], wanted[group], self.multiple_of) for group in groups}

        return targeted, choose, named

    @classmethod
    def replay(cls, request: Data, result: Data, subject: Subject, journal: Journal, callables: Callables) -> None:
        repeat_cut(result, subject.tree(), journal)


def _share(value: object) -> float:
    if (share := arguments.share("amount", value)) == 1:
        raise WorkbenchError(
            "amount=1 would remove every channel, and nothing could pass. Use less, or take out whole blocks with "
            "wb.remove()."
        )
    return share


def _refusal(locked: Mapping[Group, str], waiting: list[Group]) -> str:
    reasons = [f"{group.name!r} is locked: {reason}." for group, reason in list(locked.items())[:3]]
    if waiting:
        reasons.insert(0, f"{waiting[0].name!r} needs inexact=True: {waiting[0].inexact}, so removing is not zeroing.")
    return f"Nothing was cut. {' '.join(reasons)} wb.channel_groups() lists what can be."


def slim(
    model: nn.Module,
    inputs: Any,
    target: Target | None = None,
    amount: float | Mapping[str, float] | None = None,
    *,
    scope: str = "group",
    only: str | list[str] | None = None,
    scores: Any = None,
    indices: Any = None,
    multiple_of: int = 1,
    inexact: bool = False,
    dry_run: bool = False,
) -> SlimReport:
    """Remove channels, MLP units and heads in place, and check the result on `inputs`. See `Workbench.slim`."""
    edit = Slim(target, amount, scope, only, scores, indices, multiple_of, inexact)
    report = perform_once(edit, model, inputs, dry_run=dry_run)
    assert isinstance(report, SlimReport)
    return report
