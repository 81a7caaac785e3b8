"""What may be replaced in the folder: the files of an earlier hand-off, if they are still as it wrote them."""

import json
from contextlib import AbstractContextManager
from pathlib import Path

from workbench.base.files import OverwriteRule, PathLike, as_path, atomic_folder, finish_commit
from workbench.checkpoints.formats.paths import MODEL_FILES
from workbench.saving.manifest import file_digest

LISTING = ".workbench-files.json"
CARD = "README.md"
# Loaders prefer these to the files that are written, or combine them with those.
_READ_WITH_THE_MODEL = (*MODEL_FILES, "adapter_config.json", "generation_config.json")
_READ_WITH_THE_TOKENIZER = ("tokenizer.json", "added_tokens.json", "special_tokens_map.json", "chat_template.jinja")


class HandOffFolder:
    def __init__(self, folder: PathLike, overwrite: bool, sources: list[Path], *, with_tokenizer: bool) -> None:
        self.path = as_path(folder)
        finish_commit(self.path)
        self._earlier = listed_files(self.path)
        self._rule = OverwriteRule("an unchanged file of a model", self._is_ours, overwrite, sources)
        self._stale = [*self._earlier, *_READ_WITH_THE_MODEL, *_READ_WITH_THE_TOKENIZER * with_tokenizer]
        for name in ("config.json", CARD, *self._stale):  # before any work
            self._rule.check(self.path / name)

    def _is_ours(self, path: Path) -> bool:
        return bool(self._earlier) if path.name == LISTING else self._earlier.get(path.name) == file_digest(path)

    def staging(self) -> AbstractContextManager[Path]:
        return atomic_folder(self.path, self._rule, remove=self._stale)


def listed_files(folder: Path) -> dict[str, str]:
    """The digest of each file that an earlier hand-off wrote there."""
    try:
        files = json.loads((folder / LISTING).read_text("utf-8"))["files"]
        return {name: digest for name, digest in files.items() if name == Path(name).name and name != ".."}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}


def write_listing(staging: Path) -> None:
    files = {file.name: file_digest(file) for file in sorted(staging.iterdir()) if file.is_file()}
    (staging / LISTING).write_text(json.dumps({"files": files}, indent=2) + "\n", "utf-8")
