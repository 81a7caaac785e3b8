"""The tensors and the metadata of an ONNX model."""

import copy
import math
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.base.errors import WorkbenchError
from workbench.checkpoints.datafile import Blob, DataFile, reading
from workbench.checkpoints.formats.onnx.graph import Graph, input_of
from workbench.checkpoints.formats.onnx.matrices import matrix_of, plain_name
from workbench.checkpoints.formats.onnx.quantized import with_codes_decoded
from workbench.checkpoints.formats.onnx.skeleton import THIS_FILE, read_skeleton
from workbench.checkpoints.formats.relative_paths import within_folder
from workbench.checkpoints.limits import Damaged
from workbench.checkpoints.placeholder import preview
from workbench.checkpoints.stored import Encoding, FileTensor, StoredTensor, Unreadable, checked_shape

# Types that share a byte: their bits, and the dtype that they are read as.
_PACKED = {"int4": (4, torch.int8), "uint4": (4, torch.uint8), "int2": (2, torch.int8), "uint2": (2, torch.uint8)}
_PACKED["float4_e2m1fn"] = 4, torch.float8_e4m3fn
_OF_THE_GRAPH = (torch.int64, torch.int32, torch.bool)  # in a Constant node, these are shapes, indices and masks


def data_names(file: DataFile) -> list[str]:
    """Of the files that hold its external data."""
    graph = Graph(read_skeleton(file))
    places = (_place(proto) for _, proto in (*graph.initializers, *graph.constants))
    locations = dict.fromkeys(place.get("location") for place in places if place is not None)
    return [str(within_folder(name, file.path, "data file")) for name in locations if name != THIS_FILE]


def read_onnx(file: DataFile) -> tuple[dict[str, StoredTensor], list[Path], dict[str, Any]]:
    model = read_skeleton(file)
    graph, files, tensors = Graph(model), {THIS_FILE: file}, dict[str, StoredTensor]()
    for name, proto in (*graph.initializers, *graph.constants):
        if not isinstance(name, str):
            raise Damaged("it is corrupt (a tensor's name is not text)")
        while name in tensors:  # two branches may each have one of this name
            name += "'"
        tensors[name] = _stored(proto, files)
    for sparse in graph.sparse:
        problem = "it is a sparse initializer, which is not supported"
        tensors[str(sparse.values.name)] = Unreadable(checked_shape(list(sparse.dims)), torch.float32, problem)
    for node in graph.nodes:  # of equal parameters, an exporter stores one and copies it
        if node.op_type == "Identity" and input_of(node, 0) in tensors and isinstance(node.output[0], str):
            tensors.setdefault(node.output[0], copy.copy(tensors[node.input[0]]))
    tensors, constants = with_codes_decoded(graph, tensors), {name for name, _ in graph.constants}
    names = {
        name: plain_name(name) if tensor.encoding else name
        for name, tensor in tensors.items()
        if name.rstrip("'") not in constants or (tensor.numel > 1 and tensor.dtype not in _OF_THE_GRAPH)
    }
    counts = Counter(names.values())
    names = {name: plain if counts[plain] == 1 else name for name, plain in names.items()}
    for name in names:
        tensors[name].foreign = matrix_of(graph, name, names) if len(tensors[name].shape) == 2 else None
    listed = {plain: tensors[name] for name, plain in names.items()}
    return listed, [each.path for each in files.values()], {key: value for key, value in _about(model, graph) if value}


def _place(proto: Any) -> dict[str, str] | None:
    """Where its data lies, unless that is in the message itself."""
    place = {entry.key: entry.value for entry in proto.external_data}
    return place if proto.data_location == proto.EXTERNAL or place.get("location") == THIS_FILE else None


