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


def _as_heads(op: OpCall, matrices: Operand) -> Operand:
    """A field that tells the matrices of a batch apart loses whole matrices or nothing. Each is a head."""
    fields = []
    for field in matrices.fields:
        if any(size > 1 for size in field.shape[:-2]):
            fields += op.ledger.pin([field], [-2, -1], "it is tangled with the heads")
        else:
            fields.append(field)
    return Operand(matrices.shape, fields)


def _head_fields(matrices: Operand) -> list[Field]:
    return [field for field in matrices.fields if any(size > 1 for size in field.shape[:-2])]


def _multiply(op: OpCall, left: Operand, right: Operand, weights: tuple[bool, bool] = (False, False)) -> Operand:
    """(..., M, K) times (..., K, N): a pointwise product over (..., M, K, N), summed along K."""
    ledger = op.ledger
    left, right = _as_heads(op, left), _as_heads(op, right)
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
    inside, outside = separate(op, met, [len(batch) + 1])
    if not any(weights):
        ledger.mark(Role.SUMMED, inside)
    batch = [max(pair) for pair in zip(batch, right.shape[:-2], strict=True)]
    op.costs.append((math.prod(batch) * rows * depth * columns, met))
    return Operand([*batch, rows, columns], [field.squeeze(-2) for field in outside])


def _matrices(op: OpCall, tensor: Tensor) -> Operand:
    shape, fields = operand(op, tensor, tensor.ndim)
    return Operand([*shape[:-2], *tensor.shape[-2:]], fields)


@rule("mm bmm addmm baddbmm _addmm_activation")
def matrix_product(op: OpCall) -> None:
    *bias, left, right = op.inputs[:3] if "add" in op.name else op.inputs[:2]
    weights = op.is_weight(left), op.is_weight(right)
    product = _multiply(op, _matrices(op, left), _matrices(op, right), weights)
    op.costs[-1] = (op.outputs[0].numel() * left.shape[-1], op.costs[-1][1])
    added = [operand(op, each, left.ndim) for each in bias]
    op.give(align(op.ledger, [product, *added]) if added else product.fields)


@rule("mv dot vdot")
def vector_product(op: OpCall) -> None:
    left, right = op.inputs[:2]
    rows = operand(op, left, 2)
    column = Operand([len(right), 1], [field[:, None] for field in op.fields(right)])
    product = _multiply(op, rows, column, (op.is_weight(left), op.is_weight(right)))
    op.give([field[:, 0] for field in product.fields])


@rule("_cdist_forward _euclidean_dist")
def distances(op: OpCall) -> None:
    """Shaped like a product of the left with the right transposed. A coordinate that is zero in both adds nothing."""
    left, right = (_matrices(op, tensor) for tensor in op.inputs[:2])
    op.give(_multiply(op, left, _transposed(right)).fields)


def _transposed(matrices: Operand) -> Operand:
    *batch, rows, columns = matrices.shape
    return Operand([*batch, columns, rows], [field.swapaxes(-1, -2) for field in matrices.fields])


@rule("_sparse_addmm")
def sparse_product(op: OpCall) -> None:
    """A graph's adjacency matrix mixes rows, and leaves the columns alone."""
    added, sparse, dense = op.inputs
    reason = "a sparse matrix mixes it"
    op.ledger.lock(op.fields(sparse), reason)
    columns = Operand([1, dense.shape[1]], op.pin(dense, [0], reason))
    shape, fields = operand(op, added, 2)
    op.give(align(op.ledger, [columns, Operand(shape, op.ledger.pin(fields, [0], reason))]))


@rule("_trilinear")
def bilinear(op: OpCall) -> None:
    left, weight, right = op.inputs
    if [list(axes) for axes in op.args[3:7]] != [[1, 3], [0], [1, 2], [2, 3]]:  # as nn.Bilinear calls it
        lock_everything(op)
        return
    made, *read = (channel_vector(op, weight, axis)[0] for axis in range(3))
    for source, columns in zip((left, right), read, strict=True):
        labels, others = channel_vector(op, source, 1)
        op.ledger.join(labels, columns)
        op.ledger.lock(others, FIXED)
    op.ledger.mark(Role.READ, read)
    op.ledger.mark(Role.PRODUCED, [made])
    op.costs.append((len(left) * weight.numel(), [made, *read]))
    op.give([made[None]])


