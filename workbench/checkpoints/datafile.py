"""A file that is read long after it was opened, and the errors that reading it can raise."""

import io
import os
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from workbench.base.errors import WorkbenchError, describe_error
from workbench.checkpoints.limits import Damaged, OverLimit

# What the standard library, NumPy and PyTorch raise when they are handed malformed data.
_MALFORMED = (
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    MemoryError,
    RuntimeError,
    TypeError,
    ValueError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
)
_SHORT_LEAD = 4096  # bytes before a tensor, such as an .npy header, that are worth reading for the checksum


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turn whatever goes wrong in reading the file called `name` into a WorkbenchError."""
    try:
        yield
    except OverLimit as error:
        raise WorkbenchError(f"Cannot read '{name}': {error}. Save the weights alone, or in shards.") from None
    except Damaged as error:
        raise WorkbenchError(f"Cannot read '{name}': {error}. Download, copy or save it again.") from None
    except OSError as error:
        raise WorkbenchError(f"Cannot read '{name}': {error.strerror or error}. Check the file.") from error
    except _MALFORMED as error:
        raise WorkbenchError(
            f"Cannot read '{name}': it is corrupt ({describe_error(error)}). Download, copy or save it again."
        ) from error


@dataclass(frozen=True)
class DataFile:
    """A file, or a stretch of one. It is opened anew for each read, so a checkpoint holds no handle and no mapping."""

    path: Path
    stamp: tuple[int, int, int]
    start: int
    size: int

    @classmethod
    def at(cls, path: Path) -> "DataFile":
        status = path.stat()
        return cls(path.absolute(), _stamp(status), 0, status.st_size)

    def part(self, start: int, size: int) -> "DataFile":
        self.require(start, size)
        return replace(self, start=self.start + start, size=size)

    def require(self, start: int, size: int) -> None:
        if start < 0 or size < 0:
            raise Damaged("it is corrupt (it gives a negative size or position)")
        if start + size > self.size:
            raise Damaged(
                f"it is truncated, like half a download: it has {self.size:,} bytes and needs {start + size:,}"
            )

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with reading(self.path), self.path.open("rb") as stream:
            status = os.fstat(stream.fileno())
            if _stamp(status) != self.stamp:
                raise WorkbenchError(f"'{self.path}' has changed since it was opened. Open it again.")
            yield stream if self.size == status.st_size else io.BufferedReader(_Window(stream, self.start, self.size))


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class _Window(io.RawIOBase):
    def __init__(self, stream: io.BufferedReader, start: int, size: int) -> None:
        self._stream, self._start, self._size, self._position = stream, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._stream.seek(self._start + self._position)
        count = self._stream.readinto(memoryview(buffer)[: max(0, self._size - self._position)])
        self._position += count
        return count


@dataclass(eq=False)
class Blob:
    """The bytes of one storage: a stretch of a file, or a member of a zip archive."""

    file: DataFile
    size: int
    start: int = 0
    member: zipfile.ZipInfo | None = None
    big_endian: bool = False

    def stream(self, offset: int, size: int, step: int, allocate: Callable[[int], Any] = bytearray) -> Iterator[Any]:
        """`size` bytes from `offset`, `step` at a time. A zip member that is read to its end has its CRC checked."""
        member = self.member
        # torch.save writes 0 when it is told not to compute checksums.
        expected = member.CRC if member and offset <= _SHORT_LEAD and offset + size == self.size else 0
        with self.file.open() as file, self._positioned(file, 0 if expected else offset) as data:
            checksum = zlib.crc32(data.read(offset)) if expected else 0
            for done in range(0, size, step):
                piece = allocate(min(step, size - done))
                if data.readinto(piece) != len(piece):
                    raise Damaged("it is truncated: a tensor's data ends early")
                if expected:
                    checksum = zlib.crc32(piece, checksum)
                    if member and done + step >= size and checksum != expected:
                        raise Damaged(f"it is corrupt (the checksum of its part {member.filename!r} is wrong)")
                yield piece

    def read(self, offset: int, size: int) -> bytearray:
        pieces = list(self.stream(offset, size, max(size, 1)))
        return pieces[0] if pieces else bytearray()

    def gather(self, stretches: Iterable[range]) -> bytearray:
        """These bytes, joined. They must be in rising order."""
        found, position = bytearray(), 0
        with self.file.open() as file, self._positioned(file, 0) as data:
            for stretch in stretches:
                data.seek(stretch.start - position, os.SEEK_CUR)
                if len(piece := data.read(len(stretch))) != len(stretch):
                    raise Damaged("it is truncated: a tensor's data ends early")
                found += piece
                position = stretch.stop
        return found

    @contextmanager
    def _positioned(self, file: BinaryIO, offset: int) -> Iterator[Any]:
        if self.member is None:
            file.seek(self.start + offset)
            yield file
        elif self.member.compress_type == zipfile.ZIP_STORED:
            file.seek(self.member.header_offset)
            magic, name_size, extra_size = struct.unpack("<4s22xHH", file.read(30))
            if magic != b"PK\x03\x04":
                raise Damaged(f"it is corrupt (its part {self.member.filename!r} is not where its directory says)")
            file.seek(name_size + extra_size + offset, os.SEEK_CUR)
            yield file
        else:
            with zipfile.ZipFile(file) as archive, archive.open(self.member) as data:
                data.seek(offset)
                yield data
