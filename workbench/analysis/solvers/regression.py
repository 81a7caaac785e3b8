"""A layer as a ridge regression."""

import torch
from torch import Tensor

from workbench.analysis.calibration.moments import Moments
from workbench.analysis.calibration.weight_uses import WeightUse
from workbench.base.errors import WorkbenchError

DAMPING = 0.01
# Times inputs over rows, this is the ridge penalty: the fewer rows, the nearer the fit stays to the present weights.
_RIDGE = 0.1
REFIT_RIDGE = 2.0  # a dense refit has enough freedom to overfit the calibration data
_SCALE_FLOOR = 0.1  # of the median variance, so that an input that is seldom active does not get a huge weight


def inverse(matrix_gii: Tensor, ridge: float = 0.0) -> Tensor:
    """Of `matrix + ridge`. If rounding has left that singular, the ridge grows until it is not."""
    size = float(matrix_gii.diagonal(dim1=1, dim2=2).mean())
    for extra in (0, 1e-3, 1e-2, 1e-1, 1):
        damped = matrix_gii.clone()
        damped.diagonal(dim1=1, dim2=2).add_(ridge + extra * size)
        factor, failures = torch.linalg.cholesky_ex(damped)
        del damped
        if not failures.any():
            return torch.cholesky_inverse(factor)
    raise WorkbenchError("The statistics of a layer cannot be inverted. Check the calibration data for huge values.")


def input_scales(moments: Moments, variance_gi: Tensor) -> Tensor:
    typical = variance_gi.where(variance_gi > 0, torch.nan).nanmedian().nan_to_num(1.0)
    # The last term keeps the rounding error of an input that is constant from passing for a signal.
    return (variance_gi + _SCALE_FLOOR * typical + 1e-4 * moments.squares_gi).sqrt()


def damping(moments: Moments, ridge_scale: float) -> float:
    """For inputs that are divided by their scales."""
    return DAMPING + ridge_scale * min(moments.mean_gi.shape[1] / moments.rows, 4)


class Regression:
    """Minimize `w H wᵀ - 2 w cᵀ` for each row `w`, over inputs that are scaled to about unit variance.

    The damping pulls towards the present weights, not towards zero, so a layer that is already right stays as it is.
    With no targets among the moments, the layer's own output is the target. It takes over their matrices.
    """

    def __init__(self, use: WeightUse, moments: Moments, ridge_scale: float = _RIDGE) -> None:
        self.use, self._moments = use, moments
        self.original_goi = use.layout.matrices(use.weight.detach()).to(moments.mean_gi)
        centered = use.bias is not None or use.norm_mean is not None
        mean_gi, variance_gi = moments.mean_gi, moments.variance_gi if centered else moments.squares_gi
        self.scale_gi = input_scales(moments, variance_gi)
        self.present_goi = self.original_goi * self.scale_gi[:, None]
        self.hessian_gii, self.cross_goi = moments.covariance_gii, None
        if self.hessian_gii is None:
            return
        if not centered:
            self.hessian_gii.baddbmm_(mean_gi[:, :, None], mean_gi[:, None])
        self.hessian_gii.div_(self.scale_gi[:, None]).div_(self.scale_gi[:, :, None])
        ridge = damping(moments, ridge_scale)
        self.hessian_gii.diagonal(dim1=1, dim2=2).add_(ridge)
        if moments.cross_goi is not None and moments.target_go is not None:
            self.cross_goi = moments.cross_goi
            if not centered:
                self.cross_goi.baddbmm_(moments.target_go[:, :, None], mean_gi[:, None])
            self.cross_goi.div_(self.scale_gi[:, None]).add_(self.present_goi, alpha=ridge)

    def cross(self) -> Tensor:
        assert self.hessian_gii is not None
        if self.cross_goi is None:
            self.cross_goi = self.present_goi @ self.hessian_gii
        return self.cross_goi

    def solve(self, zeros_goi: Tensor | None = None, start_goi: Tensor | None = None, *, steps: int = 30) -> Tensor:
        """The best scaled weights that are zero where `zeros` is set."""
        start_goi = self.present_goi if start_goi is None else start_goi
        if self.hessian_gii is None:
            return start_goi if zeros_goi is None else start_goi.masked_fill(zeros_goi, 0)
        if zeros_goi is None:
            factor, failures = torch.linalg.cholesky_ex(self.hessian_gii)
            if failures.any():
                return self.cross() @ inverse(self.hessian_gii)
            return torch.cholesky_solve(self.cross().mT, factor).mT
        return self._conjugate_gradients(zeros_goi, start_goi.masked_fill(zeros_goi, 0), steps)

    def solve_with(self, columns: Tensor) -> Tensor:
        """The best scaled weights that use only these columns."""
        weights_goi = torch.zeros_like(self.present_goi)
        if self.hessian_gii is None:
            return weights_goi.index_copy_(2, columns, self.present_goi[:, :, columns])
        fitted = self.cross()[:, :, columns] @ inverse(self.hessian_gii[:, columns][:, :, columns])
        return weights_goi.index_copy_(2, columns, fitted)

    def _conjugate_gradients(self, zeros_goi: Tensor, weights_goi: Tensor, steps: int) -> Tensor:
        """Each row has its own zeros, and so its own system. This solves them all with one product a step."""
        assert self.hessian_gii is not None
        free_goi, tiny = (~zeros_goi).to(weights_goi), torch.finfo(weights_goi.dtype).tiny
        residual = (self.cross() - weights_goi @ self.hessian_gii).mul_(free_goi)
        direction, size = residual.clone(), residual.square().sum(2, keepdim=True)
        for _ in range(steps):
            curved = (direction @ self.hessian_gii).mul_(free_goi)
            curvature = (direction * curved).sum(2, keepdim=True)
            step = (size / curvature).where(curvature > tiny, 0)
            weights_goi.addcmul_(direction, step)
            residual.addcmul_(curved, step, value=-1)
            size, before = residual.square().sum(2, keepdim=True), size
            direction.mul_(size / before.clamp_min(tiny)).add_(residual)
        return weights_goi

    def tensors(self, scaled_goi: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The layer's tensors with their new values: the weight, and whatever takes up the shift of the mean."""
        use, moments = self.use, self._moments
        weights_goi = (scaled_goi / self.scale_gi[:, None]).to(use.weight.dtype)
        found = [(use.weight, use.layout.weight(weights_goi))]
        if moments.target_go is None:
            shift_go = ((self.original_goi - weights_goi) @ moments.mean_gi[:, :, None])[..., 0]
        else:
            shift_go = moments.target_go - (weights_goi.to(scaled_goi) @ moments.mean_gi[:, :, None])[..., 0]
            shift_go = shift_go if use.bias is None else shift_go - use.bias.detach().view_as(shift_go)
        shift = shift_go.where(moments.total_g[:, None] > 0, 0).flatten()
        if use.bias is not None:
            found.append((use.bias, use.bias.detach() + shift))
        elif use.norm_mean is not None:
            found.append((use.norm_mean, use.norm_mean - shift))
        return found


def finite(use: WeightUse, tensor: Tensor, values: Tensor) -> Tensor:
    """The values in the tensor's dtype, which they must fit."""
    if not bool((values := values.to(tensor.dtype)).isfinite().all()):
        raise WorkbenchError(
            f"Refitting {use.name!r} gave values that {tensor.dtype} cannot hold. Nothing was changed. "
            "Check its weights for NaN, or convert the model to float32 first."
        )
    return values
