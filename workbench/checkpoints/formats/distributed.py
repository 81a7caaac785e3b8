"""Folders from torch.distributed.checkpoint, whose own reader unpickles the `.metadata` file with no restriction."""

import dataclasses
import json
import math
import operator
import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from workbench.base.errors import WorkbenchError, quoted
from workbench.checkpoints import limits
from workbench.checkpoints.datafile import DataFile, reading
from workbench.checkpoints.formats.detect import Contents, read_file, sniff
from workbench.checkpoints.formats.shards import shard_files
from workbench.checkpoints.limits import Damaged, OverLimit
from workbench.checkpoints.placeholder import Placeholder, preview
from workbench.checkpoints.stored import Shape, StoredTensor, checked_shape

_Pieces = dict[Shape, tuple[Shape, Callable[[], Any]]]  # by corner: the size, and how to get the stored piece
_RANK_METADATA = re.compile(r"__(\d+)\.metadata")
_RANK_SAFETENSORS = re.compile(r"shard-(\d+)-model-\d+-of-\d+\.safetensors")


def is_metadata(root: object) -> bool:
    return isinstance(root, Placeholder) and {"state_dict_metadata", "storage_data"} <= vars(root).keys()


def read_unindexed(folder: Path, names: list[str]) -> Contents | None:
    """A folder in which each rank describes its own part: `use_collectives=False`, or HuggingFaceStorageWriter."""
    if paths := _of_each_rank(folder, names, _RANK_METADATA, first=0):
        parts = {path: read_file(DataFile.at(path)).root for path in paths}
        if not all(map(is_metadata, parts.values())):
            raise Damaged("it is corrupt (a rank's metadata is something else)")
        return read_distributed(parts)
    paths = _of_each_rank(folder, names, _RANK_SAFETENSORS, first=1)
    return _read_safetensors_pieces(folder, paths) if paths else None


def _of_each_rank(folder: Path, names: list[str], pattern: re.Pattern[str], first: int) -> list[Path]:
    ranks = {name: int(found[1]) for name in sorted(names) if (found := pattern.fullmatch(name))}
    if set(ranks.values()) != set(range(first, first + len(set(ranks.values())))):
        raise Damaged(f"it lacks the files of some ranks: it has only {quoted(ranks)}")
    return [folder / name for name in sorted(ranks, key=ranks.__getitem__)]


def read_distributed(parts: dict[Path, Any]) -> Contents:
    """From the metadata of all ranks, or of each. What several ranks saved is taken from the first."""
    path = next(iter(parts))
    with reading(path):
        places = [(index, place) for part in parts.values() for index, place in part.storage_data.items()]
        if any(vars(place).get("transform_descriptors") for _, place in places):
            raise WorkbenchError(f"'{path}' was saved with a stream extension, such as zstd. Save it without one.")
        files = shard_files([place.relative_path for _, place in places], path)
        stretches = {}
        for index, place in reversed(places):
            file, corner = files[place.relative_path], vars(index).get("offset")
            with reading(file.path):
                stretch = file.part(*checked_shape((place.offset, place.length)))
            stretches[str.__str__(index.fqn), None if corner is None else checked_shape(corner)] = stretch

        entries, routes = defaultdict(list), dict[str, Any]()
        for part in parts.values():
            routes |= vars(part).get("planner_data") or {}
            for name, entry in part.state_dict_metadata.items():
                entries[name].append(entry)
        root: dict[Any, Any] = {}
        for name, copies in entries.items():
            is_tensor = "chunks" in vars(copies[0])
            value = _tensor(name, copies, stretches, path) if is_tensor else read_file(stretches[name, None]).root
            _place(root, routes.get(name, (name,)), value)
        return Contents("distributed", _with_lists(root), [*parts, *(file.path for file in files.values())])


