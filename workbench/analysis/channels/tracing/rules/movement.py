"""Operators that move elements without changing them. A field moves in the same way as its tensor."""

import itertools
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch

from workbench.analysis.channels.tracing.fields import LARGEST_FIELD, Field, along, compact, padded, reshaped, varying
from workbench.analysis.channels.tracing.op_call import BY_POSITION, OpCall, lock_everything, rule
from workbench.analysis.channels.tracing.rules.pointwise import Operand, align, channel_vector, operand, untangle

_SCRAMBLED = "it is scrambled with other axes"


@rule("view _unsafe_view _reshape_alias view_copy squeeze unsqueeze")
def reshape(op: OpCall) -> None:
    source, result = op.inputs[0], op.outputs[0]
    if result.numel() == 0:
        return
    if result.dtype != source.dtype:
        lock_everything(op)
        return
    old, new = op.shape(source), tuple(result.shape)
    fields = []
    for field in op.fields(source):
        moved = reshaped(field, old, new)
        if moved is None:
            op.ledger.lock([field], _SCRAMBLED)
        else:
            op.ledger.grid(moved)
            fields.append(moved)
    op.give(fields)


@rule("as_strided")
def restride(op: OpCall) -> None:
    source, result = op.inputs[0], op.outputs[0]
    # Pooling restrides its own result to keep a memory format. Any other use reads raw memory.
    if result is source and op.shape(source) == tuple(result.shape):
        op.give(op.fields(source))
    else:
        lock_everything(op)


@rule("permute transpose t")
def permute(op: OpCall) -> None:
    source = op.inputs[0]
    order = list(range(source.ndim))
    if op.name == "permute":
        order = op.axes(op.args[1], source)
    elif source.ndim > 1:
        first, second = op.axes(op.args[1:3] or (0, 1), source)
        order[first], order[second] = second, first
    op.give([field.transpose(order) for field in op.fields(source)])


@rule("expand")
def expand(op: OpCall) -> None:
    op.give([padded(field, op.outputs[0].ndim) for field in op.fields(op.inputs[0])])


@rule("repeat")
def repeat(op: OpCall) -> None:
    fields = [padded(field, op.outputs[0].ndim) for field in op.fields(op.inputs[0])]
    op.give(
        np.tile(field, [times if size > 1 else 1 for size, times in zip(field.shape, op.args[1], strict=True)])
        for field in fields
    )


def _piece(field: Field, axis: int, span: slice) -> Field:
    return field if field.shape[axis] == 1 else compact(field[(slice(None),) * axis + (span,)])


