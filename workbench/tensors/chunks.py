"""Walk large tensors in cache-sized pieces: NumPy views on the CPU, PyTorch slices on an accelerator."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from workbench.base.errors import WorkbenchError
from workbench.tensors.shards import is_sharded

T = TypeVar("T")
Shape = tuple[int, ...]
Array = Any  # a NumPy array or a tensor: the passes use only operators that both have

# All multiples of 8, so that a chunk starts on a byte of a packed mask.
CPU_CHUNK = 1 << 18
DEVICE_CHUNK = 1 << 23
_SLAB = 1 << 22
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Slab(NamedTuple):
    """A run of one tensor's elements, in logical order: the work of one thread."""

    number: int
    tensor: Tensor
    start: int
    stop: int

    def chunks(self, cpu_size: int = CPU_CHUNK) -> Iterator[tuple[int, Tensor]]:
        """Each chunk with its offset. They are views if the tensor is contiguous."""
        flat = self.tensor.detach().reshape(-1)
        size = cpu_size if flat.is_cpu else DEVICE_CHUNK
        for offset in range(self.start, self.stop, size):
            yield offset, flat[offset : min(offset + size, self.stop)]


def map_slabs(work: Callable[[Slab], T], tensors: Sequence[Tensor]) -> list[tuple[Slab, T]]:
    """Run `work` on every slab, in order. NumPy releases the GIL, so large CPU jobs use threads."""
    slabs = []
    for number, tensor in enumerate(tensors):
        size = tensor.numel()
        step = _SLAB if tensor.is_cpu and tensor.is_contiguous() else max(size, 1)
        slabs += [Slab(number, tensor, start, min(start + step, size)) for start in range(0, size, step)]
    on_cpu = all(tensor.is_cpu for tensor in tensors)
    threads = min(torch.get_num_threads(), 8, len(slabs))
    is_worth_it = on_cpu and sum(slab.stop - slab.start for slab in slabs) >= _SLAB // 4
    return list(zip(slabs, map_in_threads(work, slabs, threads if is_worth_it else 1), strict=True))


def map_in_threads(work: Callable[[Any], T], items: Sequence[Any], threads: int) -> list[T]:
    if threads < 2:
        return [work(item) for item in items]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, items))


def empty_tensor(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """On the CPU. NumPy asks for huge pages, which makes the first write to a large block several times faster."""
    if not (size := math.prod(shape) * dtype.itemsize):
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(np.empty(size, np.uint8)).view(dtype).view(tuple(shape))


def as_integers(tensor: Tensor) -> Tensor:
    """The same memory, read as signed integers."""
    return tensor.view(_INTEGERS[tensor.element_size()])


def as_array(chunk: Tensor) -> Array:
    return chunk.numpy() if chunk.is_cpu else chunk


def count_true(flags: Array) -> Any:
    """An int on the CPU. On an accelerator it stays a tensor, so that counting does not wait for the device."""
    return np.count_nonzero(flags) if isinstance(flags, np.ndarray) else torch.count_nonzero(flags)


def has_values(tensor: Tensor) -> bool:
    """Whether the numbers are here to read: not lazy, on the meta device, sparse, quantized or sharded."""
    plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    if not plain or torch.nn.parameter.is_lazy(tensor):
        return False
    return not tensor.is_meta and tensor.layout == torch.strided and not tensor.is_quantized


def require_values(name: str, tensor: Tensor) -> None:
    if has_values(tensor):
        return
    if torch.nn.parameter.is_lazy(tensor):
        raise WorkbenchError(f"'{name}' is lazy and has no values yet. Run the model once, then try again.")
    if tensor.is_meta:
        raise WorkbenchError(
            f"'{name}' is on the meta device and has no values. Load real weights first, "
            "or plan with Workbench(model, weights=path), which can cut and prune by magnitude."
        )
    if is_sharded(tensor):
        raise WorkbenchError(f"'{name}' is sharded, and this needs the whole tensor. Do it before wrapping the model.")
    raise WorkbenchError(f"'{name}' is sparse or quantized. This needs an ordinary dense tensor.")


def element_count(tensor: Tensor) -> int:
    return 0 if torch.nn.parameter.is_lazy(tensor) else tensor.numel()


def total_elements(tensors: Iterable[Tensor]) -> int:
    return sum(map(element_count, tensors))


def shape_of(tensor: Tensor) -> Shape | None:
    return None if torch.nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
