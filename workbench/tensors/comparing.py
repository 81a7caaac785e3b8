"""When two tensors count as equal."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

TF32_EPS = 2.0**-10  # a GPU may multiply float32 in TF32, which has the precision of float16


def tolerance(dtypes: Iterable[torch.dtype], tensors: Iterable[Tensor]) -> float:
    """The relative error that rounding alone can cause within one module."""
    coarsest = max((torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point), default=0.0)
    return max(4 * coarsest, 4e-3 if any(tensor.is_cuda for tensor in tensors) else 1e-4)  # about 4 × TF32_EPS


def with_rounding_noise(tensor: Tensor, eps: float, generator: torch.Generator) -> Tensor:
    """Each value moved by up to this share of itself. A deep model can amplify that a great deal."""
    noise = torch.rand(tensor.shape, generator=generator, device="cpu").sub_(0.5).mul_(2 * eps)
    return tensor + tensor.nan_to_num(0, 0, 0) * noise.to(tensor)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """They may be on different devices."""
    if actual.shape != expected.shape:
        return math.inf
    if actual.is_meta or not actual.numel():
        return 0.0
    actual = actual.to(expected.device)
    if not (expected.is_floating_point() or expected.is_complex()):
        return 0.0 if torch.equal(actual, expected) else math.inf
    if expected.dtype.itemsize < 4:
        actual, expected = actual.float(), expected.float()
    scale = float(torch.linalg.vector_norm(expected))
    if not 1e-15 < scale < 1e15:  # squares overflow or vanish, or an attention mask has put in infinities
        ordinary = expected.abs() < 1e30
        if not torch.equal(ordinary, actual.abs() < 1e30):
            return math.inf
        wide = torch.complex128 if expected.is_complex() else torch.float64
        actual, expected = actual[ordinary].to("cpu", wide), expected[ordinary].to("cpu", wide)
        scale = max(float(torch.linalg.vector_norm(expected)), 1e-35)
    error = float(torch.linalg.vector_norm(actual - expected)) / scale
    return math.inf if math.isnan(error) else error
