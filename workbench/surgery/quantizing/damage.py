"""How much rounding each weight alone would move the output, at each number of bits.

It is a second-order estimate: the squared rounding error of each entry, times the mean square of its input and the
Fisher information of its output. So one forward and one backward pass serve every layer and width.
"""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.analysis.calibration.fisher import estimate_fisher
from workbench.analysis.calibration.products import MatmulLayout
from workbench.analysis.calibration.sweep import Sweep
from workbench.analysis.calibration.use_tracing import trace_weight_uses
from workbench.analysis.channels.ranking import batches_to_rank_on
from workbench.analysis.measure.calibration_data import Batch, Calibration, calibration_of
from workbench.analysis.measure.metric import fingerprint
from workbench.analysis.measure.stand_ins import example_batch
from workbench.base.progress import progress
from workbench.model.running.context import ModelContext
from workbench.model.running.snapshot import Snapshot
from workbench.model.state.grid import Scheme
from workbench.surgery.quantizing.deferred import require_finite
from workbench.tensors.deferred import values_of

CALIBRATION = "the calibration data"
_SAMPLES, _FEW_SAMPLES, _ELEMENTS = 64, 16, 4096  # mean squares need no more: many samples, or a few long ones


class _Importance(NamedTuple):
    layout: MatmulLayout
    outputs_go: Tensor
    inputs_gi: Tensor


class Sensitivity(NamedTuple):
    weights: dict[str, _Importance]  # those that the data reached, through a plain product
    sources: tuple[str, ...]  # none if there was no data
    notes: list[str]


class _KeptSensitivity:
    conditions: Hashable = None
    sensitivity: Sensitivity | None = None


def sensitivity_of(context: ModelContext, weights: Mapping[str, Tensor]) -> Sensitivity:
    """On the calibration data, or else on what `slim` would rank by. It is kept until the model or the data change."""
    kept = context.attachment(_KeptSensitivity)
    conditions = (fingerprint(context), calibration_of(context), context.example, *weights)
    if kept.sensitivity is None or kept.conditions != conditions:
        kept.sensitivity, kept.conditions = _measure(context, weights), conditions
    return kept.sensitivity


def _measure(context: ModelContext, weights: Mapping[str, Tensor]) -> Sensitivity:
    notes: list[str] = []
    sources: tuple[str, ...] = (CALIBRATION,)
    if (calibration := calibration_of(context)) is None:
        stand_ins: dict[str, Batch] = {}
        why = "there are no example inputs"
        if any(each.is_meta for each in context.model.parameters()):
            why = "the model is still in its checkpoint"
        elif context.example is not None:
            stand_ins, why = batches_to_rank_on(example_batch(context, "average_bits"), context, insist=False)
        if not stand_ins:
            note = f"The bits went by the weights' own rounding error, since {why}. wb.calibrate(batches) does better."
            return Sensitivity({}, (), [note])
        calibration, sources = Calibration(tuple(stand_ins.values()), across_ranks=False), tuple(stand_ins)
    snapshot, found = Snapshot(context.model), {}
    execution = trace_weight_uses(snapshot, weights, calibration)
    fisher = estimate_fisher(snapshot, execution.uses, calibration, notes)
    sweep = Sweep(snapshot, execution, _thinned(calibration), [])
    with sweep.uses("Measuring sensitivity") as uses:
        for use in uses:
            inputs_gi = sweep.moments(use, gram=False).squares_gi.float()
            if (outputs_go := fisher.channels.get(id(use.weight))) is None:  # then the relative error of its output
                outputs_go = torch.ones(use.layout.groups, use.layout.outputs, device=inputs_gi.device)
                outputs_go /= max(_weighted(_Importance(use.layout, outputs_go, inputs_gi), use.weight), 1e-30)
            if not use.has_other_readers and outputs_go.any():
                found[use.name] = _Importance(use.layout, outputs_go, inputs_gi)
    return Sensitivity(found, sources, notes)


def _thinned(calibration: Calibration) -> Calibration:
    """Evenly spaced batches, since the data may be sorted."""
    samples = sum(batch.samples for batch in calibration.batches)
    elements = sum(batch.elements for batch in calibration.batches)
    step = max(1, samples // _SAMPLES, min(samples // _FEW_SAMPLES, elements // _ELEMENTS))
    return dataclasses.replace(calibration, batches=calibration.batches[::step])


def _weighted(importance: _Importance, values: Tensor) -> float:
    layout, outputs_go, inputs_gi = importance
    squares_goi = layout.matrices(values.detach().float()).square()
    return float(((squares_goi @ inputs_gi[:, :, None])[:, :, 0] * outputs_go).sum())


def damages(
    weights: Mapping[str, Tensor], schemes: Mapping[str, Sequence[Scheme]], sensitivity: Sensitivity
) -> dict[str, list[float]]:
    """For each scheme of each weight that was measured. With no data, it is the relative squared error of each."""
    names, found = list(sensitivity.weights if sensitivity.sources else weights), {}
    with progress("Trying each width", len(names)) as step:
        for name in names:
            weight = values_of(weights[name]).detach()  # it may still be in its checkpoint
            require_finite(name, weight)
            errors = (scheme.fit(weight).rounded(weight).float() - weight for scheme in schemes[name])
            if sensitivity.sources:
                found[name] = [_weighted(sensitivity.weights[name], error) for error in errors]
            else:
                size = float(weight.float().square().sum()) or 1
                found[name] = [float(error.square().sum()) / size for error in errors]
            step()
    return found
