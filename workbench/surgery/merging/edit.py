"""Merging checkpoints into a model, as an edit."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from workbench.analysis.measure.calibration_data import calibrated_context, require_calibration
from workbench.base import arguments
from workbench.base.errors import WorkbenchError, quoted
from workbench.base.formatting import counted
from workbench.base.progress import progress
from workbench.checkpoints.reader import CheckpointReader, Source, read_checkpoint
from workbench.checkpoints.rules import Rules, as_rules
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.structure.targets import Target
from workbench.model.structure.tree import Tree, is_within, unwrap
from workbench.surgery.edit import Callables, Data, Edit, perform_in
from workbench.surgery.loading.own_loaders import computed_places
from workbench.surgery.loading.places import is_sparse_buffer
from workbench.surgery.merging.pairing import Paired, paired
from workbench.surgery.merging.planning import MergePlan
from workbench.surgery.merging.settings import (
    DENSITIES,
    METHODS,
    NEEDS_BASE,
    Density,
    Schedule,
    Weights,
    checked,
    tensors_in,
)
from workbench.surgery.plain_data import as_data
from workbench.surgery.python_code import Code
from workbench.surgery.repair.norms import ReestimateNorms, keeps_statistics
from workbench.surgery.report import Report

_ITSELF: Any = {"model": "itself"}  # the model that is edited, as a source in a recipe


@dataclasses.dataclass(frozen=True, eq=False)
class Merge(Edit):
    kind = "merge"
    positional = ("sources",)
    sources: Sequence[Source]
    method: str = "linear"
    base: Source | None = None
    weights: Weights | None = None
    density: Density | None = None
    scale: float = 1.0
    target: Target | None = None
    seed: int = 0
    reestimate_norms: bool = False
    ema: bool = False
    rename: Rules | None = None

    def __post_init__(self) -> None:
        if isinstance(self.sources, Iterator):  # such as a glob, which can be read only once
            object.__setattr__(self, "sources", list(self.sources))

    def listed_sources(self) -> list[Source]:
        if isinstance(self.sources, str | Mapping | nn.Module) or not isinstance(self.sources, Iterable):
            raise WorkbenchError("sources must be a list of checkpoints or models, as in merge([wb.model, 'b.pt']).")
        return list(self.sources)

    def checked(self) -> Self:
        """The options that need no model."""
        sources, method = self.listed_sources(), arguments.choice("method", self.method, METHODS)
        if not sources:
            raise WorkbenchError("There is nothing to merge: the list of sources is empty.")
        if method == "slerp" and len(sources) != 2:
            raise WorkbenchError(f"SLERP goes between two sources, but there are {len(sources)}. Use method='linear'.")
        if self.density is not None and method not in DENSITIES:
            raise WorkbenchError(f"density is for {quoted(DENSITIES)}, and the method is {method!r}.")
        scale = arguments.number("scale", self.scale)
        if scale != 1 and method not in NEEDS_BASE:
            raise WorkbenchError(f"scale is for {quoted(NEEDS_BASE)}, and the method is {method!r}.")
        for name in ("reestimate_norms", "ema"):
            arguments.flag(name, getattr(self, name))
        seed, rename = arguments.whole_number("seed", self.seed), as_rules(self.rename) or None
        return dataclasses.replace(self, sources=sources, scale=scale, seed=seed, rename=rename)

    def resolve(self, context: ModelContext) -> Self:
        edit = self.checked()
        given = {name: value for name in ("weights", "density") if (value := getattr(edit, name)) is not None}
        options = {name: checked(name, value, len(edit.sources), context) for name, value in given.items()}
        return dataclasses.replace(edit._with_itself(context), target=context.spec(edit.target), **options)

    def _with_itself(self, context: ModelContext) -> Self:
        def marked(source: Any) -> Any:
            model = source if isinstance(source, nn.Module) else getattr(source, "model", None)  # of a Workbench
            return _ITSELF if isinstance(model, nn.Module) and unwrap(model) is unwrap(context.model) else source

        return dataclasses.replace(self, sources=list(map(marked, self.listed_sources())), base=marked(self.base))

    def _named(self) -> list[tuple[list[Any], Any, Any]]:
        """Each source and the base: its place in the request, what stands there, and itself."""
        found = [(["sources", number], f"source_{number + 1}", each) for number, each in enumerate(self.sources)]
        found += [] if self.base is None else [(["base"], "base", self.base)]
        return [(at, _address(each) or {"callable": variable}, each) for at, variable, each in found]

    def checkpoints(self, context: ModelContext) -> list[tuple[list[Any], Any, Source]]:
        return [each for each in self._with_itself(context)._named() if each[2] is not _ITSELF]

    def request(self) -> Data:
        names = [name for _, name, _ in self._named()]
        base = None if self.base is None else names.pop()
        return Edit.request(dataclasses.replace(self, sources=as_data(names), base=as_data(base)))

    def callables(self) -> dict[str, Callable[..., Any]]:
        return {name["callable"]: each for _, name, each in self._named() if isinstance(name, dict) and name != _ITSELF}

    @classmethod
    def from_step(cls, request: Data, result: Data, callables: Callables) -> Self:
        def marked(source: Any) -> Any:
            return _ITSELF if isinstance(source, dict) and source.get("model") == _ITSELF["model"] else source

        edit = super().from_step(request, result, callables)
        return dataclasses.replace(edit, sources=list(map(marked, edit.listed_sources())), base=marked(edit.base))

    @classmethod
    def code(cls, request: Data, result: Data) -> str:
        def shown(source: Any) -> Any:
            return (
                Code("wb.model") if source == _ITSELF else list(map(shown, source)) if type(source) is list else source
            )

        return super().code(
            request | {key: shown(request[key]) for key in ("sources", "base") if key in request}, result
        )

    @classmethod
    def needs_calibration(cls, request: Data) -> bool:
        return bool(request.get("reestimate_norms"))

    @classmethod
    def why_not_streamed(cls, request: Data) -> str:
        return "A merge is a stream of its own. Run merge_checkpoints() first, and give its folder as the source."

    def open(self, model: nn.Module | None = None) -> tuple[list[CheckpointReader], CheckpointReader | None]:
        """The sources and the base. Those in memory get names that tell them apart."""
        readers = []
        for at, _, source in self._named():
            reader = read_checkpoint(model if source is _ITSELF and model is not None else source, ema=self.ema)
            if not reader.files and reader is not source:
                reader.name = "wb.model" if source is _ITSELF else "base" if at == ["base"] else f"sources[{at[1]}]"
            readers.append(reader)
        return (readers, None) if self.base is None else (readers[:-1], readers[-1])

    def plan(
        self, context: ModelContext, sources: list[Paired], base: Paired | None, dtypes: Mapping[str, torch.dtype]
    ) -> MergePlan:
        """Of a resolved edit. Only tensors that have one of the `dtypes` are merged."""
        tree, operands = context.tree(), list(sources)
        names, roots = tensors_in(context, tree, self.target), context.select(self.target).roots
        if packed := [name for name in computed_places(tree) if any(is_within(name, root) for root in roots)]:
            raise WorkbenchError(
                f"The model keeps {quoted(packed)} outside its parameters, as a quantized layer does, and that cannot "
                "be averaged. Merge into a model with plain float weights, or leave that layer out of the target."
            )
        if self.method in NEEDS_BASE:
            if base is None:
                raise WorkbenchError(
                    f"{self.method!r} merges what each source changed, so it needs the weights that "
                    f"{next((name for name in tree.tensors if name in names), '')!r} and the other tensors started "
                    "from. Give that checkpoint as base=, or use method='linear'."
                )
            operands.append(base)
        schedule = Schedule(context, self.method, len(sources), self.weights, self.density, self.scale, self.seed)
        plan = MergePlan(tree, operands, names & dtypes.keys(), schedule, dtypes, whole_model=self.target == "")
        if not plan.tensors:
            raise WorkbenchError(f"There is nothing to merge: the target, {self.target!r}, has no saved tensors.")
        plan.notes[:0] = [note for each in dict.fromkeys([*sources, *filter(None, [base])]) for note in each.notes]
        return plan

    def describe(self, sources: Sequence[Paired], base: Paired | None) -> str:
        on = f" on the base '{base.origin}'" if base is not None and self.method in NEEDS_BASE else ""
        return f"{quoted(each.origin for each in sources)} by {self.method!r}{on}"

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        tree, selection = context.tree(), context.select(self.target)
        if self.reestimate_norms:
            require_calibration(context, "Re-estimating BatchNorm statistics")
        sources, base = paired(*self.open(context.model), tree, self.rename)
        dtypes = {name: slot.tensor.dtype for name, slot in tree.tensors.items() if not is_sparse_buffer(slot)}
        plan = self.plan(context, sources, base, dtypes)
        constrained = _write(plan, tree, journal)
        notes = [*plan.notes]
        if constrained:
            notes.append(
                f"The masks or other constraints of {quoted(constrained)} still hold, and were applied to the result."
            )
        if len(sources) == 1 and self.method == "linear":
            notes.append("A mean of one source is that source. To mix in the model's own weights, list wb.model too.")
        if sparse := [slot.name for slot in selection._slots() if is_sparse_buffer(slot)]:
            notes.append(f"Left the sparse {quoted(sparse)} alone.")
        if self.reestimate_norms and not journal.dry_run:
            renewed = ReestimateNorms(self.target).apply(context, journal)
            notes += [renewed.summary, *renewed.notes]
        elif not self.reestimate_norms and any(map(keeps_statistics, selection.modules.values())):
            notes.append("BatchNorm statistics were averaged. To measure them on data, use reestimate_norms=True.")
        count = len(set(plan.tensors.values()))
        summary = f"{'Would merge' if journal.dry_run else 'Merged'} {counted(count, 'tensor')} of "
        return Report(f"{summary}{self.describe(sources, base)}.", list(plan.tensors), notes)


def _address(source: Any) -> Any:
    """What a recipe can open it by, if anything."""
    if isinstance(source, CheckpointReader):
        return source.name if source.files and not any(source._opened_with.values()) else None
    return source if source is _ITSELF else os.fspath(source) if isinstance(source, str | os.PathLike) else None


def _write(plan: MergePlan, tree: Tree, journal: Journal) -> list[str]:
    """All is computed before anything is written, since the model may be a source. Returns the constrained names."""
    names = {each: name for name, each in reversed(plan.tensors.items())}
    results: dict[str, Tensor] = {}
    with progress("Merging", sum(each.nbytes for each in names), unit="B") as advance:
        for each, name in reversed(names.items()):
            values = each.read().tensor  # a dry run finds NaN too
            results |= {} if journal.dry_run else {name: values}
            advance(each.nbytes)
    constrained = []
    for name in list(results):
        tensor = tree.tensors[name].tensor
        values = results.pop(name).to(tensor.dtype)
        for kind, value in journal.constraints(tensor).items():
            values = values if tensor.is_meta else values.to(tensor.device)
            if kind.restricts_values and kind.settled(value, values) is None:  # or else it is fitted after the edit
                kind.project([values], [value])
                constrained.append(name)
        (journal.assign if tensor.is_meta else journal.write)(tensor, values)
    return list(dict.fromkeys(constrained))


def merge(
    model: nn.Module,
    sources: Sequence[Source],
    *,
    method: str = "linear",
    base: Source | None = None,
    weights: Weights | None = None,
    density: Density | None = None,
    scale: float = 1.0,
    target: Target | None = None,
    seed: int = 0,
    reestimate_norms: bool = False,
    ema: bool = False,
    rename: Rules | None = None,
    batches: Iterable[Any] | None = None,
    dry_run: bool = False,
) -> Report:
    """`wb.merge` as a plain function of a model: all or nothing, with no history. `batches` are for the norms."""
    edit = Merge(sources, method, base, weights, density, scale, target, seed, reestimate_norms, ema, rename)
    return perform_in(edit, calibrated_context(model, None, batches), dry_run=dry_run, reversible=True)
