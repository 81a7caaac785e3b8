"""The folder that a model is saved in: what may be replaced there, and the files that go beside the weights."""

import shutil
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from torch import Tensor

from workbench.base import arguments
from workbench.base.errors import WorkbenchError
from workbench.base.files import OverwriteRule, PathLike, as_path, atomic_folder, finish_commit
from workbench.checkpoints.formats.paths import MODEL_FILES
from workbench.checkpoints.formats.shards import read_settings
from workbench.checkpoints.sharded.writer import KIND, metadata_of, write_safetensors
from workbench.checkpoints.stored import StoredTensor, in_memory
from workbench.editing.recipe import Recipe, Step, overwrite_rule
from workbench.saving import version_1
from workbench.saving.manifest import (
    EXTRAS,
    FORMAT,
    MANIFEST,
    RECIPE,
    WEIGHTS,
    Manifest,
    file_digest,
    recipe_digest,
)

WHOLE, CHANGES = "saved model", "saved changes"  # the kinds of tensor file
Extras = Mapping[str, Mapping[str, Tensor | StoredTensor]]


class Destination:
    def __init__(self, folder: PathLike, overwrite: bool) -> None:
        self.path, self._overwrite = as_path(folder), arguments.flag("overwrite", overwrite)
        self.sources: list[Path] = []
        self.recipe = Recipe()  # of the save to come
        finish_commit(self.path)

    @property
    def earlier(self) -> Manifest:
        """The manifest of the save that is there now, which another rank may have just written, or an empty one."""
        try:
            return Manifest.from_fields(read_settings(self.path / MANIFEST), self.path / MANIFEST)
        except WorkbenchError:  # the rule then refuses whatever only the manifest could vouch for
            return Manifest()

    def is_ours(self, path: Path) -> bool:
        """Tensor files say so themselves. Any other must still be as the earlier save left it."""
        try:
            if path.parent.resolve() != self.path.resolve():  # a copy in a subfolder
                return self.earlier.files.get(f"{path.parent.name}/{path.name}") == file_digest(path)
            if path.suffix == ".safetensors":
                return (metadata := metadata_of(path)).get(KIND) in (WHOLE, CHANGES) or version_1.STAMP in metadata
            if path.name == MANIFEST:
                return read_settings(path).get("format") == FORMAT
            if (digest := self.earlier.files.get(path.name)) and file_digest(path) == digest:
                return True
            return path.name == RECIPE and self._is_our_recipe(path)
        except WorkbenchError:
            return False

    def _is_our_recipe(self, path: Path) -> bool:
        if digest := self.earlier.recipe:
            return recipe_digest(Recipe.load(path)) == digest
        if self.is_ours(path.with_name(EXTRAS)):
            return True
        if not overwrite_rule().is_ours(path):
            return False
        # From `recipe.save` or autosave. Nothing is lost only if the new recipe begins with the same requests.
        there, coming = (
            Recipe([Step(step.edit, step.request) for step in each]) for each in (Recipe.load(path), self.recipe)
        )
        return recipe_digest(there) == recipe_digest(Recipe(coming.steps[: len(there)]))

    def _rule(self) -> OverwriteRule:
        return OverwriteRule("part of a saved model", self.is_ours, self._overwrite, self.sources)

    def _stale(self) -> list[str]:
        earlier = self.earlier
        listed = {EXTRAS, *earlier.checksums, *earlier.files}
        return [WEIGHTS, *(name for name in listed if name == Path(name).name and self.is_ours(self.path / name))]

    def check(self, names: Iterable[str]) -> None:
        """Refuse, before any work, a save that has these files besides the usual ones."""
        rule = self._rule()
        # Loaders take the first of the model files that a folder has, so new weights would hide the others.
        for name in dict.fromkeys([*MODEL_FILES, *names, RECIPE, MANIFEST, *self._stale()]):
            rule.check(self.path / name)

    def staging(self, *, resumable: bool = False) -> AbstractContextManager[Path]:
        return atomic_folder(self.path, self._rule(), remove=self._stale(), resumable=resumable)


def write_rest(
    staging: Path, manifest: Manifest, recipe: Recipe, extras: Extras | None, others: Mapping[str, str | Path]
) -> None:
    """All but the weights, whose checksums the manifest has. `others` are texts, or files to copy."""
    if extras is not None:
        named = {f"{section}:{name}": each for section in extras for name, each in extras[section].items()}
        flat = {name: each if isinstance(each, StoredTensor) else in_memory(each) for name, each in named.items()}
        manifest.checksums[EXTRAS] = write_safetensors(staging / EXTRAS, flat, {KIND: WHOLE})
    manifest.recipe = recipe_digest(recipe)
    for name, content in {**others, RECIPE: recipe.to_yaml()}.items():
        put(staging / name, content)
        manifest.files[name] = file_digest(staging / name)
    put(staging / MANIFEST, manifest.to_json())


def put(path: Path, content: str | Path) -> None:
    """Whole or not at all, as a stream's next run reads what is staged."""
    path.parent.mkdir(exist_ok=True)
    partial = path.with_name(".writing")
    if isinstance(content, Path):
        shutil.copyfile(content, partial)
    else:
        partial.write_text(content, encoding="utf-8", newline="\n")
    partial.replace(path)
