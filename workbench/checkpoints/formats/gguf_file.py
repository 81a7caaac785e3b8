"""llama.cpp's GGUF. The `gguf` package knows the tensor types, and dequantizes them.

The header is read here, because that package's reader trusts every count in it and makes an array for each token.
"""

import math
import re
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.base.errors import WorkbenchError
from workbench.base.optional import optional_module
from workbench.checkpoints import limits
from workbench.checkpoints.datafile import Blob, DataFile, reading
from workbench.checkpoints.limits import Damaged, OverLimit
from workbench.checkpoints.placeholder import preview
from workbench.checkpoints.stored import CHUNK, Encoding, FileTensor, Shape, StoredTensor, Unreadable, checked_shape

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_PLAIN = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
_PLAIN |= {f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)}
PART_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")


class GgufEntry(NamedTuple):
    """What a tensor's layout depends on."""

    name: str
    metadata: Mapping[str, Any]


class _Header:
    def __init__(self, file: DataFile, stream: BinaryIO) -> None:
        self._file, self._stream, self._entries = file, stream, 0
        self.position, self.order = 0, "<"
        version = self._bytes(8)[4:]
        self.order = ">" if version[:2] == bytes(2) else "<"
        if (number := struct.unpack(f"{self.order}I", version)[0]) not in (2, 3):
            raise WorkbenchError(f"'{file.path}' is GGUF version {number}, and only 2 and 3 can be read.")

    def _bytes(self, size: int) -> bytes:
        self._file.require(self.position, size)
        self.position += size
        if self.position > limits.JSON_BYTES:
            raise OverLimit("its header", limits.JSON_BYTES, "bytes")
        return self._stream.read(size)

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        data = self._bytes(count * struct.calcsize(f"<{code}"))
        return struct.unpack(f"{self.order}{count}{code}", data)

    def count(self, code: str = "Q") -> int:
        count: int = self.numbers(code)[0]
        self._file.require(self.position, count)
        self._entries += count
        if self._entries > limits.ENTRIES:
            raise OverLimit("its number of entries", limits.ENTRIES, "entries")
        return count

    def text(self) -> str:
        return self._bytes(self.numbers("Q")[0]).decode(errors="backslashreplace")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind == _STRING:
            return self.text()
        if kind in _SCALARS:
            return self.numbers(_SCALARS[kind])[0]
        if kind != _ARRAY:
            raise Damaged(f"it is corrupt (its metadata has a value of the unknown type {kind})")
        if depth >= limits.NESTING:
            raise OverLimit("its nesting", limits.NESTING, "levels")
        inner, count = self.numbers("I")[0], self.count()
        if inner in _SCALARS:
            return list(self.numbers(_SCALARS[inner], count))
        return [self.value(inner, depth + 1) for _ in range(count)]


