"""The protocol of all state that stays on a model and restricts its training.

A new kind is one subclass of `ParameterConstraint` and one instance of it. Cuts, replacements, copies, undo, saved
models, training checkpoints and `finalize` then carry it with no further code.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor, nn

from workbench.base.errors import WorkbenchError
from workbench.model.structure.tree import Tree

V = TypeVar("V")
ModuleKey = tuple[nn.Module, str]  # a module and the key of its parameter, or "" for the module itself
Stored = Mapping[str, Mapping[str, Tensor]]  # by kind, and then by the name of a parameter or a layer

CONSTRAINTS: dict[str, "Constraint[Any]"] = {}


class Constraint(ABC, Generic[V]):
    """One kind of constraint. Its values are never changed once built, so history and ties can share them."""

    name: ClassVar[str]  # in files and pickles, so it never changes
    noun: ClassVar[str]  # one of them, in a report
    when_stripped: ClassVar[str]  # a note for `finalize`, which may name the {owners}
    # True if it says which values the weights take, and not only which of them train. Such a constraint belongs to a
    # training checkpoint, and binds an EMA copy too.
    restricts_values: ClassVar[bool] = False

    def __init__(self) -> None:
        earlier = CONSTRAINTS.get(self.name)
        if _is_built_in(earlier) and not _is_built_in(self):
            raise WorkbenchError(f"{self.name!r} names a constraint of the package. Give yours another `name`.")
        CONSTRAINTS[self.name] = self

    @abstractmethod
    def owners(self, tree: Tree) -> Mapping[str, Any]:
        """The parameters or modules that could have one, by name."""

    @abstractmethod
    def places(self, tree: Tree, owner: Any) -> Sequence[ModuleKey]:
        """Where an owner's value is kept."""

    @abstractmethod
    def on(self, module: nn.Module) -> dict[str, V]:
        """The values that are kept on this module, by key."""

    @abstractmethod
    def put(self, module: nn.Module, values: Mapping[str, V]) -> None:
        """Keep exactly these on the module. An edit does this through `Journal.constrain`."""

    @abstractmethod
    def encode(self, value: V) -> Tensor:
        """The value as a CPU tensor, for a file."""

    @abstractmethod
    def decode(self, stored: Tensor, owner: Any) -> V | None:
        """The value that `encode` gave this tensor for, or None if it cannot be one for this owner."""

    def fits(self, value: V, owner: Any) -> bool:
        """False once a parameter has a shape that the value was not made for."""
        return True

    def of(self, tree: Tree, owner: Any) -> V | None:
        found = (self.on(module).get(key) for module, key in self.places(tree, owner))
        return next((value for value in found if value is not None and self.fits(value, owner)), None)

    def by_name(self, tree: Tree) -> dict[str, V]:
        return {name: value for name, owner in self.owners(tree).items() if (value := self.of(tree, owner)) is not None}


def _is_built_in(kind: object) -> bool:
    return type(kind).__module__.startswith("workbench.")


def constraint_named(name: str) -> Constraint[Any]:
    """For a name from a file, which must not load without its constraints."""
    if name not in CONSTRAINTS:
        raise WorkbenchError(
            f"The file holds the unknown constraint {name!r}. If it is your own, make an instance of its class first. "
            "Otherwise upgrade the package."
        )
    return CONSTRAINTS[name]


def stored_constraints(tree: Tree, kinds: Iterable[str] = CONSTRAINTS) -> dict[str, dict[str, Tensor]]:
    """The model's constraints as tensors, for `Journal.restore_constraints`."""
    chosen = (CONSTRAINTS[name] for name in kinds)
    return {kind.name: {owner: kind.encode(value) for owner, value in kind.by_name(tree).items()} for kind in chosen}


def value_kinds() -> list[str]:
    """The kinds that a training checkpoint holds."""
    return [name for name, kind in CONSTRAINTS.items() if kind.restricts_values]
