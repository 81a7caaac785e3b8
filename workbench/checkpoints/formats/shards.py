"""Checkpoints in several files, with a JSON index that says which file holds each tensor."""

import json
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from workbench.base.errors import WorkbenchError, quoted
from workbench.checkpoints import limits
from workbench.checkpoints.datafile import DataFile, reading
from workbench.checkpoints.formats.detect import Contents, read_file, refuse_foreign, sniff
from workbench.checkpoints.limits import OverLimit
from workbench.checkpoints.placeholder import preview


def shard_name(name: object, index: Path) -> PurePosixPath:
    """The path of a shard under its index's folder. Links are followed, because the hub's cache is made of them."""
    if not isinstance(name, str) or not name or "\0" in name:
        raise WorkbenchError(f"'{index}' gives {preview(name)} as a shard, which is not a file name. Repair the index.")
    path = PureWindowsPath(name)  # takes both kinds of slash
    if path.anchor or ".." in path.parts:
        raise WorkbenchError(
            f"'{index}' names the shard {preview(name)}, which leaves its folder. Keep the shards beside the index."
        )
    return PurePosixPath(*path.parts)


def shard_files(names: list[Any], index: Path) -> dict[str, DataFile]:
    paths = {name: index.parent / shard_name(name, index) for name in names}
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
        return json.loads(stream.read())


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
            shard_name(name, file.path)
    metadata = index.get("metadata")
    return weight_map, metadata if isinstance(metadata, dict) else {}


def shards_listed_in(path: Path) -> list[str]:
    """Empty, unless the file is an index."""
    file = DataFile.at(path)
    names = read_weight_map(file)[0].values() if sniff(file)[0] == "json" else ()
    return [str(shard_name(name, path)) for name in dict.fromkeys(names)]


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
