"""Checkpoints in several files, with a JSON index that says which file holds each tensor."""

import json
from pathlib import Path
from typing import Any

from workbench.base.errors import WorkbenchError, quoted
from workbench.checkpoints import limits
from workbench.checkpoints.datafile import DataFile, reading
from workbench.checkpoints.formats.detect import Contents, read_file, refuse_foreign, sniff
from workbench.checkpoints.formats.gguf_file import part_names
from workbench.checkpoints.formats.onnx.reading import data_names
from workbench.checkpoints.formats.relative_paths import within_folder
from workbench.checkpoints.limits import OverLimit
from workbench.checkpoints.placeholder import preview


def shard_files(names: list[Any], index: Path) -> dict[str, DataFile]:
    paths = {name: index.parent / within_folder(name, index) for name in names}
    if missing := [name for name, path in paths.items() if not path.is_file()]:
        raise WorkbenchError(
            f"'{index}' lists {len(paths)} shards, and {quoted(missing)} {'is' if len(missing) == 1 else 'are'} "
            "missing. Download or copy the whole folder again."
        )
    return {name: DataFile.at(path) for name, path in paths.items()}


def read_json(file: DataFile) -> Any:
    refuse_foreign(file)
    with file.open() as stream:
        if file.size > limits.JSON_BYTES:
            raise OverLimit("its JSON", limits.JSON_BYTES, "bytes")
        try:
            return json.loads(stream.read())
        except json.JSONDecodeError as error:
            raise WorkbenchError(
                f"Cannot read '{file.path}': it is corrupt, or not valid JSON, at line {error.lineno}, column "
                f"{error.colno}: {error.msg}. Correct it, or download, copy or save it again."
            ) from None


def read_settings(path: Path) -> dict[str, Any]:
    """A JSON file that holds a mapping, such as a config."""
    with reading(path):
        return dict(read_json(DataFile.at(path)))


def read_weight_map(file: DataFile) -> tuple[dict[str, str], dict[str, Any]]:
    index = read_json(file)
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict) or not weight_map:
        raise WorkbenchError(
            f"'{file.path}' is JSON, but not an index of shards with a 'weight_map': {preview(index)}. "
            "Open the weights, or the folder that holds them."
        )
    for name in weight_map.values():
        if not isinstance(name, str):
            within_folder(name, file.path)
    metadata = index.get("metadata")
    return weight_map, metadata if isinstance(metadata, dict) else {}


def shards_listed_in(path: Path) -> list[str]:
    """The other files that an index, a part of a split GGUF or an ONNX model needs."""
    file = DataFile.at(path)
    kind = sniff(file)[0]
    if kind == "gguf":
        return [name for name in part_names(path) if name != path.name]
    if kind == "onnx":
        with reading(path):
            return data_names(file)
    names = read_weight_map(file)[0].values() if kind == "json" else ()
    return [str(within_folder(name, path)) for name in dict.fromkeys(names)]


def read_sharded(index: DataFile) -> Contents:
    weight_map, metadata = read_weight_map(index)
    with reading(index.path):
        files = shard_files(list(dict.fromkeys(weight_map.values())), index.path)
    shards = {name: read_file(file) for name, file in files.items()}
    tensors = {}
    for name, shard in weight_map.items():
        held = shards[shard].root
        if not isinstance(held, dict) or name not in held:
            raise WorkbenchError(
                f"'{index.path}' says that {preview(name)} is in {shard!r}, but it is not. "
                "The index and the shards come from different saves: download or copy the whole folder again."
            )
        tensors[name] = held[name]
    for contents in shards.values():  # transformers also loads what a shard holds and the index leaves out
        tensors |= {name: tensor for name, tensor in contents.root.items() if name not in tensors}
    kinds = " and ".join(sorted({contents.format for contents in shards.values()}))
    return Contents(f"sharded {kinds}", tensors, [index.path, *(file.path for file in files.values())], metadata)
