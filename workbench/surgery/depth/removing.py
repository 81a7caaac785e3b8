"""The edit that removes whole blocks."""

import dataclasses
import functools
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any, Self

from torch import nn

from workbench.analysis.measure.calibration_data import calibrated_context, calibration_of, require_calibration
from workbench.analysis.measure.continuation import GENERATING
from workbench.base import arguments
from workbench.base.errors import WorkbenchError, describe_error, quoted
from workbench.base.formatting import counted, short_number
from workbench.base.progress import one_bar
from workbench.integrations import configs
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.running.observing import observing
from workbench.model.running.probing import with_inputs
from workbench.model.running.skipped_products import for_shapes
from workbench.model.structure.reordering import LISTS, Reordering
from workbench.model.structure.size_attributes import Sizes
from workbench.model.structure.targets import Target
from workbench.model.structure.tree import Layer
from workbench.surgery.config_verdicts import report_verdicts
from workbench.surgery.cut import damaged, set_sizes
from workbench.surgery.depth import containers
from workbench.surgery.depth.bypass import Bypass
from workbench.surgery.depth.following import follow_depth, kept_slices, replay_depth, unchecked_slices
from workbench.surgery.edit import Callables, Data, Edit, perform_in
from workbench.surgery.footprint import footprint
from workbench.surgery.repair.after_removal import RemovalRepairer
from workbench.surgery.repair.refitting import REPAIRING
from workbench.surgery.report import Report
from workbench.surgery.streaming import Stream
from workbench.tensors.chunks import total_elements
from workbench.tensors.deferred import IndexSelected


@dataclasses.dataclass(frozen=True, eq=False)
class Remove(Edit):
    kind = "remove"
    is_lossy = True
    changes_structure = True
    target: Target
    repair: bool | None = None

    def resolve(self, context: ModelContext) -> Self:
        repair = calibration_of(context) is not None if self.repair is None else arguments.flag("repair", self.repair)
        return dataclasses.replace(super().resolve(context), repair=repair)

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        with one_bar("Removing", [(GENERATING, 1), (REPAIRING, 3)]) if self.repair else nullcontext():
            return self._remove(context, journal)

    def _remove(self, context: ModelContext, journal: Journal) -> Report:
        tree, notes = context.tree(), list[str]()
        names = context.resolver(tree).select(self.target).roots
        if tensors := [name for name in names if name not in tree.layers]:
            raise WorkbenchError(
                f"{quoted(tensors)} is a tensor, and only whole layers can be removed. Name its layer."
            )
        blocks = [tree.layers[name] for name in names]
        containers.check_removable(blocks)
        bypass = _bypass(context, blocks, journal)
        if self.repair:
            batch = require_calibration(context, "repair=True").batches[0]
            if journal.dry_run:  # it refits nothing, but must refuse data that the model no longer takes
                with observing(context.model), batch.blamed():
                    for_shapes(context.model, lambda: batch.example.call(tree.root.module), batch.example)
        repairer = RemovalRepairer(context, blocks, notes) if self.repair and not journal.dry_run else None
        reorderings = containers.without(blocks)
        sizes: dict[nn.Module, Sizes] = {}
        for each in reorderings:
            sizes |= each.renumbered([each.container.children[source].module for source in each.sources])
            sizes.setdefault(each.owner.module, {}).update(each.counts(each.owner.module))
        before = total_elements(tree.parameters.values())
        expects = footprint(
            tree, (s for block in blocks for part in block.walk() for s in part.tensors), with_config=True
        )
        configured = [layer.module for layer in configs.owners(block.parent for block in blocks if block.parent)]
        moves = containers.take_out(blocks, tree, journal)
        context.note_moves(moves, journal)

        tree = context.tree()
        result: Data = {"removed": names, "lengths": {each.container.path: each.length for each in reorderings}}
        result["expects"] = expects
        result["renamed"] = {old: new for old, new in moves.items() if new is not None}
        result["sizes"] = {tree.places[id(m)][0]: own for m, own in sizes.items() if own and id(m) in tree.places}
        set_sizes(result["sizes"], tree, journal)
        result["lists"] = _shorten_lists(reorderings, journal, named=True)
        follow_depth(reorderings, tree, journal, result)
        if "slices" in result and bypass is None:
            raise WorkbenchError(unchecked_slices("remove", names, result))
        if bypass and (mismatch := bypass.mismatch()):
            # Perhaps the blocks' owner keeps something for each of them under a name that does not say so.
            extra = _shorten_lists(reorderings, journal, named=False)
            if not extra or bypass.mismatch():
                raise WorkbenchError(_refusal(names, bypass, mismatch))
            result["lists"] += extra

        verdicts = configs.verdicts(context, [each for each in configs.configured(tree) if each.module in configured])
        notes += report_verdicts(verdicts, result, journal)
        if "slices" in result:
            notes.append(f"Each block's own part of {quoted(result['slices'])} went with it.")
        if shifted := [f"{old!r} is now {new!r}" for old, new in moves.items() if new is not None]:
            notes.append(f"Later blocks moved up: {shifted[0]}{', and so on' if len(shifted) > 1 else ''}.")
        if left := [block.path for block in blocks if block.parent and not isinstance(block.parent.module, LISTS)]:
            notes.append(f"An nn.Identity stands in for {quoted(left)}, which the model's code calls by name.")
        after = total_elements(tree.parameters.values())
        summary = f"Removed {quoted(names)}. Parameters: {short_number(before)} → {short_number(after)}."
        summary += f" {_what_was_checked(bypass, names)}"
        refitted = repairer.refit(journal) if repairer else []
        if calibration_of(context):
            result["refitted"] = refitted
        if refitted:
            summary += f" Then refitted {counted(len(refitted), 'tensor')} after them on the calibration data."
        elif repairer:
            notes.append("No layer that could be refitted runs after them. wb.distill() trains those before them too.")
        return Report(summary, changed=[*names, *refitted], notes=notes, result=result)

    @classmethod
    def from_step(cls, request: Data, result: Data, callables: Callables) -> Self:
        return super().from_step({"repair": False, **request}, result, callables)  # as before there was repair

    @classmethod
    def needs_calibration(cls, request: Data) -> bool:
        return request.get("repair") is True

    @classmethod
    def code(cls, request: Data, result: Data) -> str:
        went_without_saying = request.get("repair") is False and "refitted" not in result
        return super().code({**request, "repair": None} if went_without_saying else request, result)

    @classmethod
    def why_not_streamed(cls, request: Data) -> str:
        reason = "It cannot be streamed, as its repair runs the model. Record it with repair=False."
        return reason if request.get("repair") else ""

    @classmethod
    def stream(cls, request: Data, result: Data, stream: Stream) -> None:
        for name, each in stream.expected(result).items():  # a tie may be saved only under the name that goes
            others = result["expects"].get("also", {}).get(name, ())
            stream.tensors |= {other: stream.tensors[each[0]] for other in others if other not in stream.tensors}
        moves, removed = result["renamed"], result["removed"]
        if not isinstance(removed, list) or not all(isinstance(path, str) for path in (*removed, *moves.values())):
            damaged("'removed' and 'renamed' must hold paths")
        stream.move(moves | dict.fromkeys(removed))
        shapes = {name: tensor.shape for name, tensor in stream.tensors.items()}
        for name, kept in kept_slices(result.get("slices", {}), shapes).items():
            stream.derive([name], functools.partial(IndexSelected, kept=kept))

    @classmethod
    def replay(cls, request: Data, result: Data, context: ModelContext, journal: Journal, callables: Callables) -> None:
        names, lengths, lists = (result.get(key) for key in ("removed", "lengths", "lists"))
        if not (isinstance(names, list) and isinstance(lengths, dict) and isinstance(lists, list)):
            damaged("it needs 'removed', 'lengths' and 'lists'")
        tree = context.tree()
        present = {path: len(tree.layer(path).children) for path in lengths}
        shorter = {
            p: n - sum(str(name).rpartition(".")[0] == p for name in names)
            for p, n in lengths.items()
            if type(n) is int
        }
        if lengths and present == shorter:
            return  # the model was built from the updated config
        if present != lengths:
            path = next(path for path in lengths if present[path] != lengths[path])
            raise WorkbenchError(
                f"The recorded edit expects {lengths[path]} blocks in {path!r}, but this model has {present[path]}. "
                "Build the architecture that the edit was made on."
            )
        blocks = [tree.layer(name) for name in dict.fromkeys(map(str, names))]
        containers.check_removable(blocks)
        for each in containers.without(blocks):
            owner = each.owner.module
            for name, values in (each.lists(owner) | each.lists(owner, named=False)).items():
                if [each.container.path, name] in lists:
                    journal.set_attribute(owner, name, values)
        context.note_moves(containers.take_out(blocks, tree, journal), journal)
        replay_depth(result, context.tree(), journal)


