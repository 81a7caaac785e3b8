"""Matrix products, attention and convolutions: the operators that read channels and make new ones."""

import math

import numpy as np
from torch import Tensor

from workbench.analysis.channels.tracing.fields import Field, along, padded, varying
from workbench.analysis.channels.tracing.ledger import FIXED, Role
from workbench.analysis.channels.tracing.op_call import OpCall, lock_everything, rule
from workbench.analysis.channels.tracing.rules.pointwise import Operand, align, channel_vector, operand
from workbench.analysis.channels.tracing.rules.reductions import separate
from workbench.analysis.channels.tracing.rules.spatial import SLIDES
from workbench.model.structure.layer_sizes import cuts_whole_groups


def _as_heads(step: OpCall, matrices: Operand) -> Operand:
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


def _multiply(step: OpCall, left: Operand, right: Operand, weights: tuple[bool, bool] = (False, False)) -> Operand:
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


def _matrices(step: OpCall, tensor: Tensor) -> Operand:
    shape, fields = operand(step, tensor, tensor.ndim)
    return Operand([*shape[:-2], *tensor.shape[-2:]], fields)


@rule("mm bmm addmm baddbmm _addmm_activation")
def matrix_product(step: OpCall) -> None:
    *bias, left, right = step.inputs[:3] if "add" in step.name else step.inputs[:2]
    weights = step.is_weight(left), step.is_weight(right)
    product = _multiply(step, _matrices(step, left), _matrices(step, right), weights)
    step.costs[-1] = (step.outputs[0].numel() * left.shape[-1], step.costs[-1][1])
    added = [operand(step, each, left.ndim) for each in bias]
    step.give(align(step.ledger, [product, *added]) if added else product.fields)


@rule("mv dot vdot")
def vector_product(step: OpCall) -> None:
    left, right = step.inputs[:2]
    rows = operand(step, left, 2)
    column = Operand([len(right), 1], [field[:, None] for field in step.fields(right)])
    product = _multiply(step, rows, column, (step.is_weight(left), step.is_weight(right)))
    step.give([field[:, 0] for field in product.fields])


@rule("_cdist_forward _euclidean_dist")
def distances(step: OpCall) -> None:
    """Shaped like a product of the left with the right transposed. A coordinate that is zero in both adds nothing."""
    left, right = (_matrices(step, tensor) for tensor in step.inputs[:2])
    step.give(_multiply(step, left, _transposed(right)).fields)


def _transposed(matrices: Operand) -> Operand:
    *batch, rows, columns = matrices.shape
    return Operand([*batch, columns, rows], [field.swapaxes(-1, -2) for field in matrices.fields])


@rule("_sparse_addmm")
def sparse_product(step: OpCall) -> None:
    """A graph's adjacency matrix mixes rows, and leaves the columns alone."""
    added, sparse, dense = step.inputs
    reason = "a sparse matrix mixes it"
    step.ledger.lock(step.fields(sparse), reason)
    columns = Operand([1, dense.shape[1]], step.pin(dense, [0], reason))
    shape, fields = operand(step, added, 2)
    step.give(align(step.ledger, [columns, Operand(shape, step.ledger.pin(fields, [0], reason))]))


@rule("_trilinear")
def bilinear(step: OpCall) -> None:
    left, weight, right = step.inputs
    if [list(axes) for axes in step.args[3:7]] != [[1, 3], [0], [1, 2], [2, 3]]:  # as nn.Bilinear calls it
        lock_everything(step)
        return
    made, *read = (channel_vector(step, weight, axis)[0] for axis in range(3))
    for source, columns in zip((left, right), read, strict=True):
        labels, others = channel_vector(step, source, 1)
        step.ledger.join(labels, columns)
        step.ledger.lock(others, FIXED)
    step.ledger.mark(Role.READ, read)
    step.ledger.mark(Role.PRODUCED, [made])
    step.costs.append((len(left) * weight.numel(), [made, *read]))
    step.give([made[None]])


@rule("_grouped_mm transformers::grouped_mm_fallback")
def product_by_expert(step: OpCall) -> None:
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
def attention(step: OpCall) -> None:
    query, key, value = step.args[:3]
    mask = next((given for name in ("attn_mask", "attn_bias") if (given := step.arg(name)) is not None), None)
    operands = []
    for tensor in (query, key, value):
        shape = _matrices(step, tensor).shape
        shape, fields = _as_heads(step, Operand(shape, step.pin(tensor, [-2], "attention runs along it")))
        if tensor is not value and step.arg("scale") is None:
            fields = step.ledger.pin(fields, [-1], "the scale of attention is computed from it")
        if tensor is value and shape[-3] == 1 < query.shape[-3]:
            fields = step.ledger.pin(fields, [-1], "every head shares it")
        # Each key/value head may serve several query heads. A single one serves any number.
        if shape[-3] > 1 and (sharing := query.shape[-3] // shape[-3]) > 1:
            fields = [field.repeat(sharing, -3) if field.shape[-3] > 1 else field for field in fields]
            shape = [*shape[:-3], query.shape[-3], *shape[-2:]]
        operands.append(Operand(shape, fields))
    queries, keys, values = operands
    scores = _multiply(step, queries, _transposed(keys))
    if mask is not None:
        scores = Operand(scores.shape, align(step.ledger, [scores, operand(step, mask, query.ndim)]))
    step.give(_multiply(step, scores, values).fields, 0)
    pairs = math.prod(query.shape[:-1]) * key.shape[-2]
    for position, tensor in ((-2, query), (-1, value)):  # an axis that was only expanded costs as much as any
        step.costs[position] = (pairs * tensor.shape[-1], step.costs[position][1])


@rule("convolution _convolution")
def convolution(step: OpCall) -> None:
    source, weight, bias = step.args[:3]
    _convolve(step, source, weight, bias, step.arg("groups"), step.arg("transposed"))


@rule("torchvision::deform_conv2d")
def deformable_convolution(step: OpCall) -> None:
    source, weight, offsets, mask, bias = step.args[:5]
    step.ledger.lock([*step.fields(offsets), *step.fields(mask)], "it says where a kernel samples")
    step.ledger.balance(list(np.split(channel_vector(step, source, 1)[0], step.arg("offset_groups"))))
    _convolve(step, source, weight, bias, step.arg("groups"), False)


def _convolve(step: OpCall, source: Tensor, weight: Tensor, bias: Tensor | None, groups: int, transposed: bool) -> None:
    result, ledger = step.outputs[0], step.ledger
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
