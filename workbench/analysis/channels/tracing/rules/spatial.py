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
def windowed(step: OpCall) -> None:
    source = step.inputs[0]
    count = int(re.findall(r"(\d)d", step.name)[0])
    step.give(step.pin(source, range(source.ndim - count, source.ndim), SLIDES))


@rule("max_unpool2d max_unpool3d")
def unpool(step: OpCall) -> None:
    pixels = range(-int(step.name[-2]), 0)
    step.give(align(step.ledger, [Operand(each.shape, step.pin(each, pixels, SLIDES)) for each in step.inputs]))


@rule("grid_sampler_2d grid_sampler_3d cudnn_grid_sampler")
def grid_sample(step: OpCall) -> None:
    source, grid = step.inputs[:2]
    sampled = step.pin(source, range(2, source.ndim), SLIDES)
    grids = step.pin(grid, range(1, grid.ndim), SLIDES)
    step.give(align(step.ledger, [Operand(source.shape, sampled), Operand(grid.shape[:1], grids)]))


@rule("constant_pad_nd")
def pad(step: OpCall) -> None:
    source, amounts = step.args[:2]
    widths = {source.ndim - 1 - pair: amounts[2 * pair : 2 * pair + 2] for pair in range(len(amounts) // 2)}
    widths = {axis: pair for axis, pair in widths.items() if any(pair)}
    fields = []
    for field in step.fields(source):
        touched = [axis for axis in widths if field.shape[axis] > 1]
        if len(touched) == 1 and field.size == field.shape[touched[0]] and min(widths[touched[0]]) >= 0:
            fields.append(along(np.pad(field.ravel(), widths[touched[0]]), touched[0], field.ndim))
        else:
            fields += step.ledger.pin([field], touched, "it is padded or cropped")
    step.give(fields)


@rule("unfold")
def unfold(step: OpCall) -> None:
    source = step.inputs[0]
    step.give([field[..., None] for field in step.pin(source, step.axes(step.args[1], source), SLIDES)])


@rule("im2col col2im")
def patches(step: OpCall) -> None:
    source, result = step.inputs[0], step.outputs[0]
    axis = source.ndim - (3 if step.name == "im2col" else 2)
    labels, others = channel_vector(step, source, axis)
    others = step.ledger.pin(others, range(axis + 1, source.ndim), SLIDES)
    if step.name == "im2col":
        labels = labels.repeat(result.shape[axis] // len(labels))
    else:
        windows = labels.reshape(result.shape[axis], -1)
        step.ledger.join(windows, windows[:, :1])
        labels = windows[:, 0]
    step.give([along(labels, axis, result.ndim), *[along(field, 0, result.ndim) for field in others]])


@rule("roll flip")
def reorder(step: OpCall) -> None:
    source = step.inputs[0]
    step.give(step.pin(source, step.axes(step.arg("dims"), source), _ORDERED))


@rule("cumsum cumprod cummax cummin logcumsumexp sort topk _fft_r2c _fft_c2r _fft_c2c")
def ordered(step: OpCall) -> None:
    source = step.inputs[0]
    dim = step.arg("dim")
    step.give(step.pin(source, step.axes(-1 if dim is None else dim, source), _ORDERED))


@rule("tril triu")
def triangle(step: OpCall) -> None:
    step.give(step.pin(step.inputs[0], [-2, -1], _ORDERED))


@rule("linalg_solve_triangular linalg_inv_ex linalg_cholesky_ex _linalg_solve_ex linalg_matrix_exp")
def matrix_by_matrix(step: OpCall) -> None:
    """Each matrix of a batch is treated alone, so whole ones can go."""
    ndim = step.outputs[0].ndim
    operands = [operand(step, tensor, ndim) for tensor in step.inputs]
    pinned = [Operand(shape[:-2], step.ledger.pin(fields, [-2, -1], _ORDERED)) for shape, fields in operands]
    step.give(align(step.ledger, pinned), 0)


@rule("torchvision::roi_align torchvision::roi_pool")
def regions(step: OpCall) -> None:
    source, boxes = step.inputs[:2]
    if source.ndim != 4:
        lock_everything(step)
        return
    step.ledger.lock(step.fields(boxes), SLIDES)
    step.give(step.pin(source, [0, 2, 3], SLIDES))
