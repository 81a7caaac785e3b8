"""The saved-model format: `surgery.json`, which describes a folder and holds a checksum of everything in it."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from workbench.base.errors import WorkbenchError, quoted
from workbench.checkpoints.datafile import reading
from workbench.checkpoints.formats.paths import read_path
from workbench.checkpoints.formats.relative_paths import within_folder
from workbench.checkpoints.limits import Damaged
from workbench.checkpoints.sharded.writer import checksum_of
from workbench.checkpoints.stored import StoredTensor
from workbench.editing.recipe import Recipe

FORMAT, VERSION = "workbench-model", 2
MANIFEST, WEIGHTS, EXTRAS, RECIPE = "surgery.json", "model.safetensors", "surgery.safetensors", "recipe.yaml"
BUFFERS, OBJECTS = "buffers", "objects"  # sections of EXTRAS. Each other section is a kind of constraint.


@dataclass
class Manifest:
    """docs/history.md explains each field. One that a save does not know is empty."""

    checksums: dict[str, dict[str, str]] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    recipe: str = ""
    frozen: list[str] = field(default_factory=list)
    # Of a save from memory
    architecture: str = ""
    steps: list[int | dict[str, Any]] = field(default_factory=list)
    edits: list[int | dict[str, Any]] = field(default_factory=list)
    layers: dict[str, Any] = field(default_factory=dict)
    eval: list[str] = field(default_factory=list)
    ties: dict[str, str] = field(default_factory=dict)
    objects: dict[str, Any] = field(default_factory=dict)
    base: dict[str, list[Any]] = field(default_factory=dict)
    rates: dict[str, Any] = field(default_factory=dict)
    # Of a stream
    job: str = ""
    masked: list[str] = field(default_factory=list)
    renamed: dict[str, str] = field(default_factory=dict)

    def to_json(self) -> str:
        fields = {"format": FORMAT, "version": VERSION} | {key: value for key, value in vars(self).items() if value}
        lines = (
            f" {json.dumps(key)}: {json.dumps(value)}" for key, value in (fields | {"stamp": _stamp(fields)}).items()
        )
        return "{\n" + ",\n".join(lines) + "\n}\n"

    @staticmethod
    def from_fields(fields: Mapping[str, Any], path: Path) -> "Manifest":
        require_version(fields.get("version"), VERSION, path.parent)
        with reading(path):
            if fields.get("stamp") != _stamp({key: value for key, value in fields.items() if key != "stamp"}):
                raise Damaged("it was changed or damaged after it was saved, and does not match its stamp")
            return Manifest(**{key: fields[key] for key in vars(Manifest()) if key in fields})


@dataclass
class SavedModel:
    """A folder of any version, read and checked. `extras` are by section, and then by name."""

    folder: Path
    manifest: Manifest
    recipe: Recipe
    weights: dict[str, StoredTensor]
    extras: dict[str, dict[str, StoredTensor]]


def require_version(found: object, known: int, folder: Path) -> None:
    if found != known:
        raise WorkbenchError(
            f"'{folder}' has format version {found!r}, and this release reads versions 1 to {VERSION}. "
            "Upgrade model-surgery-workbench."
        )


def require_files(folder: Path, names: Iterable[str]) -> None:
    if missing := [name for name in names if not (folder / within_folder(name, folder / MANIFEST)).is_file()]:
        raise WorkbenchError(f"'{folder}' is not a whole folder that wb.save() wrote: it lacks {quoted(missing)}.")


def read_tensors(path: Path) -> tuple[dict[str, StoredTensor], dict[str, Any]]:
    contents = read_path(path)
    if "safetensors" not in contents.format:
        raise WorkbenchError(f"'{path}' is not the safetensors file that was saved. Copy the whole folder again.")
    return contents.root, contents.metadata


def in_sections(extras: Mapping[str, StoredTensor]) -> dict[str, dict[str, StoredTensor]]:
    sections: dict[str, dict[str, StoredTensor]] = {}
    for key, tensor in extras.items():
        section, _, name = key.partition(":")
        sections.setdefault(section, {})[name] = tensor
    return sections


def read_checked(folder: Path, manifest: Manifest) -> SavedModel:
    """Every tensor is read once here, a chunk at a time, so that damage is found before a model is touched."""
    require_files(folder, [*manifest.checksums, RECIPE])
    files = {name: read_tensors(folder / name)[0] for name in manifest.checksums}
    for name, tensors in files.items():
        wanted = manifest.checksums[name]
        other = [key for key in wanted | tensors if key not in tensors or checksum_of(tensors[key]) != wanted.get(key)]
        if other:
            raise WorkbenchError(
                f"'{folder / name}' does not match its checksums, at {quoted(other)}: it is damaged or was changed, or "
                "the files are from different saves. Download, copy or save the whole folder again."
            )
    recipe = Recipe.load(folder / RECIPE)
    # Other line endings or a comment leave the steps as they were.
    if file_digest(folder / RECIPE) != manifest.files[RECIPE] and recipe_digest(recipe) != manifest.recipe:
        raise WorkbenchError(
            f"'{folder / RECIPE}' is not the recipe that was recorded with these weights: it is damaged or was "
            "changed, or the files are from different saves. Download, copy or save the whole folder again."
        )
    extras = in_sections(files.pop(EXTRAS, {}))
    return SavedModel(folder, manifest, recipe, {k: v for each in files.values() for k, v in each.items()}, extras)


def recipe_digest(recipe: Recipe) -> str:
    return _stamp([[step.edit, step.request, step.result] for step in recipe])


def file_digest(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def _stamp(data: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(data, sort_keys=True, default=str).encode())
