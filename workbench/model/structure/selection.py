"""A selection: a set of layers and tensors of one model, as a value."""

import functools
import html
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from workbench.base.errors import WorkbenchError
from workbench.model.structure.tree import Layer, Slot, Tree, distinct
from workbench.model.structure.weights import Weights
from workbench.tensors.chunks import total_elements

# A target as plain data, as it stands in a recipe: a string, a list (a union), or
# {"select": [specs that narrow each other], "exclude": spec}.
Spec = Any


class Selection:
    """Layers and tensors picked from a model. Combine selections with `|`, `&` and `-`, and use one as any target."""

    def __init__(self, tree: Tree, members: frozenset[str], spec: Spec, weights: Weights | None = None) -> None:
        self._tree = tree
        self._weights = weights or Weights(tree)
        self._members = members  # layer paths and tensor names; a layer's membership says nothing of its contents
        self._spec = spec

    @functools.cached_property
    def _whole(self) -> set[str]:
        whole: set[str] = set()
        for layer in reversed(self._layers()):
            if all(slot.name in self._members for slot in layer.tensors) and all(
                child.path in whole for child in layer.children
            ):
                whole.add(layer.path)
        return whole

    def _listing(self, nested: bool) -> list[str]:
        names = []
        for layer in self._tree.layers_in(self._members.union(slot.path for slot in self._slots())):
            if (path := layer.path) not in self._whole:
                names += [slot.name for slot in layer.tensors if slot.name in self._members]
            elif nested or layer.parent is None or layer.parent.path not in self._whole:
                names.append(path)
        return names

    @property
    def names(self) -> list[str]:
        """Paths of the layers that are wholly selected, and names of tensors selected without their layer."""
        return self._listing(nested=True)

    @property
    def roots(self) -> list[str]:
        """The shortest list of names that selects the same things."""
        return list(self._roots)

    @functools.cached_property
    def _roots(self) -> list[str]:
        return self._listing(nested=False)

    @property
    def modules(self) -> dict[str, nn.Module]:
        """The wholly selected layers, by path."""
        return {path: layer.module for path, layer in self._tree.layers.items() if path in self._whole}

    @property
    def parameters(self) -> dict[str, Tensor]:
        """The selected parameters by name. A tied one is listed once."""
        return distinct(slot for slot in self._slots() if slot.is_parameter)

    def _slots(self) -> list[Slot]:
        return self._tree.slots_in(self._members)

    def _layers(self) -> list[Layer]:
        return self._tree.layers_in(self._members)

    def _same_model(self, other: object) -> "Selection":
        if not isinstance(other, Selection) or other._tree.root.module is not self._tree.root.module:
            raise WorkbenchError("Only two selections of the same model can be combined. Make both with select().")
        return other

    def __or__(self, other: "Selection") -> "Selection":
        members = self._members | self._same_model(other)._members
        parts = [part for spec in (self._spec, other._spec) for part in (spec if isinstance(spec, list) else [spec])]
        return Selection(self._tree, members, parts, self._weights)

    def __and__(self, other: "Selection") -> "Selection":
        members = self._members & self._same_model(other)._members
        return Selection(self._tree, members, {"select": [self._spec, other._spec]}, self._weights)

    def __sub__(self, other: "Selection") -> "Selection":
        members = self._members - self._same_model(other)._members
        return Selection(self._tree, members, {"select": [self._spec], "exclude": other._spec}, self._weights)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Selection):
            return NotImplemented
        return other._tree.root.module is self._tree.root.module and other.names == self.names

    def __hash__(self) -> int:
        return hash(tuple(self.names))

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __contains__(self, name: object) -> bool:
        return name in self._whole or (name in self._tree.tensors and name in self._members)

    def __repr__(self) -> str:
        roots = [name or "(the whole model)" for name in self.roots]
        listed = ", ".join(roots[:8]) + (f" and {len(roots) - 8:,} more" if len(roots) > 8 else "")
        size = total_elements(self.parameters.values())
        return f"Selection of {size:,} parameters: {listed}" if roots else "Empty selection"

    def _repr_html_(self) -> str:
        return f"<code>{html.escape(repr(self))}</code>"
