"""Checkpoints at `hf://` addresses, through huggingface_hub and its cache."""

import hashlib
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from workbench.base.errors import WorkbenchError, describe_error, did_you_mean
from workbench.base.files import atomic_write
from workbench.checkpoints.datafile import DataFile, reading
from workbench.checkpoints.formats.paths import (
    INDEX_NAME,
    MODEL_FILES,
    ONNX_FILE,
    WEIGHT_SUFFIXES,
    exports_among,
    only_choice,
    usual_choice,
)
from workbench.checkpoints.formats.shards import read_json, shards_listed_in

# The hub's own grammar, hf://[type/]id[@revision][/path], which we let end in the revision as well.
_ADDRESS = re.compile(
    r"hf://(?:(?P<type>model|dataset|space)s/)?(?P<repo>[^/@]+(?:/[^/@]+)?)"
    r"(?:@(?P<revision>refs/\w+/[^/]+|[^/]+)(?:/(?P<path>.*))?|(?:/(?P<first>[^@]*)(?:@(?P<last>.+))?)?)"
)


class NotCached(WorkbenchError):
    """The hub cannot be reached, and the file is not in its cache."""


class HubSource:
    """What an address names. Every file comes from the commit that the first one came from."""

    def __init__(self, address: str, cache: Path | None) -> None:
        parts = _ADDRESS.fullmatch(address)
        if parts is None:
            raise WorkbenchError(f"'{address}' is not a hub address. Write 'hf://org/name[@revision][/path]'.")
        self.address, self.repo, self.type, self.cache = address, parts["repo"], parts["type"] or "model", cache
        self.path = (parts["path"] or parts["first"] or "").strip("/")
        self.revision = unquote(parts["revision"] or parts["last"] or "main")
        self.folder = self.path  # that holds the weights
        self._commit: str | None = None

    def weights(self) -> Path:
        """The main file in the cache, with its shards beside it."""
        try:
            found = self._get(self.path or MODEL_FILES[0])  # the usual case needs no listing
        except NotCached:
            found = None
        if found is not None:
            self.folder = self.path.rpartition("/")[0]
        else:
            found = self._weights_in_folder()
        for shard in shards_listed_in(found):
            self.beside(shard)  # a missing one is reported when the index is read
        return found

    def _weights_in_folder(self) -> Path:
        try:
            names = self.names()
        except NotCached:
            # Whatever else is cached may not be the file that the address stands for.
            names = [name for name in MODEL_FILES if self._cached(self._in_folder(name))]
            if not names:
                raise
        if self.path and not names:
            listed = self._listing()
            if self.path in listed:
                raise self._not_cached(self.path)
            hint = did_you_mean(self.path, listed) or " Leave out the path to open the repository's weights."
            raise WorkbenchError(f"'{self.address}' does not exist.{hint}")
        names = [name for name in names if not name.endswith(".metadata")]
        candidates = [name for name in names if name.endswith(WEIGHT_SUFFIXES) or INDEX_NAME.fullmatch(name)]
        candidates = candidates or exports_among(names)
        if not candidates and self._in_folder(ONNX_FILE) in self._listing():
            self.folder, _, name = self._in_folder(ONNX_FILE).rpartition("/")
            candidates = [name]
        name = usual_choice(names) or only_choice(candidates, self.address)
        if (found := self.beside(name)) is None:
            raise WorkbenchError(f"'{self.address}' lists {name!r}, and does not have it. Try again.")
        return found

    def names(self, subfolder: str = "") -> list[str]:
        """The files in the weights' folder or in a subfolder, by their paths from the former."""
        prefix = f"{self.folder}/".lstrip("/")
        inside = (name.removeprefix(prefix) for name in self._listing() if name.startswith(prefix))
        return [name for name in inside if name.rpartition("/")[0] == subfolder]

    def beside(self, name: str) -> Path | None:
        """A file of the weights' folder, or None if the repository has no such file."""
        return self._get(self._in_folder(name))

    def fetch_small(self, names: Iterable[str], most_bytes: int) -> list[str]:
        """Put these files beside the weights unless they are larger. Returns those that cannot be had offline."""
        missing = []
        for name in names:
            try:
                if self._cached(self._in_folder(name)) or self._about(self._in_folder(name))[1] <= most_bytes:
                    self.beside(name)
            except NotCached:
                missing.append(name)
        return missing

    def _in_folder(self, name: str) -> str:
        return str(PurePosixPath(self.folder, name))

    def _cached(self, name: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(self.repo, name, self.cache, self._commit or self.revision, self.type)
        return Path(found) if isinstance(found, str) else None

    def _get(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            before = (cached := self._cached(name)) and cached.resolve()
            revision = self._commit or self.revision
            path = Path(hf_hub_download(self.repo, name, repo_type=self.type, revision=revision, cache_dir=self.cache))
        except errors.LocalEntryNotFoundError as error:
            raise self._not_cached(name, error) from error
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # the client raises those of whichever HTTP library its version uses
            raise self._failure(error) from error
        if path.is_dir():  # the client takes a cached folder for a cached file
            return None
        self._commit = path.parents[name.count("/")].name
        if path.resolve() != before:
            self._check_download(name, path)
        return path

    def _about(self, name: str) -> tuple[str, int]:
        """A file's ETag and size, from the hub."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        try:
            about = get_hf_file_metadata(hf_hub_url(self.repo, name, repo_type=self.type, revision=self._commit))
        except Exception as error:
            raise self._not_cached(name, error) from error
        return about.etag or "", about.size or 0

    def _check_download(self, name: str, path: Path) -> None:
        """A large file's ETag is its SHA-256, but the client checks only the size. It names the blob by the ETag."""
        blob = path.parent / path.readlink() if path.is_symlink() else path
        try:
            etag = blob.name if path.is_symlink() else self._about(name)[0]
            if re.fullmatch(r"[0-9a-f]{64}", etag) and (actual := _hash(path)) != etag != _hash(path, as_blob=True):
                raise WorkbenchError(
                    f"The download of 'hf://{self.repo}/{name}' has the SHA-256 hash {actual}, but {etag} was "
                    "expected. It was deleted: try again."
                )
        except WorkbenchError:
            for each in (blob, path):  # or else the next call would trust it
                each.unlink(missing_ok=True)
            raise

    def _listing(self) -> list[str]:
        """Every file. It is kept among the hub's assets, so that an address means the same file offline."""
        from huggingface_hub import errors, list_repo_files

        try:
            names = list_repo_files(self.repo, repo_type=self.type, revision=self._commit or self.revision)
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
            return self._kept_listing(self._failure(error), error)
        except Exception as error:
            return self._kept_listing(self._not_cached(self.path, error), error)
        with suppress(OSError, WorkbenchError), atomic_write(self._listing_file(), None) as partial:
            partial.write_text(json.dumps(names))  # a read-only cache loses only this shortcut
        return names

    def _kept_listing(self, failure: WorkbenchError, cause: Exception) -> list[str]:
        try:
            file = DataFile.at(self._listing_file())
        except OSError:
            raise failure from cause
        return list(read_json(file))

    def _listing_file(self) -> Path:
        from huggingface_hub import cached_assets_path, constants

        namespace = f"{self.type}s/{self.repo}"
        folder = cached_assets_path("workbench", namespace, self.revision, assets_dir=constants.HF_ASSETS_CACHE)
        return folder / "files.json"

    def _not_cached(self, name: str, error: Exception | None = None) -> NotCached:
        cause = f" ({describe_error(error.__cause__ or error)})" if error else ""
        what = repr(name) if name else "which file holds its weights"
        return NotCached(
            f"Cannot reach the hub for 'hf://{self.repo}'{cause}, and its cache does not have {what}. "
            "Check the connection and HF_HUB_OFFLINE, or name a file that is cached."
        )

    def _failure(self, error: Exception) -> WorkbenchError:
        return WorkbenchError(
            f"Cannot download from 'hf://{self.repo}': {describe_error(error)} Check the name, the revision and the "
            "connection; a private or gated model needs `hf auth login`."
        )


def _hash(path: Path, *, as_blob: bool = False) -> str:
    """Git hashes a small file with its size in front."""
    with reading(path), path.open("rb") as stream:
        start = b"blob %d\0" % path.stat().st_size if as_blob else b""
        return hashlib.file_digest(stream, lambda: hashlib.sha256(start)).hexdigest()
