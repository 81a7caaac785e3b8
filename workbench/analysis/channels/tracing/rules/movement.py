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
def reshape(step: OpCall) -> None:
    source, result = step.inputs[0], step.outputs[0]
    if result.numel() == 0:
        return
    if result.dtype != source.dtype:
        lock_everything(step)
        return
    old, new = step.shape(source), tuple(result.shape)
    fields = []
    for field in step.fields(source):
        moved = reshaped(field, old, new)
        if moved is None:
            step.ledger.lock([field], _SCRAMBLED)
        else:
            step.ledger.grid(moved)
            fields.append(moved)
    step.give(fields)


@rule("as_strided")
def restride(step: OpCall) -> None:
    source, result = step.inputs[0], step.outputs[0]
    # Pooling restrides its own result to keep a memory format. Any other use reads raw memory.
    if result is source and step.shape(source) == tuple(result.shape):
        step.give(step.fields(source))
    else:
        lock_everything(step)


@rule("permute transpose t")
def permute(step: OpCall) -> None:
    source = step.inputs[0]
    order = list(range(source.ndim))
    if step.name == "permute":
        order = step.axes(step.args[1], source)
    elif source.ndim > 1:
        first, second = step.axes(step.args[1:3] or (0, 1), source)
        order[first], order[second] = second, first
    step.give([field.transpose(order) for field in step.fields(source)])


@rule("expand")
def expand(step: OpCall) -> None:
    step.give([padded(field, step.outputs[0].ndim) for field in step.fields(step.inputs[0])])


@rule("repeat")
def repeat(step: OpCall) -> None:
    fields = [padded(field, step.outputs[0].ndim) for field in step.fields(step.inputs[0])]
    step.give(
        np.tile(field, [times if size > 1 else 1 for size, times in zip(field.shape, step.args[1], strict=True)])
        for field in fields
    )


def _piece(field: Field, axis: int, span: slice) -> Field:
    return field if field.shape[axis] == 1 else compact(field[(slice(None),) * axis + (span,)])


