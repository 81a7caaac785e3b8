"""The matrices of an ONNX graph under the names, and the way round, that their layers hold them."""

from collections import Counter

import torch
from torch import Tensor, nn

from workbench.checkpoints.foreign.counterparts import (
    Counterparts,
    NativeTensor,
    NativeTensors,
    first_values,
    transposed,
)
from workbench.checkpoints.formats.onnx.matrices import OnnxMatrix
from workbench.checkpoints.renaming import find_renaming
from workbench.checkpoints.stored import StoredTensor, Tensors, Unreadable

_TRANSPOSED = "transposed from the matrix that ONNX multiplies by"
_NO_LAYER = "the graph does not show that it is the weight of one of the linear layers"
_EITHER_WAY = (
    "ONNX Runtime may have transposed it, and neither its shape nor its layer's class tells. Use the float file"
)
_SAMPLE = 4096
_SAME_COSINE = 0.9


def pair_onnx(tensors: Tensors, other: Counterparts) -> NativeTensors:
    matrices = {key: each.foreign for key, each in tensors.items() if isinstance(each.foreign, OnnxMatrix)}
    result = NativeTensors({}, {})
    if not matrices:
        return result
    counts = Counter(matrix.name for key, matrix in matrices.items())
    names = {key: key for key in tensors}
    for key, matrix in matrices.items():
        if matrix.name and counts[matrix.name] == 1 and matrix.name not in tensors and key not in other.shapes:
            names[key] = matrix.name
    partners = partners_of({names[key]: each for key, each in tensors.items()}, other)
    for key, matrix in matrices.items():
        stored, turned, partner = tensors[key], transposed(tensors[key]), partners.get(names[key])
        is_open = matrix.may_be_transposed and stored.shape == turned.shape
        if partner is not None and _is_transposed(matrix, stored, turned, partner, other):
            result.found[names[key]] = NativeTensor([key], turned, _TRANSPOSED)
        elif matrix.is_anonymous:
            result.failures[key] = _NO_LAYER
        elif partner and other.tree and is_open and not holds_inputs_first(other.owner(partner)):
            result.found[key] = NativeTensor([key], Unreadable(stored.shape, stored.dtype, _EITHER_WAY), "")
    taken = {partners.get(name) for name in (*result.found, *tensors)}
    left = {name: each for name, each in other.tensors.items() if name not in taken}
    for key, name in _by_values({key: transposed(tensors[key]) for key in result.failures}, left).items():
        result.found[name] = NativeTensor([key], transposed(tensors[key]), _TRANSPOSED)
        del result.failures[key]
    return result


def partners_of(tensors: Tensors, other: Counterparts) -> dict[str, str]:
    """The name of each on the other side, whichever way round its axes are."""
    own = {name: tuple(sorted(each.shape)) for name, each in tensors.items()}
    return find_renaming(own, {name: tuple(sorted(shape)) for name, shape in other.shapes.items()}).pairs


def holds_inputs_first(module: nn.Module | None) -> bool:
    return any(kind.__name__ == "Conv1D" for kind in type(module).__mro__)


def _is_transposed(
    matrix: OnnxMatrix, stored: StoredTensor, turned: StoredTensor, partner: str, other: Counterparts
) -> bool:
    if other.tree is None:
        if stored.shape != turned.shape:
            return other.shapes[partner] == turned.shape
        return other.borne_out(partner, (stored, turned)) is turned
    if not matrix.is_anonymous and stored.shape != turned.shape:
        return other.shapes[partner] == turned.shape
    return matrix.may_be_transposed and isinstance(other.owner(partner), nn.Linear | nn.MultiheadAttention)


def _by_values(left: Tensors, right: Tensors) -> dict[str, str]:
    """Those that point the same way as exactly one on the other side."""
    pairs: dict[str, str] = {}
    for shape in {each.shape for each in left.values() if each.numel > 8}:
        keys, names = (
            [k for k, each in side.items() if each.shape == shape and not each.problem] for side in (left, right)
        )
        if keys and names:
            alike = _directions(left, keys) @ _directions(right, names).T > _SAME_COSINE
            alone = alike & (alike.sum(0) == 1) & (alike.sum(1, keepdim=True) == 1)
            pairs |= {keys[row]: names[column] for row, column in alone.nonzero().tolist()}
    return pairs


def _directions(tensors: Tensors, names: list[str]) -> Tensor:
    samples = [first_values(tensors[name])[:_SAMPLE].to(torch.float32, copy=True) for name in names]
    return nn.functional.normalize(torch.stack(samples))
