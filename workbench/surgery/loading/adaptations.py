"""Decide, from shapes alone, how a saved tensor can fill a place that it does not quite fit."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

from torch import Tensor

from workbench.base.formatting import counted
from workbench.checkpoints.stored import Shape, StoredTensor, dtype_name, without_unit_kernel
from workbench.surgery.input_channels import Packing, adapt_input_weight
from workbench.surgery.loading import positions
from workbench.surgery.loading.places import Place
from workbench.surgery.loading.positions import PatchGrid

Status = Literal["loaded", "adapted", "skipped", "missing", "unreadable", "unused", "dropped"]


class Fit(NamedTuple):
    status: Status
    reason: str = ""
    convert: Callable[[Tensor, Tensor], Tensor] | None = None  # of the saved tensor and the model's present one


@dataclass(frozen=True)
class Adaptations:
    enabled: bool = True
    reshape: bool = False  # whenever the element counts agree
    label_offset: int = 0
    grid: PatchGrid | None = None
    model_grid: PatchGrid | None = None
    input_size: Shape | None = None  # channels, height and width of the images that the checkpoint was trained on


def _reshaped(saved: Tensor, present: Tensor) -> Tensor:
    return saved.reshape(present.shape)


def _size(shape: Shape) -> str:
    return "×".join(map(str, shape)) or "a scalar"


def find_fit(
    name: str,
    saved_name: str,
    tensor: StoredTensor,
    saved: Mapping[str, StoredTensor],
    places: Mapping[str, Place],
    options: Adaptations,
) -> Fit:
    """`tensor` is what `saved_name` has become on its way to `name`."""
    place = places[name]
    old, new = tensor.shape, place.shape
    if tensor.problem:
        return Fit("skipped", "it is unreadable in the checkpoint")
    if _loses_meaning(tensor, place):
        return Fit("skipped", f"the checkpoint has {dtype_name(tensor.dtype)} and the model {dtype_name(place.dtype)}")
    if options.enabled and place.positions and (fit := _position_fit(name, saved_name, old, saved, places, options)):
        return fit
    if old == new:
        return Fit("loaded")
    is_transpose = len(old) == 2 and old[::-1] == new
    # Reshaping a transposed matrix would scramble it.
    if options.reshape and tensor.numel == math.prod(new) and (1 in old or not is_transpose):
        return Fit("adapted", f"reshaped from {_size(old)} to {_size(new)}", _reshaped)
    if options.enabled and (
        fit := _unit_axis_fit(old, new) or _stem_fit(old, place, options) or _head_fit(old, place, options)
    ):
        return fit
    hint = ", which is its transpose" if is_transpose else ""
    return Fit("skipped", f"the checkpoint has {_size(old)} and the model {_size(new)}{hint}")


def _loses_meaning(tensor: StoredTensor, place: Place) -> bool:
    """Whole numbers for a real parameter are codes of some quantizer; the reverse would round."""
    if tensor.dtype.is_complex:
        return not place.dtype.is_complex
    is_real = tensor.dtype.is_floating_point or dtype_name(tensor.dtype).startswith("q")
    return place.is_parameter and is_real != (place.dtype.is_floating_point or place.dtype.is_complex)


def _unit_axis_fit(old: Shape, new: Shape) -> Fit | None:
    if len(old) == len(new) or [size for size in old if size != 1] != [size for size in new if size != 1]:
        return None
    if without_unit_kernel(old) == without_unit_kernel(new) and 2 in (len(old), len(new)):
        return Fit("adapted", "linear to 1×1 conv" if len(old) == 2 else "1×1 conv to linear", _reshaped)
    return Fit("adapted", f"reshaped from {_size(old)} to {_size(new)}", _reshaped)


def _packing(old: int, new: int, place: Place, options: Adaptations) -> Packing | None:
    """What the model shows; else what the checkpoint's input size implies; else 48 to 16 is packed RGB to gray."""
    if place.packing is not None:
        return place.packing
    blocks = old / options.input_size[0] if options.input_size else new if old == 3 * new else 1
    if blocks >= 1 and math.isqrt(int(blocks)) ** 2 == blocks:
        return Packing(int(blocks))
    return None if options.input_size else Packing()


