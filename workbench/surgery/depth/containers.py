"""Taking blocks out of their parents, and renumbering those that stay."""

import re
from collections import defaultdict
from dataclasses import dataclass

from torch import nn

from workbench.base.errors import WorkbenchError
from workbench.model.journal import Journal
from workbench.model.structure.size_attributes import Sizes, own_sizes
from workbench.model.structure.tree import Layer, Tree, join
from workbench.surgery.replacing.fitting import leave_fused_path, settle_in

LISTS = (nn.Sequential, nn.ModuleList)
_NUMBERED = re.compile(r"(.*?)(0|[1-9][0-9]*)")
_HOLDS_A_POSITION = re.compile(r"(layer|block)_?(idx|id|index|num|number|no)$|^(idx|index|depth)$", re.I)


@dataclass
class Thinning:
    """A list of blocks that loses some."""

    container: Layer
    gone: list[int]
    length: int  # before

    def new_position(self, position: int) -> int:
        return position - sum(other < position for other in self.gone)

    @property
    def owner(self) -> Layer:
        """The nearest layer with code of its own, which is what runs the blocks."""
        layer = self.container
        while layer.parent and type(layer.module) in (*LISTS, nn.ModuleDict):
            layer = layer.parent
        return layer


def thinnings(blocks: list[Layer]) -> list[Thinning]:
    by_parent: dict[Layer, list[int]] = defaultdict(list)
    for block in blocks:
        if block.parent is not None and isinstance(block.parent.module, LISTS):
            by_parent[block.parent].append(block.parent.children.index(block))
    return [Thinning(parent, sorted(gone), len(parent.children)) for parent, gone in by_parent.items()]


def check_removable(blocks: list[Layer]) -> None:
    for block in blocks:
        if block.parent is None:
            raise WorkbenchError("The target is the whole model. Name the blocks to remove, such as 'blocks.7'.")
        if isinstance(block.module, nn.ModuleList | nn.ModuleDict):
            example = f", such as {block.children[-1].path!r}" if block.children else ""
            raise WorkbenchError(f"{block.path!r} only holds blocks. Name the ones to remove{example}.")
    for thinning in thinnings(blocks):
        if len(thinning.gone) == thinning.length:
            raise WorkbenchError(f"That would remove every block of {thinning.container.path!r}. Keep at least one.")


def take_out(blocks: list[Layer], tree: Tree, journal: Journal) -> dict[str, str | None]:
    """Returns where each path that changed has gone, the deepest first."""
    renames: dict[Layer, str] = {}
    for block in blocks:
        if block.parent is not None and not isinstance(block.parent.module, LISTS):
            # The parent's code calls it by name, so something has to answer.
            stand_in = settle_in(nn.Identity(), block, tree)
            leave_fused_path(block, journal, stand_in)
            journal.set_child(block.parent.module, block.name, stand_in)
    for thinning in thinnings(blocks):
        children = thinning.container.children
        staying = [child for position, child in enumerate(children) if position not in thinning.gone]
        keys = _renumbered([child.name for child in children], [child.name for child in staying])
        modules = thinning.container.module._modules
        journal.set_children(thinning.container.module, {keys[child.name]: modules[child.name] for child in staying})
        renames |= {child: keys[child.name] for child in staying if keys[child.name] != child.name}

    def new_path(layer: Layer) -> str:
        return "" if layer.parent is None else join(new_path(layer.parent), renames.get(layer, layer.name))

    moves: dict[str, str | None] = {layer.path: new_path(layer) for layer in renames}
    moves |= {block.path: None for block in blocks}
    return dict(sorted(moves.items(), key=lambda move: -move[0].count(".")))


def _renumbered(keys: list[str], staying: list[str]) -> dict[str, str]:
    """Keys that count up, as "0", "1" or "layer_0", "layer_1" do, close ranks. Other keys are names, and stay."""
    parts = [_NUMBERED.fullmatch(key) for key in keys]
    numbered = [(part[1], int(part[2])) for part in parts if part]
    counts_up = numbered and numbered == [(numbered[0][0], numbered[0][1] + step) for step in range(len(keys))]
    return dict(zip(staying, keys if counts_up else staying, strict=False))


def renumbered_positions(thinning: Thinning) -> dict[nn.Module, Sizes]:
    """New values for attributes such as `layer_idx`, which tell a block its place in the list and in the cache."""
    offsets: dict[str, set[int]] = defaultdict(set)
    holders = []
    for position, block in enumerate(thinning.container.children):
        for layer in block.walk():
            for name, value in own_sizes(layer.module).items():
                if isinstance(value, int) and _HOLDS_A_POSITION.search(name) and name[0] != "_":
                    offsets[name].add(value - position)
                    holders.append((layer.module, name, value, position))
    found: dict[nn.Module, Sizes] = defaultdict(dict)
    for module, name, value, position in holders:
        if len(offsets[name]) == 1 and position not in thinning.gone and thinning.new_position(position) != position:
            found[module][name] = value - position + thinning.new_position(position)
    return found
