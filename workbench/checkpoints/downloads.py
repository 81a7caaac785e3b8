"""Files from a URL or the Hugging Face Hub: cached, checked, and either whole or absent."""

import hashlib
import http.client
import re
import urllib.request
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

import torch

from workbench.base.errors import WorkbenchError, describe_error
from workbench.base.files import PathLike, as_path, atomic_write
from workbench.checkpoints.datafile import DataFile, reading
from workbench.checkpoints.formats.detect import read_file, sniff
from workbench.checkpoints.formats.paths import WEIGHT_SUFFIXES, only_choice, usual_choice
from workbench.checkpoints.formats.shards import read_weight_map, shard_name

_TIMEOUT_SECONDS = 60
# torch.hub's convention, as in resnet18-f37072fd.pth. A run of digits alone is more likely a date or a step.
_HASH_IN_NAME = re.compile(r"-((?=\d*[a-f])[0-9a-f]{8,64})\.")
HUB_ADDRESS = re.compile(r"hf://(?P<repo>[^/@]+(?:/[^/@]+)?)(?:/(?P<file>[^@]+))?/?(?:@(?P<revision>.+))?")
# The hub's own file system writes org/name@revision/file.
_REVISION_FIRST = re.compile(rf"(refs/\w+/[^/]+|[^/]+)/(.+(?:{'|'.join(map(re.escape, (*WEIGHT_SUFFIXES, '.json')))}))")


class Unreachable(WorkbenchError):
    """A URL gave no file, so a mirror is worth trying."""


def fetch(source: PathLike, *, sha256: str | None = None, cache_dir: PathLike | None = None) -> Path:
    """The local path of a source, downloading it first if it is a URL or an hf:// address."""
    if sha256 is not None and not (isinstance(sha256, str) and re.fullmatch(r"[0-9a-fA-F]{8,64}", sha256)):
        raise WorkbenchError(f"sha256={sha256!r} is not a SHA-256 hash. Give its first 8 to 64 hexadecimal digits.")
    cache = None if cache_dir is None else as_path(cache_dir)
    scheme = re.match(r"([A-Za-z][\w+.-]+)://", source) if isinstance(source, str) else None
    if source == "":  # as from a variable that is not set. Path("") would be the current folder.
        raise WorkbenchError("The checkpoint's path is empty. Give a file, a folder, a URL or 'hf://org/name'.")
    if scheme is None:
        path = as_path(source)
    elif scheme[1].lower() in ("http", "https"):
        return _from_url(str(source), sha256, cache or Path(torch.hub.get_dir()) / "workbench")
    elif scheme[1] == "hf":
        path = _from_hub(str(source), cache)
    elif scheme[1] == "file":
        path = Path(urllib.request.url2pathname(urlsplit(str(source)).path))
    else:
        raise WorkbenchError(f"Cannot open '{source}': only http, https and hf addresses work. Download it first.")
    if sha256 is not None:
        _check_hash(_file_hash(path), sha256, path)
    return path


def _file_hash(path: Path) -> str:
    with reading(path), path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _check_hash(actual: str, expected: str, name: object) -> None:
    if not actual.startswith(expected.lower()):
        raise WorkbenchError(
            f"'{name}' has the SHA-256 hash {actual}, but {expected} was expected. "
            "It is corrupt or is another file: get it again, or pass the right hash as sha256=."
        )


def _from_url(url: str, sha256: str | None, cache: Path) -> Path:
    try:
        address = urlsplit(url)
    except ValueError as error:
        raise WorkbenchError(f"'{url}' is not a valid URL: {error}. Check the address.") from None
    remote = PurePosixPath(address.path)
    name = re.sub(r"[^\w.+-]", "_", unquote(remote.name))[-120:].lstrip(".") or "checkpoint"
    path = cache / hashlib.sha256(url.encode(errors="replace")).hexdigest()[:16] / name
    _download(url, path, sha256)
    for shard in _shards_listed_in(path):
        beside = address._replace(path=str(remote.parent / urllib.request.pathname2url(shard)))
        _download(beside.geturl(), path.parent / shard, None)
    return path


def _shards_listed_in(path: Path) -> list[str]:
    file = DataFile.at(path)
    names = read_weight_map(file)[0].values() if sniff(file)[0] == "json" else ()
    return [str(shard_name(name, path)) for name in dict.fromkeys(names)]


