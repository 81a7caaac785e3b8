"""The edit that removes channels, MLP units and heads."""

import dataclasses
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any, Self

from torch import nn

from workbench.analysis.channels import choosing
from workbench.analysis.channels.analysis import Analysis, Removal
from workbench.analysis.channels.grouping import KINDS, LORA_RANKS, MLP_UNITS, CoupledGroup
from workbench.analysis.channels.listing import as_target
from workbench.analysis.channels.planning import GROUP_PREFIX, Chooser, by_group, groups_for, plan
from workbench.analysis.channels.ranking import ACTIVATIONS, EXAMPLE, MAGNITUDE, RANKINGS, Ranking, rank
from workbench.analysis.channels.scores import given_scores, magnitudes
from workbench.analysis.channels.uniform import UniformWidths
from workbench.analysis.experts.finding import EXPERTS
from workbench.analysis.measure.calibration_data import calibrated_context, calibration_of, require_calibration
from workbench.base import arguments
from workbench.base.errors import WorkbenchError, quoted
from workbench.base.formatting import counted
from workbench.base.progress import one_bar
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.running.observing import observing
from workbench.model.running.runnable import RunnableModel
from workbench.model.structure.heads import is_named_for_boxes
from workbench.model.structure.targets import Target
from workbench.model.structure.tree import Tree
from workbench.surgery.cut import repeat_cut, stream_cut
from workbench.surgery.edit import Callables, Data, Edit, perform_in
from workbench.surgery.effects import Effects
from workbench.surgery.plain_data import as_data
from workbench.surgery.repair.repairer import Repairer, repair_stages
from workbench.surgery.slimming.choice import units_to_remove
from workbench.surgery.slimming.committing import make_cut, require_described
from workbench.surgery.slimming.experts.cutting import repeat_expert_cut, stream_expert_cut
from workbench.surgery.slimming.experts.removing import remove_experts
from workbench.surgery.slimming.recorded import recorded_removal, total_norm
from workbench.surgery.slimming.report import SlimReport, skipped_notes
from workbench.surgery.streaming import Stream
from workbench.tensors.deferred import deferred_of

SCOPES = ("group", "global")


