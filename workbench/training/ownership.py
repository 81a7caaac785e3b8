"""Which of several optimizers each parameter belongs to, also one that an edit has just made."""

import itertools
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from workbench.base.errors import WorkbenchError
from workbench.model.running.context import ModelContext
from workbench.model.structure.blocks import without_digits
from workbench.model.structure.targets import HIDDEN_MATRIX, Resolver
from workbench.model.structure.tree import Slot, Tree
from workbench.training.optimizer_follower import OptimizerFollower

Owner = OptimizerFollower | None  # None: the user left it out of every optimizer


class Ownership:
    """A parameter stays with the optimizer that has had it. A new one goes to the first of these that can step it:

    1. The one whose groups were made for a target that covers it, as by `param_groups("kind:hidden_matrix")`.
    2. One that has only hidden matrices, if it is one too. Such an optimizer gets nothing else.
    3. The one that has the most similar parameter: of the same name, or else in the same layer, or the nearest.
    """

    def __init__(self, followers: Sequence[OptimizerFollower]) -> None:
        self._followers = followers
        self._owners: Any = WeakIdKeyDictionary()
        self._by_name: dict[str, tuple[Owner, bool]] = {}  # with whether it is a matrix. Removed layers stay.
        self._for_hidden: list[OptimizerFollower] | None = None

    def of(self, parameter: Tensor) -> Owner:
        owner: Owner = self._owners.get(parameter)
        return owner

    def is_for_hidden(self, follower: OptimizerFollower) -> bool:
        return follower in (self._for_hidden or ())

    def update(self, context: ModelContext, tree: Tree) -> None:
        for follower in self._followers:  # the user, or a loaded state, may have moved some
            for parameter in follower.parameters():
                self._owners[parameter] = follower
        new = [tree.tensors[name] for name, parameter in tree.parameters.items() if parameter not in self._owners]
        self._note_names(tree)
        if new or self._for_hidden is None:
            self._place(new, context.resolver(tree), tree)
            self._note_names(tree)

    def _note_names(self, tree: Tree) -> None:
        for name, slot in tree.tensors.items():
            if slot.is_parameter and slot.tensor in self._owners:
                self._by_name[name] = self._owners[slot.tensor], slot.tensor.ndim > 1

    def _place(self, new: list[Slot], resolver: Resolver, tree: Tree) -> None:
        hidden, is_attaching = _selected(resolver, HIDDEN_MATRIX) or set(), self._for_hidden is None
        covered = {each: _selected(resolver, [*map(json.loads, each.targets)]) for each in self._followers}
        if self._for_hidden is None:
            held = {each: set(map(id, each.parameters())) for each in self._followers}
            # One that was made for "layers.0.mlp" may have only hidden matrices by chance.
            self._for_hidden = [each for each in held if held[each] and held[each] <= hidden and not each.targets]
        order = {name: index for index, name in enumerate(tree.tensors)}
        for slot in new:
            key = id(slot.tensor)
            able = [each for each in self._followers if each.admits(slot)]
            able = [each for each in able if key in hidden or each not in self._for_hidden]
            claiming = [each for each in able if key in (covered[each] or ())]
            if not claiming and is_attaching and slot.tensor.requires_grad:
                self._owners[slot.tensor] = None
                self._by_name[slot.name] = None, slot.tensor.ndim > 1
                continue
            # A target that names a layer that has gone says nothing any more.
            free = [each for each in able if covered[each] is None]
            if not free and len(self._followers) > 1:
                free = [each for each in able if key in hidden or not (covered[each] or set()) <= hidden]
            preferred = claiming or [each for each in free if each in self._for_hidden]
            candidates: Sequence[Owner] = [*preferred] or [*free, None]
            self._owners[slot.tensor] = self._most_similar(slot, candidates, order)

    def _most_similar(self, slot: Slot, candidates: Sequence[Owner], order: dict[str, int]) -> Owner:
        if len(candidates) == 1:
            return candidates[0]
        parts, pattern, position = slot.name.split("."), without_digits(slot.name), order[slot.name]

        def similarity(name: str) -> tuple[int, bool, bool, float]:
            shared = sum(itertools.takewhile(bool, map(str.__eq__, parts, name.split("."))))
            distance = abs(position - 0.25 - order.get(name, -len(order)))  # of two neighbors, the earlier
            same_sort = self._by_name[name][1] == (slot.tensor.ndim > 1)
            return shared, same_sort, without_digits(name) == pattern, -distance

        known = [name for name, (owner, _) in self._by_name.items() if owner in candidates]
        return self._by_name[max(known, key=similarity)][0] if known else candidates[0]


def _selected(resolver: Resolver, spec: Any) -> set[int] | None:
    with suppress(WorkbenchError):
        return set(map(id, resolver.select(spec).parameters.values()))
    return None
