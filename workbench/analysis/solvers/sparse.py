"""Choosing a layer's zeros and adjusting its other weights to them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.analysis.solvers.patterns import Pattern
from workbench.analysis.solvers.regression import DAMPING, Regression, inverse
from workbench.model.structure.weights import Axes
from workbench.tensors.threshold import Magnitudes

_COLUMNS = 128  # SparseGPT chooses zeros for this many columns at a time
_PENALTIES = ((0.15, 6), (0.4, 4))  # each with its number of steps
_GROWING = 4  # steps until all the zeros are there
_SMALL = 1 << 18  # weights. Up to here steps cost next to nothing, and twice as many lower the error of a deep cut.
_RELAXATION = 1.5  # over-relaxed steps converge sooner


@dataclass(frozen=True)
class SparsityTarget:
    """How many zeros a layer should have, and in what pattern. The present zeros are among them."""

    count: int
    pattern: Pattern | None
    zeros_goi: Tensor
    evenly: bool = False  # each group takes its share. Or an expert that sees few tokens would lose all its weights.

    def each_group(self) -> "list[SparsityTarget]":
        groups = self.zeros_goi.split(1)
        return [SparsityTarget((self.count + g) // len(groups), self.pattern, zeros) for g, zeros in enumerate(groups)]

    def is_met(self) -> bool:
        if self.pattern is None or self.pattern.kept is None:
            return int(self.zeros_goi.sum()) >= self.count
        return bool(((~self.zeros_goi).unflatten(2, (-1, self.pattern.inputs)).sum(3) <= self.pattern.kept).all())

    def lowest(self, scores_goi: Tensor, progress: float = 1.0) -> Tensor:
        """Marks the weights of least score. With `progress` below 1, only that share of the new zeros."""
        if self.evenly:
            pairs = zip(self.each_group(), scores_goi.split(1), strict=True)
            return torch.cat([target.lowest(scores, progress) for target, scores in pairs])
        present = int(self.zeros_goi.sum())
        scores_goi = scores_goi.clamp_min(torch.finfo(scores_goi.dtype).tiny).masked_fill_(self.zeros_goi, 0)
        count = present + round(progress * max(self.count - present, 0))
        if self.pattern is None:
            return _smallest(scores_goi, count)
        matrix, zeros = scores_goi.flatten(0, 1), self.zeros_goi.flatten(0, 1)
        if self.pattern.kept is None:
            marked = self.pattern.lowest_blocks([matrix], [zeros], [Axes()], count)[0]
        else:
            marked = self.pattern.lowest_of_each(matrix, Axes())
            if progress < 1:
                marked = _smallest(matrix.masked_fill(~marked, torch.inf), count)
        return (marked | zeros).view_as(scores_goi)

    def lowest_in_rows(self, scores_goi: Tensor) -> Tensor:
        """The same share of each row. Where the count does not divide, the lower score goes."""
        if self.pattern is not None:
            return self.lowest(scores_goi)
        order = scores_goi.masked_fill(self.zeros_goi, -1).argsort(dim=2, stable=True)
        places = torch.arange(1, order.shape[2] + 1, dtype=scores_goi.dtype, device=order.device)
        ranks = torch.empty_like(scores_goi).scatter_(2, order, places.expand_as(order))
        return self.lowest(ranks + 0.5 * scores_goi / scores_goi.max().clamp_min(torch.finfo(scores_goi.dtype).tiny))


def _smallest(scores: Tensor, count: int) -> Tensor:
    return Magnitudes({"scores": scores.contiguous()}).smallest(count)[0][0].dense(scores.device)


def sparsegpt(weights_goi: Tensor, gram_gii: Tensor, sparsity: SparsityTarget) -> tuple[Tensor, Tensor]:
    """Frantar and Alistarh, 2023. Columns are settled in order, and the later ones take up each one's error."""
    if sparsity.evenly:
        parts = zip(weights_goi.split(1), gram_gii.split(1), sparsity.each_group(), strict=True)
        weights, zeros = zip(*(sparsegpt(*part) for part in parts), strict=True)
        return torch.cat(weights), torch.cat(zeros)
    size = float(gram_gii.diagonal(dim1=1, dim2=2).mean()) or 1.0
    # Row j of this factor is row j of the inverse Hessian of the columns from j on, over the root of its diagonal.
    factor = upper_factor(gram_gii / size)
    pivots_gi = factor.diagonal(dim1=1, dim2=2)
    weights_gio, zeros_gio = weights_goi.mT.clone(memory_format=torch.contiguous_format), sparsity.zeros_goi.mT.clone()
    pattern, columns = sparsity.pattern, weights_goi.shape[2]
    tile = pattern.inputs if pattern and pattern.kept else 0
    width = max(tile, _COLUMNS - _COLUMNS % (tile or 1))

    def scores(start: int, stop: int) -> Tensor:
        return (weights_gio[:, start:stop] / pivots_gi[:, start:stop, None]).abs().mT

    def choose(start: int, stop: int) -> None:
        old = sparsity.zeros_goi[:, :, start:stop]
        share = int((~old).sum()) / max(1, int((~sparsity.zeros_goi[:, :, start:]).sum())) if not tile else 0
        count = int(old.sum()) + round(share * max(0, sparsity.count - int(zeros_gio.sum()))) if not tile else 0
        zeros_gio[:, start:stop] = SparsityTarget(count, pattern, old).lowest(scores(start, stop)).mT

    if pattern and not tile:
        zeros_gio = sparsity.lowest(scores(0, columns)).mT.clone()
    for start in range(0, columns, width):
        stop = min(start + width, columns)
        if pattern is None:
            choose(start, stop)
        errors = torch.empty_like(weights_gio[:, start:stop])
        for column in range(start, stop):
            if tile and not column % tile:
                choose(column, column + tile)
            error = errors[:, column - start] = (
                weights_gio[:, column] * zeros_gio[:, column] / pivots_gi[:, column, None]
            )
            weights_gio[:, column:stop].addcmul_(factor[:, column, column:stop, None], error[:, None], value=-1)
        weights_gio[:, stop:] -= factor[:, start:stop, stop:].mT @ errors
    return weights_gio.masked_fill_(zeros_gio, 0).mT, zeros_gio.mT