@rule("_grouped_mm transformers::grouped_mm_fallback")
def product_by_expert(op: OpCall) -> None:
    """Each run of rows is multiplied by one matrix of a stack, as in a mixture of experts."""
    rows, stack, *offsets = op.inputs
    if (rows.ndim, stack.ndim, len(offsets)) != (2, 3, 1):
        lock_everything(op)
        return
    reason = "tokens are routed to it by index"
    op.ledger.lock(op.fields(offsets[0]), reason)
    matrix = Operand(stack.shape[1:], [field[0] for field in op.pin(stack, [0], reason)])
    left = Operand(rows.shape, op.pin(rows, [0], reason))
    op.give(_multiply(op, left, matrix, (False, op.is_weight(stack))).fields)


@rule(
    "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention "
    "_scaled_dot_product_fused_attention_overrideable _scaled_dot_product_attention_math_for_mps"
)
def attention(op: OpCall) -> None:
    query, key, value = op.args[:3]
    mask = next((given for name in ("attn_mask", "attn_bias") if (given := op.arg(name)) is not None), None)
    operands = []
    for tensor in (query, key, value):
        shape = _matrices(op, tensor).shape
        shape, fields = _as_heads(op, Operand(shape, op.pin(tensor, [-2], "attention runs along it")))
        if tensor is not value and op.arg("scale") is None:
            fields = op.ledger.pin(fields, [-1], "the scale of attention is computed from it")
        if tensor is value and shape[-3] == 1 < query.shape[-3]:
            fields = op.ledger.pin(fields, [-1], "every head shares it")
        # Each key/value head may serve several query heads. A single one serves any number.
        if shape[-3] > 1 and (sharing := query.shape[-3] // shape[-3]) > 1:
            fields = [field.repeat(sharing, -3) if field.shape[-3] > 1 else field for field in fields]
            shape = [*shape[:-3], query.shape[-3], *shape[-2:]]
        operands.append(Operand(shape, fields))
    queries, keys, values = operands
    scores = _multiply(op, queries, _transposed(keys))
    if mask is not None:
        scores = Operand(scores.shape, align(op.ledger, [scores, operand(op, mask, query.ndim)]))
    op.give(_multiply(op, scores, values).fields, 0)
    pairs = math.prod(query.shape[:-1]) * key.shape[-2]
    for position, tensor in ((-2, query), (-1, value)):  # an axis that was only expanded costs as much as any
        op.costs[position] = (pairs * tensor.shape[-1], op.costs[position][1])


@rule("convolution _convolution")
def convolution(op: OpCall) -> None:
    source, weight, bias = op.args[:3]
    _convolve(op, source, weight, bias, op.arg("groups"), op.arg("transposed"))


@rule("torchvision::deform_conv2d")
def deformable_convolution(op: OpCall) -> None:
    source, weight, offsets, mask, bias = op.args[:5]
    op.ledger.lock([*op.fields(offsets), *op.fields(mask)], "it says where a kernel samples")
    op.ledger.balance(list(np.split(channel_vector(op, source, 1)[0], op.arg("offset_groups"))))
    _convolve(op, source, weight, bias, op.arg("groups"), False)


def _convolve(op: OpCall, source: Tensor, weight: Tensor, bias: Tensor | None, groups: int, transposed: bool) -> None:
    result, ledger = op.outputs[0], op.ledger
    inputs, others = channel_vector(op, source, 1)
    batch = ledger.pin(others, range(2, source.ndim), SLIDES)
    # A weight has one axis for all the channels of one side, and one for a single group's channels of the other.
    whole, _ = channel_vector(op, weight, 0)
    shared, rest = channel_vector(op, weight, 1)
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
        ledger.mark(Role.READ if op.is_weight(weight) else Role.SUMMED, [read])
        ledger.mark(Role.PRODUCED, [made] if op.is_weight(weight) else [])
        ledger.mark(Role.SHARED_COLUMN, [shared] if groups > 1 else [])
        ledger.mark(Role.CONVOLVED, scaling if math.prod(source.shape[2:]) > 1 or weight.ndim > 3 else [])
    if bias is not None:
        ledger.join(outputs, channel_vector(op, bias, 0)[0])
    positions = (source if transposed else result).numel() // (source if transposed else result).shape[1]
    op.costs.append((positions * weight.numel(), scaling))
    op.give([along(outputs, 1, result.ndim), *[padded(field, result.ndim) for field in batch]])
