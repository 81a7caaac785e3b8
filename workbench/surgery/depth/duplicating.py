"""The edit that repeats a block."""

import dataclasses
import re
from typing import Any, Self

from torch import nn

from workbench.base import arguments
from workbench.base.errors import WorkbenchError, quoted
from workbench.base.formatting import counted
from workbench.integrations import configs
from workbench.model.journal import Journal
from workbench.model.journal.moves import record_move
from workbench.model.running.context import ModelContext
from workbench.model.running.probing import with_inputs
from workbench.model.running.trace import Trace
from workbench.model.structure.reordering import Reordering
from workbench.model.structure.targets import Target
from workbench.model.structure.tree import Layer, Tree, is_within, join
from workbench.surgery import parts
from workbench.surgery.config_verdicts import report_verdicts
from workbench.surgery.depth.bypass import Bypass
from workbench.surgery.depth.following import follow_depth, replay_depth, unchecked_slices
from workbench.surgery.edit import Callables, Data, Edit, perform_once
from workbench.surgery.inserting import insert_all
from workbench.surgery.library_saving import save_copies
from workbench.surgery.report import Report

MAX_TIMES = 1000


@dataclasses.dataclass(frozen=True, eq=False)
class Duplicate(Edit):
    kind = "duplicate"
    is_lossy = True
    changes_structure = True
    target: Target
    times: int = 1
    share: bool = False

    def resolve(self, context: ModelContext) -> Self:
        if (times := arguments.whole_number("times", self.times, low=1)) > MAX_TIMES:
            raise WorkbenchError(f"times may be up to {MAX_TIMES:,}, but it is {times:,}.")
        arguments.flag("share", self.share)
        return dataclasses.replace(self, target=context.spec(self.target), times=times)

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        names = [block.path for block in parts.outermost_layers(context.select(self.target), "duplicate")]
        original = context.tree()
        trace = context.trace_if_it_runs(original)
        result: Data = {"blocks": names}
        start = len(journal.changes)
        paths, reorderings = self._deepen(names, context, journal, result)
        if "slices" in result:  # with the copies bypassed, the model must equal the original
            if (runnable := with_inputs(context)) is None:
                raise WorkbenchError(unchecked_slices("duplicate", names, result))
            bypass = Bypass(runnable, list(map(context.tree().layer, paths)))
            journal.roll_back(start)
            if mismatch := bypass.mismatch():
                raise WorkbenchError(f"Cannot duplicate {quoted(names)}: {mismatch}.")
            paths, reorderings = self._deepen(names, context, journal, result)
        tree = context.tree()
        after = context.trace_if_it_runs(tree) if trace else None
        if trace and after and set(names) <= set(trace.run_order):
            # Only whole blocks count: which experts run, and which block computes a position bias, may change.
            siblings = {each.module for name in names for each in original.layer(name).ancestors()[0].children}
            expected = siblings & _running(original, trace) | {tree.layer(path).module for path in paths}
            if not expected <= _running(tree, after):
                raise WorkbenchError(
                    f"Cannot duplicate {quoted(names)}: the model's code runs a fixed number of blocks, so one would "
                    "be left out. Use wb.insert() to put a layer after it."
                )
        verdicts = configs.verdicts(context, configs.owners(map(tree.layer, paths)))
        notes = report_verdicts(verdicts, result, journal)
        if self.share and any(verdict.fits for verdict in verdicts):
            notes.append("from_pretrained gives each copy parameters of its own.")
        if trace and after and after.outputs != trace.outputs:
            notes.insert(0, f"The model's output shapes went from {trace.outputs[:3]} to {after.outputs[:3]}.")
        if any(_moves(each) for each in reorderings):
            notes.insert(0, "The blocks after it have moved down, so their keys have changed.")
        how = "share its parameters" if self.share else "start from its weights"
        summary = f"Added {counted(len(paths), 'copy', 'copies')} of {quoted(names)}, to {how}: {quoted(paths)}."
        return Report(summary, paths, notes, result)

    def _deepen(
        self, names: list[str], context: ModelContext, journal: Journal, result: Data
    ) -> tuple[list[str], list[Reordering]]:
        copies, reorderings = self._add_copies(names, context, journal)
        tree = context.tree()
        follow_depth(reorderings, tree, journal, result)
        return [tree.places[id(each)][0] for each in copies], reorderings

    def _add_copies(
        self, names: list[str], context: ModelContext, journal: Journal
    ) -> tuple[list[nn.Module], list[Reordering]]:
        tree = context.tree()
        blocks = [tree.layer(name) for name in names]
        for block in blocks:
            if block.parent is None or not parts.is_callable_layer(block.module):
                example = f", such as {block.children[-1].path!r}" if block.children else ""
                raise WorkbenchError(f"{block.path or 'The model'!r} is no block. Name one inside it{example}.")
        copies = {block: [self._copy(block, tree) for _ in range(self.times)] for block in blocks}
        listed = [
            block for block in blocks if block.parent and isinstance(block.parent.module, nn.Sequential | nn.ModuleList)
        ]
        for block in blocks:
            for each in copies[block] if block not in listed else ():  # the model's code calls it by name
                insert_all({block.path: each}, True, "copy", False, context, journal)
        containers = sorted(
            {block.parent for block in listed if block.parent}, key=lambda each: (-each.path.count("."), each.path)
        )
        reorderings = [_lengthen(container, copies, context, journal) for container in containers]
        added = [each for block in blocks for each in copies[block]]
        if self.share:
            save_copies(added, context.tree(), journal)
        return added, reorderings

    def _copy(self, block: Layer, tree: Tree) -> nn.Module:
        """What the block has in common with the rest of the model, such as a config or a tied weight, stays common."""
        memo = configs.shared_configs(block.module)
        for layer in block.walk():
            for slot in layer.tensors:
                if not all(is_within(other.path, block.path) for other in tree.aliases[id(slot.tensor)]):
                    memo[id(slot.tensor)] = slot.tensor
        return parts.copied(block.module, memo, share=self.share)

    @classmethod
    def replay(cls, request: Data, result: Data, context: ModelContext, journal: Journal, callables: Callables) -> None:
        edit = cls.from_step({**request, "target": result["blocks"]}, result, callables).resolve(context)
        _, reorderings = edit._add_copies(result["blocks"], context, journal)
        tree = context.tree()
        for each in reorderings:  # recipes of version 0.1 do not record these
            if (owner := tree.places[id(each.owner.module)][0]) not in result["config"]:
                configs.set_values({owner: configs.plain_config_values(each)}, tree, journal)
        replay_depth(result, tree, journal)


