"""Operators that look elements up by index. The indexed axis keeps its size; the others pass through."""

import numpy as np
from torch import Tensor

from workbench.analysis.channels.tracing.fields import Field, padded
from workbench.analysis.channels.tracing.ledger import Role
from workbench.analysis.channels.tracing.op_call import OpCall, rule
from workbench.analysis.channels.tracing.rules.pointwise import Operand, align, operand

_INDEXED = "it is looked up by index"


def _lock_indices(step: OpCall, indices: list[Tensor]) -> None:
    for index in indices:
        step.ledger.lock(step.fields(index), "it is used as an index")


@rule("embedding")
def embedding(step: OpCall) -> None:
    table, indices = step.args[:2]
    _lock_indices(step, [indices])
    columns = step.pin(table, [0], _INDEXED)
    step.ledger.mark(Role.PRODUCED, columns)
    step.give([padded(field.ravel(), step.outputs[0].ndim) for field in columns])


@rule("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(step: OpCall) -> None:
    _lock_indices(step, step.inputs[1:])
    columns = step.pin(step.inputs[0], [0], _INDEXED)
    step.ledger.mark(Role.PRODUCED, columns)
    step.give(columns, 0)


@rule("index_select")
def index_select(step: OpCall) -> None:
    source, dim, index = step.args[:3]
    _lock_indices(step, [index])
    step.give(step.pin(source, step.axes(dim, source), _INDEXED))


def _looked_up(step: OpCall) -> tuple[list[Field], int, list[int]]:
    """For `source[indices]`: its fields, its number of axes, and the axes that the indices make."""
    source, indices = step.args[:2]
    given = [index for index in indices if index is not None]
    _lock_indices(step, given)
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
    fields = [np.expand_dims(field.squeeze(tuple(taken)), new_axes) for field in step.pin(source, taken, _INDEXED)]
    return fields, source.ndim - len(taken) + made, new_axes


@rule("index _unsafe_index")
def index(step: OpCall) -> None:
    step.give(_looked_up(step)[0])


@rule("index_put _index_put_impl")
def index_put(step: OpCall) -> None:
    target, _, values = step.args[:3]
    fields, ndim, new_axes = _looked_up(step)
    if values.ndim > ndim:
        step.ledger.lock([*fields, *step.fields(values)], _INDEXED)
        return
    shape = [2] * ndim  # any size above 1 says that an axis without a field is fixed
    written = operand(step, values, ndim)
    align(
        step.ledger,
        [Operand(shape, fields), Operand(written.shape, step.ledger.pin(written.fields, new_axes, _INDEXED))],
    )
    step.give(step.fields(target))


@rule("index_add index_copy index_fill")
def index_write(step: OpCall) -> None:
    target, dim, indices, *rest = step.args
    _lock_indices(step, [indices])
    axes = step.axes(dim, target)
    tensors = [target, *[value for value in rest[:1] if isinstance(value, Tensor) and value.ndim]]
    step.give(align(step.ledger, [Operand(tensor.shape, step.pin(tensor, axes, _INDEXED)) for tensor in tensors]))


@rule("gather scatter scatter_add scatter_reduce")
def gather(step: OpCall) -> None:
    source, dim, indices = step.args[:3]
    axes = step.axes(dim, source)
    # An index may be smaller than its source on any axis. It then takes the leading positions.
    axes += [axis for axis in range(source.ndim) if len({tensor.shape[axis] for tensor in step.inputs}) > 1]
    operands = []
    for tensor in step.inputs:
        shape, fields = operand(step, tensor, indices.ndim)
        operands.append(Operand(shape, step.ledger.pin(fields, axes, _INDEXED)))
    step.give(align(step.ledger, operands))


@rule("masked_scatter")
def masked_scatter(step: OpCall) -> None:
    """Models use this to write whole rows, such as image features among token embeddings."""
    target, mask, rows = step.args[:3]
    shape, fields = operand(step, mask, target.ndim)
    if not (target.ndim and rows.ndim and shape[-1] == 1 and rows.shape[-1] == target.shape[-1]):
        step.ledger.lock([field for tensor in step.inputs for field in step.fields(tensor)], _INDEXED)
        return
    step.ledger.lock(fields, _INDEXED)
    operands = []
    for tensor in (target, rows):
        columns = step.pin(tensor, range(tensor.ndim - 1), _INDEXED)
        operands.append(Operand([tensor.shape[-1]], [field.ravel() for field in columns]))
    step.give([padded(field, target.ndim) for field in align(step.ledger, operands)])
