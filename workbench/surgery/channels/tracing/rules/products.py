"""Matrix products, attention and convolutions: the operators that read channels and make new ones."""

import math

import numpy as np
from torch import Tensor

from workbench.surgery.channels.tracing.fields import Field, along, padded, varying
from workbench.surgery.channels.tracing.ledger import Role
from workbench.surgery.channels.tracing.rules.pointwise import Operand, align, channel_vector, operand
from workbench.surgery.channels.tracing.rules.reductions import separate
from workbench.surgery.channels.tracing.rules.spatial import SLIDES
from workbench.surgery.channels.tracing.step import Step, lock_everything, rule


def _as_heads(step: Step, matrices: Operand) -> Operand:
    """A field that tells the matrices of a batch apart loses whole matrices or nothing. Each is a head."""
    fields = []
    for field in matrices.fields:
        if any(size > 1 for size in field.shape[:-2]):
            fields += step.ledger.pin([field], [-2, -1], "it is tangled with the heads")
        else:
            fields.append(field)
    return Operand(matrices.shape, fields)


def _head_fields(matrices: Operand) -> list[Field]:
    return [field for field in matrices.fields if any(size > 1 for size in field.shape[:-2])]


def _multiply(step: Step, left: Operand, right: Operand, weights: tuple[bool, bool] = (False, False)) -> Operand:
    """(..., M, K) times (..., K, N): a pointwise product over (..., M, K, N), summed along K."""
    ledger = step.ledger
    left, right = _as_heads(step, left), _as_heads(step, right)
    counts = [[len(np.unique(field)) for field in _head_fields(side)] for side in (left, right)]
    if all(counts) and not any(weights) and counts[0] != counts[1]:
        ledger.mark(Role.KEY_VALUE, _head_fields(right))
    if not any(weights):
        ledger.heads += [(field, ledger.place) for field in _head_fields(left) + _head_fields(right)]
    for side, is_weight, read in ((left, weights[0], -1), (right, weights[1], -2)):
        for field in side.fields if is_weight else []:
            ledger.mark(Role.READ if field.shape[read] > 1 else Role.PRODUCED, [field])
    *batch, rows, depth = left.shape
    columns = right.shape[-1]
    met = align(
        ledger,
        [
            Operand([*left.shape, 1], [field[..., None] for field in left.fields]),
            Operand([*right.shape[:-2], 1, depth, columns], [np.expand_dims(field, -3) for field in right.fields]),
        ],
    )
    inside, outside = separate(step, met, [len(batch) + 1])
    if not any(weights):
        ledger.mark(Role.SUMMED, inside)
    batch = [max(pair) for pair in zip(batch, right.shape[:-2], strict=True)]
    step.costs.append((math.prod(batch) * rows * depth * columns, met))
    return Operand([*batch, rows, columns], [field.squeeze(-2) for field in outside])


def _matrices(step: Step, tensor: Tensor) -> Operand:
    shape, fields = operand(step, tensor, tensor.ndim)
    return Operand([*shape[:-2], *tensor.shape[-2:]], fields)


@rule("mm bmm addmm baddbmm _addmm_activation")
def matrix_product(step: Step) -> None:
    *bias, left, right = step.inputs[:3] if "add" in step.name else step.inputs[:2]
    weights = step.is_weight(left), step.is_weight(right)
    product = _multiply(step, _matrices(step, left), _matrices(step, right), weights)
    step.costs[-1] = (step.outputs[0].numel() * left.shape[-1], step.costs[-1][1])
    added = [operand(step, each, left.ndim) for each in bias]
    step.give(align(step.ledger, [product, *added]) if added else product.fields)


@rule("mv dot")
def vector_product(step: Step) -> None:
    left, right = step.inputs[:2]
    rows = operand(step, left, 2)
    column = Operand([len(right), 1], [field[:, None] for field in step.fields(right)])
    product = _multiply(step, rows, column, (step.is_weight(left), step.is_weight(right)))
    step.give([field[:, 0] for field in product.fields])


