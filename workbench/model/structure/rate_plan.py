"""The settings from which parameter groups are worked out, afresh, whenever they are needed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Matcher = Mapping[str, Any] | Sequence[Any] | Callable[[str], Any]


@dataclass(frozen=True)
class PickedGroup:
    """A group picked by hand. With no names, it overrides the rates of the computed group of that name."""

    name: str
    names: tuple[str, ...]
    lr: float | None
    weight_decay: float | None


@dataclass(frozen=True)
class RatePlan:
    lr: float = 1e-3
    layer_decay: float = 1.0
    weight_decay: float = 0.0
    min_scale: float = 0.0
    decay_biases: bool = False
    decay_norms: bool = False
    decay_listed: bool = False
    matcher: Matcher | None = None
    picked: tuple[PickedGroup, ...] = ()
    overrides: tuple[PickedGroup, ...] = ()
    chosen: bool = False  # whether the user has set any of this; until then an attached optimizer keeps its own groups