def _download(url: str, path: Path, sha256: str | None) -> None:
    from tqdm.auto import tqdm

    if path.is_file() and (sha256 is None or _file_hash(path).startswith(sha256.lower())):
        return
    shown = url.partition("?")[0]  # the query of a signed link is a secret
    named = _HASH_IN_NAME.search(path.name)
    expected = sha256 or (named[1] if named else None)
    digest, received = hashlib.sha256(), 0
    with atomic_write(path) as partial, partial.open("wb") as output:
        try:
            request = urllib.request.Request(url, headers={"User-Agent": "model-surgery-workbench"})
            with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                total = response.length
                with tqdm(desc=path.name, total=total, unit="B", unit_scale=True, leave=False) as progress:
                    while block := response.read(1 << 20):
                        output.write(block)
                        digest.update(block)
                        received += len(block)
                        progress.update(len(block))
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise Unreachable(
                f"Cannot download '{shown}': {describe_error(error)}. Check the address and the connection."
            ) from error
        if total is not None and received != total:
            raise WorkbenchError(f"The download of '{shown}' stopped at {received:,} of {total:,} bytes. Try again.")
        output.flush()
        try:  # an error page that came with status 200 must not stay in the cache
            file = DataFile.at(partial)
            read_weight_map(file) if sniff(file)[0] == "json" else read_file(file)
        except WorkbenchError as error:
            raise WorkbenchError(str(error).replace(str(partial.absolute()), shown)) from None
        if expected is not None:
            _check_hash(digest.hexdigest(), expected, shown)


def _from_hub(address: str, cache: Path | None) -> Path:
    parts = HUB_ADDRESS.fullmatch(address)
    if parts is None:
        raise WorkbenchError(f"'{address}' is not a hub address. Write 'hf://org/name[/file][@revision]'.")
    name, revision = (parts["file"] or "").strip("/"), parts["revision"]
    if not name and revision and (own_order := _REVISION_FIRST.fullmatch(revision)):
        revision, name = own_order.groups()
    repository = HubRepository(parts["repo"], revision and unquote(revision), cache)
    path = repository.get(name) if name else None
    if path is None:
        path = repository.weights_in(name)
    folder = PurePosixPath(repository.last_name).parent
    for shard in _shards_listed_in(path):
        repository.get(str(folder / shard))  # a missing shard is reported when the index is read
    return path


class HubRepository:
    def __init__(self, repo: str, revision: str | None, cache: Path | None) -> None:
        self.repo, self.revision, self.cache = repo, revision, cache
        self.last_name = ""

    def get(self, name: str) -> Path | None:
        """A file's place in the hub's cache, or None if the repository has no such file."""
        import huggingface_hub
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        try:
            cached = huggingface_hub.try_to_load_from_cache(self.repo, name, self.cache, self.revision)
            before = Path(cached).resolve() if isinstance(cached, str) else None
            path = Path(huggingface_hub.hf_hub_download(self.repo, name, revision=self.revision, cache_dir=self.cache))
        except LocalEntryNotFoundError as error:
            if any(self._cached_names()):  # offline: make do with the files that are here
                return None
            raise self._failure(error) from error
        except EntryNotFoundError:
            return None
        except Exception as error:  # the client raises those of whichever HTTP library its version uses
            raise self._failure(error) from error
        blob = path.resolve()
        # The hub names a large file by its SHA-256, but its client checks only the size.
        if blob != before and re.fullmatch(r"[0-9a-f]{64}", blob.name) and blob.parent.name == "blobs":
            try:
                _check_hash(_file_hash(blob), blob.name, f"hf://{self.repo}/{name}")
            except WorkbenchError:
                blob.unlink()
                path.unlink(missing_ok=True)
                raise
        self.last_name = name
        return path

    def weights_in(self, folder: str) -> Path:
        import huggingface_hub

        prefix = f"{folder}/" if folder else ""
        if not folder and (path := self.get("model.safetensors")):  # the usual case needs no listing
            return path
        try:
            listed = huggingface_hub.list_repo_files(self.repo, revision=self.revision)
        except Exception as error:
            listed = self._cached_names()
            if not listed:
                raise self._failure(error) from error
        names = [name.removeprefix(prefix) for name in listed if name.startswith(prefix)]
        names = [name for name in names if "/" not in name and name != ".metadata"]
        address = f"hf://{self.repo}/{folder}".rstrip("/")
        if folder and not names:
            raise WorkbenchError(f"'{address}' does not exist. Leave out the file to open the repository's weights.")
        name = usual_choice(names) or only_choice([name for name in names if name.endswith(WEIGHT_SUFFIXES)], address)
        path = self.get(prefix + name)
        if path is None:
            raise WorkbenchError(f"Cannot download {name!r} from '{address}'. Check the connection.")
        return path

    def _cached_names(self) -> list[str]:
        from huggingface_hub import constants

        root = Path(self.cache or constants.HF_HUB_CACHE) / f"models--{self.repo.replace('/', '--')}"
        reference = root / "refs" / (self.revision or "main")
        snapshot = root / "snapshots" / (reference.read_text() if reference.is_file() else self.revision or "main")
        return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]

    def _failure(self, error: Exception) -> WorkbenchError:
        return WorkbenchError(
            f"Cannot download from 'hf://{self.repo}': {describe_error(error)} Check the name, the revision and the "
            "connection; a private or gated model needs `hf auth login`."
        )
