"""A load with a target: which tensors it reaches, and how it is repeated on a stream."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import xxhash
from torch import Tensor

from workbench.base.errors import WorkbenchError, quoted
from workbench.checkpoints.delta import fingerprint
from workbench.checkpoints.layer_matching import COUNTER
from workbench.checkpoints.reader import CheckpointReader
from workbench.checkpoints.rules import paths_to, rename_one
from workbench.checkpoints.sharded.files import InFile
from workbench.checkpoints.stored import FileTensor, StoredTensor, dtype_name
from workbench.model.journal import Journal
from workbench.model.structure.selection import Selection
from workbench.model.structure.tree import Tree, join
from workbench.surgery.footprint import footprint
from workbench.surgery.loading.places import Place, ties_of
from workbench.surgery.loading.plan import FILLED, LoadPlan, Transfer
from workbench.surgery.quantizing.deferred import rounding_of
from workbench.surgery.streaming import NeedsModel, Stream
from workbench.tensors.casting import can_hold
from workbench.tensors.deferred import Deferred, Derived, Values, deferred_of

_PRUNED = "is pruned by a mask that is not worked out yet, and a transplant would lose it. Load first, and then prune."


class Transplant:
    """`names` are the target's entries of the state dict, with the other names of those that are tied."""

    def __init__(self, selection: Selection, places: Mapping[str, Place]) -> None:
        self._paths, self._tree = set(selection.roots), selection._tree
        self._own = {name for name in places if self.holds(name)}
        if not self._own:
            raise WorkbenchError(f"{quoted(selection.roots)} holds no weights, so there is nothing to load into it.")
        holding = {"", *(path for name in self._own for path in paths_to(name))}
        self.roots = [root for root in selection.roots if root in holding]
        self.names = {name for names in ties_of(places).values() if not self._own.isdisjoint(names) for name in names}
        for name in sorted(self.names & self._tree.tensors.keys()):
            if (deferred := deferred_of(self._tree.tensors[name].tensor)) and deferred.has_mask:
                raise WorkbenchError(f"{name!r} {_PRUNED}")

    def holds(self, name: str) -> bool:
        return not self._paths.isdisjoint(["", *paths_to(name)])

    def own_rule(self, saved: Mapping[str, StoredTensor]) -> dict[str, str]:
        """The prefix for a source that is the state dict of the target layer alone."""
        given, own = ({name for name in side if not name.endswith(COUNTER)} for side in (saved, self._own))
        is_alone = len(self.roots) == 1 and {join(self.roots[0], name) for name in given} == own
        return {"^": self.roots[0]} if is_alone else {}

    def narrow(self, plan: LoadPlan, saved: Iterable[str]) -> None:
        """Of the checkpoint's other tensors, keep those that were meant for the target."""
        sources = {source for step in plan.steps.values() for source in step.sources}
        layers = {
            _layer(each) for name, step in plan.steps.items() if self.holds(_layer(name)) for each in step.sources
        }
        plan.leftovers = [
            step
            for step in plan.leftovers
            if step.name in sources
            or _layer(step.name) in layers
            or self.holds(rename_one(step.name, plan.rules, set()))
        ]
        listed = {*sources, *(step.name for step in plan.leftovers)}
        plan.outside = [*(self._tree.tensors.keys() - self.names), *(name for name in saved if name not in listed)]
        if all(step.status != "missing" for step in plan.steps.values()):
            plan.proposals = []

    def tie_notes(self, plan: LoadPlan) -> list[str]:
        twins = [name for name, step in plan.steps.items() if step.status in FILLED and name not in self._own]
        return [f"Tied to the target, and so filled with it: {quoted(twins)}."] if twins else []


def _layer(name: str) -> str:
    return name.rpartition(".")[0]


def _refuse_rounded(name: str, replaced: Deferred) -> None:
    if rounding_of(replaced):
        raise WorkbenchError(f"{name!r} has a grid that is not worked out yet. Load first, and then quantize.")


def defer_copies(steps: list[Transfer], tree: Tree, journal: Journal) -> list[Transfer]:
    """A tensor that is still in the model's checkpoint is only pointed to the other file. Returns the steps left."""
    left = []
    for step in steps:
        old = deferred_of(tensor := tree.tensors[step.name].tensor)
        if old:
            _refuse_rounded(step.name, old)
        if old and step.status == "loaded" and not step.convert and isinstance(step.stored, FileTensor):
            journal.defer(tensor, _Transplanted(InFile(step.stored), old, step.name))
        else:
            left.append(step)
    return left


def recorded(plan: LoadPlan, checkpoint: CheckpointReader, tree: Tree) -> dict[str, Any]:
    """What `stream_transplant` needs. Empty unless every tensor is a plain copy of one in a file."""
    steps = [step for step in plan.steps.values() if step.status in FILLED and step.stored is not None]
    is_plain = all(
        step.status == "loaded" and not step.convert and checkpoint._stored.get(step.sources[0]) is step.stored
        for step in steps
    )
    if not (is_plain and checkpoint.files and all(name in tree.tensors for name in plan.steps)):
        return {}
    sources = {step.name: step.sources[0] for step in steps}
    expects = footprint(tree, [tree.tensors[name] for name in sources])
    return {"expects": expects, "sources": sources, "digest": _digest(checkpoint, sources)}


def _digest(checkpoint: CheckpointReader, sources: Mapping[str, str]) -> str:
    parts = (fingerprint(checkpoint._entry(sources[name]))[0] for name in sorted(sources))
    return xxhash.xxh3_64_hexdigest(b"".join(parts))


def stream_transplant(checkpoint: CheckpointReader, result: Mapping[str, Any], stream: Stream) -> None:
    if "sources" not in result:
        raise NeedsModel("Only the model can match and convert its tensors. Apply it when the model is in memory.")
    found, sources = stream.expected(result), result["sources"]
    if _digest(checkpoint, sources) != result["digest"]:
        raise WorkbenchError(f"'{checkpoint.name}' has changed since the recipe was made, so it has other weights.")
    for name in sources.keys() & found.keys():
        for each in found[name]:
            if stream.tensors[each].has_mask:
                raise WorkbenchError(f"{each!r} {_PRUNED}")
            _refuse_rounded(each, stream.tensors[each])
        stream.derive(found[name], partial(_Transplanted, InFile(checkpoint._entry(sources[name])), name=name))


class _Transplanted(Derived):
    """Values from another file, in the dtype of those that they replace."""

    def __init__(self, parent: Deferred, replaced: Deferred, name: str) -> None:
        super().__init__(parent, replaced.shape)
        self.dtype, self.nbytes, self._name = replaced.dtype, replaced.nbytes, name

    def _cast(self, values: Tensor) -> Tensor:
        if values.dtype != self.dtype and not can_hold(self.dtype, values):
            raise WorkbenchError(f"The new values of {self._name!r} are too large for {dtype_name(self.dtype)}.")
        return values.to(self.dtype)

    def read(self) -> Values:
        return Values(self._cast(self.parent.read().tensor).view(self.shape))

    def chunks(self) -> Iterator[Tensor]:
        return map(self._cast, self.parent.chunks())

    def sample(self) -> Tensor:
        return self.parent.sample().to(self.dtype)

    @property
    def held_bytes(self) -> int:
        return self.parent.held_bytes