@dataclasses.dataclass(frozen=True, eq=False)
class Slim(Edit):
    kind = "slim"
    is_lossy = True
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
    repair: bool | None = None
    uniform: bool = False

    def resolve(self, context: ModelContext) -> Self:
        if (self.amount is None) == (self.indices is None):
            raise WorkbenchError("Say what to remove, with either a share, as in amount=0.25, or indices=[...].")
        scope = arguments.choice("scope", "group" if self.scope == "layer" else self.scope, SCOPES)
        multiple_of = arguments.whole_number("multiple_of", self.multiple_of, low=1)
        if self.indices is not None and (self.scores is not None or scope != "group" or multiple_of > 1):
            raise WorkbenchError("indices says exactly what to remove, so scores, scope and multiple_of do not apply.")
        if arguments.flag("uniform", self.uniform) and self.indices is not None:
            raise WorkbenchError("indices says exactly what to remove, so uniform does not apply. Give an amount.")
        if callable(self.scores) or (isinstance(self.scores, str) and self.scores not in RANKINGS):
            raise WorkbenchError(
                "scores takes a number for each unit, as in scores={group: values}, or 'magnitude' or 'activations'."
            )
        amount: Any = self.amount
        if isinstance(amount, Mapping):
            if scope == "global":
                raise WorkbenchError("scope='global' ranks all groups together, so it takes a single amount.")
            amount = {str(name): _share(value) for name, value in amount.items()}
        elif amount is not None:
            amount = _share(amount)
        only = [self.only] if not isinstance(self.only, list | tuple | None) else self.only
        if only is not None and EXPERTS in only and len(only) > 1:
            raise WorkbenchError("Experts go in a call of their own: only='experts', and then the other kinds.")
        repair = calibration_of(context) is not None if self.repair is None else arguments.flag("repair", self.repair)
        resolved = dataclasses.replace(
            self,
            repair=repair,
            target=context.spec(as_target(self.target)),
            amount=amount,
            scope=scope,
            only=None if only is None else [arguments.choice("only", kind, (*KINDS, EXPERTS)) for kind in only],
            scores=as_data(self.scores),
            indices=as_data(sorted(self.indices) if isinstance(self.indices, set) else self.indices),
            multiple_of=multiple_of,
            inexact=arguments.flag("inexact", self.inexact),
        )
        vars(resolved)["_recorded"] = vars(self).get("_recorded")
        return resolved

    def apply(self, context: ModelContext, journal: Journal) -> SlimReport:
        with one_bar("Slimming", repair_stages(refits=int(not journal.dry_run))) if self.repair else nullcontext():
            report = self._slim(context, journal)
        if self.uniform:
            require_described(report)
        return report

    def _slim(self, context: ModelContext, journal: Journal) -> SlimReport:
        if self.only == [EXPERTS]:
            return remove_experts(self.request(), vars(self).get("_recorded"), context, journal)
        tree, notes = context.tree(), list[str]()
        calibration = require_calibration(context, "repair=True") if self.repair else None
        with observing(context.model):
            analysis = Analysis(RunnableModel.of(context, tree, "Removing channels"))
            targeted, given = self._request(analysis, tree)
            waiting = [group for group in targeted if not group.lock and group.inexact and not self.inexact]
            allowed = [group for group in targeted if not group.lock and (self.inexact or not group.inexact)]
            insists = self.indices is not None or isinstance(self.amount, Mapping)
            widths = UniformWidths(analysis, allowed) if self.uniform and allowed else None
            fixed = widths.fixed if widths else []
            allowed = [group for group in allowed if group not in fixed]
            notes += widths.note() if widths else []
            repairer = Repairer(analysis, allowed, calibration, notes) if calibration and allowed else None
            choose, ranking = self._chooser(analysis, allowed, given, repairer, widths, context, notes)
            outcome = plan(analysis, allowed, choose)
        locked = {group: group.lock for group in targeted if group.lock} | outcome.failed
        if fixed and (insists or not allowed):
            raise WorkbenchError(
                f"Nothing was cut: the config has no field that changes only the widths of "
                f"{quoted(group.name for group in fixed)}. Most configs have one width for all blocks, so target them "
                "all. Without uniform=True, wb.save_pretrained() pads uneven widths."
            )
        if len(outcome.failed) == len(allowed) or (insists and (locked or waiting)):
            raise WorkbenchError(_refusal(locked, waiting))

        teacher = repairer.teacher(outcome.proof.kept) if repairer and outcome.proof and not journal.dry_run else None
        report = make_cut(analysis, outcome, context, journal)
        report.result["ranking"] = ranking
        if repairer and teacher:
            cut = {name: weight for name, weight in repairer.weights.items() if name in report.kept}
            refitted = repairer.refit(teacher, cut, journal)
            report.result["refitted"] = refitted
            report.changed = list(dict.fromkeys(report.changed + refitted))
            report.summary += f" Then refitted {counted(len(refitted), 'tensor')} on the calibration data."
        elif not self.repair and calibration_of(context):
            report.result["refitted"] = []
        is_blind = any(p.is_meta and not deferred_of(p) for n, p in tree.parameters.items() if n in report.kept)
        if is_blind and self.indices is None and "scores" not in given:
            report.result["ranking"] = None  # so that a model with weights gets the default ranking
            notes = [note for note in notes if not note.startswith("Ranked by")]
            notes.append("With no weights to rank, units went by position. Use Workbench(..., weights=path) to rank.")
        report.notes += dict.fromkeys(notes)
        untouched = [group for group in allowed if group not in outcome.removal and group not in locked]
        report.skipped = {
            **{group.name: reason for group, reason in locked.items()},
            **{group.name: f"{group.inexact}, so it needs inexact=True" for group in waiting},
            **{group.name: "the config cannot express another width" for group in fixed},
            **{group.name: "the nearest legal number to remove is none" for group in untouched},
        }
        surprising = {group: why for group, why in locked.items() if self.target != "" or "model's output" not in why}
        rounded = untouched if self.scope == "group" and self.amount else []
        report.notes += skipped_notes(waiting, surprising, rounded)
        if not outcome.removal:
            report.summary = "Nothing changed: at this amount, no group has a whole unit to lose."
        return report

    def _request(self, analysis: Analysis, tree: Tree) -> tuple[list[CoupledGroup], dict[str, dict[CoupledGroup, Any]]]:
        """The groups to cut, and the options that were given for each."""
        scores = None if isinstance(self.scores, str) else self.scores
        options = {"indices": self.indices, "amount": self.amount, "scores": scores}
        by_name = any(isinstance(value, Mapping) for value in options.values())
        targeted = groups_for(analysis, tree, self.target, with_spared=by_name)
        if LORA_RANKS in (self.only or ()):
            every = groups_for(analysis, tree, self.target, with_spared=True)
            targeted = [group for group in every if group.kind == LORA_RANKS or group in targeted]
        if not (targeted := [group for group in targeted if self.only is None or group.kind in self.only]):
            what = "no channels of its own" if self.only is None else f"no {quoted(self.only, last='or')}"
            raise WorkbenchError(
                f"{repr(self.target) if self.target else 'The model'} makes {what} on the example inputs. "
                "wb.channel_groups() lists what can be cut."
            )
        given = {
            name: by_group(analysis, tree, targeted, value, name)
            for name, value in options.items()
            if value is not None and (name != "amount" or isinstance(value, Mapping))
        }
        if "scores" in given:
            given["scores"] = {group: given_scores(group, values) for group, values in given["scores"].items()}
            if unscored := [group.name for group in given.get("amount", ()) if group not in given["scores"]]:
                raise WorkbenchError(f"amount names {quoted(unscored)}, but scores does not. Give scores for each.")
        return list(next(iter(given.values()), targeted)), given

    def _chooser(
        self,
        analysis: Analysis,
        allowed: list[CoupledGroup],
        given: dict[str, dict[CoupledGroup, Any]],
        repairer: Repairer | None,
        widths: UniformWidths | None,
        context: ModelContext,
        notes: list[str],
    ) -> tuple[Chooser, Data]:
        """Also what a recipe keeps of the ranking."""
        if "indices" in given:
            chosen = {g: choosing.given_indices(g, value) for g, value in given["indices"].items() if not g.lock}
            return lambda groups: {group: chosen[group] for group in groups}, {}
        if (recorded := vars(self).get("_recorded")) and (removal := recorded_removal(recorded, analysis, allowed)):
            notes.append("Cut the units that the recipe records.")
            return lambda groups: {group: removal[group] for group in groups}, recorded["ranking"]
        by_damage = repairer is not None and self.scores is None
        costs = repairer.unit_costs(for_refit=True) if repairer and by_damage else {}
        if "scores" in given or by_damage or not allowed:
            ranking = Ranking(given.get("scores") or magnitudes(analysis, allowed) | costs, (), "")
        elif self.scores == MAGNITUDE:
            ranking = Ranking(magnitudes(analysis, allowed), (), "Ranked by weight norm.")
        else:
            ranking = rank(analysis, allowed, context, insist=self.scores == ACTIVATIONS)
        scores = ranking.scores
        notes += [ranking.note] if ranking.note else []
        if by_damage and (unseen := [g.name for g in allowed if g not in costs]):
            notes.append(f"Used magnitudes for {quoted(unseen)}: no plain layer reads them on the calibration data.")
        share = self.amount if isinstance(self.amount, float | int) else 0.0

        def choose(groups: list[CoupledGroup]) -> Removal:
            options: dict[str, Any] = {"scope": self.scope, "multiple_of": self.multiple_of, "by_damage": costs}
            own = {group: scores[group] for group in groups}
            return units_to_remove(own, share, own_shares=given.get("amount"), widths=widths, **options)

        return choose, {"on": ranking.sources, "norm": total_norm(analysis, allowed)} if ranking.sources else {}

    @classmethod
    def from_step(cls, request: Data, result: Data, callables: Callables) -> Self:
        """The first release cut LoRA ranks unasked, and took box heads for MLPs. Such a step keeps to its groups."""
        names, only = list(result.get("groups", ())), request.get("only") or ()
        took_ranks = LORA_RANKS not in only and any(".lora" in f".{name}" for name in names)
        took_boxes = MLP_UNITS in only and any(map(is_named_for_boxes, names))
        if (took_ranks or took_boxes) and isinstance(request.get("amount"), float):
            request = {**request, "target": [GROUP_PREFIX + name for name in names], "only": None}
        request = cls._as_ranked(request, result)
        if result.get("ranking") == {} and request.get("scores") is None and cls.fits_to_inputs(request, None):
            request = {**request, "scores": MAGNITUDE}  # as it went then, and as a stream of this recipe goes
        edit = super().from_step(request, result, callables)
        vars(edit)["_recorded"] = result if result.get("ranking") else None
        return edit

    @classmethod
    def _as_ranked(cls, request: Data, result: Data) -> Data:
        """The first release ranked by weight norm, and recorded no ranking."""
        is_old = result and "ranking" not in result and cls.fits_to_inputs(request, None)
        return {**request, "scores": MAGNITUDE} if is_old else request

    @classmethod
    def fits_to_inputs(cls, request: Data, result: Data | None) -> bool:
        if result is not None:
            return EXAMPLE in (result.get("ranking") or {}).get("on", ())
        by_default = request.get("scores") is None and request.get("indices") is None and not request.get("repair")
        return by_default or request.get("scores") == ACTIVATIONS

    @classmethod
    def needs_calibration(cls, request: Data) -> bool:
        return request.get("repair") is True

    @classmethod
    def code(cls, request: Data, result: Data) -> str:
        request = cls._as_ranked(request, result)
        went_without_saying = request.get("repair") is False and "refitted" not in result
        return super().code({**request, "repair": None} if went_without_saying else request, result)

    @classmethod
    def replay(cls, request: Data, result: Data, context: ModelContext, journal: Journal, callables: Callables) -> None:
        if "experts" in result:
            repeat_expert_cut(result, context, journal)
        else:
            repeat_cut(result, context.tree(), journal)

    @classmethod
    def stream(cls, request: Data, result: Data, stream: Stream) -> None:
        (stream_expert_cut if "experts" in result else stream_cut)(result, stream)

    @classmethod
    def why_not_streamed(cls, request: Data) -> str:
        reason = "It cannot be streamed, as its repair runs the model. Record it with repair=False."
        return reason if request.get("repair") and request.get("only") not in (EXPERTS, [EXPERTS]) else ""

    @classmethod
    def effects(cls, request: Data, result: Data) -> Effects:
        return Effects(cuts_widths=True)


def _share(value: object) -> float:
    if (share := arguments.share("amount", value)) == 1:
        raise WorkbenchError(
            "amount=1 would remove every channel, and nothing could pass. Use less, or take out whole blocks with "
            "wb.remove()."
        )
    return share


def _refusal(locked: Mapping[CoupledGroup, str], waiting: list[CoupledGroup]) -> str:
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
    repair: bool | None = None,
    uniform: bool = False,
    batches: Iterable[Any] | None = None,
    dry_run: bool = False,
) -> SlimReport:
    """Remove channels, MLP units, heads or experts in place, and check the result on `inputs`. See `Workbench.slim`.

    With calibration `batches`, units are picked by their effect on the output, and what remains is refitted.
    `repair=False` turns both off.
    """
    edit = Slim(target, amount, scope, only, scores, indices, multiple_of, inexact, repair, uniform)
    report = perform_in(edit, calibrated_context(model, inputs, batches), dry_run=dry_run)
    assert isinstance(report, SlimReport)
    return report