def upper_factor(gram_gii: Tensor) -> Tensor:
    """U with UᵀU = H⁻¹. It is the inverse of the Cholesky factor of H taken from the last column to the first."""
    flipped, identity = gram_gii.flip(1, 2), torch.eye(gram_gii.shape[1], dtype=gram_gii.dtype, device=gram_gii.device)
    for damping in (DAMPING, 10 * DAMPING, 100 * DAMPING):
        factor, failures = torch.linalg.cholesky_ex(flipped + damping * identity)
        if not failures.any():
            break
    upper: Tensor = torch.linalg.solve_triangular(factor.flip(1, 2), identity, upper=True)
    return upper


def admm(regression: Regression, sparsity: SparsityTarget, row_weights_go: Tensor | None) -> tuple[Tensor, Tensor]:
    """Scaled weights and their zeros, by alternating between the best dense fit and the nearest sparse matrix.

    The zeros grow gradually and may still move while the penalty that ties the two together is low.
    """
    if row_weights_go is not None:  # an expert that no token reached has none
        row_weights_go = row_weights_go.where(row_weights_go.any(1, keepdim=True), 1)
    emphasis = 1 if row_weights_go is None else row_weights_go.sqrt()[:, :, None].to(regression.present_goi)
    if regression.hessian_gii is None:
        zeros = sparsity.lowest(regression.present_goi.abs() * emphasis)
        return regression.solve(zeros), zeros
    sparse = regression.present_goi
    dual, step, zeros = torch.zeros_like(sparse), 0, sparsity.zeros_goi
    pace = 2 if sparse.numel() <= _SMALL else 1
    for penalty, steps in _PENALTIES:
        solver = inverse(regression.hessian_gii, penalty)
        for _ in range(pace * steps):
            step += 1
            dense = (regression.cross() - dual).add_(sparse, alpha=penalty) @ solver
            dense.lerp_(sparse, 1 - _RELAXATION).add_(dual, alpha=1 / penalty)
            zeros = sparsity.lowest(dense.abs().mul_(emphasis), 1 - (1 - min(1, step / (pace * _GROWING))) ** 3)
            sparse = dense.masked_fill(zeros, 0)
            dual = dense.sub_(sparse).mul_(penalty)
        del solver
    return regression.solve(zeros, sparse, steps=5), zeros