def _running(tree: Tree, trace: Trace) -> set[nn.Module]:
    return {tree.layers[path].module for path in trace.run_order}


def _lengthen(
    container: Layer, copies: dict[Layer, list[nn.Module]], context: ModelContext, journal: Journal
) -> Reordering:
    sources, blocks = [], []
    for position, child in enumerate(container.children):
        for block in (container.module.get_submodule(child.name), *copies.get(child, ())):
            sources.append(position)
            blocks.append(block)
    reordering = Reordering(container, sources)
    keys = _keys([child.name for child in container.children], sources)
    record_move(context.tree(), _moves(reordering), journal)
    journal.set_children(container.module, dict(zip(keys, blocks, strict=True)))
    context.note_moves(_moves(reordering), journal)
    owner = reordering.owner.module
    for module, values in (
        reordering.renumbered(blocks) | {owner: reordering.counts(owner) | reordering.lists(owner)}
    ).items():
        for name, value in values.items():
            journal.set_attribute(module, name, value)
    return reordering


def _moves(reordering: Reordering) -> dict[str, str]:
    path, old = reordering.container.path, [child.name for child in reordering.container.children]
    keys = _keys(old, reordering.sources)
    new = [keys[reordering.sources.index(position)] for position in range(len(old))]
    return {join(path, key): join(path, moved) for key, moved in zip(old, new, strict=True) if key != moved}


def _keys(old: list[str], sources: list[int]) -> list[str]:
    """Keys that count up, as "0", "1" or "layer_0", "layer_1" do, go on counting. Other keys are names, and stay."""
    if (first := re.fullmatch(r"(.*?)(\d+)", old[0])) is not None:
        counting = [f"{first[1]}{int(first[2]) + step}" for step in range(len(sources))]
        if counting[: len(old)] == old:
            return counting
    keys: list[str] = []
    for position in sources:
        keys.append(parts.free_name(f"{old[position]}_copy", [*old, *keys]) if old[position] in keys else old[position])
    return keys


def duplicate(
    model: nn.Module, target: Target, *, times: int = 1, share: bool = False, inputs: Any = None, dry_run: bool = False
) -> Report:
    """Repeat blocks, and with `inputs` check that the model still runs. See `Workbench.duplicate`."""
    return perform_once(Duplicate(target, times, share), model, inputs, dry_run=dry_run)
