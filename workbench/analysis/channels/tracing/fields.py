"""Fields: integer arrays that say which label each element of a tensor depends on.

A field has as many axes as its tensor, and size 1 on those along which it does not vary. An element disappears when
its label is cut. Label 0 is never cut.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import numpy.typing as npt

Field = npt.NDArray[np.int32]
Indices = npt.NDArray[np.intp]
Flags = npt.NDArray[np.bool_]

# A larger field means that channels were scrambled with pixels or tokens, which no cut survives.
LARGEST_FIELD = 1 << 22


def varying(field: npt.NDArray[np.generic]) -> tuple[int, ...]:
    return tuple([axis for axis, size in enumerate(field.shape) if size > 1])


def along(labels: Field, axis: int, ndim: int) -> Field:
    shape = [1] * ndim
    shape[axis] = -1
    return labels.reshape(shape)


def first_along(field: Field, axes: Iterable[int]) -> Field:
    index = [slice(None)] * field.ndim
    for axis in axes:
        index[axis] = slice(0, 1)
    return field[tuple(index)]


def compact(field: Field) -> Field:
    """The same field with size 1 wherever it is constant."""
    for axis in varying(field):
        first = first_along(field, [axis])
        if field.strides[axis] == 0 or (field == first).all():
            field = first
    return field


def padded(field: Field, ndim: int) -> Field:
    """With leading axes added, as broadcasting adds them."""
    return field if field.ndim == ndim else field.reshape((1,) * (ndim - field.ndim) + field.shape)


def reshaped(field: Field, old: Sequence[int], new: Sequence[int]) -> Field | None:
    """The field of a reshaped tensor, spelling out only the axes that must be. None if it would be too large."""
    spread, target = list(field.shape), [1] * len(new)
    regrouped = False
    for sources, results in _runs(old, new):
        if any(field.shape[axis] > 1 for axis in sources):
            regrouped |= len(results) > 1
            for axis in sources:
                spread[axis] = old[axis]
            for axis in results:
                target[axis] = new[axis]
    if math.prod(spread) > LARGEST_FIELD:
        return None
    result = (field if tuple(spread) == field.shape else np.broadcast_to(field, spread)).reshape(target)
    return compact(result) if regrouped else result


def _runs(old: Sequence[int], new: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """Pairs the shortest runs of old and new axes that hold the same elements."""
    olds = [axis for axis in range(len(old) - 1, -1, -1) if old[axis] > 1]
    news = [axis for axis in range(len(new) - 1, -1, -1) if new[axis] > 1]
    runs = []
    while olds:
        sources, results = [olds.pop()], [news.pop()]
        left, right = old[sources[0]], new[results[0]]
        while left != right:
            if left < right:
                sources.append(olds.pop())
                left *= old[sources[-1]]
            else:
                results.append(news.pop())
                right *= new[results[-1]]
        runs.append((sources, results))
    return runs


def survivors(fields: Iterable[Field], gone: Flags) -> dict[int, Flags]:
    """For each axis that shrinks when the labels flagged in `gone` are cut, which of its positions stay."""
    stays: dict[int, Flags] = {}
    for field in fields:
        lost = gone[field]
        if not lost.any():
            continue
        axes = varying(field)
        for axis in axes:
            kept = ~(lost.all(axis=tuple(other for other in axes if other != axis)) if len(axes) > 1 else lost)
            if not kept.all():
                stays[axis] = kept.ravel() & stays[axis] if axis in stays else kept.ravel()
    return stays
