"""What every edit is: a request, as a small frozen dataclass, that can apply itself through a journal."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, ClassVar, Self

from torch import nn

from workbench.analysis.measure.held_out import Samples, note_fitted
from workbench.base.errors import WorkbenchError, did_you_mean, quoted
from workbench.model.journal import Journal, wrapping
from workbench.model.journal.handover import hand_over_constraints, settle_constraints
from workbench.model.journal.sharing import check_sizes_are_own
from workbench.model.running.context import ModelContext
from workbench.model.running.following_rates import follow_parameters
from workbench.model.running.quick_products import remembering_products
from workbench.surgery import python_code
from workbench.surgery.config_verdicts import settle_verdicts
from workbench.surgery.effects import Effects
from workbench.surgery.kept_output import check_output_kept
from workbench.surgery.lineage import PastStep, RecordedStep, edits_of, lineage_of
from workbench.surgery.output_change import OutputChange, samples_fitted_to
from workbench.surgery.plain_data import as_data, from_data
from workbench.surgery.report import Report
from workbench.surgery.streaming import Stream
from workbench.surgery.use_checks import check_use

Callables = Mapping[str, Callable[..., Any]]
Data = dict[str, Any]

EDITS: dict[str, type["Edit"]] = {}


@dataclasses.dataclass(frozen=True, eq=False)
class Edit:
    """Subclass it with a `kind`, which is its name in recipes and the name of its `Workbench` method.

    The fields are the arguments of that method, under the same names. An edit of your own goes through `wb.apply`.
    """

    kind: ClassVar[str]
    positional: ClassVar[tuple[str, ...]] = ("target",)  # fields that generated code passes by position
    changes_structure: ClassVar[bool] = False  # if so, the model is run afterwards on the example inputs
    works_on_shards: ClassVar[bool] = False  # if so, it is allowed after fully_shard though it changes structure
    needs_inputs: ClassVar[bool] = False  # if so, generated code makes inputs of the example's shapes
    changes_rates: ClassVar[bool] = False  # if so, it changes the rate plan and nothing of the model
    is_steerable: ClassVar[bool] = False  # if so, it may run between the steps of a training loop, as rate edits may
    unfreezes: ClassVar[bool] = False  # if so, it is steered only where the loop's optimizer gets the parameters
    is_lossy: ClassVar[bool] = False  # if so, its report says how far the output moved

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            if cls.kind in EDITS and _is_built_in(EDITS[cls.kind]) and not _is_built_in(cls):
                raise WorkbenchError(f"{cls.kind!r} names an edit of the package. Give {cls.__name__} another `kind`.")
            EDITS[cls.kind] = cls

    def resolve(self, context: ModelContext) -> Self:
        """The same request, checked, with every default filled in and its target as plain data."""
        if not hasattr(self, "target"):
            return self
        return dataclasses.replace(self, target=context.spec(self.target))  # type: ignore[call-arg]

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        """Make the change, only through the journal. Called on what `resolve` returned."""
        raise NotImplementedError

    def keeps_output(self, context: ModelContext) -> bool:
        """If so, the edit is refused when it moves the output by more than rounding. Asked before `apply`."""
        return False

    @classmethod
    def replay(cls, request: Data, result: Data, context: ModelContext, journal: Journal, callables: Callables) -> None:
        """Repeat the change of structure from its recorded result, with no inputs, for `restore`.

        Values, masks and frozen flags are loaded afterwards, so an edit of only those has nothing to do here.
        """

    @classmethod
    def is_replayed(cls) -> bool:
        return cls._overrides("replay")

    @classmethod
    def stream(cls, request: Data, result: Data, stream: Stream) -> None:
        """Repeat the edit from its recorded result on a checkpoint, with no model. Defining it allows streaming."""

    @classmethod
    def why_not_streamed(cls, request: Data) -> str:
        """Empty if `stream` can repeat this request."""
        if cls._overrides("stream") or cls.changes_rates:
            return ""
        able = sorted(kind for kind, edit in EDITS.items() if edit._overrides("stream"))
        return (
            f"It cannot be streamed, as it needs the model's code. Only rates, {quoted(able, 20)} can. "
            "Take the step out, and apply it when the model is in memory."
        )

    @classmethod
    def _overrides(cls, name: str) -> bool:
        return getattr(cls, name).__func__ is not getattr(Edit, name).__func__

    @classmethod
    def needs_calibration(cls, request: Data) -> bool:
        """If so, generated code calibrates first."""
        return False

    @classmethod
    def relied_on_inputs(cls, result: Data) -> bool:
        """Whether the result would have been another without example inputs."""
        return cls.needs_inputs

    @classmethod
    def fits_to_inputs(cls, request: Data, result: Data | None) -> bool:
        """Whether the values of the example inputs shaped the result. With None for that, whether they may."""
        return False

    @classmethod
    def effects(cls, request: Data, result: Data) -> Effects:
        """What later edits, checks and saves have to know of this step. A step that has not run has no result."""
        return Effects()

    def checkpoints(self, context: ModelContext) -> list[tuple[list[Any], Any, Any]]:
        """Those that it reads, for a replay to check: each one's place in `request`, what stands there, and itself."""
        return []

    def request(self) -> Data:
        """The fields as plain data. Functions and classes are named."""
        named: dict[str, Callable[..., Any]] = {}
        return {field.name: as_data(getattr(self, field.name), named) for field in dataclasses.fields(self)}

    def callables(self) -> dict[str, Callable[..., Any]]:
        """The functions that `request` names."""
        found: dict[str, Callable[..., Any]] = {}
        for field in dataclasses.fields(self):
            as_data(getattr(self, field.name), found)
        return found

    @classmethod
    def from_step(cls, request: Data, result: Data, callables: Callables) -> Self:
        fields = {field.name: field for field in dataclasses.fields(cls)}
        for name in request:
            if name not in fields:
                hint = did_you_mean(name, fields) or f" Its options are {quoted(fields, 20)}."
                raise WorkbenchError(f"'{cls.kind}' has no option {name!r}.{hint}")
        for name, field in fields.items():
            if name not in request and field.default is field.default_factory is dataclasses.MISSING:
                raise WorkbenchError(f"'{cls.kind}' needs a value for {name!r}.")
        return cls(**{name: from_data(value, callables) for name, value in request.items()})

    @classmethod
    def code(cls, request: Data, result: Data) -> str:
        """A call on `wb` that repeats the request. Options at their defaults are left out."""
        defaults = {field.name: as_data(field.default) for field in dataclasses.fields(cls) if _has_default(field)}
        values = {name: value for name, value in request.items() if name not in defaults or value != defaults[name]}
        if values.get("target") == "" and "target" in defaults:
            del values["target"]
        elif "target" in values:
            values["target"] = python_code.target_code(values["target"])
        positional, named = [], dict(values)
        for name in cls.positional:
            if name not in values:
                break
            positional.append(values.pop(name))
        if _is_built_in(cls):
            return python_code.call(f"wb.{cls.kind}", positional, values)
        return python_code.call("wb.apply", [python_code.call(cls.__name__, (), named)])  # it has no method

    @classmethod
    def setup_code(cls, request: Data) -> list[str]:
        """Lines that a script needs before `code`, for data that is too long to show with it."""
        return []


