"""Recognizing repeated blocks from a model's structure alone."""

import functools
import re

from torch import nn

from workbench.model.structure import kinds
from workbench.model.structure.tree import Layer
from workbench.tensors.chunks import shape_of

STEM_NAME = re.compile(r"emb|token|(^|_)(pos(_|$|ition)|stem|wte|wpe|shared$)", re.I)
_SIDE_BY_SIDE = re.compile(r"expert|head|branch", re.I)


def without_digits(name: str) -> str:
    return re.sub(r"\d+[a-z]?", "", name)


class Structure:
    """Questions about the layers of one tree, each answered once."""

    def __init__(self) -> None:
        self.parameter_names = functools.cache(self._parameter_names)
        self.matrices = functools.cache(self._matrices)
        self.repeated = functools.cache(self._repeated)
        self.has_stack = functools.cache(self._has_stack)

    def _parameter_names(self, layer: Layer) -> frozenset[str]:
        own = {slot.key for slot in layer.tensors if slot.is_parameter}
        return frozenset(own | {f"{c.name}.{name}" for c in layer.children for name in self.parameter_names(c)})

    def _matrices(self, layer: Layer) -> int:
        own = sum(slot.is_parameter and len(shape_of(slot.tensor) or (0, 0)) >= 2 for slot in layer.tensors)
        return (0 if kinds.is_norm(layer.module) else own) + sum(map(self.matrices, layer.children))

    def parts(self, layer: Layer) -> list[Layer]:
        return [child for child in layer.children if self.parameter_names(child)]

    def is_list(self, layer: Layer) -> bool:
        return isinstance(layer.module, nn.Sequential | nn.ModuleList | nn.ModuleDict)

    def is_composite(self, layer: Layer) -> bool:
        return bool(self.parts(layer)) and not kinds.is_leaf(layer) and self.matrices(layer) > 0

    def alike(self, a: Layer, b: Layer) -> bool:
        names_a, names_b = self.parameter_names(a), self.parameter_names(b)
        overlap = len(names_a & names_b) / min(len(names_a), len(names_b))
        return type(a.module) is type(b.module) and overlap > 0.5

    def _repeated(self, layer: Layer) -> frozenset[Layer]:
        """The children that have a like sibling: in a list, or under names such as block1 and block2."""
        in_list = self.is_list(layer)
        bare = isinstance(layer.module, nn.ModuleList | nn.ModuleDict)
        last_of_kind: dict[object, Layer] = {}
        found: set[Layer] = set()
        for child in self.parts(layer):
            if self.is_composite(child) or (bare and self.matrices(child)):
                kind = (type(child.module), "" if in_list else without_digits(child.name))
                if kind in last_of_kind and self.alike(last_of_kind[kind], child):
                    found |= {last_of_kind[kind], child}
                last_of_kind[kind] = child
        series = {without_digits(child.name) for child in found if not in_list}  # such as one odd block among them
        return frozenset(found).union(
            child for child in self.parts(layer) if self.is_composite(child) and without_digits(child.name) in series
        )

    def _has_stack(self, layer: Layer) -> bool:
        """Whether blocks are repeated anywhere in it."""
        if re.search("expert|branch", layer.name, re.I):
            return False
        return bool(self.repeated(layer)) or any(map(self.has_stack, self.parts(layer)))

    def is_stage(self, layer: Layer) -> bool:
        """Whether a member of a list is itself a run of blocks, rather than one block."""
        if self._holds_blocks(layer):
            return True
        lists = [child for child in self.parts(layer) if self.is_list(child) and not _SIDE_BY_SIDE.search(child.name)]
        runs = [child for child in lists if self._holds_blocks(child)]
        # Beside its blocks a stage may change the resolution. A block with a list in it has much more beside it.
        beside = self.matrices(layer) - sum(map(self.matrices, runs))
        return bool(runs) and (beside <= 2 or any(run.name in ("blocks", "layers") for run in runs))

    def is_stem(self, layer: Layer) -> bool:
        """Named like an embedding or a stem, and with no real blocks inside."""
        inside = (block for each in layer.walk() for block in self.repeated(each))
        return bool(STEM_NAME.search(layer.name)) and not any(self.matrices(block) >= 2 for block in inside)

    def _holds_blocks(self, layer: Layer) -> bool:
        blocks = [child for child in self.parts(layer) if self.is_composite(child) and self.matrices(child) >= 2]
        if not self.is_list(layer) or not blocks:
            return False
        if len(self.parts(layer)) == 1:
            return not isinstance(layer.module, nn.ModuleList) or not self.is_list(blocks[0])
        return sum(block in self.repeated(layer) for block in blocks) >= max(2, len(blocks) - 1)