@rule("slice")
def take_slice(op: OpCall) -> None:
    source = op.inputs[0]
    [axis] = op.axes(op.arg("dim"), source)
    size = source.shape[axis]
    start, stop, stride = slice(op.arg("start"), op.arg("end"), op.arg("step")).indices(size)
    length, fields = stop - start, op.fields(source)
    if length <= 0:
        return
    for field in fields:
        if varying(field) != (axis,) or (length == size and stride == 1):
            continue
        labels = field.ravel()
        op.sizes += [labels[:start], labels[:stop], labels[start:], labels[stop:]]
        if stride > 1:  # every second element must stay every second
            for offset in range(1, stride):
                op.ledger.join(labels[offset::stride], labels[::stride][: len(labels[offset::stride])])
        elif length > 1 and size % length == 0 and start % length == 0:  # written as a fraction of the width, perhaps
            op.ledger.balance([labels, np.tile(labels[start:stop], size // length)])
            op.ledger.balance([labels[:start], np.tile(labels[start:stop], start // length)])
    op.give([_piece(field, axis, slice(start, stop, stride)) for field in fields])


@rule("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def split(op: OpCall) -> None:
    source = op.inputs[0]
    [axis] = op.axes(op.arg("dim"), source)
    lengths = [output.shape[axis] for output in op.outputs]
    spans = [slice(start, stop) for start, stop in itertools.pairwise([0, *itertools.accumulate(lengths)])]
    fields = op.fields(source)
    for field in fields:
        if varying(field) == (axis,):
            # Pieces of one length may come from one number, as those of chunk() do, so they must stay equal.
            alike = defaultdict(list)
            for length, span in zip(lengths, spans, strict=True):
                alike[length if op.name.endswith("sizes") else 0].append(field.ravel()[span])
            for parts in alike.values():
                op.ledger.balance(parts)
                op.sizes += parts
    for position, span in enumerate(spans):
        if lengths[position]:
            op.give([_piece(field, axis, span) for field in fields], position)


@rule("select unbind")
def select(op: OpCall) -> None:
    [axis] = op.axes(op.arg("dim"), op.inputs[0])
    op.give([field.squeeze(axis) for field in op.pin(op.inputs[0], [axis], BY_POSITION)])


@rule("cat stack")
def concatenate(op: OpCall) -> None:
    result = op.outputs[0]
    [axis] = op.axes(op.arg("dim"), result)
    tensors = [tensor for tensor in op.args[0] if tensor.numel()]
    parts = [operand(op, tensor, tensor.ndim) for tensor in tensors]
    if op.name == "stack":
        op.give([np.expand_dims(field, axis) for field in align(op.ledger, parts)] if parts else [])
        return
    parts = [Operand(shape, untangle(op.ledger, fields, [axis])) for shape, fields in parts]
    lengthwise = [next((field for field in fields if field.shape[axis] > 1), None) for _, fields in parts]
    patterns = {varying(field) for field in lengthwise if field is not None}
    grids = patterns - {(axis,)}
    if grids and (len(patterns) > 1 or any(field is None for field in lengthwise)):
        parts = [Operand(shape, op.ledger.pin(fields, [axis], _SCRAMBLED)) for shape, fields in parts]
        patterns = grids = set()
    crosswise = []
    spoken_for = {axis}.union(*grids)
    for shape, fields in parts:
        flattened = [1 if dim in spoken_for else size for dim, size in enumerate(shape)]
        crosswise.append(Operand(flattened, [field for field in fields if field.shape[axis] == 1]))
    fields = align(op.ledger, crosswise)
    if patterns:
        pieces = [
            along(np.zeros(tensor.shape[axis], np.int32), axis, result.ndim) if field is None else field
            for tensor, field in zip(tensors, lengthwise, strict=True)
        ]
        fields.append(np.concatenate(pieces, axis))
        op.ledger.grid(fields[-1])
    op.give(fields)


@rule("glu")
def gate_by_half(op: OpCall) -> None:
    [axis] = op.axes(op.arg("dim"), op.inputs[0])
    fields = []
    for field in op.fields(op.inputs[0]):
        if field.shape[axis] > 1:
            field, gates = np.split(field, 2, axis)
            op.ledger.join(field, gates)
        fields.append(field)
    op.give(fields)


def _replay(op: OpCall, fields: list[Field], move: Callable[[torch.Tensor], torch.Tensor]) -> list[Field]:
    """Run an operator on the fields themselves."""
    if max(op.inputs[0].numel(), op.outputs[0].numel()) > 8 * LARGEST_FIELD:
        op.ledger.lock(fields, _SCRAMBLED)
        return []
    moved = []
    for field in fields:
        # Several of these operators have no integer kernel. A double holds any label exactly.
        spread = torch.from_numpy(field.astype(np.float64)).expand(op.inputs[0].shape)
        moved.append(compact(move(spread).numpy().astype(np.int32)))
        op.ledger.grid(moved[-1])
    return moved


@rule("pixel_shuffle pixel_unshuffle channel_shuffle native_channel_shuffle")
def shuffle(op: OpCall) -> None:
    source = op.inputs[0]
    pixels = range(source.ndim - 2 if op.name.startswith("pixel") else 2, source.ndim)
    fields = op.pin(source, pixels, _SCRAMBLED)
    if op.name.endswith("channel_shuffle"):
        for field in fields:
            if varying(field) == (1,):
                op.ledger.join(field.reshape(op.args[1], -1), field.reshape(op.args[1], -1)[:1])
    moved = _replay(op, fields, lambda spread: op.operator(spread, *op.args[1:]))
    op.give(op.ledger.pin(moved, pixels, _SCRAMBLED))


@rule("view_as_real")
def split_complex(op: OpCall) -> None:
    op.give([field[..., None] for field in op.fields(op.inputs[0])])


@rule("view_as_complex")
def merge_complex(op: OpCall) -> None:
    op.give([field[..., 0] for field in op.pin(op.inputs[0], [-1], BY_POSITION)])


@rule("_thnn_fused_lstm_cell _thnn_fused_gru_cell")
def recurrent_cell(op: OpCall) -> None:
    """What a GPU runs for one step of an LSTM or a GRU. Each hidden unit has one position in every gate."""
    state = op.args[2]
    hidden, batch = channel_vector(op, state, 1)
    for tensor in op.inputs:
        gates = channel_vector(op, tensor, tensor.ndim - 1)[0].reshape(-1, len(hidden))
        op.ledger.join(gates, hidden[None])
    for position in range(len(op.outputs) - 1):  # the last output is scratch space
        op.give([hidden[None], *batch], position)