def effects_of(step: RecordedStep) -> Effects:
    """A saved step may be of a class that only its author has."""
    return EDITS.get(step.edit, Edit).effects(step.request, step.result)


def _is_built_in(cls: type[Edit]) -> bool:
    return cls.__module__.startswith("workbench.")


def _require_recordable(cls: type[Edit]) -> None:
    """A recipe has only the kind and the fields. If a class inherited them, its step would repeat another edit."""
    if "kind" not in vars(cls):
        raise WorkbenchError(f"{cls.__name__} has no name for recipes. Give the class its own, as in kind = 'scale'.")
    if "__dataclass_fields__" not in vars(cls):
        raise WorkbenchError(
            f"{cls.__name__} is not a dataclass, so a recipe would lose its arguments. "
            "Decorate it with @dataclasses.dataclass(frozen=True, eq=False)."
        )


def _has_default(field: "dataclasses.Field[Any]") -> bool:
    return field.default is not dataclasses.MISSING


def perform(
    edit: Edit,
    context: ModelContext,
    journal: Journal,
    *,
    dry_run: bool = False,
    check: bool = True,
    measure: bool = True,
) -> tuple[Edit, Report]:
    """Apply an edit wholly or not at all. Returns the resolved edit and its report."""
    resolved, start = _resolved(edit, context), len(journal.changes)
    request, journal.dry_run = resolved.request(), dry_run
    is_uncalibrated_surgery = edit.changes_structure and not edit.needs_calibration(request)
    # A dry run makes a change of structure on trial, but it writes no values.
    measures = edit.is_lossy and measure and (is_uncalibrated_surgery or not dry_run)
    # Only our own edits are known to write through the journal alone.
    shares_runs = remembering_products() if is_uncalibrated_surgery and _is_built_in(type(edit)) else nullcontext()
    with journal.atomic(), journal.trial() if dry_run else nullcontext(), shares_runs:
        change = OutputChange(context, _fitting(edit, request, None, context)) if measures else None
        report = _apply_and_check(resolved, context, journal, check)
        if report.changed:
            note_fitted(context, _fitting(edit, request, report.result, context), journal)
        if change is not None:
            change.add_to(report)
        report.result = as_data(report.result)
        report.dry_run, report.code = dry_run, resolved.code(request, report.result)
    wrapping.follow(context.model, journal.changes[start:])
    return resolved, report