class _Blocks(StoredTensor):
    """Quantized blocks, each with its own scales. `CHUNK` is a whole number of them."""

    __slots__ = ("_blob", "_type")

    def __init__(self, blob: Blob, shape: Shape, kind: Any) -> None:
        super().__init__(shape, torch.float32, self.read)
        self._blob, self._type, self.encoding = blob, kind, Encoding(kind.name, blob.size)

    def chunks(self) -> Iterator[Tensor]:
        if self.numel:
            for data in self._blob.stream(0, self._blob.size, CHUNK * self._blob.size // self.numel):
                yield _dequantized(data, self._type)

    def read(self) -> Tensor:
        values = torch.empty(self.numel, dtype=self.dtype, device="cpu")
        for index, chunk in enumerate(self.chunks()):
            values[index * CHUNK : (index + 1) * CHUNK] = chunk
        return values.view(self.shape)


def _dequantized(data: bytearray, kind: Any) -> Tensor:
    import gguf

    with np.errstate(all="ignore"):
        return torch.from_numpy(gguf.dequantize(np.frombuffer(data, np.uint8), kind).reshape(-1))


def _tensor(gguf: Any, file: DataFile, start: int, shape: Shape, number: int, big_endian: bool) -> StoredTensor:
    if number not in gguf.GGML_QUANT_SIZES:
        return Unreadable(shape, torch.float32, f"its type, {number}, is unknown to the gguf package. Try a newer one")
    kind = gguf.GGMLQuantizationType(number)
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if (shape or (1,))[-1] % block:
        raise Damaged(f"it is corrupt (a tensor of shape {list(shape)} is not made of whole {kind.name} blocks)")
    blob = Blob(file, math.prod(shape) // block * block_bytes, start, big_endian=big_endian)
    file.require(start, blob.size)
    if kind.name in _PLAIN:
        return FileTensor(blob, _PLAIN[kind.name], shape)
    problem = f"it is stored as {'big-endian ' * big_endian}{kind.name}, which the gguf package cannot dequantize"
    try:
        _dequantized(bytearray(block_bytes), kind)
    except NotImplementedError:
        pass
    else:
        if not big_endian:
            return _Blocks(blob, shape, kind)
    unreadable = Unreadable(shape, torch.float32, problem)
    unreadable.encoding = Encoding(kind.name, blob.size)
    return unreadable


def _read_part(file: DataFile) -> tuple[list[tuple[str, StoredTensor]], dict[str, Any]]:
    gguf = optional_module("gguf", "gguf", f"The GGUF file '{file.path}'")
    with file.open() as stream:
        if stream.read(4) != b"GGUF":
            raise Damaged("it is not a GGUF file")
        stream.seek(0)
        header = _Header(file, stream)
        tensor_count, key_count = header.count(), header.count()
        metadata = {header.text(): header.value(header.numbers("I")[0]) for _ in range(key_count)}
        listed: list[tuple[str, Shape, int, int]] = []
        for _ in range(tensor_count):
            name, shape = header.text(), checked_shape(header.numbers("Q", header.count("I"))[::-1])
            listed.append((name, shape, header.numbers("I")[0], header.numbers("Q")[0]))
        alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise Damaged("it is corrupt (its alignment is not a power of two)")
        start, end, tensors = header.position + -header.position % alignment, 0, {}
        for index, (_, shape, number, offset) in sorted(enumerate(listed), key=lambda each: each[1][3]):
            tensor = tensors[index] = _tensor(gguf, file, start + offset, shape, number, header.order == ">")
            if offset % alignment or (tensor.numel and offset < end):
                raise Damaged("it is corrupt (its tensors overlap, or are not aligned)")
            end = max(end, offset + tensor.stored_bytes * (number in gguf.GGML_QUANT_SIZES))
    return [(name, tensors[index]) for index, (name, *_) in enumerate(listed)], metadata


def part_names(path: Path) -> list[str]:
    """Of all the files of a split GGUF. Only their names say where the others are."""
    found = PART_NAME.fullmatch(path.name)
    return [f"{found[1]}-{n:05}-of-{found[3]}.gguf" for n in range(1, int(found[3]) + 1)] if found else []


def read_gguf(file: DataFile) -> tuple[dict[str, StoredTensor], list[Path], dict[str, Any]]:
    """The tensors, files and metadata. Any part of a split file opens all of them."""
    parts, files = [_read_part(file)], [file]
    if (count := parts[0][1].get("split.count", 1)) > 1:
        names = part_names(file.path)
        missing = [name for name in names if not file.path.with_name(name).is_file()]
        if missing or len(names) != count:
            cause = f"{missing[0]!r} is missing" if missing else f"its name does not end in '-of-{count:05}.gguf'"
            raise WorkbenchError(
                f"'{file.path}' is one of {count} parts, and {cause}. Keep all of them together, under their names."
            )
        files = [DataFile.at(file.path.with_name(name)) for name in names]
        parts = [parts[0] if each == file else _read_part(each) for each in files]
        for number, (each, (_, about)) in enumerate(zip(files, parts, strict=True)):
            with reading(each.path):
                total = sum(len(listed) for listed, _ in parts)
                if (about.get("split.no"), about.get("split.tensors.count", total)) != (number, total):
                    raise Damaged("it does not belong with the other parts")
    metadata, tensors = parts[0][1], {}
    for name, tensor in (entry for listed, _ in parts for entry in listed):
        if name in tensors:
            raise Damaged(f"it is corrupt (it has two tensors named {preview(name)})")
        tensors[name], tensor.foreign = tensor, GgufEntry(name, metadata)
    return tensors, [each.path for each in files], metadata
