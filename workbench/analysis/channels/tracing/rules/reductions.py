"""Operators that take a sum or a statistic along some axes, normalization among them."""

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


def separate(op: OpCall, fields: list[Field], axes: Collection[int]) -> tuple[list[Field], list[Field]]:
    """The fields that lie within `axes`, and the rest. One that straddles them, as heads do, keeps their size."""
    inside, outside = [], []
    for field in fields:
        if all(axis in axes for axis in varying(field)):
            inside.append(field)
        else:
            outside += op.ledger.pin([field], axes, "it is summed together with other channels")
    return inside, outside


def _mix(op: OpCall, fields: list[Field], what: str, *, once_used: bool = False) -> None:
    op.mixed += fields
    notes = op.inexact if once_used else op.ledger.inexact
    notes += [(field, op.ledger.here(f"it crosses {what}")) for field in fields]


def _give_reduced(op: OpCall, fields: list[Field], axes: list[int]) -> None:
    keeps_axes = op.outputs[0].ndim == op.inputs[0].ndim
    op.give([field if keeps_axes else field.squeeze(tuple(axes)) for field in fields])


@rule(f"{STATISTICS} sum nansum")
def reduce(op: OpCall) -> None:
    source = op.inputs[0]
    if len(op.inputs) > 1:  # max(a, b)
        pointwise(op)
        return
    axes = op.axes(op.arg("dim"), source)
    inside, outside = separate(op, op.fields(source), axes)
    op.positions_in = inside if op.name in ("max", "min") else []
    order = op.arg("ord" if op.name == "linalg_vector_norm" else "p")
    if op.name in MIXING and not (op.name.endswith("norm") and (order is None or order > 0)):
        _mix(op, inside, "a statistic over the channels", once_used=True)
    else:  # zeros add nothing to a sum, or to a vector's length
        op.ledger.mark(Role.SUMMED, inside)
    _give_reduced(op, outside, axes)


@rule("argmax argmin median any all prod")
def pick(op: OpCall) -> None:
    source = op.inputs[0]
    axes = op.axes(op.arg("dim"), source)
    _give_reduced(op, op.pin(source, axes, f"the code takes its {op.name}"), axes)


@rule(SOFTMAXES)
def softmax(op: OpCall) -> None:
    source = op.inputs[0]
    inside, outside = separate(op, op.fields(source), op.axes(op.arg("dim"), source))
    _mix(op, inside, "a softmax")
    op.give(inside + outside)


@rule(LAYER_NORMS)
def layer_norm(op: OpCall) -> None:
    source, *affine = op.inputs
    axes = range(source.ndim - len(op.args[1]), source.ndim)
    inside, outside = separate(op, op.fields(source), axes)
    operands = [Operand(source.shape, inside + outside), *[operand(op, each, source.ndim) for each in affine]]
    op.give(align(op.ledger, operands), 0)
    _mix(op, inside, "a LayerNorm" if op.name == "native_layer_norm" else "an RMS norm")


@rule(f"{BATCH_NORMS} _native_batch_norm_legit_no_training")
def batch_norm(op: OpCall) -> None:
    source, *vectors = op.inputs
    fields = op.fields(source)
    if op.arg("training"):  # instance norm and weight standardization arrive here too
        inside, outside = separate(op, fields, [axis for axis in range(source.ndim) if axis != 1])
        _mix(op, inside, "a standardization")
        fields = inside + outside
    operands = [Operand(source.shape, fields), *[per_channel(op, each, 1, source.ndim) for each in vectors]]
    op.give(align(op.ledger, operands), 0)


@rule("native_group_norm")
def group_norm(op: OpCall) -> None:
    source, *vectors = op.inputs
    labels, others = channel_vector(op, source, 1)
    others = op.ledger.pin(others, range(2, source.ndim), "it is normalized together with the channels")
    for vector in vectors:
        op.ledger.join(labels, channel_vector(op, vector, 0)[0])
    groups, field = op.arg("group"), along(labels, 1, source.ndim)
    if groups < len(labels):
        op.ledger.balance(list(np.split(labels, groups)))
        _mix(op, [field], "a GroupNorm")
    op.give([field, *others], 0)


@rule("_weight_norm_interface")
def weight_norm(op: OpCall) -> None:
    """Zeros add nothing to a norm, so removing them is exact."""
    direction: Tensor = op.inputs[0]
    op.give(align(op.ledger, [operand(op, each, direction.ndim) for each in op.inputs]), 0)
