"""The loss against the rate, and the rate that it suggests."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

FIRST_STEPS = 10  # they give the level at which the loss starts, and its noise
# These three were chosen by training at the suggestions, on other seeds than benchmarks/rate_finder.py reports.
_SMOOTHING = 0.15  # in decades
_VALLEY = 0.2  # it reaches up from the lowest loss by this share of the fall
_MARGIN = 4  # a rate that is best for a few steps is too high for a whole run


def has_diverged(losses: Sequence[float]) -> bool:
    """Whether the recent loss is four times its best, as in fastai, and clearly above where it began."""
    if not math.isfinite(losses[-1]):
        return True
    if len(losses) <= FIRST_STEPS:
        return False
    first, recent = losses[:FIRST_STEPS], np.convolve(losses, np.ones(5) / 5, "valid")
    best = recent.min()
    return bool(recent[-1] > max(best + 3 * abs(best), np.mean(first) + 3 * np.std(first)))


@dataclass(frozen=True, eq=False, repr=False)
class RateCurve:
    """`rates` are base rates, and each of `losses` was measured just before the step at that rate."""

    rates: list[float]
    losses: list[float]
    diverged: bool
    optimizer: str

    @property
    def suggestion(self) -> float | None:
        """A quarter of the rate in the middle of the valley. None if the loss fell by no more than its noise."""
        smoothed = self._smoothed(self._start + 3 * self._noise)
        lowest = int(smoothed.argmin())
        if (fall := self._start - smoothed[lowest]) <= max(self._noise, 1e-6 * abs(self._start)):
            return None
        outside = np.flatnonzero(smoothed > smoothed[lowest] + _VALLEY * fall)
        left, right = outside[outside < lowest].max(initial=-1), outside[outside > lowest].min(initial=len(smoothed))
        return float(f"{math.sqrt(self.rates[left + 1] * self.rates[right - 1]) / _MARGIN:.2g}")

    @property
    def smoothed(self) -> list[float]:
        """The losses, averaged over the neighboring steps. Those that have exploded are capped first."""
        low, high = self.loss_range
        values: list[float] = self._smoothed(2 * high - low).tolist()
        return values

    @property
    def loss_range(self) -> tuple[float, float]:
        """What a plot should span, so that an explosion at the end does not flatten the rest."""
        span = max(self._start - min(self.losses), 3 * self._noise) or 1
        return min(self.losses) - 0.05 * span, self._start + max(0.4 * span, 3 * self._noise)

    @property
    def _start(self) -> float:
        return float(np.mean(self.losses[:FIRST_STEPS]))

    @property
    def _noise(self) -> float:
        return float(np.std(self.losses[:FIRST_STEPS]))

    def _smoothed(self, ceiling: float) -> NDArray[np.float64]:
        """The window is centered. A running average lags, and would move the valley to higher rates."""
        decades = np.log10(self.rates)
        weights = np.exp(-0.5 * ((decades[:, None] - decades) / max(_SMOOTHING, decades[1] - decades[0])) ** 2)
        averages: NDArray[np.float64] = weights @ np.minimum(self.losses, ceiling) / weights.sum(1)
        return averages

    def __repr__(self) -> str:
        tried = f"{len(self.rates)} steps of {self.optimizer}, from {self.rates[0]:.2g} to {self.rates[-1]:.2g}"
        if self.suggestion is None:
            return (
                f"No suggestion: the loss did not fall by more than its noise in {tried}. "
                "Try larger batches, more steps or another range."
            )
        if self.diverged:
            return f"Suggested rate: {self.suggestion:g}. The loss diverged after {tried}."
        is_falling = np.argmin(self.smoothed) >= len(self.rates) - 2
        ending = "was still falling, so try a higher end," if is_falling else "did not diverge"
        return f"Suggested rate: {self.suggestion:g}. The loss {ending} after {tried}."