def _bypass(context: ModelContext, blocks: list[Layer], journal: Journal) -> Bypass | None:
    runnable, start = with_inputs(context), len(journal.changes)
    try:
        return None if runnable is None else Bypass(runnable, blocks, lambda: journal.as_before(start))
    except Exception as error:
        if context.trace_if_it_runs(context.tree()) is None:
            return None  # in the middle of a transaction, which is checked as a whole
        raise WorkbenchError(
            f"Cannot remove {quoted(block.path for block in blocks)}: the model fails if its input is passed on in "
            f"place of its output ({describe_error(error)}). Use wb.replace() to put something else there."
        ) from error


def _shorten_lists(reorderings: list[Reordering], journal: Journal, *, named: bool) -> list[list[str]]:
    done = []
    for each in reorderings:
        for name, values in each.lists(each.owner.module, named=named).items():
            journal.set_attribute(each.owner.module, name, values)
            done.append([each.container.path, name])
    return done


def _refusal(names: list[str], bypass: Bypass, mismatch: str) -> str:
    if bypass.reshaping:
        return (
            f"Cannot remove {bypass.reshaping[0]!r}: its output has another shape than its input, and {mismatch}. "
            "Pick a block that keeps the shape, or use wb.replace()."
        )
    return f"Cannot remove {quoted(names)}: {mismatch}. Pick another block, or use wb.replace()."


def _what_was_checked(bypass: Bypass | None, names: list[str]) -> str:
    if bypass is None:
        return "Not checked, since the model could not be run: it needs example inputs."
    if any(output.is_meta for output in bypass.outputs):
        return "Checked: its shapes fit; a model without weights allows no more."
    if bypass.reshaping or bypass.ran != set(names):
        return "Checked: it runs, and its output keeps its shape."
    return "Checked: it equals the model with those blocks bypassed."


def remove(
    model: nn.Module,
    target: Target,
    inputs: Any = None,
    *,
    repair: bool | None = None,
    batches: Iterable[Any] | None = None,
    dry_run: bool = False,
) -> Report:
    """Remove whole blocks in place. Later blocks are renumbered, and the model's config follows.

    With calibration `batches`, the layers that follow them are refitted, unless `repair=False`.
    """
    return perform_in(Remove(target, repair), calibrated_context(model, inputs, batches), dry_run=dry_run)