def _tensor(name: str, entries: list[Any], stretches: dict[Any, DataFile], path: Path) -> StoredTensor:
    properties = entries[0].properties
    shape, dtype = checked_shape(entries[0].size), properties._state[0] if properties._state else properties.dtype
    sizes = {checked_shape(chunk.offsets): checked_shape(chunk.sizes) for entry in entries for chunk in entry.chunks}
    held = {corner: stretches[name, corner] for corner, size in sizes.items() if math.prod(size)}
    pieces: _Pieces = {corner: (sizes[corner], partial(_piece_in, stretch, name)) for corner, stretch in held.items()}
    tensor = _assembled(name, shape, dtype, pieces, path)
    if type(dtype) is not torch.dtype or tensor.numel > sum(stretch.size for stretch in held.values()):
        raise Damaged(f"it is corrupt ({preview(name)} does not fit its data)")
    return tensor


def _piece_in(stretch: DataFile, name: str) -> Any:
    """In safetensors form, every tensor's place is the start of one blob that runs to the end of the file."""
    rest = dataclasses.replace(stretch, size=stretch.stamp[1] - stretch.start)
    return read_file(rest).root.get(name) if sniff(rest)[0] == "safetensors" else read_file(stretch).root


def _read_safetensors_pieces(folder: Path, paths: list[Path]) -> Contents:
    """These files record where each piece starts, and not the whole shape."""
    found: dict[str, dict[Shape, StoredTensor]] = defaultdict(dict)
    for path in paths:
        shard = read_file(DataFile.at(path))
        places = json.loads(shard.metadata.get("DCP_SHARDING_INFO", "{}"))
        for name, piece in shard.root.items():
            corner = checked_shape(places[name]["saved_offsets"]) if name in places else (0,) * len(piece.shape)
            found[name].setdefault(corner, piece)
    tensors = {}
    for name, held in found.items():
        ends = (map(operator.add, corner, piece.shape) for corner, piece in held.items())
        shape, dtype = tuple(map(max, zip(*ends, strict=True))), next(iter(held.values())).dtype
        pieces: _Pieces = {corner: (piece.shape, partial(held.get, corner)) for corner, piece in held.items()}
        tensors[name] = _assembled(name, shape, dtype, pieces, folder)
    return Contents("distributed", tensors, paths)


def _assembled(name: str, shape: Shape, dtype: torch.dtype, pieces: _Pieces, path: Path) -> StoredTensor:
    inside = all(
        start + length <= whole
        for corner, (size, _) in pieces.items()
        for start, length, whole in zip(corner, size, shape, strict=True)
    )
    if not inside or sum(math.prod(size) for size, _ in pieces.values()) != math.prod(shape):
        raise Damaged(f"the pieces of {preview(name)} do not add up to its shape, as when a rank's part is lost")
    return StoredTensor(shape, dtype, partial(_assemble, name, shape, dtype, pieces, path))


def _assemble(name: str, shape: Shape, dtype: torch.dtype, pieces: _Pieces, path: Path) -> torch.Tensor:
    with reading(path):
        whole = None if len(pieces) == 1 else torch.zeros(shape, dtype=dtype, device="cpu")
        for corner, (size, get) in pieces.items():
            piece = get()
            if not isinstance(piece, StoredTensor) or (piece.shape, piece.dtype) != (size, dtype):
                raise Damaged(f"it is corrupt (a piece of {preview(name)} is not what its metadata says)")
            if whole is None:
                return piece.read()
            place = tuple(slice(start, start + length) for start, length in zip(corner, size, strict=True))
            whole[place] = piece.read()
        assert whole is not None
        return whole


class _Branch(dict[Any, Any]):
    """A container that saving flattened away, as opposed to a dict that was saved as one value."""


def _place(root: dict[Any, Any], route: Any, value: Any) -> None:
    if len(route) > limits.NESTING:
        raise OverLimit("its nesting", limits.NESTING, "levels")
    if any(type(step) not in (str, int) for step in route):
        raise Damaged("it is corrupt (a tensor's path is not made of names)")
    for step in route[:-1]:
        root = root.setdefault(step, _Branch())
    root[route[-1]] = value


def _with_lists(branch: dict[Any, Any]) -> Any:
    """Saving writes dict keys as text, so whole numbers are positions in a list."""
    items = {key: _with_lists(value) if type(value) is _Branch else value for key, value in branch.items()}
    return [items[index] for index in range(len(items))] if items and set(items) == set(range(len(items))) else items
