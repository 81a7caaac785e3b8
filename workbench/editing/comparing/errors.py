"""How far the outputs of one call are from those of its counterpart."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.editing.comparing.recording import Call, Output, OutputStore
from workbench.tensors.resizing import keep_indices

_CHUNK = 1 << 18


class CallError(NamedTuple):
    error: float = math.nan  # the largest among its outputs; NaN if nothing could be compared
    largest_step: float = math.nan
    is_reshaped: bool = False
    note: str = ""


def call_error(ours: Call, theirs: Call, store: OutputStore) -> CallError:
    errors, steps, notes, is_reshaped = [], [], [], False
    pairs = _paired_outputs(ours.outputs, theirs.outputs)
    for mine, other in pairs:
        a, b = ours.outputs[mine], theirs.outputs[other]
        actual, expected = store.values(a), store.values(b)
        if a.shape != b.shape:
            actual = keep_indices(actual, ours.kept[mine]) if ours.kept else actual
            expected = keep_indices(expected, theirs.kept[other]) if theirs.kept else expected
            sizes = " against ".join("×".join(map(str, each.shape)) or "a scalar" for each in (a, b))
            if actual.squeeze().shape != expected.squeeze().shape:
                notes.append(f"not compared: {sizes}")
                is_reshaped = True
                continue
            if math.prod(a.shape) != math.prod(b.shape):
                notes.append(f"the channels kept: {sizes}")
        error, step = _difference(actual.reshape(-1), expected.reshape(-1))
        if not math.isnan(error):
            errors.append(error)
            steps.append(step)
    if len(pairs) < max(len(ours.outputs), len(theirs.outputs)):
        notes.append(f"tensors returned: {len(ours.outputs)} against {len(theirs.outputs)}")
    if not errors or (is_reshaped and not any(errors)):  # a 0 would speak for the output that was left out
        return CallError(is_reshaped=is_reshaped, note="; ".join(dict.fromkeys(notes)) or "no finite values")
    return CallError(max(errors), max(steps), is_reshaped, "; ".join(dict.fromkeys(notes)))


def _paired_outputs(ours: list[Output], theirs: list[Output]) -> list[tuple[int, int]]:
    places = {output.key: place for place, output in enumerate(theirs)}
    by_key = [(place, places[output.key]) for place, output in enumerate(ours) if output.key in places]
    return by_key or [(place, place) for place in range(min(len(ours), len(theirs)))]


def _difference(actual: Tensor, expected: Tensor) -> tuple[float, float]:
    """‖actual − expected‖ / ‖expected‖, and the largest difference. For integers, the share that differ."""
    wide = torch.complex128 if actual.is_complex() or expected.is_complex() else torch.float64
    floats = [each.dtype for each in (actual, expected) if each.is_floating_point() or each.is_complex()]
    # An attention mask holds the lowest number of its dtype, which would hide all else and differs between dtypes.
    lowest = [torch.finfo(each.dtype).min if each.is_floating_point() else -math.inf for each in (actual, expected)]
    step = scale = largest = 0.0
    count = unequal = 0
    for mine, other in zip(actual.split(_CHUNK), expected.split(_CHUNK), strict=True):
        a, b = mine.to(wide), other.to(wide)
        if not floats:
            unequal += int((mine != other).count_nonzero())
        elif len(a) and not (a.abs().max() + b.abs().max() < 6e4):  # float16's lowest is the nearest to 0
            hidden = [each.real <= low * 0.999 for each, low in zip((a, b), lowest, strict=True)]
            usual = a.isfinite() & b.isfinite() & ~(hidden[0] & hidden[1])
            if not usual.all():
                if not (usual | (a == b) | (a.isnan() & b.isnan()) | (hidden[0] & hidden[1])).all():
                    return math.inf, math.inf
                a, b = a[usual], b[usual]
        if len(a):
            count, gaps = count + len(a), a - b
            step = math.hypot(step, torch.linalg.vector_norm(gaps))
            scale = math.hypot(scale, torch.linalg.vector_norm(b))
            largest = max(largest, float(gaps.abs().max()))
    if not count:
        return math.nan, math.nan
    if not floats:
        return unequal / count, largest
    return (step / scale if scale else math.inf if step else 0.0), largest
