"""Writing files: what may be replaced, and how it is replaced all at once.

New files are written in a hidden staging folder, and are on the disk before any gets its name. One file, or a folder
that is new, then takes one rename. In a folder that exists, the one rename is that of the staging folder to its commit
name: from then on the save counts, and if its process dies, the next reader or writer moves the rest into place.
"""

import glob
import itertools
import os
import secrets
import shutil
import stat
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from workbench.base import arguments
from workbench.base.errors import WorkbenchError
from workbench.base.interrupts import interrupt_safe, uninterrupted

PathLike = str | os.PathLike[str]
_STAGING, _COMMIT = ".workbench.partial", ".workbench.commit"
_ADVICE = "Make room, or choose another path."
_REMOVED = ".workbench-removed"  # ends the name of an empty file that stands for one to delete


def as_path(value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise WorkbenchError(f"Expected a path, but got {type(value).__name__}. Pass a string or a pathlib.Path.")
    if isinstance(value, str) and not value.strip():  # pathlib would take it for the current folder
        raise WorkbenchError("The path is empty. Name a file or a folder, or '.' for the current folder.")
    return Path(os.path.expanduser(value))  # which, unlike pathlib's, takes "~draft" as the name that it is


class NotOurs(WorkbenchError):
    """A refusal that `overwrite=True` lifts."""

    path: Path


@dataclass(frozen=True)
class OverwriteRule:
    """A writer may replace what it wrote before, anything else only with `overwrite`, and never one of `sources`.

    `kind` is what it writes, such as "a recipe". `is_ours` says whether an existing file is one of those; a file that
    it cannot read is not. `sources` are the files that the result or its source depends on.
    """

    kind: str
    is_ours: Callable[[Path], bool]
    overwrite: bool = False
    sources: Collection[Path] = ()

    def __post_init__(self) -> None:
        arguments.flag("overwrite", self.overwrite)

    def check(self, path: Path) -> None:
        """Raise unless the file at `path` may be written, replaced or deleted."""
        with writing_errors(path):
            _keep_out_of_hub_cache(path.parent)
            if not path.exists():
                return
            if not path.is_file():
                raise WorkbenchError(f"Cannot write '{path}': it is a folder or a device. Choose another path.")
            if source := next((each for each in self.sources if each.exists() and path.samefile(each)), None):
                which = "it" if source.absolute() == path.absolute() else f"it is the same file as '{source}', which"
                raise WorkbenchError(
                    f"Cannot replace '{path}': {which} is a source that the result depends on. Choose another path."
                )
            if not self.overwrite and path.stat().st_size and not self._recognizes(path):
                error = NotOurs(
                    f"'{path}' already exists, and is not {self.kind} that workbench wrote. "
                    "Choose another path, or pass overwrite=True to replace it."
                )
                error.path = path
                raise error

    def _recognizes(self, path: Path) -> bool:
        try:
            return self.is_ours(path)
        except (WorkbenchError, ValueError):
            return False


def _keep_out_of_hub_cache(folder: Path) -> None:
    """It is known by its layout, since any folder can be a cache."""
    for above, name in itertools.pairwise(folder.resolve().parts):
        if name in ("snapshots", "blobs") and above.startswith(("models--", "datasets--")):
            raise WorkbenchError(f"'{folder}' is in the Hugging Face cache, which must stay as it is. Write elsewhere.")


@contextmanager
def atomic_write(path: PathLike, rule: OverwriteRule | None = None) -> Iterator[Path]:
    """Yield a path to write, which becomes `path` if the block succeeds. With no rule, any file there is replaced.

    Files that the block writes beside it, such as the weights of a large ONNX file, are committed with it.
    """
    final = as_path(path)
    prefix = f".{final.name[:50]}."
    staging = final.parent / f"{prefix}{secrets.token_hex(4)}.partial"
    with interrupt_safe(), writing_errors(final):
        if rule is not None:
            rule.check(final)
        for other in final.parent.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 8}.partial"):
            _remove_if_abandoned(other)
        try:
            staging.mkdir(parents=True)
            with _locked(staging, wait=True):
                yield staging / final.name
                _commit(staging, final.parent, rule, ())
        finally:
            shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def atomic_folder(
    path: PathLike, rule: OverwriteRule, *, remove: Iterable[str] = (), resumable: bool = False
) -> Iterator[Path]:
    """Yield an empty folder to write files in. If the block succeeds, they all appear in `path` at once.

    `remove` names the files of an earlier save, which go in the same commit. Other files stay, but a subfolder is
    replaced whole. If `resumable`, the folder that is yielded holds what an interrupted run left, and a second writer
    is refused where otherwise it would wait. Readers of `path` call `finish_commit` first.
    """
    advice = "What is finished is kept: mend that, and run this again to carry on." if resumable else _ADVICE
    with interrupt_safe(), writing_errors(as_path(path), advice):
        final = as_path(path).resolve()
        if final.exists() and not final.is_dir():
            raise WorkbenchError(f"Cannot write '{path}': it is a file, and a folder is needed. Choose another path.")
        _keep_out_of_hub_cache(final)
        with _own_staging(path, wait=not resumable) as staging:
            finish_commit(final)
            identity = staging.stat()
            for left_over in () if resumable else list(staging.iterdir()):
                discard(left_over)
            try:
                yield staging
                _commit(staging, final, rule, remove)
            except BaseException as error:
                # After a WorkbenchError the input is at fault, so a second run would get no further.
                is_useless = not resumable or isinstance(error, WorkbenchError)
                if is_useless and _is_still(staging, identity):
                    shutil.rmtree(staging, ignore_errors=True)
                raise


