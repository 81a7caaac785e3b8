"""Scores units by what they pass on to the layers that read them, in a run of the model."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.analysis.calibration.products import Intercepting, Product
from workbench.analysis.channels.analysis import Analysis
from workbench.analysis.channels.grouping import CoupledGroup
from workbench.analysis.channels.scores import Scores
from workbench.analysis.measure.calibration_data import Batch
from workbench.analysis.measure.outputs import predictions
from workbench.analysis.measure.padding import Padding
from workbench.analysis.measure.stand_ins import main_input
from workbench.model.running.observing import observing
from workbench.model.running.snapshot import Snapshot
from workbench.tensors.casting import widened

_FEWEST_ROWS = 8  # on fewer, a unit that matters is too likely to be silent throughout
_MASSIVE = 10  # times the median: an output this large keeps its unit, whatever the gradient says
WeightColumn = tuple[str, int]  # a weight's name and its input axis


class Activations:
    """Statistics for each input channel of the weights that read the model's groups."""

    def __init__(self, analysis: Analysis) -> None:
        tensors = analysis.runnable.tensors
        self._names = {id(tensors[axis.tensor]): axis.tensor for group in analysis.groups for axis in group.readers}
        self._rows: dict[WeightColumn, int] = defaultdict(int)
        self._outputs: dict[WeightColumn, Any] = defaultdict(float)  # of activation times outgoing weights, squared
        self._effects: dict[WeightColumn, list[Tensor]] = defaultdict(
            list
        )  # activation times gradient, for each sample

    def add(self, model: nn.Module, batch: Batch) -> None:
        snapshot = Snapshot(model)
        with observing(snapshot.instance()), self._recording(snapshot, batch):
            batch.example.call(snapshot.root)

    def add_text(self, model: nn.Module, batch: Batch) -> None:
        """For a causal LM, with a backward pass of the next-token loss. Its weights get no gradients."""
        snapshot, leaves = Snapshot(model), []

        def as_leaf(_: nn.Module, forward: Callable[..., Tensor], args: Any, kwargs: Any) -> Tensor:
            leaves.append(forward(*args, **kwargs).detach().requires_grad_())
            return leaves[-1].clone()

        root: Any = snapshot.root
        with observing(snapshot.instance({root.get_input_embeddings(): as_leaf}), gradients=True):
            with self._recording(snapshot, batch):
                loss = next_token_losses(root, batch).sum()
            if leaves:
                torch.autograd.grad(loss, leaves, allow_unused=True)

    def _recording(self, snapshot: Snapshot, batch: Batch) -> Intercepting:
        def record(product: Product, compute: Callable[[], Tensor]) -> Tensor:
            layout, given = product.layout, product.input
            key = self._names[id(product.weight)], layout.axes.inputs
            rows_rgc = _rows(product, given.detach(), batch.padding)
            weights_goi = layout.matrices(product.weight.detach())[product.part]
            norms_gi = torch.linalg.vector_norm(weights_goi, dim=1, dtype=rows_rgc.dtype)
            squares_gc = norms_gi.square().unflatten(1, (-1, layout.channels)).sum(1)
            self._rows[key] += len(rows_rgc)
            self._outputs[key] += (rows_rgc.square().sum(0) * squares_gc).sum(0)

            def on_gradient(gradient: Tensor) -> None:
                ids = main_input(batch.example)
                assert ids is not None
                effects_rc = (_rows(product, given.detach()) * _rows(product, gradient)).sum(1)
                # An expert's rows are not whole samples, and go in parts of the same length.
                self._effects[key].append(torch.stack([each.sum(0) for each in effects_rc.split(ids.shape[1])]).cpu())

            if given.requires_grad:
                given.register_hook(on_gradient)
            return compute()

        return Intercepting(snapshot.owners, self._names, record)

    def scores(self, analysis: Analysis, group: CoupledGroup) -> Scores | None:
        """None if the run did not show enough of the group."""
        outputs, fisher = np.zeros((2, analysis.units.count))
        is_read = np.zeros(analysis.units.count, bool)
        for axis in group.readers:
            key, units = (axis.tensor, axis.dim), analysis.units_along(axis)
            if self._rows[key] < _FEWEST_ROWS or len(self._outputs[key]) != len(units):
                continue
            is_read[units] = True
            np.add.at(outputs, units, self._outputs[key].cpu().numpy() / self._rows[key])
            if self._effects[key]:
                effects_sc, (each, owners) = (
                    torch.cat(self._effects[key]).numpy(),
                    np.unique(units, return_inverse=True),
                )
                effects_us = np.zeros((len(each), len(effects_sc)))
                np.add.at(effects_us, owners, effects_sc.T)
                fisher[each] += np.square(effects_us).sum(1)
        outputs, fisher = outputs[group.units], fisher[group.units]
        if not (is_read[group.units].all() and np.isfinite(outputs).all() and outputs.any()):
            return None
        squares = _relative(outputs)
        if np.isfinite(fisher).all() and fisher.any():
            # Activations miss small signals that the loss depends on, so the Fisher information leads. But a gradient
            # can miss massive activations, which saturate a norm or a softmax.
            squares = _relative(fisher) + squares / _MASSIVE**2
        scores: Scores = np.log1p(np.sqrt(squares))  # compressed, so that a few units do not skew a global ranking
        return scores


def _relative(values: Scores) -> Scores:
    return values / float(np.median(values) or values.mean())


def _rows(product: Product, values: Tensor, padding: Padding | None = None) -> Tensor:
    """(rows without padding, groups, channels) of anything in the shape of the product's input."""
    values = widened(values)
    real = None
    if product.options is not None:
        values = values.movedim(1 - len(product.layout.shape), -1)
    elif padding and not product.layout.is_stack:
        real = padding.real_rows(values.shape[:-1], in_decoder=False)
    rows = values.reshape(-1, values.shape[-1] // product.layout.channels, product.layout.channels)
    return rows if real is None else rows[real.to(rows.device)]


def next_token_losses(root: nn.Module, batch: Batch) -> Tensor:
    """One for each real token that follows another."""
    ids = main_input(batch.example)
    assert ids is not None
    logits = predictions(root, batch.example.call(root), Padding())[0].rows.unflatten(0, ids.shape)
    real = next(iter(batch.padding.masks), torch.ones_like(ids, dtype=torch.bool)).to(logits.device)
    pairs = real[:, :-1] & real[:, 1:]
    return F.cross_entropy(logits[:, :-1][pairs].float(), ids.to(logits.device)[:, 1:][pairs].long(), reduction="none")
