"""Batches: tensors nested in tuples, lists, dicts and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from workbench.base.errors import WorkbenchError

AnyBatch = TypeVar("AnyBatch")


def map_tensors(function: Callable[[Tensor], Any], batch: Any) -> Any:
    """The batch with `function` applied to each tensor. Containers keep their class, and are never changed."""
    if isinstance(batch, Tensor):
        return function(batch)
    if isinstance(batch, PackedSequence):  # its batch sizes have to stay on the CPU
        data = function(batch.data)
        orders = (None if order is None else order.to(data.device) for order in batch[2:])
        return PackedSequence(data, batch.batch_sizes, *orders)
    if isinstance(batch, Mapping):
        mapped = copy.copy(batch) if isinstance(batch, MutableMapping) else dict(batch)
        for key, item in batch.items():
            mapped[key] = map_tensors(function, item)
        return mapped
    if isinstance(batch, list | tuple):
        items = [map_tensors(function, item) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(record, field.name, map_tensors(function, getattr(batch, field.name)))
        return record
    return batch


def named_tensors(batch: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each tensor with the keys that lead to it, joined by dots."""
    parts: Any = ()
    if isinstance(batch, Tensor):
        yield prefix, batch
    elif isinstance(batch, Mapping):
        parts = batch.items()
    elif isinstance(batch, list | tuple):
        parts = zip(getattr(batch, "_fields", range(len(batch))), batch, strict=True)
    elif dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        parts = ((field.name, getattr(batch, field.name)) for field in dataclasses.fields(batch))
    for key, item in parts:
        yield from named_tensors(item, f"{prefix}.{key}" if prefix else str(key))


def batch_size(batch: Any) -> int:
    """The length of the first tensor in the batch that is not a scalar."""
    for name, tensor in named_tensors(batch):
        if name.endswith("data") and (packed := _first_packed(batch)) is not None and packed.data is tensor:
            return int(packed.batch_sizes[0])
        if tensor.ndim:
            return tensor.size(0)
    raise WorkbenchError(f"This {type(batch).__name__} holds no tensor with a first axis, so it has no batch size.")


def _first_packed(batch: Any) -> PackedSequence | None:
    if isinstance(batch, PackedSequence):
        return batch
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    return next((found for part in parts if (found := _first_packed(part)) is not None), None)


def to_device(batch: AnyBatch, device: torch.device | str | int, *, non_blocking: bool = False) -> AnyBatch:
    """The batch with every tensor on `device`. Whatever is not a tensor stays as it is."""
    try:
        place = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise WorkbenchError(f"{device!r} is not a device. Use, for example, 'cpu' or 'cuda:0'.") from error
    moved: AnyBatch = map_tensors(lambda tensor: tensor.to(place, non_blocking=non_blocking), batch)
    return moved


def to_precision(batch: AnyBatch, dtype: torch.dtype) -> AnyBatch:
    """The batch with its floating-point tensors in `dtype`. Labels, token ids and masks keep theirs."""
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise WorkbenchError(f"dtype must be a floating-point type, such as torch.float16, but it is {dtype!r}.")
    cast: AnyBatch = map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, batch)
    return cast


def call_model(model: nn.Module, inputs: Any) -> Any:
    """Call a model with a dict as keywords, a tuple or a list as arguments, and anything else as one argument.

    A list counts as arguments because a DataLoader turns tuples into lists. To pass a list whole, use `(items,)`.
    """
    return call_with(model, tuple(inputs) if isinstance(inputs, list) else inputs)


def call_with(model: Callable[..., Any], inputs: Any) -> Any:
    """A dict is keywords and a tuple is arguments. Anything else is one argument, such as a detector's images."""
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple) and not isinstance(inputs, PackedSequence) else model(inputs)
