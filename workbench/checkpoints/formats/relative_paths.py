"""The paths that one file gives for others."""

from pathlib import Path, PurePosixPath, PureWindowsPath

from workbench.base.errors import WorkbenchError
from workbench.checkpoints.placeholder import preview


def within_folder(name: object, owner: Path, noun: str = "shard") -> PurePosixPath:
    """A path under the folder of `owner`. Links are not looked at, because the hub's cache is made of them."""
    if not isinstance(name, str) or not name or "\0" in name:
        raise WorkbenchError(f"'{owner}' gives {preview(name)} as a {noun}, which is not a file name. Repair it.")
    path = PureWindowsPath(name)  # takes both kinds of slash
    if path.anchor or ".." in path.parts:
        raise WorkbenchError(
            f"'{owner}' names the {noun} {preview(name)}, which leaves its folder. Keep the {noun}s beside it."
        )
    return PurePosixPath(*path.parts)
