"""Operators that take a sum or a statistic along some axes, normalisation among them."""

from collections.abc import Collection

import numpy as np
from torch import Tensor

from workbench.analysis.channels.tracing.fields import Field, along, varying
from workbench.analysis.channels.tracing.ledger import Role
from workbench.analysis.channels.tracing.op_call import OpCall, rule
from workbench.analysis.channels.tracing.rules.pointwise import (
    Operand,
    align,
    channel_vector,
    operand,
    per_channel,
    pointwise,
)

STATISTICS = "mean var std var_mean std_mean max min amax amin logsumexp linalg_vector_norm norm"
SOFTMAXES = "_softmax _safe_softmax _log_softmax"
LAYER_NORMS = "native_layer_norm _fused_rms_norm"
BATCH_NORMS = "native_batch_norm _native_batch_norm_legit cudnn_batch_norm miopen_batch_norm"
# The operators whose result changes when zeros are removed from the axes that they work along.
MIXING = frozenset(f"{STATISTICS} {SOFTMAXES} {LAYER_NORMS} {BATCH_NORMS} native_group_norm".split())


def separate(step: OpCall, fields: list[Field], axes: Collection[int]) -> tuple[list[Field], list[Field]]:
    """The fields that lie within `axes`, and the rest. One that straddles them, as heads do, keeps their size."""
    inside, outside = [], []
    for field in fields:
        if all(axis in axes for axis in varying(field)):
            inside.append(field)
        else:
            outside += step.ledger.pin([field], axes, "it is summed together with other channels")
    return inside, outside


def _mix(step: OpCall, fields: list[Field], what: str, *, once_used: bool = False) -> None:
    step.mixed += fields
    notes = step.inexact if once_used else step.ledger.inexact
    notes += [(field, step.ledger.here(f"it crosses {what}")) for field in fields]


def _give_reduced(step: OpCall, fields: list[Field], axes: list[int]) -> None:
    keeps_axes = step.outputs[0].ndim == step.inputs[0].ndim
    step.give([field if keeps_axes else field.squeeze(tuple(axes)) for field in fields])


@rule(f"{STATISTICS} sum nansum")
def reduce(step: OpCall) -> None:
    source = step.inputs[0]
    if len(step.inputs) > 1:  # max(a, b)
        pointwise(step)
        return
    axes = step.axes(step.arg("dim"), source)
    inside, outside = separate(step, step.fields(source), axes)
    step.positions_in = inside if step.name in ("max", "min") else []
    order = step.arg("ord" if step.name == "linalg_vector_norm" else "p")
    if step.name in MIXING and not (step.name.endswith("norm") and (order is None or order > 0)):
        _mix(step, inside, "a statistic over the channels", once_used=True)
    else:  # zeros add nothing to a sum, or to a vector's length
        step.ledger.mark(Role.SUMMED, inside)
    _give_reduced(step, outside, axes)


@rule("argmax argmin median any all prod")
def pick(step: OpCall) -> None:
    source = step.inputs[0]
    axes = step.axes(step.arg("dim"), source)
    _give_reduced(step, step.pin(source, axes, f"the code takes its {step.name}"), axes)


@rule(SOFTMAXES)
def softmax(step: OpCall) -> None:
    source = step.inputs[0]
    inside, outside = separate(step, step.fields(source), step.axes(step.arg("dim"), source))
    _mix(step, inside, "a softmax")
    step.give(inside + outside)


@rule(LAYER_NORMS)
def layer_norm(step: OpCall) -> None:
    source, *affine = step.inputs
    axes = range(source.ndim - len(step.args[1]), source.ndim)
    inside, outside = separate(step, step.fields(source), axes)
    operands = [Operand(source.shape, inside + outside), *[operand(step, each, source.ndim) for each in affine]]
    step.give(align(step.ledger, operands), 0)
    _mix(step, inside, "a LayerNorm" if step.name == "native_layer_norm" else "an RMS norm")


@rule(f"{BATCH_NORMS} _native_batch_norm_legit_no_training")
def batch_norm(step: OpCall) -> None:
    source, *vectors = step.inputs
    fields = step.fields(source)
    if step.arg("training"):  # instance norm and weight standardisation arrive here too
        inside, outside = separate(step, fields, [axis for axis in range(source.ndim) if axis != 1])
        _mix(step, inside, "a standardisation")
        fields = inside + outside
    operands = [Operand(source.shape, fields), *[per_channel(step, each, 1, source.ndim) for each in vectors]]
    step.give(align(step.ledger, operands), 0)


@rule("native_group_norm")
def group_norm(step: OpCall) -> None:
    source, *vectors = step.inputs
    labels, others = channel_vector(step, source, 1)
    others = step.ledger.pin(others, range(2, source.ndim), "it is normalised together with the channels")
    for vector in vectors:
        step.ledger.join(labels, channel_vector(step, vector, 0)[0])
    groups, field = step.arg("group"), along(labels, 1, source.ndim)
    if groups < len(labels):
        step.ledger.balance(list(np.split(labels, groups)))
        _mix(step, [field], "a GroupNorm")
    step.give([field, *others], 0)


@rule("_weight_norm_interface")
def weight_norm(step: OpCall) -> None:
    """Zeros add nothing to a norm, so removing them is exact."""
    direction: Tensor = step.inputs[0]
    step.give(align(step.ledger, [operand(step, each, direction.ndim) for each in step.inputs]), 0)
