"""Applies a checked cut to the model itself, and reports it."""

from workbench.analysis.channels.analysis import Analysis
from workbench.analysis.channels.computed_weights import rescaled_gains
from workbench.analysis.channels.planning import CutPlan
from workbench.base.errors import WorkbenchError, quoted
from workbench.integrations import configs
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.surgery.config_verdicts import report_verdicts
from workbench.surgery.cut import Cut, set_sizes
from workbench.surgery.edit import Data
from workbench.surgery.footprint import footprint
from workbench.surgery.report import Report
from workbench.surgery.slimming.report import SlimReport, summarize
from workbench.tensors.deferred import deferred_of


def make_cut(analysis: Analysis, outcome: CutPlan, context: ModelContext, journal: Journal) -> SlimReport:
    """Apply a checked plan, and bring its config up to date."""
    runnable, proof, tree = analysis.runnable, outcome.proof, context.tree()
    before, after = analysis.totals(), analysis.totals(analysis.gone(outcome.removal))
    report = SlimReport(parameters=(before[0], after[0]), multiply_adds=(before[1], after[1]))
    if proof is None:
        report.result = Cut().to_data(tree)
        return report
    shapes = {name: tuple(runnable.tensors[name].shape) for name in proof.kept}
    cut = Cut(shapes, proof.kept, {runnable.paths[module]: sizes for module, sizes in proof.sizes.items()})
    report.result["expects"] = footprint(tree, (tree.tensors[name] for name in cut.kept), with_config=True)
    gains = rescaled_gains(runnable.weights, proof.kept, runnable.tensors)
    if unread := [name for name in gains if deferred_of(runnable.tensors[name])]:
        raise WorkbenchError(f"This cut has to rescale {quoted(unread)} for their norm. Load the weights first.")
    cut.apply(tree, journal)
    for name, values in gains.items():
        if not values.is_meta:
            journal.write(runnable.tensors[name], values)
    if gains:
        report.result["rescaled"] = list(gains)

    report.notes += follow_cut(cut, context, journal, report.result)

    report.removed = {group.name: positions.tolist() for group, positions in outcome.removal.items()}
    report.sizes = {group.name: (group.size, group.size - len(gone)) for group, gone in outcome.removal.items()}
    report.kept = {name: {dim: indices.tolist() for dim, indices in axes.items()} for name, axes in cut.kept.items()}
    report.changed, report.checks, report.error = list(cut.kept | gains), proof.checks, proof.error
    report.summary = summarize(report, list(outcome.removal))
    report.result |= {"groups": report.sizes, "checks": proof.checks, **cut.to_data(tree)}
    if analysis.trace.training_error:
        report.notes.append(
            f"Only eval mode was checked: in training mode, the example inputs give {analysis.trace.training_error}"
        )
    return report


def require_described(report: Report) -> None:
    """For `uniform=True`. The shapes were known to fit, but the config may also decide how they are used."""
    if report.result.get("from_pretrained") is False:
        why = " ".join(note.partition(". ")[0] + "." for note in report.notes if "from_pretrained" in note)
        raise WorkbenchError(f"Nothing was cut, since uniform=True cannot be met. {why} Leave those groups out.")


def follow_cut(cut: Cut, context: ModelContext, journal: Journal, result: Data) -> list[str]:
    """Bring the configs up to date, and record that in `cut` and `result`. Returns a note on each."""
    tree, verdicts, result["config"] = context.tree(), [], {}
    for layer in configs.owners(tree.layers[tree.tensors[name].path] for name in cut.kept):
        update, verdict = configs.plan_widths(layer, cut.kept, cut.sizes, context)
        configs.set_values(update.values, tree, journal)
        set_sizes(update.sizes, tree, journal)
        result["config"] |= update.values
        for path, sizes in update.sizes.items():
            cut.sizes[path] = cut.sizes.get(path, {}) | sizes
        verdicts.append(verdict)
    return report_verdicts(verdicts, result, journal)