@rule("slice")
def take_slice(step: OpCall) -> None:
    source = step.inputs[0]
    [axis] = step.axes(step.arg("dim"), source)
    size = source.shape[axis]
    start, stop, stride = slice(step.arg("start"), step.arg("end"), step.arg("step")).indices(size)
    length, fields = stop - start, step.fields(source)
    if length <= 0:
        return
    for field in fields:
        if varying(field) != (axis,) or (length == size and stride == 1):
            continue
        labels = field.ravel()
        step.sizes += [labels[:start], labels[:stop], labels[start:], labels[stop:]]
        if stride > 1:  # every second element must stay every second
            for offset in range(1, stride):
                step.ledger.join(labels[offset::stride], labels[::stride][: len(labels[offset::stride])])
        elif length > 1 and size % length == 0 and start % length == 0:  # written as a fraction of the width, perhaps
            step.ledger.balance([labels, np.tile(labels[start:stop], size // length)])
            step.ledger.balance([labels[:start], np.tile(labels[start:stop], start // length)])
    step.give([_piece(field, axis, slice(start, stop, stride)) for field in fields])


@rule("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def split(step: OpCall) -> None:
    source = step.inputs[0]
    [axis] = step.axes(step.arg("dim"), source)
    lengths = [output.shape[axis] for output in step.outputs]
    spans = [slice(start, stop) for start, stop in itertools.pairwise([0, *itertools.accumulate(lengths)])]
    fields = step.fields(source)
    for field in fields:
        if varying(field) == (axis,):
            # Pieces of one length may come from one number, as those of chunk() do, so they must stay equal.
            alike = defaultdict(list)
            for length, span in zip(lengths, spans, strict=True):
                alike[length if step.name.endswith("sizes") else 0].append(field.ravel()[span])
            for parts in alike.values():
                step.ledger.balance(parts)
                step.sizes += parts
    for position, span in enumerate(spans):
        if lengths[position]:
            step.give([_piece(field, axis, span) for field in fields], position)


@rule("select unbind")
def select(step: OpCall) -> None:
    [axis] = step.axes(step.arg("dim"), step.inputs[0])
    step.give([field.squeeze(axis) for field in step.pin(step.inputs[0], [axis], BY_POSITION)])


@rule("cat stack")
def concatenate(step: OpCall) -> None:
    result = step.outputs[0]
    [axis] = step.axes(step.arg("dim"), result)
    tensors = [tensor for tensor in step.args[0] if tensor.numel()]
    parts = [operand(step, tensor, tensor.ndim) for tensor in tensors]
    if step.name == "stack":
        step.give([np.expand_dims(field, axis) for field in align(step.ledger, parts)] if parts else [])
        return
    parts = [Operand(shape, untangle(step.ledger, fields, [axis])) for shape, fields in parts]
    lengthwise = [next((field for field in fields if field.shape[axis] > 1), None) for _, fields in parts]
    patterns = {varying(field) for field in lengthwise if field is not None}
    grids = patterns - {(axis,)}
    if grids and (len(patterns) > 1 or any(field is None for field in lengthwise)):
        parts = [Operand(shape, step.ledger.pin(fields, [axis], _SCRAMBLED)) for shape, fields in parts]
        patterns = grids = set()
    crosswise = []
    spoken_for = {axis}.union(*grids)
    for shape, fields in parts:
        flattened = [1 if dim in spoken_for else size for dim, size in enumerate(shape)]
        crosswise.append(Operand(flattened, [field for field in fields if field.shape[axis] == 1]))
    fields = align(step.ledger, crosswise)
    if patterns:
        pieces = [
            along(np.zeros(tensor.shape[axis], np.int32), axis, result.ndim) if field is None else field
            for tensor, field in zip(tensors, lengthwise, strict=True)
        ]
        fields.append(np.concatenate(pieces, axis))
        step.ledger.grid(fields[-1])
    step.give(fields)


@rule("glu")
def gate_by_half(step: OpCall) -> None:
    [axis] = step.axes(step.arg("dim"), step.inputs[0])
    fields = []
    for field in step.fields(step.inputs[0]):
        if field.shape[axis] > 1:
            field, gates = np.split(field, 2, axis)
            step.ledger.join(field, gates)
        fields.append(field)
    step.give(fields)


def _replay(step: OpCall, fields: list[Field], move: Callable[[torch.Tensor], torch.Tensor]) -> list[Field]:
    """Run an operator on the fields themselves."""
    if max(step.inputs[0].numel(), step.outputs[0].numel()) > 8 * LARGEST_FIELD:
        step.ledger.lock(fields, _SCRAMBLED)
        return []
    moved = []
    for field in fields:
        # Several of these operators have no integer kernel. A double holds any label exactly.
        spread = torch.from_numpy(field.astype(np.float64)).expand(step.inputs[0].shape)
        moved.append(compact(move(spread).numpy().astype(np.int32)))
        step.ledger.grid(moved[-1])
    return moved


@rule("pixel_shuffle pixel_unshuffle channel_shuffle native_channel_shuffle")
def shuffle(step: OpCall) -> None:
    source = step.inputs[0]
    pixels = range(source.ndim - 2 if step.name.startswith("pixel") else 2, source.ndim)
    fields = step.pin(source, pixels, _SCRAMBLED)
    if step.name.endswith("channel_shuffle"):
        for field in fields:
            if varying(field) == (1,):
                step.ledger.join(field.reshape(step.args[1], -1), field.reshape(step.args[1], -1)[:1])
    moved = _replay(step, fields, lambda spread: step.operator(spread, *step.args[1:]))
    step.give(step.ledger.pin(moved, pixels, _SCRAMBLED))


@rule("view_as_real")
def split_complex(step: OpCall) -> None:
    step.give([field[..., None] for field in step.fields(step.inputs[0])])


@rule("view_as_complex")
def merge_complex(step: OpCall) -> None:
    step.give([field[..., 0] for field in step.pin(step.inputs[0], [-1], BY_POSITION)])


@rule("_thnn_fused_lstm_cell _thnn_fused_gru_cell")
def recurrent_cell(step: OpCall) -> None:
    """What a GPU runs for one step of an LSTM or a GRU. Each hidden unit has one position in every gate."""
    state = step.args[2]
    hidden, batch = channel_vector(step, state, 1)
    for tensor in step.inputs:
        gates = channel_vector(step, tensor, tensor.ndim - 1)[0].reshape(-1, len(hidden))
        step.ledger.join(gates, hidden[None])
    for position in range(len(step.outputs) - 1):  # the last output is scratch space
        step.give([hidden[None], *batch], position)