def _stem_fit(old: Shape, place: Place, options: Adaptations) -> Fit | None:
    if not place.is_stem:
        return None
    new = place.shape
    is_alike = len(old) == len(new) and (old[0], *old[2:]) == (new[0], *new[2:]) and old[1] > 0
    packing = _packing(old[1], new[1], place, options) if is_alike else None
    if packing is None or old[1] % packing.blocks or new[1] % packing.blocks:
        return Fit("skipped", f"this stem cannot be adapted from {_size(old)} to {_size(new)}")
    before, after = old[1] // packing.blocks, new[1] // packing.blocks
    method = "summed" if after == 1 else f"{'repeated' if after > before else 'cut'} and rescaled"
    return Fit(
        "adapted",
        f"{counted(before, 'input channel')} to {after}, {method}"
        + (", as a space-to-depth stem" if packing.blocks > 1 else ""),
        lambda saved, _: adapt_input_weight(saved, after, packing),
    )


def _head_fit(old: Shape, place: Place, options: Adaptations) -> Fit | None:
    new, offset = place.shape, options.label_offset
    if not place.is_head or not old or not new or without_unit_kernel(old)[1:] != without_unit_kernel(new)[1:]:
        return None
    if offset and old[0] - offset == new[0]:
        reason = f"dropped the first {offset} of {old[0]:,} classes"
        return Fit("adapted", reason, lambda saved, present: saved[offset:].reshape(present.shape))
    hint = "; if its first is a background class, use label_offset=1" if old[0] == new[0] + 1 else ""
    return Fit("skipped", f"the checkpoint's head has {old[0]:,} classes and the model's {new[0]:,}{hint}")


def _position_fit(
    name: str,
    saved_name: str,
    old: Shape,
    saved: Mapping[str, StoredTensor],
    places: Mapping[str, Place],
    options: Adaptations,
) -> Fit | None:
    known, new = places[name].positions, places[name].shape
    assert known is not None
    if len(old) == len(new) == 4:
        return None if old == new else _image_fit(old, new)
    if len(old) < 2 or len(old) > 3 or len(new) > 3 or old[-1] != new[-1] or math.prod(old[:-2] + new[:-2]) != 1:
        return None
    is_table = name.endswith("bias_table")  # of offsets within a window, not of the image's patches
    given, model_grid = (None, known.grid) if is_table else (options.grid, options.model_grid or known.grid)
    saved_prefixes = positions.prefix_counts(saved_name, ((other, tensor.shape) for other, tensor in saved.items()))
    model_prefixes = positions.prefix_counts(name, ((other, place.shape) for other, place in places.items()))
    hinted = None if is_table else positions.grid_for(positions.as_grid((options.input_size or ())[1:]), known.patch)
    if given is None and hinted and old[-2] - math.prod(hinted) in saved_prefixes:
        given = hinted
    if given is None and old[-2] == new[-2]:
        return None
    squares = positions.square_grid(old[-2], saved_prefixes), positions.square_grid(new[-2], model_prefixes)
    if (is_table and not squares[0]) or not (given or model_grid or known.patch or all(squares)):
        return None  # nothing says that these positions form a grid
    before = positions.checked_grid(saved_name, "grid", given, old, saved_prefixes)
    if old[-2] == new[-2] and not (model_grid or squares[1]):
        return None
    after = positions.checked_grid(name, "model_grid", model_grid, new, model_prefixes)
    if before == after and old[-2] == new[-2]:
        return None
    prefixes = old[-2] - math.prod(before), new[-2] - math.prod(after)
    reasons = [f"resampled from a {_size(before)} grid to {_size(after)}"] if before != after else []
    reasons += [f"{prefixes[0]} prefix tokens to {prefixes[1]}"] if prefixes[0] != prefixes[1] else []
    return Fit("adapted", ", ".join(reasons), partial(positions.resample_tokens, before, after))


def _image_fit(old: Shape, new: Shape) -> Fit | None:
    """Embeddings that keep their two spatial axes, after or before the features."""
    last, first = (old[0], old[3]) == (new[0], new[3]), old[:2] == new[:2]
    if last and not (first and old[1] > old[3]):
        return Fit(
            "adapted",
            f"resampled from a {_size(old[1:3])} grid to {_size(new[1:3])}",
            lambda saved, _: positions.resize_grid(saved.permute(0, 3, 1, 2), (new[1], new[2])).permute(0, 2, 3, 1),
        )
    if first:
        reason = f"resampled from a {_size(old[2:])} grid to {_size(new[2:])}"
        return Fit("adapted", reason, lambda saved, _: positions.resize_grid(saved, (new[2], new[3])))
    return None
