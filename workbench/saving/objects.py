"""State that is no dense tensor, as JSON and dense tensors: sparse and quantized tensors, and a layer's extra state."""

import base64
from typing import Any

import torch
from torch import Tensor

from workbench.base.errors import WorkbenchError
from workbench.checkpoints.stored import dtype_name
from workbench.tensors.chunks import has_values

_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "Size": torch.Size}
_PACKED = ("__torch__.torch.classes.quantized.", "__torch__.torch.classes.rnn.")  # the weights of quantized layers


def is_sparse_or_quantized(tensor: Tensor) -> bool:
    return not tensor.is_meta and (tensor.is_quantized or str(tensor.layout).startswith("torch.sparse"))


def encode(value: Any, tensors: list[Tensor]) -> Any:
    """A number, a text or None as it is, and anything else as [kind, *parts]. Dense tensors are added to `tensors`."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor) and has_values(value):
        tensors.append(value)
        return ["tensor", len(tensors) - 1]
    kind, *parts = _taken_apart(value)
    return [kind, *(encode(part, tensors) for part in parts)]


def _taken_apart(value: Any) -> list[Any]:
    if type(value) in _SEQUENCES.values():
        return [type(value).__name__, *value]
    if isinstance(value, dict):
        return ["dict", *value.items()]
    if isinstance(value, bytes):
        return ["bytes", base64.b64encode(value).decode()]
    if isinstance(value, torch.dtype | torch.layout):
        return ["constant", dtype_name(value)]  # type: ignore[arg-type]
    if isinstance(value, torch.ScriptObject) and value._type().qualified_name().startswith(_PACKED):
        return ["packed", value.__getstate__()]
    if not isinstance(value, Tensor) or not is_sparse_or_quantized(value):
        raise WorkbenchError(f"it holds a {type(value).__name__}")
    value = value.detach()
    if value.is_quantized and value.qscheme() == torch.per_tensor_affine:
        return ["quantised", value.int_repr(), value.q_scale(), value.q_zero_point(), None, value.dtype, value.shape]
    if value.is_quantized:
        scales, zeros, axis = (
            value.q_per_channel_scales(),
            value.q_per_channel_zero_points(),
            value.q_per_channel_axis(),
        )
        return ["quantised", value.int_repr(), scales, zeros, axis, value.dtype, value.shape]
    if value.is_sparse:
        return ["coo", value._indices(), value._values(), value.shape, value.is_coalesced()]
    by_row = value.layout in (torch.sparse_csr, torch.sparse_bsr)
    indices = (value.crow_indices(), value.col_indices()) if by_row else (value.ccol_indices(), value.row_indices())
    return ["compressed", *indices, value.values(), value.shape, value.layout]


def decode(data: Any, tensors: list[Tensor]) -> Any:
    if not isinstance(data, list):
        return data
    kind, *parts = (decode(part, tensors) for part in data)
    match kind, *parts:
        case "tensor", int(number):
            return tensors[number].clone()
        case "dict", *items:
            return dict(items)
        case "bytes", text:
            return base64.b64decode(text)
        case "constant", name if isinstance(constant := vars(torch).get(name), torch.dtype | torch.layout):
            return constant
        case "packed", (_, str(name)) as state if name.startswith(_PACKED):
            packed: Any = torch.ScriptObject.__new__(torch.ScriptObject)
            packed.__setstate__(state)
            return packed
        case "quantised", codes, scales, zeros, axis, dtype, shape:
            return _quantized(codes, scales, zeros, axis, dtype, shape)
        case "coo", indices, values, shape, is_coalesced:
            return torch.sparse_coo_tensor(
                indices, values, shape, check_invariants=True, is_coalesced=is_coalesced, device="cpu"
            )
        case "compressed", compressed, plain, values, shape, layout:
            return torch.sparse_compressed_tensor(
                compressed, plain, values, shape, layout=layout, check_invariants=True
            )
    return _SEQUENCES[kind](parts)


def _quantized(codes: Tensor, scales: Any, zeros: Any, axis: int | None, dtype: torch.dtype, shape: Any) -> Tensor:
    """From the codes themselves: quantizing their values again could round otherwise. 4-bit codes come in pairs."""
    if shape.numel() > 4 * codes.numel():
        raise ValueError("a quantized tensor has too few codes for its shape")
    if axis is None:
        tensor = torch.quantize_per_tensor(torch.zeros(shape, device="cpu"), scales, zeros, dtype)
    else:
        tensor = torch.quantize_per_channel(torch.zeros(shape, device="cpu"), scales, zeros, axis, dtype)
    storage = codes.untyped_storage()
    tensor.untyped_storage()[: storage.nbytes()].copy_(storage)
    return tensor
