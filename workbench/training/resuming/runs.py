"""Which training run a model belongs to, and how far it has come. Saving starts a run, and resuming joins one."""

import numbers
import secrets
from typing import Any, NamedTuple

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from workbench.checkpoints.reader import CheckpointReader
from workbench.model.structure.tree import unwrap

ORIGIN = "workbench_origin"  # a checkpoint's run, and what its `CheckpointFolder` knew
SHARDED_STATE = "workbench_run"  # all that is small in a distributed checkpoint, as the bytes of one torch.save
UNNAMED = ""  # the run of our files that record none


class Progress(NamedTuple):
    epoch: int | None = None
    step: int | None = None

    def shared_counts(self, other: "Progress") -> list[tuple[int, int]]:
        """Ours and theirs, for each count that both have. The epoch comes first."""
        pairs = zip(self, other, strict=True)
        return [(mine, theirs) for mine, theirs in pairs if mine is not None and theirs is not None]

    def is_before(self, other: "Progress") -> bool:
        pairs = self.shared_counts(other)
        return [mine for mine, _ in pairs] < [theirs for _, theirs in pairs]

    def sort_key(self) -> tuple[float, float]:
        """With an epoch and no step, the epoch is over."""
        if self.epoch is None:
            return -1, -1 if self.step is None else self.step
        return self.epoch, float("inf") if self.step is None else self.step

    def __str__(self) -> str:
        return ", ".join(f"{name} {count}" for name, count in self._asdict().items() if count is not None)


class Position(NamedTuple):
    run: str
    progress: Progress


_POSITIONS = WeakIdKeyDictionary()


def position_of(model: nn.Module) -> Position | None:
    """Where the model was last saved or resumed."""
    position: Position | None = _POSITIONS.get(unwrap(model))
    return position


def set_position(model: nn.Module, position: Position | None) -> None:
    _POSITIONS[unwrap(model)] = position


def new_run() -> str:
    return secrets.token_hex(8)  # which leaves the run's random state alone


def run_of(model: nn.Module) -> str:
    position = position_of(model)
    return new_run() if position is None else position.run


def recorded_number(checkpoint: CheckpointReader, *keys: str) -> Any:
    """The first of these extras that is a number."""
    for key in keys:
        value = checkpoint.extras.get(key)
        value = value.item() if getattr(value, "shape", None) in ((), (1,)) and value is not None else value
        if isinstance(value, numbers.Real):
            return value
    return None


def recorded_progress(checkpoint: CheckpointReader) -> Progress:
    return Progress(
        recorded_number(checkpoint, "epoch"), recorded_number(checkpoint, "step", "global_step", "iteration")
    )


def is_training_checkpoint(checkpoint: CheckpointReader) -> bool:
    """Whether `save_checkpoint` or `save_distributed` wrote it."""
    return (SHARDED_STATE if checkpoint.format == "distributed" else "workbench") in checkpoint.extras


def recorded_position(checkpoint: CheckpointReader) -> Position | None:
    if not is_training_checkpoint(checkpoint):
        return None
    return Position(checkpoint.extras.get(ORIGIN, {}).get("run", UNNAMED), recorded_progress(checkpoint))
