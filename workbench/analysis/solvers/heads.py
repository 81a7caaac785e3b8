"""An attention head as a reduced-rank regression.

With its attention probabilities fixed, a head multiplies an average of its inputs by the product of its value and
output weights. That may be any matrix whose rank is the head's size, and the best has a closed form (Izenman, 1975).
"""

from collections.abc import Callable

import torch
from torch import Tensor

from workbench.analysis.calibration.moments import Moments
from workbench.analysis.solvers.regression import damping, input_scales
from workbench.tensors.devices import float64_host

_RIDGE = 4.0  # averages over one sample are correlated, so there are fewer effective rows


def fitted_head(
    moments: Moments, values_ci: Tensor, reader_oc: Tensor, whiten: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """New value and output weights. The moments are of the averaged inputs, and of what the head should add.

    They are used up. `whiten` weights the outputs by their Fisher information.
    """
    assert moments.covariance_gii is not None
    assert moments.cross_goi is not None
    ridge_i = damping(moments, _RIDGE) * input_scales(moments, moments.variance_gi)[0].square()
    hessian_ii = moments.covariance_gii[0]
    hessian_ii.diagonal().add_(ridge_i)
    factor_ii, failure = torch.linalg.cholesky_ex(hessian_ii)
    if failure:
        return values_ci, reader_oc
    # From here the inputs are whitened, so that the best product of a rank is a truncated SVD.
    cross_oi = moments.cross_goi[0] + reader_oc @ (values_ci * ridge_i)
    best_oi = torch.linalg.solve_triangular(factor_ii.mT, cross_oi, upper=True, left=False)
    weighted_oi = whiten(best_oi[None])[0]
    span_ic = torch.linalg.eigh(weighted_oi.mT @ weighted_oi)[1][:, -len(values_ci) :]
    new_ci = _nearest_in(span_ic, values_ci @ factor_ii)
    inverse_ic = float64_host(new_ci).pinverse(1e-5).to(new_ci.device)  # PyTorch holds its tolerance in float64
    return torch.linalg.solve_triangular(factor_ii, new_ci, upper=False, left=False), best_oi @ inverse_ic


def _nearest_in(span_ic: Tensor, present_ci: Tensor) -> Tensor:
    """The present channels, turned into this span by the least rotation. They keep their sizes and their meaning."""
    left_cc, sizes_c, right_ci = torch.linalg.svd(present_ci, full_matrices=False)
    ours_cc, _, theirs_cc = torch.linalg.svd(right_ci @ span_ic)
    return torch.matmul((left_cc * sizes_c) @ ours_cc @ theirs_cc, span_ic.mT)
