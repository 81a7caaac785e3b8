"""Loading a checkpoint into a model, as an edit."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn

from workbench.base import arguments
from workbench.base.errors import WorkbenchError, did_you_mean, quoted
from workbench.base.files import PathLike
from workbench.checkpoints.datafile import DataFile
from workbench.checkpoints.downloads import fetch
from workbench.checkpoints.formats.detect import Contents, refuse_foreign
from workbench.checkpoints.ordering import depth_guess, keeps_order
from workbench.checkpoints.reader import CheckpointReader, Source, droppable, read_checkpoint, weights_for, weights_of
from workbench.checkpoints.rules import Patterns, Rules, as_patterns, as_rules, matching
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.structure.targets import Target
from workbench.model.structure.tree import Tree
from workbench.surgery.edit import Data, Edit, perform_once
from workbench.surgery.effects import Effects
from workbench.surgery.loading.adaptations import Adaptations
from workbench.surgery.loading.adapters import for_own_adapters, settle_adapters
from workbench.surgery.loading.checks import check_ties, count_masked_out, keep_together
from workbench.surgery.loading.fusing import groups_in_checkpoint
from workbench.surgery.loading.own_loaders import computed_places, load_computed_state, run_filter, run_loader
from workbench.surgery.loading.places import Place, places_of
from workbench.surgery.loading.plan import MATCHES, LoadPlan, Transfer, make_plan
from workbench.surgery.loading.positions import PatchGrid, as_grid
from workbench.surgery.loading.report import LoadReport, make_report, problems_text
from workbench.surgery.loading.transplant import Transplant, defer_copies, recorded, stream_transplant
from workbench.surgery.loading.writing import write_steps
from workbench.surgery.streaming import Stream


class NothingFits(WorkbenchError):
    """Its `report` has the plan, and the proposals that might mend it."""

    report: LoadReport


@dataclasses.dataclass(frozen=True, eq=False)
class Load(Edit):
    kind = "load"
    positional = ("source",)
    source: Source
    target: Target | None = None
    ema: bool = False
    key: str | None = None
    strict: bool = False
    match: str = "auto"
    rename: Rules | None = None
    drop: Patterns | None = None
    filter_fn: Callable[..., Mapping[str, Tensor]] | None = None
    load_fn: Callable[[nn.Module, str], Any] | None = None
    adapt: bool = True
    first_conv: Patterns | None = None
    classifier: Patterns | None = None
    in_chans: int | None = None
    label_offset: int = 0
    grid: PatchGrid | None = None
    model_grid: PatchGrid | None = None
    input_size: tuple[int, int, int] | None = None
    sha256: str | None = None
    cache_dir: PathLike | None = None

    @classmethod
    def of(cls, source: Source, **options: Any) -> Self:
        known = [field.name for field in dataclasses.fields(cls)]
        for name in options:
            if name not in known:
                hint = did_you_mean(name, known) or f" Its options are {quoted(known[1:], 30)}."
                raise WorkbenchError(f"A load has no option {name!r}.{hint}")
        return cls(source, **options)

    def resolve(self, context: ModelContext) -> Self:
        for name in ("ema", "strict", "adapt"):
            arguments.flag(name, getattr(self, name))
        arguments.choice("match", self.match, MATCHES)
        for name in ("filter_fn", "load_fn"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise WorkbenchError(f"{name} must be a function, but it is {getattr(self, name)!r}.")
        changes: dict[str, Any] = {
            "target": None if self.target is None or (spec := context.spec(self.target)) == "" else spec,
            "rename": as_rules(self.rename) or None,
            "label_offset": arguments.whole_number("label_offset", self.label_offset),
            "in_chans": None if self.in_chans is None else arguments.whole_number("in_chans", self.in_chans, low=1),
            **{name: as_patterns(getattr(self, name)) or None for name in ("drop", "first_conv", "classifier")},
        }
        for name in ("grid", "model_grid"):
            changes[name] = as_grid(getattr(self, name))
            if changes[name] is None and getattr(self, name) is not None:
                raise WorkbenchError(f"{name} must be (height, width), but it is {getattr(self, name)!r}.")
        if self.input_size is not None:
            if not isinstance(self.input_size, list | tuple) or len(self.input_size) != 3:
                raise WorkbenchError(f"input_size must be (channels, height, width), but it is {self.input_size!r}.")
            changes["input_size"] = tuple(arguments.whole_number("input_size", size, low=1) for size in self.input_size)
        if self.match == "order" and self.rename:
            raise WorkbenchError("match='order' ignores names, so rename= would do nothing. Use one of the two.")
        if isinstance(self.source, CheckpointReader) and self.source.files and not self.ema and self.key is None:
            changes |= self.source._opened_with  # so that the recorded request opens the same weights
        return dataclasses.replace(self, **changes)

    @classmethod
    def why_not_streamed(cls, request: Data) -> str:
        if request.get("target") is None:
            return "A load cannot be streamed. Take the step out, and give its checkpoint as the source."
        if not isinstance(request["source"], str) or request.get("filter_fn") or request.get("load_fn"):
            return "A transplant is streamed only from a file, with no filter_fn or load_fn. Save its weights to one."
        return ""

    @classmethod
    def stream(cls, request: Data, result: Data, stream: Stream) -> None:
        options = {name: request[name] for name in ("ema", "key", "sha256", "cache_dir") if name in request}
        stream_transplant(read_checkpoint(request["source"], **options), result, stream)

    def _named_source(self) -> tuple[str, bool]:
        """The source's address and True; or, for weights in memory, the name of a variable and False."""
        if isinstance(self.source, CheckpointReader) and self.source.files:
            return self.source.name, True
        if isinstance(self.source, str) or hasattr(self.source, "__fspath__"):
            return str(self.source), True
        return "state_dict" if isinstance(self.source, Mapping) else "source_model", False

    def checkpoints(self, context: ModelContext) -> list[tuple[list[Any], Any, Source]]:
        name, is_address = self._named_source()
        return [(["source"], name if is_address else {"callable": name}, self.source)]

    def request(self) -> Data:
        name, is_address = self._named_source()
        request = Edit.request(dataclasses.replace(self, source=name))
        return request if is_address else request | {"source": {"callable": name}}

    def callables(self) -> dict[str, Callable[..., Any]]:
        name, is_address = self._named_source()
        found: dict[str, Any] = Edit.callables(dataclasses.replace(self, source=name))
        if not is_address:
            found[name] = self.source
        return found

    def apply(self, context: ModelContext, journal: Journal) -> LoadReport:
        tree = context.tree()
        traced = context.trace_if_it_runs(tree)
        places = places_of(tree, traced, as_patterns(self.first_conv), as_patterns(self.classifier), self.in_chans)
        computed = computed_places(tree)
        part = None if self.target is None else Transplant(context.select(self.target), places | computed)
        checkpoint = self._open(tree)
        origin = checkpoint.name
        known = dict.fromkeys([*droppable(checkpoint), *checkpoint._objects])
        gone = {name for pattern in as_patterns(self.drop) for name in matching(pattern, known, origin)}
        dropped = {name: tensor for name, tensor in weights_of(checkpoint).items() if name in gone}
        saved, companions = weights_for(checkpoint, [*places, *computed], gone)
        saved = for_own_adapters(saved, tree, origin)
        # A pickle's order is taken at its word when the user asks to match by it.
        is_guessed = not keeps_order(checkpoint) and (self.match != "order" or "safetensors" in checkpoint.format)
        saved = {name: saved[name] for name in sorted(saved, key=depth_guess)} if is_guessed else saved
        holds = part.holds if part else lambda name: True
        computed_steps = load_computed_state(tree, checkpoint, saved, lambda n: n in gone or not holds(n), journal)
        rename = part.own_rule(saved) if part and not self.rename and self.match == "auto" else self.rename
        plan = make_plan(
            saved,
            places,
            tree,
            origin,
            rename=rename,
            match="certain" if self.strict and self.match == "auto" else self.match,
            adaptations=Adaptations(
                self.adapt, self.match == "order", self.label_offset, self.grid, self.model_grid, self.input_size
            ),
            saved_groups=groups_in_checkpoint(checkpoint),
            only=part.names if part else places,
        )
        plan.leftovers += [Transfer(name, "dropped", [name]) for name in dropped]
        if part:
            part.narrow(plan, saved)
        settle_adapters(plan, checkpoint._groups, tree, origin)
        keep_together(plan, companions, {name for name, step in computed_steps.items() if step.status == "loaded"})
        check_ties(plan, places, dropped, origin)
        count_masked_out(plan, places, tree, journal)
        own_steps, places = list(plan.steps.values()), places | computed
        plan.steps |= {name: step for name, step in computed_steps.items() if holds(name)}
        plan.notes += part.tie_notes(plan) if part else []
        if is_guessed and self.match == "order":
            plan.notes.append("The file has lost the model's order, so that was guessed from names. Check .table().")
        plan.notes += filter(None, [checkpoint.ema_note])
        named = repr(origin) if checkpoint.files else origin
        if self.ema or checkpoint.is_ema:
            named = f"the {'averaged' if checkpoint.is_ema else 'plain'} weights of {named}"
        share, into = plan.share(places), part.roots if part else []
        report = make_report(plan, share, named, into, is_ema=checkpoint.is_ema, dry_run=journal.dry_run)
        self._require_enough(plan, places, origin, report)
        if part and not journal.dry_run:
            report.result |= {} if self.why_not_streamed(self.request()) else recorded(plan, checkpoint, tree)
            own_steps = defer_copies(own_steps, tree, journal)
        report.notes += write_steps(own_steps, saved, tree, journal)
        return report

    def _open(self, tree: Tree) -> CheckpointReader:
        if self.load_fn is not None:
            name, is_address = self._named_source()
            if not is_address:
                raise WorkbenchError("load_fn is called with the model and a file's path. Give a file as the source.")
            return _through_loader(self.load_fn, tree, fetch(name, sha256=self.sha256, cache_dir=self.cache_dir))
        checkpoint = read_checkpoint(
            self.source, ema=self.ema, key=self.key, sha256=self.sha256, cache_dir=self.cache_dir
        )
        mapped_by_user = self.rename or self.filter_fn or self.match == "order"
        if checkpoint.format == "npz" and hasattr(tree.root.module, "load_pretrained") and not mapped_by_user:
            try:
                return _through_loader(use_own_loader, tree, checkpoint.files[0])
            except WorkbenchError:
                if not any(name in tree.tensors for name in checkpoint):  # or else it is just a state dict
                    raise
        if self.filter_fn is None:
            return checkpoint
        filtered = run_filter(self.filter_fn, dict(checkpoint), tree.root.module)
        result = CheckpointReader(Contents(checkpoint.format, filtered, checkpoint.files), checkpoint.name)
        result.is_ema, result.ema_note = checkpoint.is_ema, checkpoint.ema_note
        return result

    def _require_enough(self, plan: LoadPlan, places: Mapping[str, Place], origin: str, report: LoadReport) -> None:
        problems, whole = problems_text(plan), "the model" if self.target is None else "the target"
        if not report.changed:
            needs_advice = not plan.proposals and not report.unreadable
            advice = " Check that it is for this model, or use rename=, key= or match='order'." * needs_advice
            error = NothingFits(f"Nothing in '{origin}' fits {whole}. {problems}{advice}")
            error.report = report
            raise error
        if self.strict and problems:
            raise WorkbenchError(
                f"'{origin}' does not fit {whole} exactly, so nothing was loaded. {problems} "
                "To load what fits, use strict=False."
            )

    @classmethod
    def effects(cls, request: Data, result: Data) -> Effects:
        return Effects(replaces_base=request.get("target") is None)


def use_own_loader(model: Any, path: str) -> None:
    model.load_pretrained(path)


def _through_loader(function: Callable[[nn.Module, str], Any], tree: Tree, path: Path) -> CheckpointReader:
    if path.is_file():
        refuse_foreign(DataFile.at(path))
    written = run_loader(function, tree, path)
    if not written:
        raise WorkbenchError(
            f"The custom load function wrote no tensor from '{path}'. It must fill the model in place."
        )
    return CheckpointReader(Contents("custom", written, [path]), str(path))


def load(
    model: nn.Module,
    source: Source,
    *,
    target: Target | None = None,
    ema: bool = False,
    strict: bool = False,
    match: str = "auto",
    rename: Rules | None = None,
    drop: Patterns | None = None,
    filter_fn: Callable[..., Mapping[str, Tensor]] | None = None,
    dry_run: bool = False,
    **options: Any,
) -> LoadReport:
    """`wb.load` as a plain function of a model: all or nothing, with no history."""
    options |= {"target": target, "ema": ema, "strict": strict, "match": match, "rename": rename, "drop": drop}
    report = perform_once(Load.of(source, filter_fn=filter_fn, **options), model, dry_run=dry_run)
    assert isinstance(report, LoadReport)
    return report
