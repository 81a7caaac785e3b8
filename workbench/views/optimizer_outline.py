"""A saved optimizer's state as a row for each parameter."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any

from workbench.base.errors import WorkbenchError
from workbench.base.formatting import counted
from workbench.checkpoints.optimizer_state import ParameterState, parameter_states
from workbench.checkpoints.reader import CheckpointReader
from workbench.checkpoints.stored import StoredTensor
from workbench.checkpoints.summary import Summary, summarize_values
from workbench.checkpoints.walking import as_stored

if TYPE_CHECKING:
    from pandas import DataFrame


class OptimizerOutline:
    def __init__(self, checkpoint: CheckpointReader) -> None:
        self.name, self.states, self.problem = checkpoint.name, list[ParameterState](), ""
        try:
            self.states = parameter_states(checkpoint)
        except WorkbenchError as error:  # a half-written optimizer.pt must not hide the weights beside it
            self.problem = str(error)
        self._summaries: dict[Hashable, Summary] = {}

    def unread_bytes(self, states: Iterable[ParameterState]) -> int:
        return sum(
            each.nbytes for state in states for key, each in _tensors(state).items() if self._is_unread(state, key)
        )

    def _is_unread(self, state: ParameterState, key: str) -> bool:
        return (state.optimizer, state.number, key) not in self._summaries

    def figures(self, state: ParameterState) -> dict[str, float]:
        """A count such as `step` as it is, and the root mean square of each array. It reads them."""
        figures = {str(key): _number(value) for key, value in state.state.items() if isinstance(value, int | float)}
        broken = 0
        for key, tensor in _tensors(state).items():
            if self._is_unread(state, key):
                self._summaries[state.optimizer, state.number, key] = summarize_values(tensor)
            found = self._summaries[state.optimizer, state.number, key]
            figures[key] = math.hypot(found.mean, found.deviation)
            broken += found.size - found.finite
        return figures | {"not_finite": broken}

    def table(self) -> "DataFrame":
        import pandas as pd

        if self.problem:
            raise WorkbenchError(self.problem)
        if not self.states:
            raise WorkbenchError(f"'{self.name}' holds no optimizer's state dict. See its .extras for what it has.")
        return pd.DataFrame([_record(state) | self.figures(state) for state in self.states]).set_index("name")

    def pairing_text(self) -> str:
        counts = Counter(state.evidence for state in self.states)
        if counts.keys() == {"recorded"}:
            return "The file records the name of each parameter."
        parts = {
            "recorded": "named in the file",
            "shape": "named by a shape that only one weight has",
            "order": "marked ? and not proved: they assume the order of the state dict",
            "none": "left with a number, since nothing tells which weight it is",
        }
        told = "; ".join(f"{counts[key]:,} {text}" for key, text in parts.items() if counts[key])  # type: ignore[index]
        return f"The optimizer saved numbers in place of names. Of {counted(len(self.states), 'parameter')}: {told}."


def shown_name(state: ParameterState) -> str:
    return f"#{state.number}" if state.name is None else state.name + " ?" * (state.evidence == "order")


def rate_of(state: ParameterState, key: str = "lr") -> float:
    value = state.settings.get(key)
    stored = as_stored(value)
    return _number(stored.values().item() if stored and stored.numel == 1 else value)


def _number(value: Any) -> float:
    return float(value) if isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**63) else math.nan


def _tensors(state: ParameterState) -> dict[str, StoredTensor]:
    found = {str(key): as_stored(value) for key, value in state.state.items()}
    return {key: each for key, each in found.items() if each and not each.problem}


def _record(state: ParameterState) -> dict[str, Any]:
    """Only a proved name is the row's name."""
    is_guess = state.evidence == "order"
    return {
        "name": f"#{state.number}" if is_guess or state.name is None else state.name,
        "named_by": state.evidence,
        "likely_name": state.name,
        "optimizer": state.optimizer,
        "group": state.group,
        "lr": rate_of(state),
        "weight_decay": rate_of(state, "weight_decay"),
    }
