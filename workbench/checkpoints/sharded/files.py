"""Stored tensors as deferred values, and the other way round."""

import sys
from collections.abc import Iterator

import torch
from torch import Tensor

from workbench.checkpoints.limits import Damaged
from workbench.checkpoints.stored import FileTensor, StoredTensor, raw_bytes
from workbench.tensors.chunks import empty_tensor
from workbench.tensors.deferred import Deferred, Values, sample_of, sample_stretches


class InFile(Deferred):
    def __init__(self, stored: StoredTensor) -> None:
        is_quantized = str(stored.dtype).startswith("torch.q")
        super().__init__(stored.shape, torch.float32 if is_quantized else stored.dtype)
        self.stored, self._streams = stored, isinstance(stored, FileTensor) and stored.strides is None

    def chunks(self) -> Iterator[Tensor]:
        return self.stored.chunks()

    @property
    def held_bytes(self) -> int:
        return 0 if self._streams else self.nbytes

    def read(self) -> Values:
        tensor, filled = empty_tensor(self.shape, self.dtype), 0
        target = raw_bytes(tensor.view(-1))
        stored = self.stored
        if type(stored) is FileTensor and self._streams and not stored.blob.member and _is_native(stored):
            with stored.blob.file.open() as file:  # straight into place, as there is no checksum to work out
                file.seek(stored.blob.start + stored.offset)
                if file.readinto(target) != len(target):  # type: ignore[attr-defined]
                    raise Damaged("it is truncated: a tensor's data ends early")
            return Values(tensor)
        for raw in map(raw_bytes, self.chunks()):
            target[filled : filled + len(raw)] = raw
            filled += len(raw)
        return Values(tensor)

    def sample(self) -> Tensor:
        stored = self.stored
        if isinstance(stored, FileTensor) and self._streams and self.numel:
            return stored.gather(sample_stretches(self.numel))
        return sample_of(self.read().tensor)


def _is_native(stored: FileTensor) -> bool:
    return stored.blob.big_endian == (sys.byteorder == "big")


class ToWrite(StoredTensor):
    """What the safetensors writer takes."""

    __slots__ = ("_deferred",)

    def __init__(self, deferred: Deferred) -> None:
        super().__init__(deferred.shape, deferred.dtype, lambda: deferred.read().tensor)
        self._deferred = deferred

    def chunks(self) -> Iterator[Tensor]:
        return self._deferred.chunks()
