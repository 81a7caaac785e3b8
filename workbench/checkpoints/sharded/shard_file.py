"""Writing one shard. Threads each work out a tensor and write it in place, while the disk takes what is finished."""

import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from pathlib import Path

import torch

from workbench.checkpoints.formats.safetensors_file import header_and_offsets, little_endian
from workbench.checkpoints.stored import StoredTensor

_MOST_THREADS = 4
_SHARED_BYTES = 1 << 27  # of tensors that are held whole at one time. A larger one is held alone.
_FLUSH_SECONDS = 0.05


def write_shard_file(
    path: Path, tensors: Mapping[str, StoredTensor], held: Mapping[str, int], progress: Callable[[int], object]
) -> None:
    """Returns when all is on the disk. `held` is the size of what each tensor's chunks keep in memory."""
    header, offsets = header_and_offsets(tensors, {"format": "pt"})
    room, stop, written = _Room(), threading.Event(), dict.fromkeys(offsets, 0)

    def write(name: str) -> None:
        room.take(held[name])
        try:
            if stop.is_set():
                return
            with path.open("rb+") as file:
                file.seek(offsets[name])
                for chunk in tensors[name].chunks():
                    if stop.is_set():
                        return
                    written[name] += file.write(little_endian(chunk))
                    del chunk  # or it would keep a whole tensor alive after its room is given back
        finally:
            room.give_back(held[name])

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
