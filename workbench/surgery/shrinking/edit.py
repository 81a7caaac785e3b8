"""The edit that shrinks a model to a budget."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy as np
from torch import nn

from workbench.analysis.channels.listing import as_target
from workbench.analysis.measure.calibration_data import calibrated_context, require_calibration
from workbench.analysis.measure.metric import Metric, fingerprint, set_metric, value_text
from workbench.base import arguments
from workbench.base.errors import WorkbenchError, quoted
from workbench.base.formatting import counted, percent
from workbench.base.progress import one_bar
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.structure.targets import Target
from workbench.surgery.cut import damaged, repeat_cut
from workbench.surgery.depth.removing import Remove
from workbench.surgery.distilling.edit import Distill
from workbench.surgery.distilling.loop import DISTILLING
from workbench.surgery.distilling.teacher import uncut_teacher
from workbench.surgery.edit import Callables, Data, Edit, perform_in
from workbench.surgery.effects import Effects
from workbench.surgery.repair.repairer import repair_stages
from workbench.surgery.shrinking.report import BUDGETS, Curve, KeptCurve, Point, ShrinkReport
from workbench.surgery.shrinking.search import Built, Design, ShrinkSearch

POINTS = 2
_NOUNS = {f"keep_{name}": noun for name, noun in BUDGETS.items()}
_LATENCY_HALVINGS = 6
_LATENCY_MARGIN = 0.97  # timing is noisy, and the final measurement should still be within the budget
_DROP_HALVINGS = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Shrink(Edit):
    kind = "shrink"
    is_lossy = True
    changes_structure = True
    needs_inputs = True
    target: Target | None = None
    keep_flops: float | None = None
    keep_params: float | None = None
    keep_latency: float | None = None
    max_drop: float | None = None
    multiple_of: int | None = None
    blocks: bool = True
    inexact: bool = False
    points: int = POINTS
    distill: int | Mapping[str, Any] | None = None
    uniform: bool = False

    def resolve(self, context: ModelContext) -> Self:
        if isinstance(self.target, float):
            raise WorkbenchError(f"Say what to keep {self.target:g} of, as in keep_flops={self.target:g}.")
        given = {name: getattr(self, name) for name in _NOUNS}
        budgets: Data = {name: arguments.share(name, value) for name, value in given.items() if value is not None}
        if len(budgets) > 1 or not (budgets or self.max_drop is not None):
            raise WorkbenchError(
                "Give one budget: keep_flops, keep_params or keep_latency, such as keep_flops=0.5 for half. "
                "Or give only max_drop, to shrink as far as that allows."
            )
        self._distillation(context)  # a mistake in it shows before the search
        return dataclasses.replace(
            self,
            target=context.spec(as_target(self.target)),
            **budgets,
            max_drop=None if self.max_drop is None else arguments.number("max_drop", self.max_drop),
            multiple_of=None
            if self.multiple_of is None
            else arguments.whole_number("multiple_of", self.multiple_of, 1),
            blocks=arguments.flag("blocks", self.blocks),
            inexact=arguments.flag("inexact", self.inexact),
            uniform=arguments.flag("uniform", self.uniform),
            points=arguments.whole_number("points", self.points),
        )

    def _distillation(self, context: ModelContext) -> Distill | None:
        if self.distill is None or self.distill is False:
            return None
        given = {} if self.distill is True else self.distill
        options = dict(given) if isinstance(given, Mapping) else {"steps": arguments.whole_number("distill", given, 1)}
        if own := [name for name in ("batches", "teacher", "unpack", "mask") if name in options]:
            raise WorkbenchError(
                f"shrink distills the uncut model on the calibration data. For {quoted(own)}, use wb.distill()."
            )
        if len(require_calibration(context, "Shrinking").batches) < 2:
            raise WorkbenchError("distill= needs at least two calibration batches, since one is held out.")
        return Distill.from_step(options, {}, {}).resolve(context)

    @classmethod
    def needs_calibration(cls, request: Data) -> bool:
        return True

    def apply(self, context: ModelContext, journal: Journal) -> ShrinkReport:
        stages = repair_stages(refits=1 + (self.points if self._budget else _DROP_HALVINGS + 1))
        with one_bar("Shrinking", stages + [(DISTILLING, 15)] * bool(self.distill and not journal.dry_run)):
            return self._shrink(context, journal)

    def _shrink(self, context: ModelContext, journal: Journal) -> ShrinkReport:
        by_parameters = self.keep_params is not None
        options = {name: getattr(self, name) for name in ("multiple_of", "blocks", "inexact", "uniform")}
        search = ShrinkSearch(context, journal, self.target, by_parameters=by_parameters, **options)
        curve = Curve(search.metric.name, "params" if by_parameters else "flops", fingerprint(context))
        explorer = _CurveExplorer(search, journal, curve, self.max_drop)
        design = self._design(search, explorer)
        context.attachment(KeptCurve).curve = curve
        for share in _other_shares(design.asked, self.points) if self._budget else ():
            explorer.explore(search.design(share))
        with journal.atomic():
            built = search.build(design)
            if len(journal.changes) > explorer.start and (distillation := self._distillation(context)):
                built = _distilled(built, distillation, search, explorer, context, journal)
            if explorer.is_acceptable(explorer.note(design, built).point):
                curve.chosen = built.point
                return self._report(search, built, curve)
            journal.roll_back(explorer.start)
        best = explorer.furthest(design.share)
        drop = (
            f"the {curve.metric} goes from {_change(curve, built.point)}, which is more than max_drop={self.max_drop:g}"
        )
        raise WorkbenchError(f"Nothing was changed. At {self._request}, {drop}. {explorer.advice(best)}")

    @property
    def _budget(self) -> tuple[str, float] | None:
        return next(((name, getattr(self, name)) for name in _NOUNS if getattr(self, name) is not None), None)

    @property
    def _request(self) -> str:
        return f"{percent(self._budget[1])} of the {_NOUNS[self._budget[0]]}" if self._budget else "that size"

    def _design(self, search: ShrinkSearch, explorer: "_CurveExplorer") -> Design:
        if self._budget is None:
            if (best := explorer.furthest(search.design(0).share, halvings=_DROP_HALVINGS + 1)) is None:
                raise WorkbenchError(f"Nothing was changed. {explorer.advice(None)}")
            return best
        name, share = self._budget
        design = search.design(0 if name == "keep_latency" and share < 1 else share)
        reached = search.latency_of(design) if name == "keep_latency" and share < 1 else design.share
        if reached > share:
            hint = " Time is measured on the example inputs, so give some of a real size." * (name == "keep_latency")
            raise WorkbenchError(
                f"Nothing was changed: {self._request} is out of reach. With every group at its narrowest, the model "
                f"keeps {math.ceil(reached * 1000) / 10:g}%.{hint} {' '.join(dict.fromkeys(search.notes))}".rstrip()
            )
        low, high = design.share, 1.0
        for _ in range(_LATENCY_HALVINGS if name == "keep_latency" and share < 1 else 0):
            candidate = search.design(middle := round((low + high) / 2, 3))
            if search.latency_of(candidate) <= share * _LATENCY_MARGIN:
                design, low = candidate, middle
            else:
                high = middle
        return design

    def _report(self, search: ShrinkSearch, built: Built, curve: Curve) -> ShrinkReport:
        point, slimmed, removed, refitted, distilled = built
        blocks = removed.changed if removed else []
        cuts = [f"narrowed {counted(len(slimmed.sizes), 'group')}"] * bool(slimmed.sizes)
        cuts += [f"removed {quoted(blocks)}"] * bool(blocks)
        summary = (
            f"Kept {percent(point.flops)} of the multiply-adds and {percent(point.params)} of the parameters: "
            f"{', '.join(cuts)} and refitted {counted(len(refitted), 'tensor')}. "
            f"It runs {1 / point.latency:.2f}× as fast. The {curve.metric} went from {_change(curve, point)}."
        )
        notes = [distilled.summary, *distilled.notes] if distilled else []
        # The verdict on the config after the cut was that of a model that still had the removed blocks.
        is_outdated = removed is not None and "from_pretrained" in removed.result
        notes += [note for note in slimmed.notes if not (is_outdated and "from_pretrained" in note)]
        notes += [*(removed.notes if removed else []), *search.notes]
        if self.keep_latency is not None and point.latency > self.keep_latency and cuts:
            notes.append("It met the budget when it was chosen, but not when it was timed again: timing here is noisy.")
        result = {"slim": slimmed.result, "remove": removed.result if removed else None, "refitted": refitted}
        result |= {"distill": distilled.result} if distilled else {}
        return ShrinkReport(
            summary if cuts else "Nothing changed: the model is within that budget as it is.",
            list(dict.fromkeys([*slimmed.changed, *blocks, *refitted, *(distilled.changed if distilled else [])])),
            list(dict.fromkeys(notes)),
            result,
            flops=point.flops,
            params=point.params,
            latency=point.latency,
            metric=(search.baseline, point.value),
            sizes=slimmed.sizes,
            blocks=blocks,
            _curve=curve,
        )

    @classmethod
    def replay(cls, request: Data, result: Data, context: ModelContext, journal: Journal, callables: Callables) -> None:
        repeat_cut(result.get("slim"), context.tree(), journal)
        if (removed := result.get("remove")) is not None:
            if not isinstance(removed, Mapping):
                damaged("'remove' must be a mapping")
            Remove.replay({}, dict(removed), context, journal, callables)

    @classmethod
    def effects(cls, request: Data, result: Data) -> Effects:
        return Effects(cuts_widths=True)


class _CurveExplorer:
    """Builds models on trial, and keeps the curve of them."""

    def __init__(self, search: ShrinkSearch, journal: Journal, curve: Curve, max_drop: float | None) -> None:
        self._search, self._journal, self._curve, self._max_drop = search, journal, curve, max_drop
        self._sign = 1 if max_drop is None or search.higher_is_better() else -1
        self._tried: dict[float, tuple[Design, Point]] = {}
        self.start = len(journal.changes)

    def is_acceptable(self, point: Point) -> bool:
        return self._max_drop is None or self._sign * (self._search.baseline - point.value) <= self._max_drop + 1e-12

    def note(self, design: Design, built: Built) -> Built:
        self._tried[design.share] = (design, built.point)
        points = [point for _, (_, point) in sorted(self._tried.items(), reverse=True)]
        whole = Point(1.0, 1.0, 1.0, built.point.seconds / built.point.latency, self._search.baseline)
        self._curve.points = points if 1 in self._tried else [whole, *points]
        self._curve.asked = {whole: 1.0} | {point: design.asked for design, point in self._tried.values()}
        return built

    def explore(self, design: Design) -> Point:
        if design.share not in self._tried:
            with self._journal.trial():
                self.note(design, self._search.build(design))
        return self._tried[design.share][1]

    def furthest(self, floor: float, halvings: int = _DROP_HALVINGS - 1) -> Design | None:
        """The smallest acceptable design above a share that is taken to fail."""
        good = [design for design, point in self._tried.values() if self.is_acceptable(point) and design.share > floor]
        best = min(good, key=lambda design: design.share, default=None)
        high = best.share if best else 1.0
        low = max([floor, *(share for share in self._tried if share < high)])
        for _ in range(halvings):
            design = self._search.design(middle := round((low + high) / 2, 3))
            if self.is_acceptable(self.explore(design)):
                best, high = design, design.share
            else:
                low = middle
        return best

    def advice(self, best: Design | None) -> str:
        if best is None:
            largest = percent(max(self._tried))
            return f"No cut that was tried, down from {largest}, stays within max_drop={self._max_drop:g}."
        change = _change(self._curve, self._tried[best.share][1])
        return f"Within that drop it can get to keep_{self._curve.budget}={best.asked:g}, where it goes from {change}."


def _distilled(
    built: Built,
    distillation: Distill,
    search: ShrinkSearch,
    explorer: _CurveExplorer,
    context: ModelContext,
    journal: Journal,
) -> Built:
    """`max_drop` judges the distilled model. If only the repaired one meets it, that one stays."""
    if journal.dry_run:
        search.notes.append("A dry run does not distill, so these figures are those after repair alone.")
        return built
    start = len(journal.changes)
    report = distillation.train(context, journal, lambda: uncut_teacher(context, journal, explorer.start))
    point, name = built.point._replace(value=search.quality()), search.metric.name
    if explorer.is_acceptable(built.point) and not explorer.is_acceptable(point):
        journal.roll_back(start)
        search.notes.append(f"Distilling was taken back: it took the {name} to {value_text(name, point.value)}.")
        return built
    if report.changed:
        before = value_text(name, built.point.value)
        report.notes.append(f"Before that the {name} was {before}. The other sizes were only repaired.")
    return built._replace(point=point, distilled=report)


def _change(curve: Curve, point: Point) -> str:
    return f"{value_text(curve.metric, curve.points[0].value)} to {value_text(curve.metric, point.value)}"


def _other_shares(share: float, count: int) -> list[float]:
    """Even steps from the whole model to the budget, and a third of them beyond it."""
    beyond = (count + 1) // 3
    milder = np.linspace(1, share, count - beyond + 2)[1:-1].tolist()
    shares = [*milder, *(share * 0.7**step for step in range(1, beyond + 1))]
    return [] if share >= 1 else [round(each, 2) for each in shares]


def shrink(
    model: nn.Module,
    inputs: Any,
    batches: Iterable[Any],
    target: Target | None = None,
    *,
    keep_flops: float | None = None,
    keep_params: float | None = None,
    keep_latency: float | None = None,
    max_drop: float | None = None,
    multiple_of: int | None = None,
    blocks: bool = True,
    inexact: bool = False,
    points: int = POINTS,
    distill: int | Mapping[str, Any] | None = None,
    uniform: bool = False,
    metric: Callable[[Any], Any] | None = None,
    dry_run: bool = False,
) -> ShrinkReport:
    """Shrink a model in place, calibrated on `batches`. The options are those of `Workbench.shrink`."""
    context = calibrated_context(model, inputs, batches)
    set_metric(context, None if metric is None else Metric(metric, "metric"))
    options = (multiple_of, blocks, inexact, points, distill, uniform)
    edit = Shrink(target, keep_flops, keep_params, keep_latency, max_drop, *options)
    report = perform_in(edit, context, dry_run=dry_run)
    assert isinstance(report, ShrinkReport)
    return report
