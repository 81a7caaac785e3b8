"""The edit that drops the tokens that are not needed, and renumbers the rest."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self, cast

import torch
import xxhash
from torch import nn

from workbench.analysis.measure.calibration_data import calibration_of
from workbench.analysis.measure.metric import metric_of
from workbench.base import arguments
from workbench.base.errors import WorkbenchError, quoted
from workbench.base.formatting import saving, short_number
from workbench.integrations import configs
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.running.renumbering import Renumbering, last_trim
from workbench.model.structure.targets import Target
from workbench.surgery import python_code
from workbench.surgery.config_verdicts import report_verdicts
from workbench.surgery.cut import damaged
from workbench.surgery.edit import Callables, Data, Edit, perform_once
from workbench.surgery.effects import Effects
from workbench.surgery.footprint import footprint
from workbench.surgery.report import Report
from workbench.surgery.streaming import Stream
from workbench.surgery.vocabulary.checking import TrimCheck
from workbench.surgery.vocabulary.data import renumber_data
from workbench.surgery.vocabulary.planning import TrimPlan, plan_trim
from workbench.surgery.vocabulary.tables import TokenTables
from workbench.tensors.chunks import total_elements
from workbench.tensors.deferred import IndexSelected

_INLINE = 100  # ids in a line of code. More go into a variable, which `wb.code()` defines.


@dataclasses.dataclass(repr=False)
class TrimReport(Report):
    """New id i is the old id `kept[i]`. `reasons` counts the kept tokens by what needs them. Pairs are (before, after).

    `tokenizer` is the new tokenizer that matches, if one was given.
    """

    tokenizer: Any = None
    kept: list[int] = dataclasses.field(default_factory=list)
    reasons: dict[str, int] = dataclasses.field(default_factory=dict)
    tokens: tuple[int, int] = (0, 0)
    parameters: tuple[int, int] = (0, 0)

    def renumber(self, ids: torch.Tensor) -> torch.Tensor:
        """The new ids of these old ones. Negative labels stay, and a token that is gone is an error."""
        return Renumbering(torch.tensor(self.kept, device="cpu"), self.tokens[0]).ids(ids)


@dataclasses.dataclass(frozen=True, eq=False)
class TrimVocabulary(Edit):
    """A step keeps the ids that stayed, and so needs neither the tokenizer nor the texts."""

    kind = "trim_vocabulary"
    positional = ()
    changes_structure = True
    tokenizer: Any = None
    texts: Iterable[str] | Iterable[int] | None = None
    ids: Iterable[int] | None = None
    target: Target | None = None
    exact: bool = False

    def resolve(self, context: ModelContext) -> Self:
        target, exact = None if self.target is None else context.spec(self.target), arguments.flag("exact", self.exact)
        plan = plan_trim(context, self.tokenizer, self.texts, self.ids, target, exact)
        return cast(Self, _PlannedTrim(None, None, plan.kept, target, True, plan=plan))

    def request(self) -> Data:
        return {"ids": self.ids, "target": self.target, "exact": self.exact}

    def callables(self) -> dict[str, Any]:
        return {}

    @classmethod
    def replay(cls, request: Data, result: Data, context: ModelContext, journal: Journal, callables: Callables) -> None:
        if not result["layers"]:
            return
        tree, kept = context.tree(), _recorded_ids(request, result)
        tables = TokenTables(tree, [tree.layer(path) for path in result["layers"]], result["tables"])
        if tables.size not in (result["from"], len(kept)):
            raise WorkbenchError(f"It trims {result['from']:,} tokens, but this model has {tables.size:,}.")
        if tables.size != len(kept):
            tables.cut(kept, journal)

    @classmethod
    def stream(cls, request: Data, result: Data, stream: Stream) -> None:
        if result.get("layers") == []:
            return
        for name, names in stream.expected(result).items():
            if (tensor := stream.tensors[names[0]]).dtype.itemsize == 1:
                raise WorkbenchError(f"{name!r} is quantized, and its scales would not be cut. Use the float weights.")
            kept = {result["axes"][name]: torch.tensor(_recorded_ids(request, result), device="cpu")}
            stream.tensors |= dict.fromkeys(names, IndexSelected(tensor, kept))

    @classmethod
    def code(cls, request: Data, result: Data) -> str:
        if (name := _variable(request)) is None:
            return super().code(request, result)
        line = super().code(request | {"ids": python_code.Code(name)}, result)
        return f"{line}  # wb.code() lists the {len(request['ids']):,} ids"

    @classmethod
    def setup_code(cls, request: Data) -> list[str]:
        return [f"{name} = {python_code.literal(request['ids'])}"] if (name := _variable(request)) else []

    @classmethod
    def effects(cls, request: Data, result: Data) -> Effects:
        if not result.get("layers"):
            return Effects()
        batches = "batches" in result.get("renumbered", ())
        return Effects(kept_tokens=request["ids"], old_vocabulary_size=result["from"], renumbers_calibration=batches)


@dataclasses.dataclass(frozen=True, eq=False)
class _PlannedTrim(TrimVocabulary):
    plan: TrimPlan | None = None

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        plan = self.plan
        assert plan is not None
        tables, tree, kept, size = plan.tables, plan.tables.tree, plan.kept, plan.tables.size
        tokenizer, count = (
            plan.tokenizer and plan.tokenizer.trimmed(kept, size),
            total_elements(context.model.parameters()),
        )
        reasons = {reason: len(ids) for reason, ids in plan.reasons.items()}
        report = TrimReport(tokenizer=tokenizer, kept=kept, reasons=reasons, tokens=(size, len(kept)))
        report.notes.append(f"Kept {', '.join(f'{number:,} for {reason}' for reason, number in reasons.items())}.")
        if len(kept) == size:
            report.summary, report.parameters = f"Nothing changed: all {size:,} tokens are needed.", (count, count)
            report.result = {"layers": []}
            return report
        step = Renumbering(torch.tensor(kept, device="cpu"), size, *plan.id_names, tokenizer)
        axes = {tree.first_name(tensor): axis for tensor, axis in tables.axes.items()}
        data = {"inputs": context.example, "batches": calibration_of(context)}
        report.result = {
            "layers": [layer.path for layer in tables.layers],
            "tables": tables.bare,
            "from": size,
            "axes": axes,
            "expects": footprint(tree, [tree.tensors[name] for name in axes]),
            "renumbered": [name for name, present in data.items() if present is not None],
        }
        check = TrimCheck(context, plan, step, is_only_vocabulary=self.target is None)
        settings = configs.numbers_to_record(tree.root.module)
        report.changed = tables.cut(kept, journal)
        renumber_data(context, step, journal)
        journal.set_attribute(last_trim(context.model), "tokenizer", tokenizer)
        journal.set_attribute(last_trim(context.model), "tokens", len(kept))
        report.notes.append(check.after())
        now = configs.numbers_to_record(tree.root.module)
        if changed := {name: now.get(name, []) for name in settings if now.get(name) != settings[name]}:
            report.result["config"] = {"": changed}
        report.parameters = before, after = count, total_elements(context.model.parameters())
        report.summary = (
            f"Trimmed {quoted([*report.result['layers'], *tables.bare])} from {size:,} to {len(kept):,} tokens: "
            f"{short_number(before)} → {short_number(after)} parameters{saving(before, after)}."
        )
        report.notes += [_advice(context, report), *report_verdicts(configs.verdicts(context), report.result, journal)]
        return report


def _advice(context: ModelContext, report: TrimReport) -> str:
    words = {"inputs": "example inputs", "batches": "calibration data"}
    followed = " and the ".join(words[name] for name in report.result["renumbered"])
    how = "report.renumber(ids)" if report.tokenizer is None else "report.tokenizer"
    others = "any other data" if followed else "your data"
    metric = " Your metric is not measured until you set it again, with the new ids." * (metric_of(context) is not None)
    return f"The ids have changed{f', also in the {followed}' * bool(followed)}. For {others} use {how}.{metric}"


def _recorded_ids(request: Data, result: Data) -> list[int]:
    ids: list[int] = request["ids"]
    if not (ids and all(type(index) is int and 0 <= index < result["from"] for index in ids) and ids == sorted({*ids})):
        damaged(f"its ids must rise, from 0 to at most {result['from'] - 1:,}")
    return ids


def _variable(request: Data) -> str | None:
    ids = request.get("ids") or ()
    return f"kept_ids_{xxhash.xxh3_64_hexdigest(repr(ids).encode())[:4]}" if len(ids) > _INLINE else None


def trim_vocabulary(
    model: nn.Module,
    tokenizer: Any = None,
    texts: Iterable[str] | Iterable[int] | None = None,
    *,
    ids: Iterable[int] | None = None,
    target: Target | None = None,
    exact: bool = False,
    inputs: Any = None,
    dry_run: bool = False,
) -> TrimReport:
    """Drop the tokens that the texts or the ids do not need. See `Workbench.trim_vocabulary`."""
    report = perform_once(TrimVocabulary(tokenizer, texts, ids, target, exact), model, inputs, dry_run=dry_run)
    assert isinstance(report, TrimReport)
    return report
