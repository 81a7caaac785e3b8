"""A model as rows, one for each layer and tensor: what the tree, the tables and the text form all show."""

import functools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from workbench.base.errors import WorkbenchError
from workbench.base.formatting import percent, short_number
from workbench.editing.editor import Editor
from workbench.model.running.trace import Trace
from workbench.model.state import held_norms
from workbench.model.state.grids import GRIDS
from workbench.model.state.held_rows import FROZEN_ROWS
from workbench.model.structure.tree import Layer, Slot, Tree
from workbench.surgery.quantizing.deferred import rounding_of
from workbench.surgery.rates.groups import ParamGroup, build_groups
from workbench.tensors.chunks import element_count, has_values
from workbench.tensors.deferred import deferred_of
from workbench.tensors.sparsity import count_zeros
from workbench.tensors.statistics import Statistics, deferred_statistics, shared_cache
from workbench.views.listing import MOST_ROWS, Listing, first_rows

SAMPLED_ABOVE = 256 * 10**6  # bytes


class ZeroCount(NamedTuple):
    zeros: int
    size: int  # 0 if there are no values to read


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
        self._zeros: dict[int, ZeroCount] = {}
        self.items: list[Layer | Slot] = []
        self.parents: list[int] = []
        self._layer_rows: dict[str, int] = {}
        for path, layer in self.tree.layers.items():
            row = self._layer_rows[path] = len(self.items)
            self.items.append(layer)
            self.parents.append(self._layer_rows[layer.parent.path] if layer.parent else -1)
            if layer.tensors:
                self.items += layer.tensors
                self.parents += [row] * len(layer.tensors)
        self.is_tensor = np.ones(len(self.items), bool)
        self.is_tensor[list(self._layer_rows.values())] = False
        slots = self.tree.tensors.values()  # in the order of their rows
        self._tensor_ids = [id(slot.tensor) for slot in slots]
        counts = [element_count(slot.tensor) if slot.is_parameter else 0 for slot in slots]
        self.parameters = self._totals(counts)
        trainable = [count * slot.tensor.requires_grad for count, slot in zip(counts, slots, strict=True)]
        self.trainable = self.parameters if trainable == counts else self._totals(trainable)

    @functools.cached_property
    def names(self) -> list[str]:
        return [item.path if isinstance(item, Layer) else item.name for item in self.items]

    @functools.cached_property
    def row_of(self) -> dict[str, int]:
        return {name: row for row, name in enumerate(self.names)}

    @functools.cached_property
    def sizes(self) -> list[int | None]:
        """For each row its parameters, or the values of a buffer, if it has any."""
        return [
            size or (element_count(item.tensor) if isinstance(item, Slot) else 0) or None
            for item, size in zip(self.items, self.parameters, strict=True)
        ]

    @functools.cached_property
    def ends(self) -> NDArray[np.int64]:
        """For each row, the row after its last descendant."""
        last = np.arange(len(self.parents))
        np.maximum.at(last, self.parents[1:], last[1:].copy())  # its last child, and then that one's, and so on
        while not np.array_equal(last, deeper := last[last]):
            last = deeper
        return last + 1

    @functools.cached_property
    def _tied(self) -> dict[int, list[int]]:
        """For each tensor with several names, by its id, its places among the tree's tensors."""
        if len(set(self._tensor_ids)) == len(self._tensor_ids):
            return {}
        places: dict[int, list[int]] = {}
        for place, identity in enumerate(self._tensor_ids):
            places.setdefault(identity, []).append(place)
        return {identity: found for identity, found in places.items() if len(found) > 1}

    def totals(self, by_tensor: Mapping[int, int]) -> list[int]:
        """For each row, the sum of these values, by tensor id, over the distinct tensors under it."""
        return self._totals([by_tensor.get(identity, 0) for identity in self._tensor_ids])

    def _totals(self, values: list[int]) -> list[int]:
        rows, own = np.flatnonzero(self.is_tensor), np.zeros(len(self.items) + 1, np.int64)
        own[rows + 1] = values
        for places in self._tied.values():
            own[rows[places] + 1] = 0
        running = own.cumsum()
        totals: list[int] = (running[self.ends] - running[:-1]).tolist()
        for places in self._tied.values():
            value = max(values[place] for place in places)
            for row in self._with_ancestors(rows[places].tolist()):
                totals[row] += value
        return totals

    def sums(self, by_tensor: Mapping[int, float]) -> list[float | None]:
        """As `totals`, for floats, which may be NaN. A row with none of the tensors under it has None."""
        sums: list[float | None] = [None] * len(self.items)
        for identity, value in by_tensor.items():
            for row in self.rows_over([self.tree.aliases[identity][0].tensor]):
                sums[row] = (sums[row] or 0) + value
        return sums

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

    def zero_counts(self, tensors: Iterable[Tensor], *, exact: bool = False) -> dict[int, ZeroCount]:
        """As `statistics`, at a fraction of the cost of a histogram."""
        distinct = {id(tensor): tensor for tensor in tensors}
        new = [each for identity, each in distinct.items() if identity not in self._zeros and has_values(each)]
        for tensor, zeros in zip(new, count_zeros(new), strict=True):
            self._zeros[id(tensor)] = ZeroCount(zeros, tensor.numel())
        unread = self.statistics(
            (each for identity, each in distinct.items() if identity not in self._zeros), exact=exact
        )
        return {key: self._zeros.get(key) or ZeroCount(unread[key].zeros, unread[key].size) for key in distinct}

    def zero_share(self, row: int) -> float | None:
        counts = self.zero_counts(self.parameters_under(row)).values()
        return sum(each.zeros for each in counts) / size if (size := sum(each.size for each in counts)) else None

    @functools.cached_property
    def bits(self) -> list[float | None]:
        """For each row, the mean bits of the quantized weights under it, if it has any."""
        tensors, bits = self.tree.parameters, {}
        if any(GRIDS.on(layer.module) for layer in self.tree.layers.values()):
            bits = {name: grid.scheme.bits for name, grid in GRIDS.by_name(self.tree).items()}
        for name, tensor in tensors.items():
            if (later := deferred_of(tensor)) and (rounding := rounding_of(later)):
                bits[name] = rounding[0].scheme.bits
        if not bits:
            return [None] * len(self.items)
        sizes = {id(tensors[name]): tensors[name].numel() for name in bits}
        totals = self.totals({id(tensors[name]): count * tensors[name].numel() for name, count in bits.items()})
        return [total / size if size else None for total, size in zip(totals, self.totals(sizes), strict=True)]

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
    def group_colors(self) -> dict[str, int]:
        """Which of the six colors each param group shares with its twin, by name. Empty until rates are set."""
        groups = self.groups if self.context.rates.chosen else []
        stems = {group.name: re.sub(r"[._]?(no_)?decay$", "", group.name) for group in groups}
        colors = {stem: index % 6 for index, stem in enumerate(dict.fromkeys(stems.values()))}
        return {name: colors[stem] for name, stem in stems.items()}

    def rows_over(self, tensors: Iterable[Tensor]) -> set[int]:
        """The rows at and above every name of these tensors."""
        slots = (slot for tensor in tensors for slot in self.tree.aliases[id(tensor)])
        return self._with_ancestors(self.row_of[slot.name] for slot in slots)

    def shared_rows(self) -> set[int]:
        """The rows for which `shared_with` has something to say."""
        slots = [slot for identity in self._tied for slot in self.tree.aliases[identity]]
        paths = [path for paths in self._shared_layers.values() for path in paths]
        return {self.row_of[name] for name in (*paths, *(s.name for s in slots), *(s.path for s in slots))}

    def shared_with(self, row: int) -> list[str]:
        """The other names of the module or tensor in this row. For a layer, also those of its own tensors."""
        item = self.items[row]
        if isinstance(item, Slot):
            return self._other_names(item)
        if places := self._shared_layers.get(id(item.module)):
            return [path for path in places if path != item.path]
        return [name for slot in item.tensors for name in self._other_names(slot)]

    def _other_names(self, slot: Slot) -> list[str]:
        others = self.tree.aliases[id(slot.tensor)] if id(slot.tensor) in self._tied else ()
        return [other.name for other in others if other is not slot]

    @functools.cached_property
    def _shared_layers(self) -> dict[int, list[str]]:
        if len({id(layer.module) for layer in self.tree.layers.values()}) == len(self.tree.layers):
            return {}
        return {identity: paths for identity, paths in self.tree.places.items() if len(paths) > 1}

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

    def top_rows(self) -> list[int]:
        """Row 0, and the whole levels below it that a list begins with: as many as keep it short."""
        parents, rows = np.array(self.parents), [0]
        level = np.flatnonzero(parents == 0)
        while len(level) and (len(rows) <= 7 or len(rows) + len(level) <= 25):
            rows += level.tolist()
            level = np.flatnonzero(np.isin(parents, level))
        return sorted(rows)

    def listing(self, *, zeros: bool = False) -> Listing:
        """The top levels of the tree, as many as fit, for where no widget can run. `zeros` reads every weight."""
        level = shown = self.tree.root.children
        while (level := [child for layer in level for child in layer.children]) and len(shown + level) <= MOST_ROWS:
            shown = shown + level
        layers = {self._layer_rows[layer.path]: layer for layer in shown}
        rows, notes = first_rows(sorted(layers))
        names = [(layers[row].path.count(".") + 1, layers[row].name) for row in rows]
        cells = [self._cells(row, layers[row], self.zero_share(row) if zeros else None) for row in rows]
        headline, headings = (
            self.headline(self.zero_share(0) if zeros else None),
            ("Type", "Output", "Params", "Zero", ""),
        )
        return Listing(headline, names, headings, cells, ("Params", "Zero"), notes)

    def _cells(self, row: int, layer: Layer, sparsity: float | None) -> list[str]:
        size = self.parameters[row]
        marks = ["frozen"] * self.is_frozen(row) + ["partly frozen"] * self.is_partly_frozen(row)
        marks += ["shared"] * bool(self.shared_with(row))
        output = self.trace.output_shapes.get(layer.path) if self.trace else None
        figures = [short_number(size) if size else "", "" if sparsity is None else percent(sparsity)]
        return [type(layer.module).__name__, shape_text(output), *figures, ", ".join(marks)]


def rate_text(rate: float) -> str:
    """0.00075 as "7.5e-4"."""
    mantissa, exponent = f"{rate:.1e}".split("e") if math.isfinite(rate) else (str(rate), "0")
    return f"{mantissa.removesuffix('.0')}e{int(exponent)}".removesuffix("e0")


def sharing_text(others: Sequence[str]) -> str:
    return f"shared with {', '.join(others[:3])}{' …' * (len(others) > 3)}" if others else ""


def shape_text(shape: Iterable[int] | None) -> str:
    return "" if shape is None else "×".join(map(str, shape)) or "scalar"
