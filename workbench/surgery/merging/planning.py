"""What each tensor of a model becomes in a merge. The values are worked out when they are read."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from workbench.base.errors import WorkbenchError, quoted
from workbench.checkpoints.key_conversions import in_file_layout, in_module_layout
from workbench.checkpoints.layer_matching import COUNTER
from workbench.checkpoints.sharded.files import InFile
from workbench.checkpoints.stored import StoredTensor, in_memory
from workbench.integrations.key_conversions import never_saved
from workbench.model.structure.tree import Tree
from workbench.surgery.loading.places import places_of, ties_of
from workbench.surgery.merging.arithmetic import Merged, Mix, SourceTensor
from workbench.surgery.merging.pairing import Paired, are_equal
from workbench.surgery.merging.settings import NEEDS_BASE, Schedule
from workbench.tensors.deferred import Deferred

STATISTICS = ("running_mean", "running_var")
_FACTOR = re.compile(r"(.*?)(?:^|[._])lora[._].+")


class MergePlan:
    """`tensors` has the results by name, with one object for the names of a tied tensor.

    `operands` are the sources, and then the base if the method has one. `names` are those to merge.
    """

    def __init__(
        self,
        tree: Tree,
        operands: Sequence[Paired],
        names: Collection[str],
        schedule: Schedule,
        dtypes: Mapping[str, torch.dtype],
        *,
        whole_model: bool,
    ) -> None:
        self._tree, self._operands, self._dtypes = tree, operands, dtypes
        self.tensors: dict[str, Deferred] = {}
        self.notes: list[str] = []
        self._mixes: dict[str, Mix] = {}
        self._taken: dict[str, list[str]] = defaultdict(list)
        places = places_of(tree, None)
        computed = {name for name in never_saved(tree) if any(name not in each.tensors for each in operands)}
        chosen = [name for name in places if name in names and name not in computed and not _FACTOR.fullmatch(name)]
        for operand in operands:
            operand.require(chosen, whole_model=whole_model)
        self._check_adapters([name for name in places if name in names])
        ties = list(ties_of({name: places[name] for name in chosen}).values())
        for tied in ties:
            if any(tied[0] in operand.tensors for operand in operands):
                self._check_tie(tied)
                self.tensors[tied[0]] = self._result(tied[0], schedule.mix(tied[0]))
        self._by_stored_parts()
        self.tensors = {name: self.tensors[tied[0]] for tied in ties if tied[0] in self.tensors for name in tied}
        for origin, taken in self._taken.items():
            self.notes.append(f"Whole numbers are not averaged, so {quoted(taken)} came from '{origin}'.")

    def _result(self, name: str, mix: Mix) -> Deferred:
        held = [SourceTensor(each.origin, each.tensors[name]) for each in self._operands if name in each.tensors]
        dtype, weights = self._dtypes[name], dict(zip(self._operands, mix.weights, strict=False))
        is_real = dtype.is_floating_point or dtype.is_complex
        is_code = any(name in each.indivisible for each in self._operands)
        if is_real and not is_code and len(held) == len(self._operands):
            if name.endswith(STATISTICS):
                mix = _of_statistics(mix)
            self._mixes[name] = mix
            return Merged(name, mix, held, dtype)
        heaviest = max((each for each in self._operands if name in each.tensors), key=lambda x: weights.get(x, 0))
        if not name.endswith(COUNTER) and not all(are_equal(held[0].tensor, each.tensor) for each in held[1:]):
            if is_code or self._tree.tensors[name].is_parameter:
                raise WorkbenchError(
                    f"{name!r} holds codes, scales or a mask, which differ between the sources and cannot be averaged. "
                    "Merge into a model with plain float weights, or leave that layer out of the target."
                )
            self._taken[heaviest.origin].append(name)
        return InFile(heaviest.tensors[name])

    def _check_tie(self, names: list[str]) -> None:
        for operand in self._operands:
            for name in names[1:]:
                if name in operand.tensors and not are_equal(operand.tensors[names[0]], operand.tensors[name]):
                    raise WorkbenchError(
                        f"{name!r} is tied to {names[0]!r}, but '{operand.origin}' has other values for each, so "
                        "nothing was merged. Merge into a model in which they are not tied."
                    )

    def _check_adapters(self, names: list[str]) -> None:
        """The mean of LoRA factors is not the mean of their updates. So the model's adapters stay, if that is right."""
        layers: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
        for name in names:
            if found := _FACTOR.fullmatch(name):
                layers[found[1]][name] = in_memory(self._tree.tensors[name].tensor)
        for own in layers.values():
            theirs = [{name: each.tensors[name] for name in own if name in each.tensors} for each in self._operands]
            if any(each and all(factor.values().any() for factor in each.values()) for each in theirs) and not all(
                name in each and are_equal(own[name], each[name]) for each in theirs for name in own
            ):
                raise WorkbenchError(
                    f"The sources differ in the LoRA factors {quoted(own)}, and a mean of factors is not the mean of "
                    "their updates. Merge into a model without adapters, as after merge_lora() or peft's "
                    "merge_and_unload(). The sources may keep theirs."
                )
        if layers:
            self.notes.append("The model's LoRA adapters stay as they are, on top of the merged weights.")

    def _by_stored_parts(self) -> None:
        """An angle, a threshold or a draw belongs to a tensor as transformers stores it, such as one expert."""
        if all(mix.method in ("linear", "task_arithmetic") for mix in self._mixes.values()):
            return
        common = [name for name in self._operands[0].tensors if all(name in each.tensors for each in self._operands)]
        first, *others = self._operands
        layouts = [in_file_layout(self._tree, {name: first.tensors[name] for name in common})]
        if not layouts[0].rearranged:
            return
        layouts += [in_file_layout(self._tree, {name: each.tensors[name] for name in common}) for each in others]
        parts = {}
        for part, stored in layouts[0].tensors.items():
            name, *more = layouts[0].sources[part]
            mix = self._mixes.get(name)
            if part in layouts[0].rearranged and mix and all(self._mixes.get(other) == mix for other in more):
                held = [SourceTensor(x.origin, y.tensors[part]) for x, y in zip(self._operands, layouts, strict=True)]
                dtype = self._dtypes[name]
                parts[part] = StoredTensor(stored.shape, dtype, partial(_merged_part, part, mix, held, dtype))
        for name, stored in in_module_layout(self._tree, parts).tensors.items():
            self.tensors[name] = _Rejoined(stored, len(self._operands))


def _merged_part(name: str, mix: Mix, operands: Sequence[SourceTensor], dtype: torch.dtype) -> Tensor:
    """Each is read once, since a second read would convert all the parts again."""
    held = [SourceTensor(origin, in_memory(tensor.values())) for origin, tensor in operands]
    return Merged(name, mix, held, dtype).read().tensor


class _Rejoined(InFile):
    """While it is read, each operand's tensor is in memory too."""

    def __init__(self, stored: StoredTensor, operands: int) -> None:
        super().__init__(stored)
        self._operands = operands

    @property
    def read_bytes(self) -> int:
        return self.nbytes * (self._operands + 1)


def _of_statistics(mix: Mix) -> Mix:
    """A mean in which nothing counts negatively, since a variance must not go below zero."""
    weights = list(mix.weights)
    if mix.method not in ("task_arithmetic", "dare"):
        weights = [weight / sum(weights) for weight in weights]
    if mix.method in NEEDS_BASE:
        weights = [weight * mix.scale for weight in weights]
        weights.append(1 - sum(weights))
    return Mix("linear", [max(weight, 0.0) for weight in weights])
