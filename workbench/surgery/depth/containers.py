"""Taking blocks out of their parents, and renumbering those that stay."""

import re

from torch import nn

from workbench.base.errors import WorkbenchError
from workbench.model.journal import Journal
from workbench.model.journal.moves import record_move
from workbench.model.structure.reordering import LISTS, Reordering
from workbench.model.structure.tree import Layer, Tree, join
from workbench.surgery.new_layers.placement import leave_fused_path, match_placement

_NUMBERED = re.compile(r"(.*?)(0|[1-9][0-9]*)")


def without(blocks: list[Layer], lists: tuple[type, ...] = LISTS) -> list[Reordering]:
    """What becomes of each list that holds any of these blocks."""
    parents = {block.parent: None for block in blocks if block.parent and isinstance(block.parent.module, lists)}
    gone = set(blocks)
    return [Reordering(each, [at for at, child in enumerate(each.children) if child not in gone]) for each in parents]


def check_removable(blocks: list[Layer]) -> None:
    for block in blocks:
        if block.parent is None:
            raise WorkbenchError("The target is the whole model. Name the blocks to remove, such as 'blocks.7'.")
        if isinstance(block.module, nn.ModuleList | nn.ModuleDict):
            example = f", such as {block.children[-1].path!r}" if block.children else ""
            raise WorkbenchError(f"{block.path!r} only holds blocks. Name the ones to remove{example}.")
    for reordering in without(blocks):
        if not reordering.sources:
            raise WorkbenchError(f"That would remove every block of {reordering.container.path!r}. Keep at least one.")


def take_out(
    blocks: list[Layer], tree: Tree, journal: Journal, lists: tuple[type, ...] = LISTS
) -> dict[str, str | None]:
    """Returns where each path that changed has gone, the deepest first. `lists` are the parents that close ranks."""
    renames: dict[Layer, str] = {}
    for block in blocks:
        if block.parent is not None and not isinstance(block.parent.module, lists):
            # The parent's code calls it by name, so something has to answer.
            stand_in = match_placement(nn.Identity(), block, tree)
            leave_fused_path(block, journal, stand_in)
            journal.set_child(block.parent.module, block.name, stand_in)
    for reordering in without(blocks, lists):
        children = reordering.container.children
        staying = [children[source] for source in reordering.sources]
        keys = _renumbered([child.name for child in children], [child.name for child in staying])
        modules = reordering.container.module._modules
        journal.set_children(reordering.container.module, {keys[child.name]: modules[child.name] for child in staying})
        renames |= {child: keys[child.name] for child in staying if keys[child.name] != child.name}

    def new_path(layer: Layer) -> str:
        return "" if layer.parent is None else join(new_path(layer.parent), renames.get(layer, layer.name))

    moves: dict[str, str | None] = {layer.path: new_path(layer) for layer in renames}
    moves |= {block.path: None for block in blocks}
    moves = dict(sorted(moves.items(), key=lambda move: -move[0].count(".")))
    record_move(tree, moves, journal)
    return moves


def _renumbered(keys: list[str], staying: list[str]) -> dict[str, str]:
    """Keys that count up, as "0", "1" or "layer_0", "layer_1" do, close ranks. Other keys are names, and stay."""
    parts = [_NUMBERED.fullmatch(key) for key in keys]
    numbered = [(part[1], int(part[2])) for part in parts if part]
    counts_up = numbered and numbered == [(numbered[0][0], numbered[0][1] + step) for step in range(len(keys))]
    return dict(zip(staying, keys if counts_up else staying, strict=False))