@rule("_grouped_mm transformers::grouped_mm_fallback")
def product_by_expert(step: Step) -> None:
    """Each run of rows is multiplied by one matrix of a stack, as in a mixture of experts."""
    rows, stack, *offsets = step.inputs
    if (rows.ndim, stack.ndim, len(offsets)) != (2, 3, 1):
        lock_everything(step)
        return
    reason = "tokens are routed to it by index"
    step.ledger.lock(step.fields(offsets[0]), reason)
    matrix = Operand(stack.shape[1:], [field[0] for field in step.pin(stack, [0], reason)])
    left = Operand(rows.shape, step.pin(rows, [0], reason))
    step.give(_multiply(step, left, matrix, (False, step.is_weight(stack))).fields)


@rule(
    "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention "
    "_scaled_dot_product_fused_attention_overrideable _scaled_dot_product_attention_math_for_mps"
)
def attention(step: Step) -> None:
    query, key, value = step.args[:3]
    mask = next((given for name in ("attn_mask", "attn_bias") if (given := step.arg(name)) is not None), None)
    if key.shape[-3] == 1 < query.shape[-3]:
        step.pin(query, [-3], "all its heads share one key/value head")
    operands = []
    for tensor in (query, key, value):
        shape, fields = _as_heads(step, Operand(list(tensor.shape), step.pin(tensor, [-2], "attention runs along it")))
        if tensor is not value and step.arg("scale") is None:
            fields = step.ledger.pin(fields, [-1], "the scale of attention is computed from it")
        if (sharing := query.shape[-3] // shape[-3]) > 1:  # each key/value head serves several query heads
            fields = [field.repeat(sharing, -3) if field.shape[-3] > 1 else field for field in fields]
            shape = [*shape[:-3], query.shape[-3], *shape[-2:]]
        operands.append(Operand(shape, fields))
    queries, (shape, keys), values = operands
    transposed = Operand([*shape[:-2], shape[-1], shape[-2]], [field.swapaxes(-1, -2) for field in keys])
    scores = _multiply(step, queries, transposed)
    if mask is not None:
        scores = Operand(scores.shape, align(step.ledger, [scores, operand(step, mask, query.ndim)]))
    step.give(_multiply(step, scores, values).fields, 0)


def cuts_whole_groups(groups: int, inputs: int, outputs: int) -> bool:
    """Whether a convolution loses whole groups, as a depthwise one does, or as many channels from each group."""
    return groups > 1 and groups in (inputs, outputs)


@rule("convolution _convolution")
def convolution(step: Step) -> None:
    source, weight, bias = step.args[:3]
    groups, transposed, result, ledger = step.arg("groups"), step.arg("transposed"), step.outputs[0], step.ledger
    inputs, others = channel_vector(step, source, 1)
    batch = ledger.pin(others, range(2, source.ndim), SLIDES)
    # A weight has one axis for all the channels of one side, and one for a single group's channels of the other.
    whole, _ = channel_vector(step, weight, 0)
    shared, rest = channel_vector(step, weight, 1)
    ledger.pin([field for field in rest if varying(field) != (0,)], range(2, weight.ndim), SLIDES)
    by_groups = cuts_whole_groups(groups, source.shape[1], result.shape[1])
    read, made = (whole, shared) if transposed else (shared, whole)
    if by_groups:
        blocks = [side.reshape(groups, -1) for side in (inputs, whole)]
        for block in blocks:
            ledger.join(block, blocks[1][:, :1])
        ledger.lock([shared], "each group has only these channels")
        outputs = blocks[1][:, 0].repeat(result.shape[1] // groups)
        scaling = [whole]
    else:
        ledger.join(inputs, np.tile(read, len(inputs) // len(read)))
        ledger.balance(list(np.split(whole, groups)))
        outputs = np.tile(made, result.shape[1] // len(made))
        scaling = [whole, shared]
        ledger.mark(Role.READ if step.is_weight(weight) else Role.SUMMED, [read])
        ledger.mark(Role.PRODUCED, [made] if step.is_weight(weight) else [])
        ledger.mark(Role.SHARED_COLUMN, [shared] if groups > 1 else [])
        ledger.mark(Role.CONVOLVED, scaling if math.prod(source.shape[2:]) > 1 or weight.ndim > 3 else [])
    if bias is not None:
        ledger.join(outputs, channel_vector(step, bias, 0)[0])
    positions = (source if transposed else result).numel() // (source if transposed else result).shape[1]
    step.costs.append((positions * weight.numel(), scaling))
    step.give([along(outputs, 1, result.ndim), *[padded(field, result.ndim) for field in batch]])
