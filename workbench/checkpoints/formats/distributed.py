"""Folders from torch.distributed.checkpoint, whose own reader unpickles the `.metadata` file with no restriction."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import torch

from workbench.base.errors import WorkbenchError
from workbench.checkpoints import limits
from workbench.checkpoints.datafile import DataFile, reading
from workbench.checkpoints.formats.detect import Contents, read_file
from workbench.checkpoints.formats.shards import shard_files
from workbench.checkpoints.limits import Damaged, OverLimit
from workbench.checkpoints.placeholder import Placeholder, preview
from workbench.checkpoints.stored import Shape, StoredTensor, checked_shape

_Piece = tuple[Shape, Shape, DataFile]  # corner, size, and the stretch of a shard that holds it


def is_metadata(root: object) -> bool:
    return isinstance(root, Placeholder) and {"state_dict_metadata", "storage_data"} <= vars(root).keys()


def read_distributed(path: Path, metadata: Any) -> Contents:
    with reading(path):
        places = metadata.storage_data
        if any(vars(place).get("transform_descriptors") for place in places.values()):
            raise WorkbenchError(f"'{path}' was saved with a stream extension, such as zstd. Save it without one.")
        files = shard_files([place.relative_path for place in places.values()], path)
        stretches = {}
        for index, place in places.items():
            file, corner = files[place.relative_path], vars(index).get("offset")
            with reading(file.path):
                stretch = file.part(*checked_shape((place.offset, place.length)))
            stretches[str.__str__(index.fqn), None if corner is None else checked_shape(corner)] = stretch

        root: dict[Any, Any] = {}
        routes = vars(metadata).get("planner_data") or {}
        for name, entry in metadata.state_dict_metadata.items():
            is_tensor = "chunks" in vars(entry)
            value = _tensor(name, entry, stretches, path) if is_tensor else read_file(stretches[name, None]).root
            _place(root, routes.get(name, (name,)), value)
        return Contents("distributed", _with_lists(root), [path, *(file.path for file in files.values())])


def _tensor(name: str, entry: Any, stretches: dict[tuple[str, Shape | None], DataFile], path: Path) -> StoredTensor:
    properties = entry.properties
    shape, dtype = checked_shape(entry.size), properties._state[0] if properties._state else properties.dtype
    corners = {checked_shape(chunk.offsets): checked_shape(chunk.sizes) for chunk in entry.chunks}
    pieces = [(corner, size, stretches[name, corner]) for corner, size in corners.items() if math.prod(size)]
    inside = all(
        start + length <= whole
        for corner, size, _ in pieces
        for start, length, whole in zip(corner, size, shape, strict=True)
    )
    if not inside or sum(math.prod(size) for _, size, _ in pieces) != math.prod(shape):
        raise Damaged(f"the pieces of {preview(name)} do not add up to its shape, as when a rank's part is lost")
    if type(dtype) is not torch.dtype or math.prod(shape) > sum(stretch.size for _, _, stretch in pieces):
        raise Damaged(f"it is corrupt ({preview(name)} does not fit its data)")
    return StoredTensor(shape, dtype, partial(_assemble, name, shape, dtype, pieces, path))


def _assemble(name: str, shape: Shape, dtype: torch.dtype, pieces: list[_Piece], path: Path) -> torch.Tensor:
    with reading(path):
        whole = None if len(pieces) == 1 else torch.zeros(shape, dtype=dtype, device="cpu")
        for corner, size, stretch in pieces:
            piece = read_file(stretch).root
            piece = piece.get(name) if isinstance(piece, dict) else piece
            if not isinstance(piece, StoredTensor) or (piece.shape, piece.dtype) != (size, dtype):
                raise Damaged(f"it is corrupt (a piece of {preview(name)} is not what its metadata says)")
            if whole is None:
                return piece.read()
            whole[tuple(slice(start, start + length) for start, length in zip(corner, size, strict=True))] = (
                piece.read()
            )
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
