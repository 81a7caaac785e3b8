"""Entries that stand for a tensor and hold no values that we can read."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from workbench.checkpoints.placeholder import Placeholder
from workbench.checkpoints.stored import StoredTensor, Unreadable

_TENSOR_TYPE = re.compile(r"^torch\._utils\._rebuild|(Tensor|Parameter|_reconstruct_array)$")
_PARTITIONED = (
    "it is an empty placeholder, as DeepSpeed ZeRO-3 and FSDP leave for a parameter that is partitioned over ranks. "
    "Gather the weights first, with DeepSpeed's zero_to_fp32.py or a full state dict"
)


def is_unknown_tensor(value: Any) -> bool:
    is_instance = isinstance(value, Placeholder) and value._arguments is not None
    return is_instance and bool(_TENSOR_TYPE.search(value.type_name))


def unknown_object(value: Placeholder) -> Unreadable:
    problem = f"it is a {value.type_name[:100]}, which only running that code could rebuild. Save it as a plain tensor"
    return Unreadable((0,), torch.uint8, problem)


def with_partitioned_marked(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """No layer has a weight of shape [0]. An observer's statistics can, so those alone prove nothing."""
    empty = {name for name, tensor in tensors.items() if tensor.shape == (0,) and tensor.dtype.is_floating_point}
    if not any(name.endswith("weight") for name in empty):
        return dict(tensors)
    return {
        name: Unreadable(tensor.shape, tensor.dtype, _PARTITIONED) if name in empty else tensor
        for name, tensor in tensors.items()
    }
