"""Operators that look elements up by index. The indexed axis keeps its size; the others pass through."""

import numpy as np
from torch import Tensor

from workbench.analysis.channels.tracing.fields import Field, padded
from workbench.analysis.channels.tracing.ledger import Role
from workbench.analysis.channels.tracing.op_call import OpCall, rule
from workbench.analysis.channels.tracing.rules.pointwise import Operand, align, operand

_INDEXED = "it is looked up by index"


def _lock_indices(op: OpCall, indices: list[Tensor]) -> None:
    for index in indices:
        op.ledger.lock(op.fields(index), "it is used as an index")


@rule("embedding")
def embedding(op: OpCall) -> None:
    table, indices = op.args[:2]
    _lock_indices(op, [indices])
    columns = op.pin(table, [0], _INDEXED)
    op.ledger.mark(Role.PRODUCED, columns)
    op.give([padded(field.ravel(), op.outputs[0].ndim) for field in columns])


@rule("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(op: OpCall) -> None:
    _lock_indices(op, op.inputs[1:])
    columns = op.pin(op.inputs[0], [0], _INDEXED)
    op.ledger.mark(Role.PRODUCED, columns)
    op.give(columns, 0)


@rule("index_select")
def index_select(op: OpCall) -> None:
    source, dim, index = op.args[:3]
    _lock_indices(op, [index])
    op.give(op.pin(source, op.axes(dim, source), _INDEXED))


def _looked_up(op: OpCall) -> tuple[list[Field], int, list[int]]:
    """For `source[indices]`: its fields, its number of axes, and the axes that the indices make."""
    source, indices = op.args[:2]
    given = [index for index in indices if index is not None]
    _lock_indices(op, given)
    taken: list[int] = []
    axis = made = 0
    for index in indices:
        is_mask = index is not None and (index.dtype.itemsize == 1 and not index.dtype.is_signed)
        width = index.ndim if is_mask else 1
        if index is not None:
            taken += range(axis, axis + width)
            made = max(made, 1 if is_mask else index.ndim)
        axis += width
    # As in NumPy, the new axes replace the indexed ones if those are adjacent, and otherwise come first.
    start = taken[0] if taken[-1] - taken[0] == len(taken) - 1 else 0
    new_axes = list(range(start, start + made))
    fields = [np.expand_dims(field.squeeze(tuple(taken)), new_axes) for field in op.pin(source, taken, _INDEXED)]
    return fields, source.ndim - len(taken) + made, new_axes


@rule("index _unsafe_index")
def index(op: OpCall) -> None:
    op.give(_looked_up(op)[0])


@rule("index_put _index_put_impl")
def index_put(op: OpCall) -> None:
    target, _, values = op.args[:3]
    fields, ndim, new_axes = _looked_up(op)
    if values.ndim > ndim:
        op.ledger.lock([*fields, *op.fields(values)], _INDEXED)
        return
    shape = [2] * ndim  # any size above 1 says that an axis without a field is fixed
    written = operand(op, values, ndim)
    align(
        op.ledger,
        [Operand(shape, fields), Operand(written.shape, op.ledger.pin(written.fields, new_axes, _INDEXED))],
    )
    op.give(op.fields(target))


@rule("index_add index_copy index_fill")
def index_write(op: OpCall) -> None:
    target, dim, indices, *rest = op.args
    _lock_indices(op, [indices])
    axes = op.axes(dim, target)
    tensors = [target, *[value for value in rest[:1] if isinstance(value, Tensor) and value.ndim]]
    op.give(align(op.ledger, [Operand(tensor.shape, op.pin(tensor, axes, _INDEXED)) for tensor in tensors]))


@rule("gather scatter scatter_add scatter_reduce")
def gather(op: OpCall) -> None:
    source, dim, indices = op.args[:3]
    axes = op.axes(dim, source)
    # An index may be smaller than its source on any axis. It then takes the leading positions.
    axes += [axis for axis in range(source.ndim) if len({tensor.shape[axis] for tensor in op.inputs}) > 1]
    operands = []
    for tensor in op.inputs:
        shape, fields = operand(op, tensor, indices.ndim)
        operands.append(Operand(shape, op.ledger.pin(fields, axes, _INDEXED)))
    op.give(align(op.ledger, operands))


@rule("masked_scatter")
def masked_scatter(op: OpCall) -> None:
    """Models use this to write whole rows, such as image features among token embeddings."""
    target, mask, rows = op.args[:3]
    shape, fields = operand(op, mask, target.ndim)
    if not (target.ndim and rows.ndim and shape[-1] == 1 and rows.shape[-1] == target.shape[-1]):
        op.ledger.lock([field for tensor in op.inputs for field in op.fields(tensor)], _INDEXED)
        return
    op.ledger.lock(fields, _INDEXED)
    operands = []
    for tensor in (target, rows):
        columns = op.pin(tensor, range(tensor.ndim - 1), _INDEXED)
        operands.append(Operand([tensor.shape[-1]], [field.ravel() for field in columns]))
    op.give([padded(field, target.ndim) for field in align(op.ledger, operands)])
