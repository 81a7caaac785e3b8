"""Keeping each parameter's optimizer state through cuts, freezing, removal and undo."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from workbench.base.torch_private import pytree
from workbench.model.journal.changes import Change, Resize, TensorChange
from workbench.training.optimizer_probe import fresh_state

State = dict[str, Any]
_SLOW_WEIGHTS = "lookahead_slow_buff"  # timm's Lookahead pulls a parameter back towards these


class StateKeeper:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._resting: Any = WeakIdKeyDictionary()  # of parameters that are frozen or out of the model
        self._set_aside: WeakKeyDictionary[Change, State] = WeakKeyDictionary()  # what the other side of a change had

    def forget_resting(self) -> None:
        self._resting.clear()

    def follow_values(self, changes: Sequence[Change]) -> None:
        if isinstance(self._optimizer, torch.optim.LBFGS):
            return
        for change in changes:
            if isinstance(change, TensorChange):
                state = self._optimizer.state.get(change.tensor, self._resting.get(change.tensor))
                if state is not None:
                    self._resize(change, state) if isinstance(change, Resize) else self._drop_slow_weights(
                        change, state
                    )

    def follow_members(self, before: list[Tensor], changes: Sequence[Change]) -> None:
        """`before` is what the optimizer's groups held."""
        state = self._optimizer.state
        after = {id(parameter): parameter for group in self._optimizer.param_groups for parameter in group["params"]}
        for parameter in before:
            if id(parameter) not in after and parameter in state:
                self._resting[parameter] = state.pop(parameter)
        for parameter in after.values():
            if parameter in self._resting:
                state[parameter] = self._resting.pop(parameter)
        resized = any(isinstance(change, Resize) for change in changes)
        if isinstance(self._optimizer, torch.optim.LBFGS) and (resized or set(map(id, before)) != set(after)):
            state.clear()  # its history is one flat vector of all the parameters
            self._optimizer._numel_cache = None

    def _drop_slow_weights(self, change: TensorChange, state: State) -> None:
        current = {_SLOW_WEIGHTS: state.pop(_SLOW_WEIGHTS)} if _SLOW_WEIGHTS in state else {}
        state |= self._set_aside.pop(change, {})
        if current:
            self._set_aside[change] = current

    def _resize(self, change: Resize, state: State) -> None:
        if change in self._set_aside or (carried := self._carried(change, state)) is None:
            # There is no telling which moments belong to the new shape, so it starts afresh.
            carried, self._set_aside[change] = self._set_aside.get(change, {}), dict(state)
            state.clear()
        state |= carried

    def _carried(self, change: Resize, state: State) -> State | None:
        shaped = {key: value for key, value in state.items() if _shapes(value)}
        if not all(isinstance(value, Tensor) for value in shaped.values()):
            return None  # such as a list of preconditioners
        carried = {key: change.carry((id(self), key), value) for key, value in shaped.items()}
        if any(value is None for value in carried.values()):
            return None
        # A factored moment may lie along other axes at the new size, or not be factored at all.
        if change.applied and any(value.shape != change.other.shape for value in shaped.values()):
            parameter = change.tensor
            groups = self._optimizer.param_groups
            group = next((each for each in groups if any(p is parameter for p in each["params"])), groups[0])
            fresh = fresh_state(self._optimizer, group, parameter.shape, torch.float32) or {}
            if any(_shapes(value) != _shapes(carried.get(key)) for key, value in fresh.items()):
                return None
        return carried


def _shapes(value: Any) -> list[torch.Size]:
    return [leaf.shape for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor) and leaf.ndim]
