"""The edit that removes whole blocks."""

import dataclasses
from typing import Any

from torch import nn

from workbench.base.errors import WorkbenchError, describe_error, quoted
from workbench.base.formatting import short_number
from workbench.integrations import configs
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.running.example import observing
from workbench.model.running.probing import with_inputs
from workbench.model.running.sandbox import RunnableModel
from workbench.model.structure.targets import Target, renamed
from workbench.model.structure.tree import Layer, Tree, is_within
from workbench.surgery.cut import checked_sizes, damaged, set_config, set_sizes
from workbench.surgery.depth import block_counts, containers
from workbench.surgery.depth.bypass import Bypass
from workbench.surgery.depth.containers import Thinning
from workbench.surgery.edit import Callables, Data, Edit, perform_once
from workbench.surgery.footprint import footprint
from workbench.surgery.report import Report


@dataclasses.dataclass(frozen=True, eq=False)
class Remove(Edit):
    kind = "remove"
    changes_structure = True
    target: Target

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        tree = context.tree()
        names = context.resolver(tree).select(self.target).roots
        if tensors := [name for name in names if name not in tree.layers]:
            raise WorkbenchError(
                f"{quoted(tensors)} is a tensor, and only whole layers can be removed. Name its layer."
            )
        blocks = [tree.layers[name] for name in names]
        containers.check_removable(blocks)
        bypass = _bypass(context, blocks)
        thinnings = containers.thinnings(blocks)
        sizes = {module: own for each in thinnings for module, own in containers.renumbered_positions(each).items()}
        for thinning in thinnings:
            sizes.setdefault(thinning.owner.module, {}).update(block_counts.counts(thinning.owner.module, thinning))
        before = _parameter_count(tree)
        expects = footprint(
            tree, (s for block in blocks for part in block.walk() for s in part.tensors), with_config=True
        )
        moves = containers.take_out(blocks, tree, journal)
        context.note_moves(moves, journal)

        tree = context.tree()
        result: Data = {"removed": names, "lengths": {each.container.path: each.length for each in thinnings}}
        result["expects"] = expects
        result["renamed"] = {old: new for old, new in moves.items() if new is not None}
        result["sizes"] = {tree.places[id(m)][0]: own for m, own in sizes.items() if own and id(m) in tree.places}
        set_sizes(result["sizes"], tree, journal)
        result["lists"] = _shorten_lists(thinnings, journal, named=True)
        updates = _update_configs(thinnings, moves, tree, journal, result)
        if bypass and (objection := bypass.objection()):
            # Perhaps the blocks' owner keeps something for each of them under a name that does not say so.
            extra = _shorten_lists(thinnings, journal, named=False)
            if not extra or bypass.objection():
                raise WorkbenchError(_refusal(names, bypass, objection))
            result["lists"] += extra

        notes = []
        for layer, update in updates:
            if bypass and not update.obstacle:
                with observing(context.model):
                    update.obstacle = configs.disagreement(RunnableModel.of(bypass.context, tree, ""), layer, {})
            notes.append(configs.note(layer, update))
            result["from_pretrained"] = result.get("from_pretrained", True) and not update.obstacle
        if shifted := [f"{old!r} is now {new!r}" for old, new in moves.items() if new is not None]:
            notes.append(f"Later blocks moved up: {shifted[0]}{', and so on' if len(shifted) > 1 else ''}.")
        if left := [
            block.path for block in blocks if block.parent and not isinstance(block.parent.module, containers.LISTS)
        ]:
            notes.append(f"An nn.Identity stands in for {quoted(left)}, which the model's code calls by name.")
        summary = (
            f"Removed {quoted(names)}. Parameters: {short_number(before)} → {short_number(_parameter_count(tree))}."
        )
        return Report(f"{summary} {_verdict(bypass, names)}", changed=names, notes=notes, result=result)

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
        for thinning in containers.thinnings(blocks):
            candidates = [name for named in (True, False) for name in _list_names(thinning, named)]
            _shorten(thinning, [name for name in candidates if [thinning.container.path, name] in lists], journal)
        context.note_moves(containers.take_out(blocks, tree, journal), journal)
        tree = context.tree()
        set_sizes(checked_sizes(result.get("sizes", {})), tree, journal)
        set_config(checked_sizes(result.get("config", {}), any_list=True), tree, journal)


def _parameter_count(tree: Tree) -> int:
    return sum(parameter.numel() for parameter in tree.parameters.values())


def _bypass(context: ModelContext, blocks: list[Layer]) -> Bypass | None:
    runnable = with_inputs(context)
    try:
        return None if runnable is None else Bypass(runnable, blocks)
    except Exception as error:
        if context.trace_if_it_runs(context.tree()) is None:
            return None  # in the middle of a transaction, which is checked as a whole
        raise WorkbenchError(
            f"Cannot remove {quoted(block.path for block in blocks)}: the model fails if its input is handed on in "
            f"place of its output ({describe_error(error)}). Use wb.replace() to put something else there."
        ) from error


def _list_names(thinning: Thinning, named: bool) -> list[str]:
    return block_counts.lists_by_block(thinning.owner.module, thinning, named=named)


def _shorten(thinning: Thinning, names: list[str], journal: Journal) -> None:
    for name in names:
        values = getattr(thinning.owner.module, name)
        journal.set_attribute(thinning.owner.module, name, type(values)(block_counts.shortened(values, thinning)))


def _shorten_lists(thinnings: list[Thinning], journal: Journal, *, named: bool) -> list[list[str]]:
    done = []
    for thinning in thinnings:
        _shorten(thinning, names := _list_names(thinning, named), journal)
        done += [[thinning.container.path, name] for name in names]
    return done


def _update_configs(
    thinnings: list[Thinning], moves: dict[str, str | None], tree: Tree, journal: Journal, result: Data
) -> list[tuple[Layer, configs.ConfigUpdate]]:
    updates, covered = [], []
    values: Data = {}
    for layer in configs.configured(tree):
        if any(is_within(path, layer.path) for path in moves):
            covered += (own := block_counts.inside(layer, thinnings))
            with observing(layer.module):
                updates.append((layer, block_counts.describe_depth(layer, own)))
            values |= updates[-1][1].values
    for thinning in thinnings:
        if thinning not in covered:
            values |= {renamed(path, moves) or "": own for path, own in block_counts.plain_config(thinning).items()}
    set_config(values, tree, journal)
    result["config"] = values
    return updates


def _refusal(names: list[str], bypass: Bypass, objection: str) -> str:
    if bypass.reshaping:
        return (
            f"Cannot remove {bypass.reshaping[0]!r}: its output has another shape than its input, and {objection}. "
            "Pick a block that keeps the shape, or use wb.replace()."
        )
    return f"Cannot remove {quoted(names)}: {objection}. Pick another block, or use wb.replace()."


def _verdict(bypass: Bypass | None, names: list[str]) -> str:
    if bypass is None:
        return "Not checked, since the model could not be run: it needs example inputs."
    if any(output.is_meta for output in bypass.outputs):
        return "Checked: its shapes fit; a model without weights allows no more."
    if bypass.reshaping or bypass.ran != set(names):
        return "Checked: it runs, and its output keeps its shape."
    return "Checked: it equals the model with those blocks bypassed."


def remove(model: nn.Module, target: Target, inputs: Any = None, *, dry_run: bool = False) -> Report:
    """Remove whole blocks in place. Later blocks are renumbered, and the model's config follows."""
    return perform_once(Remove(target), model, inputs, dry_run=dry_run)
