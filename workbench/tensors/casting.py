"""Whether values survive a cast, and the dtype to compute in."""

import torch
from torch import Tensor

from workbench.tensors.devices import as_float64
from workbench.tensors.threshold import Keys


def can_hold(dtype: torch.dtype, chunk: Tensor) -> bool:
    """Floats may round, but not overflow. Whole numbers must stay exact."""
    if dtype.is_complex or chunk.is_complex():
        return dtype.is_complex
    if not dtype.is_floating_point:
        return torch.equal(as_float64(chunk.to(dtype)), as_float64(chunk))
    if chunk.dtype in (torch.bfloat16, torch.float16, torch.float32):  # the usual case, in two quick passes
        keys = Keys([chunk.dtype])
        if keys.value(int(keys.of(chunk).max())) <= torch.finfo(dtype).max:
            return True
    # Some 8-bit floats clamp instead of overflowing, so the range is checked before the cast.
    sizes = (chunk if chunk.dtype in (torch.float32, torch.float64) else chunk.float()).abs()
    limit = torch.finfo(dtype)
    return float(sizes.nan_to_num(0.0, 0.0).max()) < limit.max * (1 + limit.eps / 4)


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    """At least float32, since sums and products in half precision lose digits or overflow."""
    return torch.float32 if dtype.itemsize == 1 else torch.promote_types(dtype, torch.float32)  # which refuses float8


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(arithmetic_dtype(tensor.dtype))
