"""How deep each parameter lies: the stem first, one depth for each block, the head last, each tower on its own."""

import itertools
import re
from collections.abc import Collection
from typing import Literal, NamedTuple

from torch import nn

from workbench.model.structure import kinds
from workbench.model.structure.blocks import STEM_NAME, Structure, without_digits
from workbench.model.structure.heads import box_layers, find_heads
from workbench.model.structure.rate_plan import Matcher
from workbench.model.structure.tree import Layer, Tree, is_within, join
from workbench.surgery.rates.matchers import depths_by_matcher


class Depth(NamedTuple):
    tower: str
    depth: int
    top: int  # the depth of the tower's head, which trains at the base rate


class _Unit(NamedTuple):
    """Parameters that stay together. A `layer` has a depth of its own only in a tower that has no blocks."""

    role: Literal["block", "layer", "norm", "stem"]
    path: str
    names: list[str]


def find_depths(tree: Tree, matcher: Matcher | None = None) -> dict[str, Depth]:
    """The depth of each parameter, under its first name."""
    own_matcher = getattr(tree.root.module, "group_matcher", None)
    if matcher is None and callable(own_matcher):
        matcher = own_matcher(coarse=False)
    if matcher is not None:
        numbers = depths_by_matcher(tree.parameters, matcher)
        top = max(numbers.values(), default=0)
        return {name: Depth("", numbers[name], top) for name in tree.parameters}
    found = _Inference(tree).depths(tree.root)
    return {name: found[name] for name in tree.parameters}


def depths_within(tree: Tree, members: Collection[str], matcher: Matcher | None = None) -> dict[str, Depth]:
    """The depths of some parameters, as if they were all the model: from zero, with their last depth as the top."""
    inner = tree.layers[tree.tensors[min(members)].path]
    root = next(each for each in (inner, *inner.ancestors()) if all(is_within(name, each.path) for name in members))
    owners = [each for each in (root, *root.ancestors()) if callable(getattr(each.module, "group_matcher", None))]
    if matcher is not None:
        found = find_depths(tree, matcher)
    elif owners:
        prefix = join(owners[0].path, "")
        names = [slot.name.removeprefix(prefix) for slot in owners[0].parameters()]
        numbers = depths_by_matcher(names, owners[0].module.group_matcher(coarse=False))  # type: ignore[operator]
        found = {prefix + name: Depth("", number, 0) for name, number in numbers.items()}
    else:
        found = _Inference(tree).depths(root)
    levels: dict[str, list[int]] = {}
    for tower, depth in sorted({found[name][:2] for name in members}):
        levels.setdefault(tower, []).append(depth)
    return {
        name: Depth(tower if len(levels) > 1 else "", levels[tower].index(depth), len(levels[tower]) - 1)
        for name in members
        for tower, depth, _ in [found[name]]
    }


def layer_depths(model: nn.Module, matcher: Matcher | None = None) -> dict[str, int]:
    """The depth that layer-wise decay gives each parameter: by `matcher`, the model's own, or its structure."""
    return {name: each.depth for name, each in find_depths(Tree(model), matcher).items()}


def _common_length(a: str, b: str) -> int:
    return len(list(itertools.takewhile(bool, map(str.__eq__, a, b))))


