"""Masks that keep pruned weights at zero.

They are applied to each gradient, and again after each optimizer step: earlier momentum, and optimizers such as Muon,
move weights whose gradient is zero.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from workbench.model.state.parameter_constraints import ParameterConstraint
from workbench.tensors.bitmask import BitMask, zero_marked
from workbench.tensors.resizing import keep_indices, overlaid


class Masks(ParameterConstraint[BitMask]):
    name = "masks"
    noun = "mask"
    when_stripped = "The zeros stay, but training can now move them."
    restricts_values = projects_in_backward = True

    def fits(self, value: BitMask, owner: Tensor) -> bool:
        return value.shape == owner.shape

    def cut(self, value: BitMask, kept: Mapping[int, Tensor]) -> BitMask:
        return BitMask.from_dense(keep_indices(value.dense(), kept))

    def grown(self, value: BitMask, shape: torch.Size) -> BitMask:
        return BitMask.from_dense(overlaid(torch.zeros(shape, dtype=torch.bool, device="cpu"), value.dense()))

    def encode(self, value: BitMask) -> Tensor:
        return value.bits

    def decode(self, stored: Tensor, owner: Tensor) -> BitMask | None:
        fits = stored.dtype == torch.uint8 and stored.shape == ((owner.numel() + 7) // 8,)
        return BitMask(stored.clone(), owner.shape) if fits else None

    def project(self, tensors: Sequence[Tensor], values: Sequence[BitMask]) -> None:
        zero_marked(tensors, values)

    def project_gradients(self, parameters: Sequence[Tensor], values: Sequence[BitMask]) -> None:
        pairs = [(each.grad, mask) for each, mask in zip(parameters, values, strict=True) if each.grad is not None]
        zero_marked([gradient for gradient, _ in pairs], [mask for _, mask in pairs])

    def removed(self, value: BitMask) -> None:
        value.leave_device()


MASKS = Masks()
