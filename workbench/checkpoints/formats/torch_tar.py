"""PyTorch's first format, a tar archive, in which torchvision's original ResNet weights are still passed around."""

import mmap
import struct
import tarfile
from itertools import islice
from typing import Any

from workbench.checkpoints import limits
from workbench.checkpoints.datafile import Blob, DataFile
from workbench.checkpoints.formats.builders import STORAGE_DTYPES, Storage, checked_key, tensor_in
from workbench.checkpoints.formats.unpickling import unpickle
from workbench.checkpoints.limits import Damaged, OverLimit
from workbench.checkpoints.stored import checked_shape

_PARTS = ("storages", "tensors", "pickle")
_MEMBERS_LOOKED_AT = 8


def tar_parts(file: DataFile) -> list[int] | None:
    """Where each of its parts starts. None for another kind of tar archive."""
    members = {}
    with file.open() as stream:
        try:
            with tarfile.open(fileobj=stream, mode="r:") as archive:
                for member in islice(archive, _MEMBERS_LOOKED_AT):
                    members[member.name] = member
        except tarfile.TarError:
            pass  # what was found so far tells whose archive it is
    if "sys_info" not in members:
        return None
    if not all(name in members for name in _PARTS):
        raise Damaged(f"it is truncated, like half a download: it ends after {file.size:,} bytes, with parts missing")
    for member in members.values():
        file.require(member.offset_data, member.size)
    if members["pickle"].size > limits.PICKLE_BYTES:
        raise OverLimit("its pickle", limits.PICKLE_BYTES, "bytes")
    return [members[name].offset_data for name in _PARTS]


def read_tar(file: DataFile, starts: list[int]) -> Any:
    with file.open() as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        data.seek(starts[0])
        known: dict[Any, Any] = _storages(file, data)
        data.seek(starts[1])
        for _ in range(unpickle(data)):
            key, storage, _ = map(checked_key, unpickle(data))
            (count,) = struct.unpack("<i4x", data.read(8))
            if not 0 <= count <= limits.DIMENSIONS:
                raise OverLimit("a tensor's shape", limits.DIMENSIONS, "dimensions")
            *numbers, offset = struct.unpack(f"<{2 * count + 1}q", data.read(16 * count + 8))
            known[key] = tensor_in(known[storage], offset, numbers[:count], numbers[count:])
        data.seek(starts[2])
        # A tuple is a class with its source, and anything else the number of a tensor or a storage.
        return unpickle(data, lambda identity: identity[0] if type(identity) is tuple else known[int(identity)])


def _storages(file: DataFile, data: mmap.mmap) -> dict[Any, Storage]:
    storages = {}
    for _ in range(unpickle(data)):
        key, _, kind = unpickle(data)
        dtype = STORAGE_DTYPES[kind.type_name.rpartition(".")[2]]
        size = int.from_bytes(data.read(8), "little") * dtype.itemsize
        file.require(data.tell(), size)
        storages[checked_key(key)] = Storage(Blob(file, size, data.tell()), dtype)
        data.seek(data.tell() + size)
    for key, root, first, _ in map(checked_shape, unpickle(data)):  # views of those
        storages[key] = Storage(storages[root].blob, storages[root].dtype, storages[root].first + first)
    return storages