@contextmanager
def _own_staging(path: PathLike, *, wait: bool) -> Iterator[Path]:
    """The writer that had it before may have renamed it meanwhile, and may have made the folder."""
    while True:
        (staging := staging_folder(path)).mkdir(parents=True, exist_ok=True)
        with ExitStack() as held:
            try:
                identity = staging.stat()
                held.enter_context(_locked(staging, wait=wait))
            except FileNotFoundError:
                continue
            except BlockingIOError:
                raise WorkbenchError(f"Another run is writing '{path}'. Wait for it, or name another folder.") from None
            if _is_still(staging, identity):
                if staging == staging_folder(path):
                    yield staging
                    return
                shutil.rmtree(staging)


def _is_still(path: Path, identity: os.stat_result) -> bool:
    try:
        return os.path.samestat(path.stat(), identity)
    except FileNotFoundError:
        return False


def staging_folder(path: PathLike) -> Path:
    """Where `atomic_folder` works: inside a folder that exists, which may be a mount point, and beside a new one."""
    final = as_path(path).resolve()
    staging = final / _STAGING if final.is_dir() else final.parent / f".{final.name}.partial"
    if staging.is_symlink():
        raise WorkbenchError(f"Cannot write '{path}': '{staging}' is a link to somewhere else. Remove that link.")
    return staging


def finish_commit(folder: Path) -> None:
    """Complete a save into `folder` whose process died after its commit. If there is none, nothing is written."""
    commit = folder / _COMMIT
    if not os.path.isdir(commit) or commit.is_symlink():  # Path.is_dir raises where it may not look
        return
    try:
        if folder.stat().st_mode & stat.S_ISVTX and commit.stat().st_uid != os.getuid():
            return  # in a shared folder such as /tmp, someone else's commit must not replace our files
        with _locked(folder, wait=True):  # its writer may be alive, and about to finish
            _move_into_place(commit)
    except FileNotFoundError:
        return  # it has finished
    except OSError as error:
        raise WorkbenchError(
            f"A save into '{folder}' was interrupted, and cannot be completed: {error.strerror}. "
            "Make the folder writable, or copy it with its hidden files."
        ) from error


def _commit(staging: Path, folder: Path, rule: OverwriteRule | None, remove: Iterable[str]) -> None:
    finish_commit(folder)
    names = sorted(file.name for file in staging.iterdir())
    present = {file.name for file in folder.iterdir()} if remove and folder.is_dir() else set()
    gone = present.intersection(remove).difference(names)
    if rule is not None:
        for name in (*names, *gone):
            is_subfolder = (staging / name).is_dir() and (folder / name).is_dir()
            for path in (folder / name).iterdir() if is_subfolder else [folder / name]:
                rule.check(path)
    for file in staging.rglob("*"):
        if file.is_file():
            earlier = folder / file.relative_to(staging)
            mode = earlier.stat().st_mode if earlier.is_file() else staging.stat().st_mode & 0o666
            with suppress(PermissionError):  # some file systems have no modes
                file.chmod(stat.S_IMODE(mode) | stat.S_IWUSR)
        _sync(file)
    for name in gone:
        (staging / f"{name}{_REMOVED}").touch()
    _sync(staging)
    with uninterrupted():
        if not folder.exists():
            staging.replace(folder)
            _sync(folder.parent)
        elif len(names) == 1 and not gone and (staging / names[0]).is_file():
            (staging / names[0]).replace(folder / names[0])
            staging.rmdir()
            _sync(folder)
        else:
            with _locked(folder, wait=True):
                staging.replace(folder / _COMMIT)
                _sync(folder)
                _move_into_place(folder / _COMMIT)


def _move_into_place(commit: Path) -> None:
    """All old files go before a new one comes, so that other programs never see a mixture. It can be run again."""
    if not commit.exists():
        return
    files = sorted(commit.iterdir())
    for file in files:
        old = commit.parent / file.name.removesuffix(_REMOVED)
        discard(old) if file.is_dir() else old.unlink(missing_ok=True)
    for file in files:
        file.unlink() if file.name.endswith(_REMOVED) else file.replace(commit.parent / file.name)
    _sync(commit.parent)
    commit.rmdir()


def discard(path: Path) -> None:
    """Remove a file or a folder. Of a link, only the link goes."""
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)


def _remove_if_abandoned(staging: Path) -> None:
    """An empty one may be about to be locked. One that cannot be removed is in nobody's way."""
    with suppress(OSError), _locked(staging, wait=False) as is_locked:
        if is_locked and any(staging.iterdir()):
            shutil.rmtree(staging)


def _sync(path: Path) -> None:
    if path.is_file():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
        return
    with suppress(OSError), _opened(path) as handle:  # Windows and some network file systems cannot sync a folder
        os.fsync(handle)


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    handle = os.open(folder, os.O_RDONLY)
    try:
        yield handle
    finally:
        os.close(handle)


@contextmanager
def _locked(folder: Path, *, wait: bool) -> Iterator[bool]:
    """Yields whether there are locks here. The system drops one when its process dies, so a kill blocks nothing."""
    if sys.platform == "win32":
        yield False
        return
    import fcntl

    with _opened(folder) as handle:
        is_locked = True
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise
        except OSError:
            is_locked = False
        yield is_locked


@contextmanager
def writing_errors(path: Path, advice: str = _ADVICE) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WorkbenchError(f"Cannot write '{path}': {error.strerror or error}. {advice}") from error