class _Inference:
    def __init__(self, tree: Tree) -> None:
        self._structure = Structure()
        self._heads = [head.path for head in (*find_heads(tree), *box_layers(tree))]
        self._towers: list[str] = []

    def depths(self, root: Layer) -> dict[str, Depth]:
        self._find_towers(root)
        units = self._units(root)
        members: dict[str, list[_Unit]] = {}
        for index, unit in enumerate(units):
            members.setdefault(self._tower_of(units, index), []).append(unit)
        found: dict[str, Depth] = {}
        shared = self._towers[0].rpartition(".")[0] if self._towers else ""
        for tower, own in members.items():
            numbers = self._number(own) if tower or not self._towers else [0] * len(own)
            top = max(numbers) + (bool(tower) and own[numbers.index(max(numbers))].role == "block")
            label = (tower.removeprefix(shared).lstrip(".") or "head") if self._towers else ""
            for unit, number in zip(own, numbers, strict=True):
                found.update(dict.fromkeys(unit.names, Depth(label, number, top)))
        return found

    def _find_towers(self, layer: Layer) -> None:
        """Towers are siblings that each repeat blocks, unless their order or their names show them to be stages."""
        structure = self._structure
        stacks = [
            child
            for child in structure.parts(layer)
            if structure.has_stack(child) and child not in structure.repeated(layer)
            if not structure.is_stem(child) and not re.search("head|classif|aux", child.name, re.I)
            if not all(slot.path in self._heads for slot in child.parameters())
        ]
        twins = [child for child in structure.repeated(layer) if re.search("tower|encoder|stream", child.name, re.I)]
        stacks += [child for child in layer.children if child in twins and structure.has_stack(child)]
        is_front_end = len(stacks) == 2 and [bool(re.search("extractor|front", s.name)) for s in stacks] == [
            True,
            False,
        ]
        in_a_row = is_front_end or isinstance(layer.module, nn.Sequential | nn.ModuleList)
        numbered = not twins and len({without_digits(child.name) for child in stacks}) < len(stacks)
        if len(stacks) > 1 and not in_a_row and not numbered and not (structure.repeated(layer) and not twins):
            self._towers += [child.path for child in stacks]
        elif len(stacks) == 1 and not structure.repeated(layer):
            self._find_towers(stacks[0])

    def _units(self, layer: Layer, in_stage: bool = False) -> list[_Unit]:
        structure = self._structure
        own = [slot for slot in layer.tensors if slot.is_parameter]
        if not structure.is_composite(layer):
            return [self._whole(layer)] if structure.parameter_names(layer) else []
        units = [_Unit("stem" if STEM_NAME.search(slot.key) else "norm", slot.name, [slot.name]) for slot in own]
        for child in structure.parts(layer):
            listed = structure.is_list(layer) and structure.is_composite(child)
            holds_head = any(is_within(head, child.path) for head in self._heads)
            is_block = child in structure.repeated(layer) or (listed and (in_stage or not self._is_container(child)))
            if structure.is_stem(child) and not holds_head and not is_block:
                units.append(self._whole(child)._replace(role="stem"))
            elif is_block and not holds_head and child.path not in self._towers and not structure.is_stage(child):
                units.append(self._whole(child)._replace(role="block"))
            elif in_stage and not holds_head and not structure.is_list(child) and not structure.is_stage(child):
                units.append(self._whole(child))
            else:
                is_member = is_block or (listed and structure.is_stage(child))
                units += self._units(child, in_stage or (is_member and child.path not in self._towers))
        return units

    def _is_container(self, child: Layer) -> bool:
        """A list member with no like sibling: a stem, a lone block, or a whole backbone inside a Sequential."""
        assert child.parent is not None
        same_class = sum(type(other.module) is type(child.module) for other in child.parent.children)
        alone_in_stage = child.parent.parent is not None and len(self._structure.parts(child.parent)) == 1
        if isinstance(child.parent.module, nn.ModuleList) or (
            (same_class > 1 or alone_in_stage) and not self._structure.is_list(child)
        ):
            return False
        return self._structure.matrices(child) < 2 or self._structure.has_stack(child) or self._structure.is_list(child)

    def _whole(self, layer: Layer) -> _Unit:
        role = "stem" if kinds.is_embedding(layer.module) else "layer" if self._structure.matrices(layer) else "norm"
        return _Unit(role, layer.path, [slot.name for slot in layer.parameters()])  # type: ignore[arg-type]

    def _tower_of(self, units: list[_Unit], index: int) -> str:
        """A unit outside every tower joins the one whose name it shares, or the one that it leads into or ends."""

        def inside(unit: _Unit) -> str:
            return next((tower for tower in self._towers if is_within(unit.path, tower)), "")

        unit = units[index]
        if not self._towers or inside(unit) or unit.path in self._heads:
            return inside(unit)
        prefix = {tower: _common_length(unit.path, tower) for tower in self._towers}
        best = max(prefix, key=prefix.__getitem__)
        if prefix[best] >= min(prefix.values()) + 2:
            return best
        before = next(filter(None, map(inside, reversed(units[:index]))), "")
        after = next(filter(None, map(inside, units[index:])), "")
        if unit.role == "stem":
            return after or before
        return "" if not after or (unit.role == "norm" and not before) else before if unit.role == "norm" else after

    def _number(self, units: list[_Unit]) -> list[int]:
        blocks = [index for index, unit in enumerate(units) if unit.role == "block"]
        numbers, depth = [], 0
        if not blocks:  # a plain network: each weight layer is a depth, and a norm goes with the layer before it
            for index, unit in enumerate(units):
                depth += unit.role == "layer" and any(earlier.role != "norm" for earlier in units[:index])
                numbers.append(0 if unit.role == "stem" else depth)
            top = depth
        else:
            has_stem = blocks[0] > 0 or any(unit.role == "stem" for unit in units)
            depth, top = has_stem - 1, len(blocks) + has_stem
            for index, unit in enumerate(units):
                depth += unit.role == "block"
                between = blocks[0] < index < blocks[-1]
                if unit.role == "block" or (between and unit.role == "norm" and numbers[-1] == depth):
                    numbers.append(depth)
                elif between:  # such as a change of resolution, which goes with the block that it feeds
                    numbers.append(depth + 1)
                else:
                    numbers.append(0 if index < blocks[0] or unit.role == "stem" else top)
        return [top if unit.path in self._heads else number for unit, number in zip(units, numbers, strict=True)]
