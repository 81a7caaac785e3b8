"""A model as rows, one for each layer and tensor: what the tree, the tables and the text form all show."""

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from workbench.base.errors import WorkbenchError
from workbench.base.formatting import percent, short_number
from workbench.editing.editor import Editor
from workbench.model.running.trace import Trace
from workbench.model.state import held_norms
from workbench.model.state.held_rows import FROZEN_ROWS
from workbench.model.structure.tree import Layer, Slot, Tree
from workbench.surgery.rates.groups import ParamGroup, build_groups
from workbench.tensors.chunks import element_count
from workbench.tensors.deferred import deferred_of
from workbench.tensors.statistics import Statistics, deferred_statistics, shared_cache
from workbench.views.listing import MOST_ROWS, Listing, first_rows

SAMPLED_ABOVE = 256 * 10**6  # bytes


class Outline:
    """Rows are in tree order: a layer, its own tensors, then its children. Totals count a shared tensor once."""

    def __init__(self, editor: Editor, tree: Tree | None = None) -> None:
        self.context = editor.context
        self.tree = tree or self.context.tree()
        self.problem = ""
        self.trace: Trace | None = None
        try:
            self.trace = self.context.trace(self.tree)
        except WorkbenchError as error:
            self.problem = str(error)
        self._statistics: dict[int, Statistics] = {}
        self.items: list[Layer | Slot] = []
        self.names: list[str] = []
        self.parents: list[int] = []
        self.row_of: dict[str, int] = {}
        for path, layer in self.tree.layers.items():
            row = self.row_of[path] = len(self.items)
            self.items += [layer, *layer.tensors]
            self.names.append(path)
            self.parents += [self.row_of[layer.parent.path] if layer.parent else -1, *[row] * len(layer.tensors)]
            for slot in layer.tensors:
                self.row_of[slot.name] = len(self.names)
                self.names.append(slot.name)
        sizes = {id(tensor): element_count(tensor) for tensor in self.tree.parameters.values()}
        self.parameters = self.totals(sizes)
        self.trainable = self.totals({id(p): sizes[id(p)] for p in self.tree.parameters.values() if p.requires_grad})

    @functools.cached_property
    def ends(self) -> NDArray[np.int64]:
        """For each row, the row after its last descendant."""
        ends = list(range(1, len(self.parents) + 1))
        for row in range(len(ends) - 1, 0, -1):
            ends[self.parents[row]] = max(ends[self.parents[row]], ends[row])
        return np.array(ends)

    def totals(self, by_tensor: dict[int, int]) -> list[int]:
        """For each row, the sum of these values, by tensor id, over the distinct tensors under it."""
        own = np.zeros(len(self.names) + 1, np.int64)
        single = [
            (self.row_of[s[0].name], by_tensor[i])
            for i, s in self.tree.aliases.items()
            if len(s) == 1 and i in by_tensor
        ]
        own[[row + 1 for row, _ in single]] = [value for _, value in single]
        running = own.cumsum()
        totals: list[int] = (running[self.ends] - running[:-1]).tolist()
        for identity, slots in self.tree.aliases.items():
            if len(slots) > 1 and identity in by_tensor:
                for row in self._with_ancestors(self.row_of[slot.name] for slot in slots):
                    totals[row] += by_tensor[identity]
        return totals

    def _with_ancestors(self, rows: Iterable[int]) -> set[int]:
        found: set[int] = set()
        for row in rows:
            while row >= 0 and row not in found:
                found.add(row)
                row = self.parents[row]
        return found

    def parameters_under(self, row: int) -> list[Tensor]:
        slots = (item for item in self.items[row : self.ends[row]] if isinstance(item, Slot))
        return list({id(slot.tensor): slot.tensor for slot in slots if slot.is_parameter}.values())

    def statistics(self, tensors: Iterable[Tensor], *, exact: bool = False) -> dict[int, Statistics]:
        """By tensor id. An outline reads each tensor once. Unless `exact`, a large checkpoint is only sampled."""
        distinct = {id(tensor): tensor for tensor in tensors}
        new = {identity: tensor for identity, tensor in distinct.items() if identity not in self._statistics}
        self._statistics.update(zip(new, shared_cache()(list(new.values())), strict=True))
        for identity, tensor in distinct.items():
            if values := deferred_of(tensor):
                self._statistics[identity] = deferred_statistics(values, exact=exact or not self.is_sampled)
        return {identity: self._statistics[identity] for identity in distinct}

    @functools.cached_property
    def is_sampled(self) -> bool:
        """Whether so much of the model is still in its checkpoint that views estimate from samples."""
        in_files = filter(None, map(deferred_of, self.tree.parameters.values()))
        return sum(values.nbytes for values in in_files) > SAMPLED_ABOVE

    @functools.cached_property
    def groups(self) -> list[ParamGroup]:
        try:
            return build_groups(self.tree, self.context.rates)
        except WorkbenchError as error:  # a matcher that fails on layers added since
            self.problem = str(error)
            return []

    @functools.cached_property
    def rate_ranges(self) -> list[tuple[float, float] | None]:
        """For each row, the lowest and highest rate under it, or None if nothing there trains or no rate is set."""
        ranges: list[tuple[float, float] | None] = [None] * len(self.names)
        for group in self.groups if self.context.rates.chosen else ():
            for row in self.rows_over(group.parameters.values()):
                low, high = ranges[row] or (group.lr, group.lr)
                ranges[row] = (min(low, group.lr), max(high, group.lr))
        return ranges

    @functools.cached_property
    def group_colours(self) -> dict[str, int]:
        """By the name of each param group, which of the six colours stands for it. Empty until rates are set."""
        return {group.name: index % 6 for index, group in enumerate(self.groups if self.context.rates.chosen else ())}

    def rows_over(self, tensors: Iterable[Tensor]) -> set[int]:
        """The rows at and above every name of these tensors."""
        slots = (slot for tensor in tensors for slot in self.tree.aliases[id(tensor)])
        return self._with_ancestors(self.row_of[slot.name] for slot in slots)

    def shared_rows(self) -> set[int]:
        """The rows for which `shared_with` has something to say."""
        slots = [slot for slots in self.tree.aliases.values() if len(slots) > 1 for slot in slots]
        paths = [path for paths in self.tree.places.values() if len(paths) > 1 for path in paths]
        return {self.row_of[name] for name in (*paths, *(s.name for s in slots), *(s.path for s in slots))}

    def shared_with(self, row: int) -> list[str]:
        """The other names of the module or tensor in this row. For a layer, also those of its own tensors."""
        item = self.items[row]
        if isinstance(item, Slot):
            return [slot.name for slot in self.tree.aliases[id(item.tensor)] if slot.name != item.name]
        if len(places := self.tree.places[id(item.module)]) > 1:
            return [path for path in places if path != item.path]
        return [
            other.name for slot in item.tensors for other in self.tree.aliases[id(slot.tensor)] if other is not slot
        ]

    def is_frozen(self, row: int) -> bool:
        item = self.items[row]
        if self.parameters[row]:
            return not self.trainable[row]
        return isinstance(item, Layer) and held_norms.is_held(item.module)

    def is_partly_frozen(self, row: int) -> bool:
        return 0 < self.trainable[row] < self.parameters[row] or row in self._over_frozen_rows

    @functools.cached_property
    def _over_frozen_rows(self) -> set[int]:
        """The rows at and above each trainable tensor that `freeze_rows` holds a part of."""
        layers = (layer for layer in self.tree.layers.values() if FROZEN_ROWS.on(layer.module))
        held = (slot for layer in layers for slot in layer.tensors if slot.key in FROZEN_ROWS.on(layer.module))
        return self.rows_over(each.tensor for each in held if each.tensor.requires_grad)

    def headline(self, sparsity: float | None = None) -> list[str]:
        parts = [type(self.tree.root.module).__name__, f"{short_number(self.parameters[0])} parameters"]
        parts.append(f"{short_number(self.trainable[0])} trainable")
        if sparsity is not None:
            parts.append(f"{'about ' * self.is_sampled}{percent(sparsity)} zero")
        if self.trace is not None:
            cost = short_number(self.trace.multiply_adds[""])
            parts.append(f"{cost}{'' if cost[-1].isalpha() else ' '}MACs")
        return parts

    def listing(self) -> Listing:
        """The top levels of the tree, as many as fit, for where no widget can run."""
        level = shown = self.tree.root.children
        while (level := [child for layer in level for child in layer.children]) and len(shown + level) <= MOST_ROWS:
            shown = shown + level
        layers = {self.row_of[layer.path]: layer for layer in shown}
        rows, notes = first_rows(sorted(layers))
        names = [(layers[row].path.count(".") + 1, layers[row].name) for row in rows]
        cells = [self._cells(row, layers[row]) for row in rows]
        return Listing(self.headline(), names, ("Type", "Output", "Params", ""), cells, ("Params",), notes)

    def _cells(self, row: int, layer: Layer) -> list[str]:
        size = self.parameters[row]
        marks = ["frozen"] * self.is_frozen(row) + ["partly frozen"] * self.is_partly_frozen(row)
        marks += ["shared"] * bool(self.shared_with(row))
        output = self.trace.output_shapes.get(layer.path) if self.trace else None
        return [type(layer.module).__name__, shape_text(output), short_number(size) if size else "", ", ".join(marks)]


def rate_text(rate: float) -> str:
    """0.00075 as "7.5e-4"."""
    mantissa, exponent = f"{rate:.1e}".split("e") if math.isfinite(rate) else (str(rate), "0")
    return f"{mantissa.removesuffix('.0')}e{int(exponent)}".removesuffix("e0")


def sharing_text(others: Sequence[str]) -> str:
    return f"shared with {', '.join(others[:3])}{' …' * (len(others) > 3)}" if others else ""


def shape_text(shape: Iterable[int] | None) -> str:
    return "" if shape is None else "×".join(map(str, shape)) or "scalar"