def _resolved(edit: Edit, context: ModelContext) -> Edit:
    if not _is_built_in(type(edit)):
        _require_recordable(type(edit))
    if edit.changes_structure and not edit.works_on_shards:
        wrapping.before_restructuring(context.model, edit.kind)
    resolved = edit.resolve(context)
    if getattr(edit, "seed", 0) is None and (drawn := getattr(resolved, "seed", None)) is not None:
        return dataclasses.replace(resolved, seed=wrapping.shared_seed(context.model, drawn))  # type: ignore[call-arg]
    return resolved


def _apply_and_check(edit: Edit, context: ModelContext, journal: Journal, check_uses: bool) -> Report:
    before, rates, start = context.tree() if edit.changes_structure else None, context.rates, len(journal.changes)
    keeps_output = edit.keeps_output(context)
    report = edit.apply(context, journal)
    if not isinstance(report, Report):
        raise WorkbenchError(f"{type(edit).__name__}.apply must return a Report, but returned {report!r:.40}.")
    if before is not None:
        hand_over_constraints(before, context.tree(), journal)
        follow_parameters(before, rates, context, journal)
    report.notes += settle_constraints(journal, start)
    wrapping.check_synchronized(context.model, journal.changes[start:])
    check_sizes_are_own(context.model, journal.changes[start:])
    if keeps_output and len(journal.changes) > start:
        check_output_kept(edit.kind, context, journal, start, report)
    if edit.changes_structure and check_uses:
        report.checked, unchecked = check_use(context, journal, start)
        report.notes += unchecked
    if edit.changes_structure and len(journal.changes) > start:
        report.notes += settle_verdicts(edit.kind, context, journal, start, with_notes=check_uses)
    return report


def _fitting(edit: Edit, request: Data, result: Data | None, context: ModelContext) -> Samples:
    calibration, example = edit.needs_calibration(request), edit.fits_to_inputs(request, result)
    return samples_fitted_to(context, calibration=calibration, example=example)


def perform_once(edit: Edit, model: nn.Module, inputs: Any = None, *, dry_run: bool = False) -> Report:
    """Apply an edit with no history, for the plain functions of `workbench.surgery`."""
    return perform_in(edit, ModelContext(model, inputs), dry_run=dry_run)


def perform_in(edit: Edit, context: ModelContext, *, dry_run: bool = False, reversible: bool = False) -> Report:
    """As `perform_once`. A change of structure is remembered, so that a later save restores from the original."""
    lineage = lineage_of(context.model) if edit.is_replayed() and not dry_run else None
    journal = Journal(context.model, reversible=reversible or edit.changes_structure)
    resolved, report = perform(edit, context, journal, dry_run=dry_run)
    if lineage is not None:
        lineage.extend([PastStep(resolved.kind, resolved.request(), report.result)])
    elif not dry_run:  # by name alone: its options may hold whole tensors
        edits_of(context.model).append(PastStep(resolved.kind, {}, {}))
    return report
