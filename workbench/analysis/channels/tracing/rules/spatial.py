"""Operators that work along some axes, which must keep their size, and treat the others alike."""

import re

import numpy as np

from workbench.analysis.channels.tracing.fields import along
from workbench.analysis.channels.tracing.op_call import OpCall, lock_everything, rule
from workbench.analysis.channels.tracing.rules.pointwise import Operand, align, channel_vector, operand

SLIDES = "a window slides along it"
_ORDERED = "its order matters"
_WINDOWED = (
    "avg_pool{}d max_pool{}d max_pool{}d_with_indices _adaptive_avg_pool{}d adaptive_avg_pool{}d adaptive_max_pool{}d "
    "upsample_nearest{}d _upsample_nearest_exact{}d reflection_pad{}d replication_pad{}d "
)


@rule("".join(_WINDOWED.replace("{}", str(count)) for count in (1, 2, 3)))
@rule("upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d")
@rule("_upsample_bilinear2d_aa _upsample_bicubic2d_aa fractional_max_pool2d fractional_max_pool3d")
def windowed(op: OpCall) -> None:
    source = op.inputs[0]
    count = int(re.findall(r"(\d)d", op.name)[0])
    op.give(op.pin(source, range(source.ndim - count, source.ndim), SLIDES))


@rule("max_unpool2d max_unpool3d")
def unpool(op: OpCall) -> None:
    pixels = range(-int(op.name[-2]), 0)
    op.give(align(op.ledger, [Operand(each.shape, op.pin(each, pixels, SLIDES)) for each in op.inputs]))


@rule("grid_sampler_2d grid_sampler_3d cudnn_grid_sampler")
def grid_sample(op: OpCall) -> None:
    source, grid = op.inputs[:2]
    sampled = op.pin(source, range(2, source.ndim), SLIDES)
    grids = op.pin(grid, range(1, grid.ndim), SLIDES)
    op.give(align(op.ledger, [Operand(source.shape, sampled), Operand(grid.shape[:1], grids)]))


@rule("constant_pad_nd")
def pad(op: OpCall) -> None:
    source, amounts = op.args[:2]
    widths = {source.ndim - 1 - pair: amounts[2 * pair : 2 * pair + 2] for pair in range(len(amounts) // 2)}
    widths = {axis: pair for axis, pair in widths.items() if any(pair)}
    fields = []
    for field in op.fields(source):
        touched = [axis for axis in widths if field.shape[axis] > 1]
        if len(touched) == 1 and field.size == field.shape[touched[0]] and min(widths[touched[0]]) >= 0:
            fields.append(along(np.pad(field.ravel(), widths[touched[0]]), touched[0], field.ndim))
        else:
            fields += op.ledger.pin([field], touched, "it is padded or cropped")
    op.give(fields)


@rule("unfold")
def unfold(op: OpCall) -> None:
    source = op.inputs[0]
    op.give([field[..., None] for field in op.pin(source, op.axes(op.args[1], source), SLIDES)])


@rule("im2col col2im")
def patches(op: OpCall) -> None:
    source, result = op.inputs[0], op.outputs[0]
    axis = source.ndim - (3 if op.name == "im2col" else 2)
    labels, others = channel_vector(op, source, axis)
    others = op.ledger.pin(others, range(axis + 1, source.ndim), SLIDES)
    if op.name == "im2col":
        labels = labels.repeat(result.shape[axis] // len(labels))
    else:
        windows = labels.reshape(result.shape[axis], -1)
        op.ledger.join(windows, windows[:, :1])
        labels = windows[:, 0]
    op.give([along(labels, axis, result.ndim), *[along(field, 0, result.ndim) for field in others]])


@rule("roll flip")
def reorder(op: OpCall) -> None:
    source = op.inputs[0]
    op.give(op.pin(source, op.axes(op.arg("dims"), source), _ORDERED))


@rule("cumsum cumprod cummax cummin logcumsumexp sort topk _fft_r2c _fft_c2r _fft_c2c")
def ordered(op: OpCall) -> None:
    source = op.inputs[0]
    dim = op.arg("dim")
    op.give(op.pin(source, op.axes(-1 if dim is None else dim, source), _ORDERED))


@rule("tril triu")
def triangle(op: OpCall) -> None:
    op.give(op.pin(op.inputs[0], [-2, -1], _ORDERED))


@rule("linalg_solve_triangular linalg_inv_ex linalg_cholesky_ex _linalg_solve_ex linalg_matrix_exp")
def matrix_by_matrix(op: OpCall) -> None:
    """Each matrix of a batch is treated alone, so whole ones can go."""
    ndim = op.outputs[0].ndim
    operands = [operand(op, tensor, ndim) for tensor in op.inputs]
    pinned = [Operand(shape[:-2], op.ledger.pin(fields, [-2, -1], _ORDERED)) for shape, fields in operands]
    op.give(align(op.ledger, pinned), 0)


@rule("torchvision::roi_align torchvision::roi_pool")
def regions(op: OpCall) -> None:
    source, boxes = op.inputs[:2]
    if source.ndim != 4:
        lock_everything(op)
        return
    op.ledger.lock(op.fields(boxes), SLIDES)
    op.give(op.pin(source, [0, 2, 3], SLIDES))
