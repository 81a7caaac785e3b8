"""A set of parameters that outlasts surgery: it names their layers, so what replaces or joins them belongs to it."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

from workbench.model.structure import kinds
from workbench.model.structure.targets import renamed
from workbench.model.structure.tree import Layer, Slot, Tree
from workbench.tensors.chunks import shape_of


def is_vector(slot: Slot) -> bool:
    """A bias, a norm's parameter, a layer scale or the like."""
    return slot.key == "bias" or len(shape_of(slot.tensor) or (0, 0)) <= 1 or kinds.is_norm(slot.module)


@dataclass(frozen=True)
class Scope:
    """The parameters under `names`. With `vectors`, the vectors under those, and the other parameters under `names`."""

    names: tuple[str, ...]
    vectors: tuple[str, ...] | None = None

    def members(self, tree: Tree) -> set[str]:
        """By their first names."""
        slots = list(_slots(tree, self.names))
        if self.vectors is not None:
            slots = [*(slot for slot in slots if not is_vector(slot)), *filter(is_vector, _slots(tree, self.vectors))]
        return {tree.first_name(slot.tensor) for slot in slots}

    def moved(self, moves: Mapping[str, str | None]) -> "Scope":
        def follow(names: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(new for name in names if (new := renamed(name, moves)) is not None)

        return Scope(follow(self.names), None if self.vectors is None else follow(self.vectors))

    def adding(self, tree: Tree, members: Collection[str]) -> "Scope":
        if not members:
            return self
        if self.vectors is None:
            return Scope(self.names + Scope.of(tree, members).names)
        more = Scope.by_kind(tree, members)
        return Scope(self.names + more.names, self.vectors + (more.vectors or ()))

    def without(self, tree: Tree, members: Collection[str]) -> "Scope":
        own = self.members(tree)
        if own.isdisjoint(members):
            return self
        return (Scope.of if self.vectors is None else Scope.by_kind)(tree, own.difference(members))

    @staticmethod
    def of(tree: Tree, members: Collection[str]) -> "Scope":
        """Exactly these parameters, which are given by their first names."""
        return Scope(_roots(tree, members, lambda slot: True))

    @staticmethod
    def by_kind(tree: Tree, members: Collection[str]) -> "Scope":
        """The same, by whole layers even if it has only their weights, or only their biases."""
        return Scope(_roots(tree, members, lambda slot: not is_vector(slot)), _roots(tree, members, is_vector))


def _slots(tree: Tree, names: tuple[str, ...]) -> Iterator[Slot]:
    for name in names:
        path, _, key = name.rpartition(".")
        if name in tree.layers:
            yield from tree.layers[name].parameters()
        elif name in tree.tensors:
            if tree.tensors[name].is_parameter:
                yield tree.tensors[name]
        elif path and path in tree.layers:  # its layer has become several, as when it is factorized
            yield from (slot for slot in tree.layers[path].parameters() if slot.key == key)


def _roots(tree: Tree, members: Collection[str], counts: Callable[[Slot], bool]) -> tuple[str, ...]:
    """The largest layers in which all parameters that count are members, and single tensors where there is none."""
    wanted = set(members)

    def visit(layer: Layer) -> tuple[list[str], bool]:
        own, is_whole = [], True
        for slot in layer.tensors:
            if slot.is_parameter and counts(slot):
                first = tree.aliases[id(slot.tensor)][0]
                # A tied head is left out, since a new one in its place has nothing to do with the embedding.
                if first.name in wanted and first.module is slot.module:
                    own.append(slot.name)
                else:
                    is_whole = False
        inner = [visit(child) for child in layer.children]
        names = own + [name for found, _ in inner for name in found]
        is_whole = is_whole and all(whole for _, whole in inner)
        return [layer.path] if is_whole and (own or len(names) > 1) else names, is_whole

    return tuple(visit(tree.root)[0])
