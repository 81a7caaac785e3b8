"""An ONNX model without its weights, which `onnx.load` would read all of.

Protobuf prefixes each field with its length, so large tensor data is stepped over and replaced by where it lies. The
`onnx` package parses what is left.
"""

from typing import Any, BinaryIO

from workbench.base.optional import optional_module
from workbench.checkpoints import limits
from workbench.checkpoints.datafile import DataFile
from workbench.checkpoints.limits import Damaged, OverLimit

THIS_FILE = "\0"  # as the location of external data; no real file has this name
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_LAID_OUT_AS_ARRAYS = {f"onnx.TensorProto.{name}" for name in ("raw_data", "float_data", "double_data")}
_SMALL = 1024  # bytes


def read_skeleton(file: DataFile) -> Any:
    onnx = optional_module("onnx", "onnx", f"The ONNX file '{file.path}'")
    from google.protobuf.message import DecodeError

    with file.open() as stream:
        try:
            model = onnx.ModelProto.FromString(
                bytes(_Copier(onnx, file, stream).message(onnx.ModelProto.DESCRIPTOR, file.size, 0))
            )
        except DecodeError:
            raise Damaged("it is corrupt (it is not a valid ONNX model)") from None
        if not model.HasField("graph") or (model.ir_version >= 3 and not model.opset_import):
            raise Damaged("it is truncated, or is not an ONNX model: it lacks a graph or an opset")
    return model


def _varint(number: int) -> bytes:
    shifts = range(0, max(number.bit_length(), 1), 7)
    return bytes(number >> shift & 127 | 128 * (shift != shifts[-1]) for shift in shifts)


class _Copier:
    def __init__(self, onnx: Any, file: DataFile, stream: BinaryIO) -> None:
        self._onnx, self._file, self._stream = onnx, file, stream
        self._position = self._fields = self._kept = 0

    def _take(self, size: int) -> bytes:
        self._kept += size
        if self._kept > limits.JSON_BYTES:
            raise OverLimit("its graph, without the weights' raw data,", limits.JSON_BYTES, "bytes")
        self._file.require(self._position, size)
        self._position += size
        return self._stream.read(size)

    def _number(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            byte = self._take(1)[0]
            number |= (byte & 127) << shift
            if byte < 128:
                return number
        raise Damaged("it is corrupt (a number in it never ends)")

    def message(self, descriptor: Any, end: int, depth: int) -> bytearray:
        if depth >= limits.NESTING:
            raise OverLimit("its nesting", limits.NESTING, "levels")
        copy = bytearray()
        while self._position < end:
            self._fields += 1
            if self._fields > limits.ENTRIES:
                raise OverLimit("its number of entries", limits.ENTRIES, "entries")
            tag = self._number()
            if tag & 7 == _VARINT:
                copy += _varint(tag) + _varint(self._number())
            elif tag & 7 in _FIXED_SIZES:
                copy += _varint(tag) + self._take(_FIXED_SIZES[tag & 7])
            elif tag & 7 == _DELIMITED:
                copy += self._delimited(tag, descriptor.fields_by_number.get(tag >> 3), depth)
            else:
                raise Damaged("it is corrupt (it is not a valid ONNX model)")
        if self._position != end:
            raise Damaged("it is corrupt (one of its fields reaches outside the one that holds it)")
        return copy

    def _delimited(self, tag: int, field: Any, depth: int) -> bytes:
        size, start = self._number(), self._position
        self._file.require(start, size)
        if field is not None and size > _SMALL and field.full_name in _LAID_OUT_AS_ARRAYS:
            self._position = self._stream.seek(start + size)
            place = self._onnx.TensorProto(data_location=self._onnx.TensorProto.EXTERNAL)
            for key, value in (("location", THIS_FILE), ("offset", start), ("length", size)):
                place.external_data.add(key=key, value=str(value))
            return bytes(place.SerializeToString())
        is_message = field is not None and field.message_type is not None
        inside = self.message(field.message_type, start + size, depth + 1) if is_message else self._take(size)
        return _varint(tag) + _varint(len(inside)) + inside
