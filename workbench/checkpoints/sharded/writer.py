"""The safetensors writer. Threads each work out a tensor and write it in place, while the disk takes what is done."""

import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from pathlib import Path

import torch
import xxhash

from workbench.checkpoints.datafile import DataFile, reading
from workbench.checkpoints.formats.safetensors_file import header_and_offsets, little_endian, read_safetensors
from workbench.checkpoints.stored import StoredTensor, dtype_name

KIND = "workbench_kind"  # in the metadata: what the file is, so that its writer may replace it
_MOST_THREADS = 4
_SHARED_BYTES = 1 << 27  # of tensors that are held whole at one time. A larger one is held alone.
_FLUSH_SECONDS = 0.05


def write_safetensors(
    path: Path,
    tensors: Mapping[str, StoredTensor],
    metadata: Mapping[str, str],
    held: Mapping[str, int] | None = None,
    progress: Callable[[int], object] = lambda _: None,
) -> dict[str, str]:
    """Returns each tensor's checksum, when all is on the disk.

    `held` is the size of what each tensor's chunks keep in memory, if that is not the size of the tensor.
    """
    header, offsets = header_and_offsets(tensors, {**metadata, "format": "pt"})
    sizes = {name: tensor.nbytes for name, tensor in tensors.items()} | dict(held or {})
    checksums = dict.fromkeys(tensors, "")
    room, stop, written = _Room(), threading.Event(), dict.fromkeys(offsets, 0)

    def write(name: str) -> None:
        room.take(sizes[name])
        try:
            if stop.is_set():
                return
            checksum = new_checksum(tensors[name])
            with path.open("rb+") as file:
                file.seek(offsets[name])
                for chunk in tensors[name].chunks():
                    if stop.is_set():
                        return
                    checksum.update(raw := little_endian(chunk))
                    written[name] += file.write(raw)
                    del chunk, raw  # or they would keep a whole tensor alive after its room is given back
            checksums[name] = checksum.hexdigest()
        finally:
            room.give_back(sizes[name])

    with path.open("wb") as file, ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_THREADS)) as pool:
        file.write(header)
        file.flush()
        try:
            pending: set[Future[None]] = {pool.submit(write, name) for name in offsets}
            reported = 0
            while pending:
                done, pending = wait(pending, _FLUSH_SECONDS, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                total = sum(written.values())
                os.fsync(file.fileno())
                progress(total - reported)
                reported = total
        finally:
            stop.set()
    return checksums


def checksum_of(tensor: StoredTensor) -> str:
    """XXH3 of the dtype, the shape and the little-endian values."""
    checksum = new_checksum(tensor)
    for chunk in tensor.chunks():
        checksum.update(little_endian(chunk))
    return checksum.hexdigest()


def new_checksum(tensor: StoredTensor) -> "xxhash.xxh3_64":
    return xxhash.xxh3_64(f"{dtype_name(tensor.dtype)}{list(tensor.shape)}".encode())


def metadata_of(path: Path) -> dict[str, str]:
    with reading(path):
        return read_safetensors(DataFile.at(path))[1]


class _Room:
    def __init__(self) -> None:
        self._taken, self._changed = 0, threading.Condition()

    def take(self, size: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not size or not self._taken or self._taken + size <= _SHARED_BYTES)
            self._taken += size

    def give_back(self, size: int) -> None:
        with self._changed:
            self._taken -= size
            self._changed.notify_all()
