"""A checkpoint on its way through a recipe. Each step is checked against names and shapes, and reads no values."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from workbench.base.errors import WorkbenchError, did_you_mean, quoted
from workbench.editing.recipe import Step
from workbench.model.structure.targets import renamed
from workbench.model.structure.tree import is_within
from workbench.surgery.cut import Cut, damaged
from workbench.surgery.depth.following import kept_slices
from workbench.surgery.edit import Data
from workbench.surgery.pruning.deferred import Remasked, prune_later
from workbench.surgery.pruning.edit import Prune
from workbench.tensors.deferred import Deferred, IndexSelected

_ADVICE = "Use the checkpoint of the model that the recipe was made on."


class NeedsModel(WorkbenchError):
    """The recipe and the checkpoint alone do not say what to do, but the model's code might."""


@dataclasses.dataclass
class State:
    tensors: dict[str, Deferred] = dataclasses.field(default_factory=dict)
    frozen: set[str] = dataclasses.field(default_factory=set)
    held_norms: set[str] = dataclasses.field(default_factory=set)
    notes: list[str] = dataclasses.field(default_factory=list)

    def take(self, step: Step) -> None:
        require_streamable(step)
        _STEPS[step.edit](self, step)

    def expected(self, result: Data) -> dict[str, list[str]]:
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

    def _prune(self, step: Step) -> None:
        names = self.expected(step.result)
        transposed = set(step.result["expects"].get("transposed", ()))
        edit = Prune.from_step(step.request, step.result, {}).checked()
        pruned = prune_later(
            {name: self.tensors[each[0]] for name, each in names.items()},
            {name: int(name not in transposed) for name in names},
            edit.request(),
        )
        for name, tensor in pruned.items():
            self.tensors |= dict.fromkeys(names[name], tensor)

    def _slim(self, step: Step) -> None:
        if step.result.get("tensors") == {}:
            return
        names, cut = self.expected(step.result), Cut.from_data(step.result)
        for name, each in names.items():
            if self.tensors[each[0]].shape != cut.shapes[name]:
                raise ValueError(f"it gives {name!r} two shapes")
            if self.tensors[each[0]].dtype.itemsize == 1 and name.endswith("weight"):
                raise WorkbenchError(f"{name!r} is quantised, and its scales would not be cut. Use the float weights.")
            kept = {axis: torch.from_numpy(indices) for axis, indices in cut.kept[name].items()}
            self.tensors |= dict.fromkeys(each, IndexSelected(self.tensors[each[0]], kept))

    def _remove(self, step: Step) -> None:
        for name, each in self.expected(step.result).items():  # a tie may be saved only under the name that goes
            others = step.result["expects"].get("also", {}).get(name, ())
            self.tensors |= {other: self.tensors[each[0]] for other in others if other not in self.tensors}
        moves, removed = step.result["renamed"], step.result["removed"]
        if not isinstance(removed, list) or not all(isinstance(path, str) for path in (*removed, *moves.values())):
            damaged("'removed' and 'renamed' must hold paths")
        moves = moves | dict.fromkeys(removed)
        moves = dict(sorted(moves.items(), key=lambda move: -move[0].count(".")))
        kept = [(new, tensor) for name, tensor in self.tensors.items() if (new := renamed(name, moves)) is not None]
        self.tensors = dict(kept)
        if len(self.tensors) != len(kept):
            raise ValueError("its renamings give two tensors one name")
        shapes = {name: tensor.shape for name, tensor in self.tensors.items()}
        for name, indices in kept_slices(step.result.get("slices", {}), shapes).items():
            self.tensors[name] = IndexSelected(self.tensors[name], indices)
        self.frozen, self.held_norms = (
            {new for name in names if (new := renamed(name, moves)) is not None}
            for names in (self.frozen, self.held_norms)
        )

    def _freeze(self, step: Step) -> None:
        parameters, norms = step.result.get("parameters", ()), step.result.get("norms", ())
        is_held = step.edit == "freeze" and step.request.get("statistics", True)
        (self.frozen.update if step.edit == "freeze" else self.frozen.difference_update)(parameters)
        (self.held_norms.update if is_held else self.held_norms.difference_update)(norms)

    def _remask(self, step: Step) -> None:
        masked = [name for name, tensor in self.tensors.items() if tensor.has_mask]
        chosen = {"finalize": masked, "adopt_masks": step.result.get("zeros", ())}
        names = chosen[step.edit] if step.edit in chosen else step.result.get("released", ())
        new = {self.tensors[name]: Remasked(self.tensors[name], step.edit) for name in names if name in self.tensors}
        self.tensors = {name: new.get(tensor, tensor) for name, tensor in self.tensors.items()}
        if step.edit == "finalize":
            self.held_norms.clear()


_STEPS: Mapping[str, Callable[[State, Step], Any]] = {
    "prune": State._prune,
    "slim": State._slim,
    "remove": State._remove,
    **dict.fromkeys(("freeze", "unfreeze"), State._freeze),
    **dict.fromkeys(("adopt_masks", "release_masks", "finalize"), State._remask),
    **dict.fromkeys(("set_rates", "group", "ungroup"), lambda state, step: None),
}


def require_streamable(step: Step) -> None:
    if step.edit == "load":
        raise WorkbenchError("A load cannot be streamed. Take the step out, and give its checkpoint as the source.")
    if step.edit not in _STEPS:
        raise WorkbenchError(
            f"It cannot be streamed, as it needs the model's code. Only {quoted(('prune', 'slim', 'remove'))} can, "
            "with freezing and rates. Take the step out, and apply it when the model is in memory."
        )
    if step.edit == "slim" and step.request.get("repair"):
        raise WorkbenchError("It cannot be streamed, as its repair runs the model. Record it with repair=False.")
