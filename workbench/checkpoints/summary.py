"""What a stored tensor's values are like, measured a chunk at a time."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.checkpoints.stored import StoredTensor, as_numbers
from workbench.tensors.statistics import Statistics, statistics

_HISTOGRAMS_HELD = 32


@dataclass(frozen=True)
class Summary:
    """The range, mean and spread are those of the finite values. A complex value counts as its magnitude."""

    size: int = 0
    zeros: int = 0
    nans: int = 0
    infinities: int = 0
    low: float = math.nan
    high: float = math.nan
    mean: float = math.nan
    scatter: float = 0.0  # the sum of squared distances from the mean
    histogram: Statistics | None = None

    @property
    def finite(self) -> int:
        return self.size - self.nans - self.infinities

    @property
    def sparsity(self) -> float:
        return self.zeros / self.size if self.size else 0.0

    @property
    def deviation(self) -> float:
        return math.sqrt(self.scatter / self.finite) if self.finite else math.nan

    def __add__(self, other: "Summary") -> "Summary":
        """Histograms are left out, since `histogram_of` adds many of them faster."""
        counts = (getattr(self, name) + getattr(other, name) for name in ("size", "zeros", "nans", "infinities"))
        size, zeros, nans, infinities = counts
        if not self.finite or not other.finite:
            only = self if self.finite else other
            return Summary(size, zeros, nans, infinities, only.low, only.high, only.mean, only.scatter)
        weight, gap = other.finite / (self.finite + other.finite), other.mean - self.mean
        low, high = min(self.low, other.low), max(self.high, other.high)
        scatter = self.scatter + other.scatter + gap * gap * self.finite * weight
        return Summary(size, zeros, nans, infinities, low, high, self.mean + gap * weight, scatter)


def histogram_of(summaries: Iterable[Summary]) -> Statistics:
    return Statistics.total(each.histogram for each in summaries if each.histogram is not None)


def summarize_values(tensor: StoredTensor, *, histogram: bool = False) -> Summary:
    total, parts = Summary(), list[Statistics]()
    for chunk in tensor.chunks():
        numbers = as_numbers(chunk, chunk.is_complex())
        numbers = np.abs(numbers) if chunk.is_complex() else numbers
        with np.errstate(all="ignore"):
            total += _of_numbers(numbers)
        if histogram:
            is_usual = chunk.dtype in (torch.float32, torch.float16, torch.bfloat16)
            parts += statistics([chunk if is_usual else torch.from_numpy(numbers)])
            parts = parts if len(parts) < _HISTOGRAMS_HELD else [Statistics.total(parts)]
    return replace(total, histogram=Statistics.total(parts)) if histogram else total


def _of_numbers(numbers: NDArray[np.float64]) -> Summary:
    size, zeros, nans = len(numbers), int(np.count_nonzero(numbers == 0)), 0
    total = float(numbers.sum())
    if not math.isfinite(total):
        nans = int(np.count_nonzero(np.isnan(numbers)))
        numbers = numbers[np.isfinite(numbers)]
        total = float(numbers.sum())
    infinities = size - nans - len(numbers)
    if not len(numbers):
        return Summary(size, zeros, nans, infinities)
    mean = total / len(numbers)
    centered = numbers - mean
    low, high = float(numbers.min()), float(numbers.max())
    return Summary(size, zeros, nans, infinities, low, high, mean, float(np.dot(centered, centered)))
