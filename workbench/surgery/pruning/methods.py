"""The ways to choose which weights become zero, and how to add one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.analysis.calibration.moments import Moments
from workbench.analysis.calibration.products import MatmulLayout
from workbench.analysis.calibration.weight_uses import WeightUse
from workbench.analysis.solvers.regression import Regression
from workbench.analysis.solvers.sparse import SparsityTarget, admm, sparsegpt
from workbench.base import arguments
from workbench.base.errors import WorkbenchError, describe_error
from workbench.model.structure.weights import Axes
from workbench.tensors.bitmask import BitMask
from workbench.tensors.casting import arithmetic_dtype


class Weight(NamedTuple):
    name: str
    values: Tensor  # zero wherever `mask` is marked
    mask: BitMask | None
    axes: Axes


class Task(NamedTuple):
    """One layer to prune. Axes: groups, outputs, inputs."""

    use: WeightUse
    moments: Moments
    sparsity: SparsityTarget
    fisher_go: Tensor | None

    @property
    def weights_goi(self) -> Tensor:
        return self.use.layout.matrices(self.use.weight.detach()).to(self.moments.mean_gi)


Solution = tuple[Tensor, list[tuple[Tensor, Tensor]]]  # the zeros as matrices, and tensors with their new values


@dataclass(frozen=True)
class FromWeights:
    """Gives each weight a score, and the smallest absolute scores are pruned. A zero weight must score zero."""

    score: Callable[[Weight, int], Tensor]


@dataclass(frozen=True)
class FromGradients:
    """Taylor (power 1) or Fisher (power 2) importance: |sum over batches of (weight × gradient) ** power|."""

    power: int


@dataclass(frozen=True)
class FromInputs:
    solve: Callable[[Task], Solution]
    needs_gram: bool = True
    follows_original: bool = (
        False  # it regresses on the dense model's activations, with errors weighted by Fisher information
    )


def _random(weight: Weight, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(arguments.seed_for(seed, weight.name))
    draws = 1 - torch.rand(weight.values.shape, generator=generator, dtype=torch.float32, device="cpu")
    return (
        draws.to(weight.values.device)
        .masked_fill_(weight.values == 0, 0)
        .masked_fill_(weight.values.isnan(), torch.nan)
    )


def _wanda(task: Task) -> Solution:
    """Sun et al., 2024: |weight| times the norm of its input feature, ranked within each output row."""
    return task.sparsity.lowest_in_rows(task.weights_goi.abs() * task.moments.squares_gi.sqrt()[:, None]), []


def _sparsegpt(task: Task) -> Solution:
    if (gram_gii := task.moments.gram_gii()) is None:
        return _wanda(task)
    weights_goi, zeros_goi = sparsegpt(task.weights_goi, gram_gii, task.sparsity)
    return zeros_goi, [(task.use.weight, task.use.layout.weight(weights_goi))]


def _best(task: Task) -> Solution:
    regression = Regression(task.use, task.moments)
    scaled_goi, zeros_goi = admm(regression, task.sparsity, task.fisher_go)
    return zeros_goi, regression.tensors(scaled_goi)


METHODS: dict[str, FromWeights | FromGradients | FromInputs] = {
    "magnitude": FromWeights(lambda weight, seed: weight.values),
    "random": FromWeights(_random),
    "wanda": FromInputs(_wanda, needs_gram=False),
    "sparsegpt": FromInputs(_sparsegpt),
    "best": FromInputs(_best, follows_original=True),
    "taylor": FromGradients(1),
    "fisher": FromGradients(2),
}
_BUILT_IN = frozenset(METHODS)


class PruningLayer:
    """What a registered pruning method is given: the `name` of a weight, and the `weight` as (outputs, inputs).

    A convolution has a column for each channel at each kernel position, and is given one group at a time. Fused
    experts are given one at a time.
    """

    def __init__(self, name: str, weight: Tensor, moments: Moments | None = None, group: int = 0) -> None:
        self.name, self.weight = name, weight
        self._moments, self._group = moments, group

    def _measured(self) -> Moments:
        if self._moments is None:
            raise WorkbenchError("This method reads a layer's inputs, so register it with calibrated=True.")
        return self._moments

    @property
    def input_norms(self) -> Tensor:
        """The root mean square of each input on the calibration data."""
        return self._measured().squares_gi[self._group].sqrt()

    @property
    def gram(self) -> Tensor:
        """The Gram matrix, or layer-wise Hessian: the mean of `x xᵀ` on the calibration data, (inputs, inputs)."""
        if (gram_gii := self._measured().gram_gii()) is None:
            raise WorkbenchError(f"The Gram matrix of {self.name!r} is too large. Raise statistics_budget.")
        return gram_gii[self._group]


def register_pruning_method(
    name: str,
    score: Callable[[PruningLayer], Tensor],
    *,
    calibrated: bool = False,
    per_row: bool = False,
    refit: bool = False,
) -> None:
    """Make `prune(method=name)` zero the weights to which `score(layer)` gives the lowest scores, none negative.

    With `calibrated=True` the layer has statistics of its inputs. Then `per_row=True` takes the same share from each
    output, and `refit=True` adjusts the remaining weights and the bias as "best" does.
    """
    if not isinstance(name, str) or not name or name in _BUILT_IN:
        raise WorkbenchError(f"A pruning method needs a name of its own, and {name!r} is not one.")
    if not callable(score):
        raise WorkbenchError(f"score must be a function of a layer, but it is {score!r}.")
    if (arguments.flag("per_row", per_row) | arguments.flag("refit", refit)) > arguments.flag("calibrated", calibrated):
        raise WorkbenchError("per_row and refit are for calibrated methods. Add calibrated=True.")

    def checked(layer: PruningLayer) -> Tensor:
        try:
            scores = score(layer)
        except WorkbenchError:
            raise
        except Exception as error:
            raise WorkbenchError(f"The method {name!r} fails on {layer.name!r} ({describe_error(error)}).") from error
        if not (isinstance(scores, Tensor) and scores.shape == layer.weight.shape and bool((scores >= 0).all())):
            raise WorkbenchError(
                f"For {layer.name!r}, the method {name!r} must return scores of shape {tuple(layer.weight.shape)}, "
                "none negative or NaN."
            )
        return scores.detach().to(layer.weight).clamp(torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max)

    def from_weights(weight: Weight, seed: int) -> Tensor:
        values = torch.atleast_2d(weight.values).to(arithmetic_dtype(weight.values.dtype), copy=True)
        layout = MatmulLayout.of(values.shape, weight.axes)
        scores = layout.weight(torch.stack([checked(PruningLayer(weight.name, m)) for m in layout.matrices(values)]))
        return scores.reshape(weight.values.shape).masked_fill(weight.values == 0, 0)

    def from_inputs(task: Task) -> Solution:
        matrices = enumerate(task.weights_goi.clone())
        scores = torch.stack([checked(PruningLayer(task.use.name, each, task.moments, g)) for g, each in matrices])
        zeros_goi = task.sparsity.lowest_in_rows(scores) if per_row else task.sparsity.lowest(scores)
        if not refit:
            return zeros_goi, []
        regression = Regression(task.use, task.moments)
        return zeros_goi, regression.tensors(regression.solve(zeros_goi))

    METHODS[name] = FromInputs(from_inputs, follows_original=refit) if calibrated else FromWeights(from_weights)
