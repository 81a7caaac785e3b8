"""BatchNorm with nothing left to learn."""

import torch
from torch import Tensor, nn


class FrozenBatchNorm(nn.Module):
    """Normalizes by fixed statistics in every mode. Its scale and shift are buffers, under BatchNorm's own keys."""

    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, num_features: int, eps: float = 1e-5, affine: bool = True, dims: int | None = None) -> None:
        super().__init__()
        self.num_features, self.eps, self.affine = num_features, eps, affine
        self.dims = dims  # of the BatchNorm that it came from, for `finalize` to turn it back
        self.register_buffer("weight", torch.ones(num_features) if affine else None)
        self.register_buffer("bias", torch.zeros(num_features) if affine else None)
        self.register_buffer("running_mean", torch.zeros(num_features))
        self.register_buffer("running_var", torch.ones(num_features))
        self.register_buffer("num_batches_tracked", torch.tensor(0))

    def forward(self, inputs: Tensor) -> Tensor:
        return nn.functional.batch_norm(
            inputs, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
        )

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}, affine={self.affine}"
