"""The folder that a model is saved in: what may be replaced there, and the files that go beside the weights."""

import shutil
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from torch import Tensor

from workbench.base import arguments
from workbench.base.errors import WorkbenchError
from workbench.base.files import OverwriteRule, PathLike, as_path, atomic_folder, finish_commit
from workbench.checkpoints.sharded.output import INDEX
from workbench.checkpoints.sharded.writer import KIND, metadata_of, write_safetensors
from workbench.checkpoints.stored import in_memory
from workbench.editing.recipe import Recipe, overwrite_rule
from workbench.saving import version_1
from workbench.saving.manifest import (
    EXTRAS,
    FORMAT,
    MANIFEST,
    RECIPE,
    WEIGHTS,
    Manifest,
    file_digest,
    read_fields,
    recipe_digest,
)

WHOLE, CHANGES = "saved model", "saved changes"  # the kinds of tensor file
# Loaders take the first of these that a folder has, so new weights would hide the others.
ENTRY_POINTS = (WEIGHTS, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
Extras = Mapping[str, Mapping[str, Tensor]]


class Destination:
    def __init__(self, folder: PathLike, overwrite: bool) -> None:
        self.path, self._overwrite = as_path(folder), arguments.flag("overwrite", overwrite)
        self.sources: list[Path] = []
        finish_commit(self.path)

    @property
    def earlier(self) -> Manifest:
        """The manifest of the save that is there now, which another rank may have just written, or an empty one."""
        try:
            return Manifest.from_fields(read_fields(self.path / MANIFEST), self.path / MANIFEST)
        except WorkbenchError:  # the rule then refuses whatever only the manifest could vouch for
            return Manifest()

    def is_ours(self, path: Path) -> bool:
        """Tensor files say so themselves. Any other must still be as the earlier save left it."""
        try:
            if path.suffix == ".safetensors":
                return (metadata := metadata_of(path)).get(KIND) in (WHOLE, CHANGES) or version_1.STAMP in metadata
            if path.name == MANIFEST:
                return read_fields(path).get("format") == FORMAT
            if (digest := self.earlier.files.get(path.name)) and file_digest(path) == digest:
                return True
            return path.name == RECIPE and self._is_our_recipe(path)
        except WorkbenchError:
            return False

    def _is_our_recipe(self, path: Path) -> bool:
        if digest := self.earlier.recipe:
            return recipe_digest(Recipe.load(path)) == digest
        return self.is_ours(path.with_name(EXTRAS)) or overwrite_rule().is_ours(path)

    def _rule(self) -> OverwriteRule:
        return OverwriteRule("part of a saved model", self.is_ours, self._overwrite, self.sources)

    def _stale(self) -> list[str]:
        earlier = self.earlier
        listed = {EXTRAS, *earlier.checksums, *earlier.files}
        return [WEIGHTS, *(name for name in listed if name == Path(name).name and self.is_ours(self.path / name))]

    def check(self, names: Iterable[str]) -> None:
        """Refuse, before any work, a save that has these files besides the usual ones."""
        rule = self._rule()
        for name in dict.fromkeys([*ENTRY_POINTS, *names, RECIPE, MANIFEST, *self._stale()]):
            rule.check(self.path / name)

    def staging(self, *, resumable: bool = False) -> AbstractContextManager[Path]:
        return atomic_folder(self.path, self._rule(), remove=self._stale(), resumable=resumable)


def write_rest(
    staging: Path, manifest: Manifest, recipe: Recipe, extras: Extras | None, others: Mapping[str, str | Path]
) -> None:
    """All but the weights, whose checksums the manifest has. `others` are texts, or files to copy."""
    if extras is not None:
        flat = {f"{section}:{name}": in_memory(each) for section in extras for name, each in extras[section].items()}
        manifest.checksums[EXTRAS] = write_safetensors(staging / EXTRAS, flat, {KIND: WHOLE})
    manifest.recipe = recipe_digest(recipe)
    for name, content in {**others, RECIPE: recipe.to_yaml()}.items():
        put(staging / name, content)
        manifest.files[name] = file_digest(staging / name)
    put(staging / MANIFEST, manifest.to_json())


def put(path: Path, content: str | Path) -> None:
    """Whole or not at all, as a stream's next run reads what is staged."""
    partial = path.with_name(".writing")
    if isinstance(content, Path):
        shutil.copyfile(content, partial)
    else:
        partial.write_text(content, encoding="utf-8", newline="\n")
    partial.replace(path)


def files_at(paths: Collection[Path]) -> list[Path]:
    return [file for path in paths for file in (path.iterdir() if path.is_dir() else [path])]
