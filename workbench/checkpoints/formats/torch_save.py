"""Files of torch.save, in zip and legacy form, TorchScript archives, and bare pickles."""

import io
import mmap
from typing import Any

import torch

from workbench.checkpoints import limits
from workbench.checkpoints.datafile import Blob, DataFile
from workbench.checkpoints.formats.builders import STORAGE_DTYPES, Storage
from workbench.checkpoints.formats.unpickling import unpickle
from workbench.checkpoints.limits import Damaged, OverLimit
from workbench.checkpoints.stored import checked_shape

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C


def _storage_fields(identity: Any) -> tuple[torch.dtype, str, int]:
    """The dtype, key and size in bytes from ("storage", class, key, device, element count)."""
    if type(identity) is not tuple or identity[0] != "storage" or type(identity[2]) is not str:
        raise Damaged("it is corrupt (it refers to something that is not a storage)")
    kind = identity[1].type_name.rpartition(".")[2]
    if kind not in STORAGE_DTYPES:
        raise Damaged(f"it is corrupt (it has a storage of the unknown kind {kind[:60]!r})")
    dtype = STORAGE_DTYPES[kind]
    return dtype, identity[2], checked_shape(identity[4:5])[0] * dtype.itemsize


def archive_root(members: dict[str, Blob]) -> str | None:
    """The folder of a torch.save or TorchScript archive, with its slash. None for another kind of zip."""
    return next((name[:-8] for name in members if name.endswith("/data.pkl") and name.count("/") == 1), None)


def read_archive(members: dict[str, Blob], root: str, record: str = "data") -> Any:
    order = members.get(f"{root}byteorder")
    big_endian = order is not None and order.size == 3 and order.read(0, 3) == b"big"

    def storage(identity: Any) -> Storage:
        dtype, key, size = _storage_fields(identity)
        blob = members.get(f"{root}{record}/{key}")
        if blob is None or blob.size < size:
            raise Damaged(f"it is corrupt (its tensor data {key[:60]!r} is {'too short' if blob else 'missing'})")
        blob.big_endian = big_endian
        return Storage(blob, dtype)

    pickled = members[f"{root}{record}.pkl"]
    if pickled.size > limits.PICKLE_BYTES:
        raise OverLimit("its pickle", limits.PICKLE_BYTES, "bytes")
    return unpickle(io.BytesIO(pickled.read(0, pickled.size)), storage)


def read_pickles(file: DataFile) -> tuple[str, Any]:
    """The format's name and the contents of a file that starts with a pickle."""
    with file.open() as stream:
        length = min(file.start + file.size, file.start + limits.PICKLE_BYTES)
        whole = stream.fileno() if not file.start and file.size == file.stamp[1] else None
        data = io.BytesIO(stream.read(length)) if whole is None else mmap.mmap(whole, length, access=mmap.ACCESS_READ)
        with data:
            try:
                first = unpickle(data)
                if type(first) is not int or first != _LEGACY_MAGIC:
                    return "pickle", first
                return "torch (legacy)", _read_legacy(file, data)
            except ValueError:
                if data.read(1):
                    raise
                if file.size > limits.PICKLE_BYTES:
                    raise OverLimit("its pickle", limits.PICKLE_BYTES, "bytes") from None
                raise Damaged(f"it is truncated, like half a download: it ends after {file.size:,} bytes") from None


def _read_legacy(file: DataFile, data: Any) -> Any:
    """After the magic number come four pickles, and then each storage behind an 8-byte count, little-endian."""
    blobs: dict[str, Blob] = {}

    def storage(identity: Any) -> Any:
        if type(identity) is tuple and identity[0] == "module":  # a class, with its source as a comment
            return identity[1]
        dtype, key, size = _storage_fields(identity)
        view = identity[5]
        return Storage(blobs.setdefault(key, Blob(file, size)), dtype, checked_shape(view[1:2])[0] if view else 0)

    unpickle(data)  # the protocol version
    unpickle(data)  # the sizes of C types
    contents = unpickle(data, storage)
    keys = unpickle(data)
    if any(type(key) is not str for key in keys) or sorted(keys) != sorted(blobs):
        raise Damaged("it is corrupt (its list of storages does not match its tensors)")
    position = data.tell()
    for key in keys:
        blobs[key].start = position + 8
        position += 8 + blobs[key].size
    file.require(0, position)
    return contents
