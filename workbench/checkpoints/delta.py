"""How far one tensor is from another, measured a chunk at a time."""

import math
from dataclasses import dataclass, fields

import numpy as np
import torch
import xxhash
from torch import Tensor

from workbench.checkpoints.stored import StoredTensor, as_numbers, raw_bytes

_PIECE = 1 << 16  # elements; three of these in float64 fit the processor's cache


@dataclass
class Delta:
    """Sums that add up over chunks, tensors and layers. Norms leave out positions where either side is not finite."""

    count: int = 0
    differing: int = 0
    before_squared: float = 0.0
    after_squared: float = 0.0
    step_squared: float = 0.0
    product: float = 0.0
    newly_zero: int = 0
    no_longer_zero: int = 0
    newly_nonfinite: int = 0
    still_nan: int = 0
    largest_step: float = 0.0

    def __add__(self, other: "Delta") -> "Delta":
        total = Delta(*(getattr(self, field.name) + getattr(other, field.name) for field in fields(self)))
        total.largest_step = max(self.largest_step, other.largest_step)
        return total

    @property
    def relative(self) -> float:
        """‖after − before‖ / ‖before‖. Infinite when zeros became something, or numbers became NaN."""
        if self.newly_nonfinite or (self.step_squared and not self.before_squared):
            return math.inf
        return math.sqrt(self.step_squared / self.before_squared) if self.step_squared else 0.0

    @property
    def cosine(self) -> float:
        if not self.differing:
            return 1.0
        scale = math.sqrt(self.before_squared) * math.sqrt(self.after_squared)
        return max(-1.0, min(1.0, self.product / scale)) if 0 < scale < math.inf else math.nan

    @property
    def mask_change(self) -> float:
        """The share of positions that became zero or stopped being zero."""
        return (self.newly_zero + self.no_longer_zero) / max(self.count, 1)


def fingerprint(tensor: StoredTensor) -> tuple[bytes, bool]:
    """A hash of the values, and whether they are not all the same."""
    digest, varies = xxhash.xxh3_128(), False
    for chunk in tensor.chunks():
        raw = raw_bytes(chunk)
        digest.update(raw.data)
        varies = varies or not np.array_equal(raw[chunk.itemsize :], raw[: -chunk.itemsize])
    return digest.digest(), varies


def measure_delta(before: StoredTensor, after: StoredTensor) -> Delta:
    total = Delta()
    is_complex = before.dtype.is_complex or after.dtype.is_complex
    with np.errstate(all="ignore"):
        for old, new in zip(before.chunks(), after.chunks(), strict=True):
            for pieces in zip(old.split(_PIECE), new.split(_PIECE), strict=True):
                total += _chunk_change(*pieces, is_complex)
    return total


def _dot(left: np.ndarray, right: np.ndarray) -> float:
    return float(np.vdot(left, right).real)


def _chunk_change(old: Tensor, new: Tensor, is_complex: bool) -> Delta:
    a = as_numbers(old, is_complex)
    same_dtype = old.dtype == new.dtype
    if same_dtype and np.array_equal(raw_bytes(old), raw_bytes(new)) and math.isfinite(norm := _dot(a, a)):
        return Delta(len(a), 0, norm, norm, 0.0, norm)
    b = as_numbers(new, is_complex)
    # float64 cannot tell large whole numbers apart.
    unequal = (old != new).numpy() if same_dtype and old.dtype == torch.int64 else a != b
    was_zero, is_zero = a == 0, b == 0
    change = Delta(len(a), before_squared=_dot(a, a), after_squared=_dot(b, b))
    change.newly_zero = int(np.count_nonzero(is_zero > was_zero))
    change.no_longer_zero = int(np.count_nonzero(was_zero > is_zero))
    if not math.isfinite(change.before_squared + change.after_squared):
        was_finite, is_finite = np.isfinite(a), np.isfinite(b)
        still_nan = np.isnan(a) & np.isnan(b)
        unequal &= ~still_nan
        change.still_nan = int(np.count_nonzero(still_nan))
        change.newly_nonfinite = int(np.count_nonzero(was_finite > is_finite))
        a, b = a[was_finite & is_finite], b[was_finite & is_finite]
        change.before_squared, change.after_squared = _dot(a, a), _dot(b, b)
    step = b - a
    change.differing = int(np.count_nonzero(unequal))
    change.step_squared, change.product = _dot(step, step), _dot(a, b)
    change.largest_step = float(np.abs(step).max(initial=0.0))
    return change
