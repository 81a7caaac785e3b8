"""A checkpoint on its way through a recipe, which is what `Edit.stream` works on. No step reads any values."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from workbench.base.errors import WorkbenchError, did_you_mean
from workbench.model.state.constraints import Constraint, V
from workbench.model.structure.targets import renamed
from workbench.model.structure.tree import is_within
from workbench.tensors.deferred import Deferred

_ADVICE = "Use the checkpoint of the model that the recipe was made on."


class NeedsModel(WorkbenchError):
    """The recipe and the checkpoint alone do not say what to do, but the model's code might."""


@dataclasses.dataclass
class Stream:
    """`constraints` are stored ones, by kind and name. Masks are not among them: each tensor works out its own."""

    tensors: dict[str, Deferred] = dataclasses.field(default_factory=dict)
    frozen: set[str] = dataclasses.field(default_factory=set)
    constraints: dict[str, dict[str, Tensor]] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)

    def expected(self, result: Mapping[str, Any]) -> dict[str, list[str]]:
        """For each tensor that the step touches, the names that it has here. Refuses what does not match."""
        if "expects" not in result:
            raise NeedsModel(
                "It has no recorded result, so only the model can say which tensors it means. Apply it to the model "
                "on the meta device, with Workbench(model, inputs, weights=source), and use wb.save() or wb.recipe."
            )
        expects, found = result["expects"], {}
        for name, shape in expects.get("shapes", {}).items():
            found[name] = [each for each in (name, *expects.get("also", {}).get(name, ())) if each in self.tensors]
            if not found[name] and not name.endswith("num_batches_tracked"):
                hint = did_you_mean(name, self.tensors) or f" Its names look like {next(iter(self.tensors))!r}."
                raise NeedsModel(f"The checkpoint has no tensor {name!r}.{hint} Rename its tensors, or use another.")
            for each in found[name]:
                if list(self.tensors[each].shape) != list(shape):
                    raise WorkbenchError(
                        f"It expects {each!r} to have the shape {tuple(shape)}, but in the checkpoint it has "
                        f"{self.tensors[each].shape}. {_ADVICE}"
                    )
        for path, count in expects.get("blocks", {}).items():
            inside = (name.removeprefix(path).lstrip(".") for name in self.tensors if is_within(name, path))
            blocks = {name.partition(".")[0] for name in inside if "." in name and name.partition(".")[0].isdigit()}
            if len(blocks) != count:
                raise WorkbenchError(
                    f"It expects {count} blocks in {path!r}, but the checkpoint has {len(blocks)}. {_ADVICE}"
                )
        return {name: names for name, names in found.items() if names}

    def derive(self, names: Iterable[str], change: Callable[[Deferred], Deferred]) -> None:
        """Put a change on top of those of these tensors that are here. Ties stay."""
        new = {self.tensors[name]: change(self.tensors[name]) for name in names if name in self.tensors}
        self.tensors = {name: new.get(tensor, tensor) for name, tensor in self.tensors.items()}

    def constrain(self, kind: Constraint[V], names: Iterable[str], value: V | None) -> None:
        """Give these parameters or layers this constraint, or with None free them."""
        stored = self.constraints.setdefault(kind.name, {})
        for name in names:
            stored.pop(name, None)
            if value is not None:
                stored[name] = kind.encode(value)

    def move(self, moves: Mapping[str, str | None]) -> None:
        """Give layers new paths, or with None take them out."""
        moves = dict(sorted(moves.items(), key=lambda move: -move[0].count(".")))

        def moved(items: Mapping[str, V]) -> dict[str, V]:
            kept = [(new, item) for name, item in items.items() if (new := renamed(name, moves)) is not None]
            if len(dict(kept)) != len(kept):
                raise ValueError("its renamings give two tensors one name")
            return dict(kept)

        self.tensors, self.frozen = moved(self.tensors), set(moved(dict.fromkeys(self.frozen)))
        self.constraints = {kind: moved(stored) for kind, stored in self.constraints.items()}
