"""Operators that combine the elements at the same position, and tensor factories."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.analysis.channels.tracing.fields import Field, along, padded, varying
from workbench.analysis.channels.tracing.ledger import FIXED, Ledger, Role
from workbench.analysis.channels.tracing.op_call import OpCall, rule

_TANGLED = "it shares an axis with other channels"


class Operand(NamedTuple):
    shape: Sequence[int]
    fields: list[Field]


def operand(op: OpCall, tensor: Tensor, ndim: int) -> Operand:
    """A tensor as broadcasting sees it. An axis that was only expanded fits any size, so it counts as 1."""
    shape = list(tensor.shape)
    if tensor.layout is torch.strided and 0 in (strides := tensor.stride()):
        shape = [size if stride else 1 for size, stride in zip(shape, strides, strict=True)]
    return Operand([1] * (ndim - len(shape)) + shape, [padded(field, ndim) for field in op.fields(tensor)])


def align(ledger: Ledger, operands: Sequence[Operand]) -> list[Field]:
    """Join what lines up when the operands are broadcast together, and return the fields of the result."""
    covered = [{axis for field in fields for axis in varying(field)} for _, fields in operands]
    fixed = {
        axis
        for (shape, _), own in zip(operands, covered, strict=True)
        for axis, size in enumerate(shape)
        if size > 1 and axis not in own
    }
    result: list[Field] = []
    for position, (_, fields) in enumerate(operands):
        if not fixed.isdisjoint(covered[position]):
            fields = ledger.pin(fields, fixed, FIXED)
        if len(fields) > 1:
            contested = set().union(*covered[:position], *covered[position + 1 :])
            fields = untangle(ledger, fields, contested)
        earlier, added = result, []
        for field in fields:
            earlier, kept = _absorb(ledger, earlier, field)
            added += kept
        result = earlier + added
    return result


def _absorb(ledger: Ledger, earlier: list[Field], field: Field) -> tuple[list[Field], list[Field]]:
    """Relate one field to those of earlier operands. Returns which of those stay, and it too if it stays."""
    axes, stay, kept = set(varying(field)), [], [field]
    for other in earlier:
        others = set(varying(other))
        if axes.isdisjoint(others):
            stay.append(other)
        elif axes == others:
            ledger.join(other, field)
            if other.flat[0] < ledger.owned:
                stay.append(other)
                kept = []
        elif axes < others:
            ledger.defer_join(other, field)
            stay.append(other)
            kept = []
        elif others < axes:
            ledger.defer_join(field, other)
        else:
            ledger.lock([field, other], _TANGLED)
            kept = []
    return stay, kept


def untangle(ledger: Ledger, fields: list[Field], axes: Collection[int]) -> list[Field]:
    """Leave one field on each of `axes`, where a reshape has merged several: the finest that a weight owns."""
    for axis in axes:
        rivals = [field for field in fields if field.shape[axis] > 1]
        if len(rivals) > 1:
            winner = max(rivals, key=lambda field: (field.flat[0] < ledger.owned, len(np.unique(field))))
            fields = [winner, *ledger.pin([field for field in fields if field is not winner], [axis], _TANGLED)]
    return fields


def channel_vector(op: OpCall, tensor: Tensor, axis: int) -> tuple[Field, list[Field]]:
    """The labels along one axis (0 where there are none), and the tensor's other fields."""
    on_axis, others = [], []
    for field in untangle(op.ledger, op.fields(tensor), [axis]):
        if field.shape[axis] > 1 and field.size == field.shape[axis]:
            on_axis.append(field)
        else:
            others += op.ledger.pin([field], [axis], _TANGLED)
    return on_axis[0].ravel() if on_axis else np.zeros(tensor.shape[axis], np.int32), others


def per_channel(op: OpCall, tensor: Tensor, axis: int, ndim: int) -> Operand:
    """A vector, such as a bias, that is applied along `axis`."""
    shape = [1] * ndim
    shape[axis] = tensor.numel()
    return Operand(shape, [along(field, axis, ndim) for field in op.fields(tensor)])


# Operators that PyTorch tags as pointwise come here without being listed.
@rule(
    "add sub rsub mul div copy fill masked_fill where lerp pow addcmul addcdiv floor_divide and or xor iand ior ixor "
    "_prelu_kernel rrelu_with_noise complex polar eq ne lt le gt ge"
)
def pointwise(op: OpCall) -> None:
    sources = [tensor for tensor in op.inputs if tensor.ndim]
    if len(sources) == 1 and sources[0].ndim == op.outputs[0].ndim:
        op.give(op.fields(sources[0]))
        return
    ndim = op.outputs[0].ndim
    fields = align(op.ledger, [operand(op, tensor, ndim) for tensor in sources])
    if op.name not in ("mul", "div") and all(op.is_weight(tensor) for tensor in sources):
        op.ledger.mark(Role.SUMMED, fields)
    op.give(fields)


@rule(
    "alias detach clone _to_copy lift_fresh lift_fresh_copy zeros_like ones_like empty_like full_like rand_like "
    "randn_like zero bernoulli uniform normal exponential native_dropout hardswish hardsigmoid hardtanh hardshrink "
    "softshrink leaky_relu elu celu gelu silu mish relu softplus threshold log_sigmoid_forward _conj _neg_view"
)
def unchanged(op: OpCall) -> None:
    if len(op.inputs) != 1:
        pointwise(op)
    else:
        op.give(op.fields(op.inputs[0]), 0)


@rule(
    "zeros ones empty full rand randn empty_strided new_zeros new_ones new_empty new_full new_empty_strided "
    "scalar_tensor"
)
def tensor_factory(op: OpCall) -> None:
    """A new tensor is as large as the code asks, so its axes may shrink with those that they are combined with."""
    op.give(op.ledger.label(op.outputs[0].shape))


@rule("_local_scalar_dense is_same_size _assert_async _assert_tensor_metadata")
def no_dataflow(op: OpCall) -> None:
    """No channel passes from their inputs to their outputs."""
