"""From a request to a checked cut of experts, and its report."""

import math
from collections.abc import Mapping
from typing import Any

from workbench.analysis.channels.ranking import ACTIVATIONS, MAGNITUDE
from workbench.analysis.channels.scores import given_scores
from workbench.analysis.experts import choosing
from workbench.analysis.experts.checking import BarredReference
from workbench.analysis.experts.choosing import ExpertRemoval
from workbench.analysis.experts.finding import Mixture
from workbench.analysis.experts.ranking import CALIBRATION, ExpertRanking, by_weight_norm, rank_experts
from workbench.analysis.experts.survey import Survey
from workbench.analysis.measure.calibration_data import calibration_of, require_calibration
from workbench.base.errors import WorkbenchError, describe_error, quoted
from workbench.base.formatting import counted
from workbench.integrations import configs
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.surgery.config_verdicts import report_verdicts
from workbench.surgery.cut import Cut
from workbench.surgery.edit import Data
from workbench.surgery.slimming.experts.cutting import counts_above, cut_experts, doubtful_size, merged, size_attempts
from workbench.surgery.slimming.report import SlimReport, totals_text
from workbench.tensors.chunks import total_elements


def remove_experts(request: Data, recorded: Data | None, context: ModelContext, journal: Journal) -> SlimReport:
    """`request` has the resolved options of `slim`. `recorded` is the result of a recipe's step."""
    survey = Survey.of(context, request["target"])
    given = _given(request, survey)
    targeted = list(next(iter(given.values()), survey.targeted))
    allowed, locked = [each for each in targeted if not each.lock], [each for each in targeted if each.lock]
    if not allowed or (locked and given.keys() - {"scores"}):
        raise WorkbenchError(f"Nothing was cut. {locked[0].name!r} is locked: {locked[0].lock}.")
    report = SlimReport(skipped={each.name: each.lock for each in locked})
    report.notes += [f"{each.name!r} is locked: {each.lock}." for each in locked[:3]]
    removal = {each: gone for each, gone in _choose(request, given, recorded, allowed, survey, report).items() if gone}
    report.skipped |= {
        each.name: "the nearest legal number to remove is none" for each in allowed if each not in removal
    }
    if not request["repair"] and calibration_of(context):
        report.result["refitted"] = []  # so that generated code says repair=False
    before = _totals(survey.context)
    if removal:
        _cut(removal, survey, context, journal, report)
    after = _totals(survey.context)
    report.parameters, report.multiply_adds = (before[0], after[0]), (before[1], after[1])
    if not removal:
        report.result |= Cut().to_data(context.tree())
        report.summary = "Nothing changed: at this amount, no mixture has a whole expert, or one per group, to lose."
        return report
    report.removed = report.result["experts"] = {each.name: gone for each, gone in removal.items()}
    report.sizes = {each.name: (each.size, each.size - len(gone)) for each, gone in removal.items()}
    report.result |= {"groups": report.sizes, "checks": report.checks}
    count = counted(sum(map(len, removal.values())), "expert")
    report.summary = f"Removed {count} from {counted(len(removal), 'mixture')}. {totals_text(report)}"
    return report


def _given(request: Data, survey: Survey) -> dict[str, dict[Mixture, Any]]:
    """The options that are given for each mixture by name, or bare if the target has only one."""
    given = {}
    for option in ("indices", "amount", "scores"):
        if isinstance(value := request[option], Mapping):
            given[option] = {survey.named(name): each for name, each in value.items()}
            if outside := [each.name for each in given[option] if each not in survey.targeted]:
                raise WorkbenchError(f"{option} names {quoted(outside)}, outside the target. Leave the target out.")
            if not value:
                raise WorkbenchError(f"{option} names no mixture. Give one, such as {survey.targeted[0].name!r}.")
        elif option != "amount" and not isinstance(value, str | None):
            if len(survey.targeted) > 1:
                raise WorkbenchError(
                    f"The target has {len(survey.targeted)} mixtures ({quoted(each.name for each in survey.targeted)}),"
                    f" so {option} must say which it is for: {option}={{name: ...}}."
                )
            given[option] = {survey.targeted[0]: value}
    if "scores" in given and (unscored := [e.name for e in given.get("amount", ()) if e not in given["scores"]]):
        raise WorkbenchError(f"amount names {quoted(unscored)}, but scores does not. Give scores for each.")
    return given


