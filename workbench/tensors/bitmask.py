"""A set of positions in a tensor, at one bit for each element."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.tensors.chunks import Array, Slab, as_array, as_integers, count_true, map_slabs
from workbench.tensors.shards import in_whole, is_sharded, local, local_part, sum_over_shards


def pack(flags: Array) -> Tensor:
    """Flat booleans as bytes, the first in the highest bit."""
    if isinstance(flags, np.ndarray):
        return torch.from_numpy(np.packbits(flags))
    padded = torch.nn.functional.pad(flags.view(torch.uint8), (0, -len(flags) % 8))
    return (padded.view(-1, 8) << _shifts(flags.device)).sum(1, dtype=torch.uint8)


def unpack(bits: Tensor, count: int) -> Array:
    if bits.is_cpu:
        return np.unpackbits(bits.numpy(), count=count).view(np.bool_)
    return ((bits[:, None] >> _shifts(bits.device)) & 1).view(torch.bool).view(-1)[:count]


def _shifts(device: torch.device) -> Tensor:
    return torch.arange(7, -1, -1, dtype=torch.uint8, device=device)


def byte_range(offset: int, count: int) -> slice:
    return slice(offset // 8, (offset + count + 7) // 8)


def _count_bits(bits: Tensor) -> int:
    packed = bits.contiguous().numpy()
    whole = len(packed) // 8 * 8
    return int(np.bitwise_count(packed[:whole].view(np.uint64)).sum() + np.bitwise_count(packed[whole:]).sum())


class BitMask:
    """Marks positions, in the tensor's logical order. It is never changed once built, so it can be shared."""

    _part: "tuple[Any, BitMask] | None" = None  # for the layout of shards that was last asked about

    def __init__(self, bits: Tensor, shape: Sequence[int]) -> None:
        self.bits = bits.cpu()
        self.shape = torch.Size(shape)
        self._on_device: Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"bits": self.bits.clone(), "shape": self.shape, "_on_device": None}

    def __or__(self, other: "BitMask") -> "BitMask":
        return BitMask(self.bits | other.bits, self.shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BitMask) and self.shape == other.shape and torch.equal(self.bits, other.bits)

    @staticmethod
    def from_dense(marked: Tensor) -> "BitMask":
        return BitMask(pack(as_array(marked.reshape(-1))), marked.shape)

    def dense(self, device: torch.device | str = "cpu") -> Tensor:
        return torch.as_tensor(unpack(self.bits.to(device), self.shape.numel()), device=device).view(self.shape)

    def count(self, before: int | None = None) -> int:
        """`before` is a position that is a multiple of 8."""
        return _count_bits(self.bits if before is None else self.bits[: before // 8])

    def first(self, count: int) -> "BitMask":
        """Only the first `count` marks."""
        packed = self.bits.numpy().copy()
        running = np.bitwise_count(packed).cumsum()
        last = int(np.searchsorted(running, count))
        if last < len(packed):
            flags = np.unpackbits(packed[last : last + 1])
            packed[last] = np.packbits(flags & (flags.cumsum() <= count - int(running[last]) + int(flags.sum())))[0]
            packed[last + 1 :] = 0
        return BitMask(torch.from_numpy(packed), self.shape)

    def part_for(self, tensor: Any) -> "BitMask":
        """The marks in this rank's shard of the tensor. A mask that has the shard's shape is that part already."""
        if not is_sharded(tensor) or self.shape != tensor.shape:
            return self
        layout = (tensor.device_mesh, tensor.placements)
        if self._part is None or self._part[0] != layout:
            self._part = layout, BitMask.from_dense(local_part(self.dense(), tensor))
        return self._part[1]

    @staticmethod
    def joined(part: "BitMask", tensor: Tensor) -> "BitMask":
        """The mask of a whole tensor, from each rank's part. Collective. Parts share no bit, so they are summed."""
        own = BitMask.from_dense(in_whole(part.dense(), tensor)) if is_sharded(tensor) else part
        return BitMask(sum_over_shards(own.bits[None], [tensor])[0], tensor.shape)

    def leave_device(self) -> None:
        self._on_device = self._part = None

    def flags(self, offset: int, chunk: Tensor) -> Array:
        """The marks of one chunk, on its device."""
        bits = self.bits
        if not chunk.is_cpu:
            if self._on_device is None or self._on_device.device != chunk.device:
                self._on_device = self.bits.to(chunk.device)
            bits = self._on_device
        return unpack(bits[byte_range(offset, len(chunk))], len(chunk))


def _own_parts(tensors: Sequence[Tensor], masks: Sequence[BitMask]) -> tuple[list[Tensor], list[BitMask]]:
    return list(map(local, tensors)), [mask.part_for(tensor) for tensor, mask in zip(tensors, masks, strict=True)]


def zero_marked(tensors: Sequence[Tensor], masks: Sequence[BitMask]) -> None:
    """Write +0.0 at the marked positions, in place."""
    tensors, masks = _own_parts(tensors, masks)

    def zero(slab: Slab) -> None:
        mask, whole = masks[slab.number], slab.tensor.detach()
        if not whole.is_contiguous():
            whole.masked_fill_(mask.dense(whole.device), 0)
            return
        for offset, chunk in slab.chunks():
            if chunk.is_cpu:
                # Integers, because NaN times zero is NaN; a product, because it has no branch to mispredict.
                words = as_integers(chunk).numpy()
                np.multiply(words, ~mask.flags(offset, chunk), out=words)
            else:
                chunk.masked_fill_(mask.flags(offset, chunk), 0)

    map_slabs(zero, tensors)
    torch.autograd.graph.increment_version(tensors)


def marked_values(tensors: Sequence[Tensor], masks: Sequence[BitMask]) -> list[tuple[BitMask, Tensor]]:
    """For each tensor, the marked positions that do not hold +0.0 yet, and their raw values on the CPU."""
    tensors, masks = _own_parts(tensors, masks)
    bits: dict[int, Tensor] = {}  # of the masks that mark a zero; the others serve as they are
    # Room for every marked value. Pages that are never written cost nothing.
    values = [np.empty(mask.count(), f"i{each.element_size()}") for each, mask in zip(tensors, masks, strict=True)]

    def gather(slab: Slab) -> tuple[int, int, list[tuple[slice, Tensor]]]:
        mask, fewer = masks[slab.number], []
        start = stop = mask.count(slab.start)
        for offset, chunk in slab.chunks():
            words = as_array(as_integers(chunk))
            marked = mask.flags(offset, chunk)
            flags = marked & (words != 0)
            part = values[slab.number][stop : stop + int(count_true(flags))]
            if chunk.is_cpu:
                words.take(flags.nonzero()[0], out=part, mode="wrap")  # "raise" would buffer the result
            else:
                part[:] = words[flags].cpu().numpy()
            if len(part) < count_true(marked):
                fewer.append((byte_range(offset, len(words)), pack(flags)))
            stop += len(part)
        return start, stop, fewer

    parts: list[list[Array]] = [[each[:0]] for each in values]
    for slab, (start, stop, fewer) in map_slabs(gather, tensors):
        parts[slab.number].append(values[slab.number][start:stop])
        for place, packed in fewer:
            if slab.number not in bits:
                bits[slab.number] = masks[slab.number].bits.clone()
            bits[slab.number][place] = packed
    found = []
    for number, (tensor, mask) in enumerate(zip(tensors, masks, strict=True)):
        if number in bits:
            mask, values[number] = BitMask(bits[number], tensor.shape), np.concatenate(parts[number])
        parts[number].clear()
        found.append((mask, torch.from_numpy(values[number]).view(tensor.dtype)))
    return found


def put_marked(tensor: Tensor, mask: BitMask, values: Tensor) -> None:
    """Write these values, in order, at the marked positions."""
    words, values = as_integers(tensor.detach()), as_integers(values.to(tensor))  # 8-bit floats cannot be scattered
    if not (tensor.is_cpu and tensor.is_contiguous()):
        words.copy_(words.contiguous().masked_scatter(mask.dense(tensor.device), values))
        return

    def put(slab: Slab) -> None:
        rest = values.numpy()[mask.count(slab.start) :]
        for offset, chunk in slab.chunks():
            positions = mask.flags(offset, chunk).nonzero()[0]
            chunk.numpy()[positions], rest = rest[: len(positions)], rest[len(positions) :]

    map_slabs(put, [words])
    torch.autograd.graph.increment_version(tensor)
