"""Files from a URL: cached, checked, and either whole or absent."""

import gzip
import hashlib
import http.client
import re
import urllib.request
import zlib
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

import torch

from workbench.base.errors import WorkbenchError, describe_error
from workbench.base.files import PathLike, as_path, atomic_write
from workbench.base.progress import progress
from workbench.checkpoints.datafile import DataFile, reading
from workbench.checkpoints.formats.detect import read_file, sniff
from workbench.checkpoints.formats.shards import read_weight_map, shards_listed_in
from workbench.checkpoints.hub import HubSource

_TIMEOUT_SECONDS = 60
# torch.hub's convention, as in resnet18-f37072fd.pth. A run of digits alone is more likely a date or a step.
_HASH_IN_NAME = re.compile(r"-((?=\d*[a-f])[0-9a-f]{8,64})\.")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Unreachable(WorkbenchError):
    """A URL gave no file, so a mirror is worth trying."""


def fetch(source: PathLike, *, sha256: str | None = None, cache_dir: PathLike | None = None) -> Path:
    """The local path of a source, downloading it first if it is a URL or an hf:// address."""
    return locate(source, sha256, cache_dir)[0]


def locate(source: PathLike, sha256: str | None, cache_dir: PathLike | None) -> tuple[Path, HubSource | None]:
    """As `fetch`, and where to get the files that lie beside it on the hub."""
    hub = None
    if sha256 is not None and not (isinstance(sha256, str) and re.fullmatch(r"[0-9a-fA-F]{8,64}", sha256)):
        raise WorkbenchError(f"sha256={sha256!r} is not a SHA-256 hash. Give its first 8 to 64 hexadecimal digits.")
    cache = None if cache_dir is None else as_path(cache_dir)
    scheme = re.match(r"([A-Za-z][\w+.-]+)://", source) if isinstance(source, str) else None
    if source == "":  # as from a variable that is not set. Path("") would be the current folder.
        raise WorkbenchError("The checkpoint's path is empty. Give a file, a folder, a URL or 'hf://org/name'.")
    if scheme is None:
        path = as_path(source)
    elif scheme[1].lower() in ("http", "https"):
        return _from_url(str(source), sha256, cache or Path(torch.hub.get_dir()) / "workbench"), None
    elif scheme[1] == "hf":
        hub = HubSource(str(source), cache)
        path = hub.weights()
    elif scheme[1] == "file":
        path = Path(urllib.request.url2pathname(urlsplit(str(source)).path))
    else:
        raise WorkbenchError(f"Cannot open '{source}': only http, https and hf addresses work. Download it first.")
    if sha256 is not None:
        _check_hash(_file_hash(path), sha256, path)
    return path, hub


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
    for shard in shards_listed_in(path):
        beside = address._replace(path=str(remote.parent / urllib.request.pathname2url(shard)))
        _download(beside.geturl(), path.parent / shard, None)
    return path


def _download(url: str, path: Path, sha256: str | None) -> None:
    if path.is_file() and (sha256 is None or _file_hash(path).startswith(sha256.lower())):
        return
    shown = url.partition("?")[0]  # the query of a signed link is a secret
    named = _HASH_IN_NAME.search(_UUID.sub("", path.name))
    expected = sha256 or (named[1] if named else None)
    digest, received = hashlib.sha256(), 0
    with atomic_write(path) as partial, partial.open("wb") as output:
        try:
            request = urllib.request.Request(url, headers={"User-Agent": "model-surgery-workbench"})
            with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                is_gzipped = response.headers.get("Content-Encoding") == "gzip"  # some servers do it unasked
                body, total = (gzip.GzipFile(fileobj=response), None) if is_gzipped else (response, response.length)
                with progress(path.name, total, unit="B") as advance:
                    while block := body.read(1 << 20):
                        output.write(block)
                        digest.update(block)
                        received += len(block)
                        advance(len(block))
        except (OSError, ValueError, EOFError, zlib.error, http.client.HTTPException) as error:
            raise Unreachable(
                f"Cannot download '{shown}': {describe_error(error)}. Check the address and the connection."
            ) from error
        if total is not None and received != total:
            raise WorkbenchError(f"The download of '{shown}' stopped at {received:,} of {total:,} bytes. Try again.")
        output.flush()
        try:  # an error page that came with status 200 must not stay in the cache
            file = DataFile.at(partial)
            if (kind := sniff(file)[0]) not in ("gguf", "onnx"):  # those may need files that are yet to come
                read_weight_map(file) if kind == "json" else read_file(file)
        except WorkbenchError as error:
            raise WorkbenchError(str(error).replace(str(partial.absolute()), shown)) from None
        if expected is not None:
            _check_hash(digest.hexdigest(), expected, shown)
