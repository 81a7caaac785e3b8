"""Tell a file's format from its first bytes, and say what it is when it is not a checkpoint."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.base.errors import WorkbenchError, quoted
from workbench.checkpoints.datafile import Blob, DataFile, reading
from workbench.checkpoints.formats.archive import list_members
from workbench.checkpoints.formats.gguf_file import read_gguf
from workbench.checkpoints.formats.numpy_files import read_array, read_npz
from workbench.checkpoints.formats.onnx.reading import read_onnx
from workbench.checkpoints.formats.safetensors_file import read_safetensors
from workbench.checkpoints.formats.torch_save import archive_root, read_archive, read_pickles
from workbench.checkpoints.formats.torch_tar import read_tar, tar_parts

_UNPACK = "Unpack it, and open the checkpoint inside."
_FAILED_DOWNLOADS = (
    (rb"\Z", "is empty, like a download or a save that never started. Download or save it again."),
    (
        rb"version https://git-lfs",
        "is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository, or download the file itself.",
    ),
    (
        rb"(?is)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|!--|title|h1|meta|script|div|center)",
        "is an HTML page, such as an error or a login page, saved in place of the weights. "
        "Download it again from the link to the raw file.",
    ),
    (rb"\s*<\?xml", "is an XML error page, saved in place of the weights. Check the link, and download it again."),
    (rb"\0+\Z", "starts with zeros, like a download that was reserved but not finished. Download it again."),
)
_OTHER_FORMATS = (
    (rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!", f"is a compressed archive. {_UNPACK}"),
    (rb"(?s).{257}ustar", f"is a tar archive. {_UNPACK}"),
    (rb"\x89HDF", "is an HDF5 file, as Keras writes, which is not supported. Export its arrays as .npz."),
)


@dataclass
class Contents:
    """All that a checkpoint holds, as plain data with `StoredTensor`s in it."""

    format: str
    root: Any
    files: list[Path]
    metadata: dict[str, Any] = field(default_factory=dict)


def sniff(file: DataFile) -> tuple[str, bytes]:
    """One of "zip", "safetensors", "pickle", "npy", "json", "gguf", "onnx", "tar" and "other"; and the first bytes."""
    with file.open() as stream:
        start = stream.read(512)
    # First, because the length of a safetensors header can look like any magic number.
    if start[8:9] == b"{" and start[4:8] == bytes(4):
        return "safetensors", start
    for kind, pattern in (
        ("zip", rb"PK(\x03\x04|\x05\x06)"),
        ("npy", rb"\x93NUMPY"),
        ("pickle", rb"\x80[\x02-\x05]|L119547037146038801333356L"),
        ("json", rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*\{[\s\0]*[\"}]"),
        ("gguf", rb"GGUF"),
        ("onnx", rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42\x72]"),  # its IR version, and a model's next field
        ("tar", rb"(?s).{257}ustar"),
        ("safetensors", rb'(?s).{8}\{"'),
    ):
        if re.match(pattern, start):
            return kind, start
    return "other", start


def refuse_foreign(file: DataFile) -> None:
    """Raise if the file is empty, a Git LFS pointer, an error page or the like, whatever it was meant to be."""
    kind, start = sniff(file)
    if kind == "other":
        _refuse_matching(_FAILED_DOWNLOADS, file, start)


def _refuse_matching(table: tuple[tuple[bytes, str], ...], file: DataFile, start: bytes) -> None:
    for pattern, explanation in table:
        if re.match(pattern, start):
            raise WorkbenchError(f"'{file.path}' {explanation}")


def read_file(file: DataFile) -> Contents:
    with reading(file.path):
        kind, start = sniff(file)
        if kind == "safetensors":
            tensors, metadata = read_safetensors(file)
            return Contents(kind, tensors, [file.path], metadata)
        if kind in ("gguf", "onnx"):
            return Contents(kind, *(read_gguf if kind == "gguf" else read_onnx)(file))
        if kind == "zip":
            return Contents(*_read_zip(file), [file.path])
        if kind == "pickle":
            return Contents(*read_pickles(file), [file.path])
        if kind == "tar" and (starts := tar_parts(file)):
            return Contents("torch (tar)", read_tar(file, starts), [file.path])
        if kind == "npy":
            return Contents(kind, read_array(Blob(file, file.size)), [file.path])
    _refuse_matching(_FAILED_DOWNLOADS + _OTHER_FORMATS, file, start)
    raise WorkbenchError(
        f"'{file.path}' is not a checkpoint, or is corrupt or truncated: it starts with {start[:40]!r}. "
        "Open a file from torch.save, safetensors, GGUF, ONNX, TorchScript or numpy.savez, or a folder of shards."
    )


def _read_zip(file: DataFile) -> tuple[str, Any]:
    members = list_members(file)
    root = archive_root(members)
    if root is not None and f"{root}constants.pkl" in members:
        # Freezing and tracing move weights out of the module, into constants that the code calls c0, c1...
        constants = {f"c{index}": value for index, value in enumerate(read_archive(members, root, "constants"))}
        module = read_archive(members, root)
        if constants:
            vars(module)["CONSTANTS"] = constants
        return "torchscript", module
    if root is not None:
        return "torch", read_archive(members, root)
    if all(name.endswith(".npy") for name in members):
        return "npz", read_npz(members)
    if any(name.endswith("/archive_format") for name in members):
        raise WorkbenchError(
            f"'{file.path}' is a program from torch.export, which is not supported. Open the model's own weights."
        )
    raise WorkbenchError(f"'{file.path}' is a zip archive of {quoted(members)}, not a checkpoint. {_UNPACK}")