def _data_file(location: str | None, model: Path) -> DataFile:
    path = model.parent / within_folder(location, model, "data file")
    if not path.is_file():
        raise WorkbenchError(
            f"'{model}' keeps its weights in {preview(location)}, which is missing. Get that file too."
        )
    # In the hub's cache, both files are links into one folder of blobs.
    is_cached = model.is_symlink() and path.is_symlink() and _linked_folder(path) == _linked_folder(model)
    if not is_cached and not path.resolve().is_relative_to(model.parent.resolve()):
        raise WorkbenchError(
            f"'{model}' names the data file {preview(location)}, a link that leaves its folder. Copy the file there."
        )
    return DataFile.at(path)


def _linked_folder(link: Path) -> Path | None:
    folder = (link.parent / link.readlink()).parent.resolve()
    return folder if folder.name == "blobs" else link


def _stored(proto: Any, files: dict[str, DataFile]) -> StoredTensor:
    import onnx

    shape, place = checked_shape(list(proto.dims)), _place(proto)
    is_known = proto.data_type in onnx.helper.get_all_tensor_dtypes()
    kind = onnx.helper.tensor_dtype_to_np_dtype(proto.data_type).name if is_known else f"number {proto.data_type}"
    bits, dtype = _PACKED.get(kind, (0, vars(torch).get(kind)))
    if not isinstance(dtype, torch.dtype):
        return Unreadable(shape, torch.uint8, f"its ONNX type ({kind}) is not one of PyTorch's")
    size, blob = -(-math.prod(shape) * (bits or 8 * dtype.itemsize) // 8), None
    if place is not None:
        if (location := place.get("location", "")) not in files:
            files[location] = _data_file(location, files[THIS_FILE].path)
        blob = Blob(files[location], int(place.get("length", size)), int(place.get("offset", 0)))
        with reading(blob.file.path):
            blob.file.require(blob.start, blob.size)
    held = blob.size if blob else len(proto.raw_data) if proto.HasField("raw_data") else None
    if held != size and (held is not None or size > 8 * proto.ByteSize()):
        raise Damaged(f"it is corrupt (the shape of {preview(proto.name)} does not match its number of bytes)")
    if blob and not bits:
        return FileTensor(blob, dtype, shape)
    stored = StoredTensor(shape, dtype, partial(_decoded, proto, blob, dtype, files[THIS_FILE].path))
    stored.encoding = Encoding(kind, size) if bits else None
    return stored


def _decoded(proto: Any, blob: Blob | None, dtype: torch.dtype, path: Path) -> Tensor:
    import onnx

    with reading(path):
        if blob is not None:  # a message with no location, so that the library opens no file
            proto = onnx.TensorProto(
                dims=proto.dims, data_type=proto.data_type, raw_data=bytes(blob.read(0, blob.size))
            )
        array = onnx.numpy_helper.to_array(proto)
        if array.dtype.name in _PACKED:
            return torch.from_numpy(array.astype(np.float32)).to(dtype)
        if not array.size:
            return torch.empty(array.shape, dtype=dtype, device="cpu")
        return torch.frombuffer(bytearray(array.tobytes()), dtype=dtype).view(array.shape)


def _about(model: Any, graph: Graph) -> Iterator[tuple[str, Any]]:
    yield "producer", f"{model.producer_name} {model.producer_version}".strip()
    yield from ((key, getattr(model, key)) for key in ("ir_version", "domain", "model_version", "doc_string"))
    yield "opsets", {each.domain or "ai.onnx": each.version for each in model.opset_import}
    stored = {name for name, _ in graph.initializers}
    for key, values in (("inputs", model.graph.input), ("outputs", model.graph.output)):
        yield key, {each.name: _axes(each) for each in values if each.name not in stored}
    yield "operators", dict(Counter(node.op_type for node in graph.nodes).most_common())
    yield from ((str(entry.key), entry.value) for entry in model.metadata_props)


def _axes(value: Any) -> list[Any]:
    return [axis.dim_param or axis.dim_value or None for axis in value.type.tensor_type.shape.dim]