def _choose(
    request: Data,
    given: dict[str, dict[Mixture, Any]],
    recorded: Data | None,
    allowed: list[Mixture],
    survey: Survey,
    report: SlimReport,
) -> ExpertRemoval:
    limits, context, tree, multiple_of = survey.limits, survey.context, survey.context.tree(), request["multiple_of"]
    report.result["ranking"] = {}
    if request["indices"] is not None:
        if "indices" not in given:
            raise WorkbenchError(f"indices must be a list of whole numbers, but is {request['indices']!r}.")
        return {each: choosing.given_experts(each, limits[each], given["indices"][each]) for each in allowed}
    shares: dict[Mixture, Any] = given.get("amount") or dict.fromkeys(allowed, request["amount"])
    counts = {}
    if request["scope"] != "global":  # before the ranking, which is slow
        counts = {each: choosing.count_to_remove(each, limits[each], shares[each], multiple_of) for each in allowed}
    if "scores" in given:
        ranking = ExpertRanking({e: given_scores(e, given["scores"][e]) for e in allowed}, "", {})
    elif request["scores"] == MAGNITUDE:
        ranking = by_weight_norm(allowed, tree)
    elif recorded and math.isclose(recorded["ranking"]["norm"], _total_norm(allowed, context), rel_tol=1e-6):
        report.notes.append("Cut the experts that the recipe records.")
        report.result["ranking"], gone = recorded["ranking"], recorded.get("experts", {})
        return {each: choosing.given_experts(each, limits[each], gone.get(each.name, [])) for each in allowed}
    else:
        calibration = require_calibration(context, "repair=True") if request["repair"] else None
        ranking = rank_experts(allowed, context, calibration, insist=request["scores"] == ACTIVATIONS)
    report.notes += [ranking.note] if ranking.note else []
    if ranking.sources and CALIBRATION not in ranking.sources:
        report.result["ranking"] = {"on": ranking.sources, "norm": _total_norm(allowed, context)}
    elif "scores" not in given and not any(each.any() for each in ranking.scores.values()):
        report.result["ranking"] = None  # so that a model with weights gets the default ranking
    counts = counts or choosing.counts_of_one_ranking(ranking.scores, limits, request["amount"], multiple_of)
    return {each: choosing.lowest_experts(ranking.scores[each], limits[each], counts[each]) for each in allowed}


def _total_norm(mixtures: list[Mixture], context: ModelContext) -> float:
    """It tells one set of weights from another."""
    return float(sum(each.sum() for each in by_weight_norm(mixtures, context.tree()).scores.values()))


def _totals(context: ModelContext) -> tuple[int, int]:
    tree = context.tree()
    traced = context.trace_if_it_runs(tree)
    return total_elements(tree.parameters.values()), traced.multiply_adds[""] if traced else 0


def _cut(removal: ExpertRemoval, survey: Survey, context: ModelContext, journal: Journal, report: SlimReport) -> None:
    reference, (outer, uneven) = _reference(removal, survey.context), counts_above(survey.every, removal)
    start, problems = len(journal.changes), []
    attempts = list(size_attempts(removal, survey.limits))
    if reference is None and (name := doubtful_size(attempts)):
        raise WorkbenchError(
            f"Nothing was cut. Only a run can tell whether {name!r} counts the experts, and this model "
            "does not run on the meta device. Load its weights first."
        )
    for sizes in attempts:
        result = cut_experts(survey.every, removal, merged(sizes, outer), context, journal)
        if not (problem := reference.mismatch() if reference else ""):
            break
        problems.append(problem)
        journal.roll_back(start)
    else:
        problem = next((each for each in problems if "differs" in each), problems[0])  # an attempt that ran says more
        raise WorkbenchError(
            f"Nothing was cut. The cut model should equal the full one with those experts barred from routing, "
            f"but {problem}. " + (_uneven_text(uneven) if uneven else "Its code may fix their number or positions.")
        )
    report.result |= result
    report.kept = _kept(removal)
    report.changed = [*report.kept, *result["removed"]]
    if reference:
        is_weightless = any(each.is_meta for each in context.model.parameters())
        report.checks, report.error = ["shapes" if is_weightless else "barred routing"], reference.error
    owners = {owner.path for owner in configs.owners(each.block for each in removal)}
    layers = [layer for layer in configs.configured(context.tree()) if layer.path in owners]
    report.notes += report_verdicts(configs.verdicts(context, layers), report.result, journal)
    report.notes += [_uneven_text(uneven)] if uneven else []


def _kept(removal: ExpertRemoval) -> dict[str, dict[int, list[int]]]:
    left = {each: [expert for expert in range(each.size) if expert not in gone] for each, gone in removal.items()}
    return {name: {axis: left[each]} for each in removal for name, axis in each.axes.items()}


def _reference(removal: ExpertRemoval, context: ModelContext) -> BarredReference | None:
    """None for a model on the meta device that cannot run there."""
    if context.trace_if_it_runs(context.tree()) is None:
        return None
    try:
        return BarredReference(removal, context)
    except Exception as error:
        raise WorkbenchError(
            "Nothing was cut, since the cut could not be checked: the model fails when those experts are barred from "
            f"routing ({describe_error(error)})."
        ) from error


def _uneven_text(names: list[str]) -> str:
    return (
        f"The layers differ in their number of experts after this cut, but {names[0]} is one number for all. What "
        "reads it, such as a load-balancing loss, needs every layer to lose as many."
    )
