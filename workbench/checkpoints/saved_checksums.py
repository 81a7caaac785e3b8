"""The weights of a saved model are checked against its manifest as they are read, by whichever reader."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from workbench.base.errors import WorkbenchError
from workbench.checkpoints.datafile import DataFile, reading
from workbench.checkpoints.formats.detect import Contents
from workbench.checkpoints.formats.safetensors_file import little_endian
from workbench.checkpoints.formats.shards import read_json
from workbench.checkpoints.sharded.writer import KIND, metadata_of, new_checksum
from workbench.checkpoints.stored import FileTensor


class _CheckedTensor(FileTensor):
    __slots__ = ("checksum", "name")

    def __init__(self, tensor: FileTensor, name: str, checksum: str) -> None:
        super().__init__(tensor.blob, tensor.dtype, tensor.shape)
        self.name, self.checksum = name, checksum

    def read(self) -> Tensor:
        tensor = super().read()
        list(self._checked([tensor.view(-1)] if self.span else []))
        return tensor

    def chunks(self) -> Iterator[Tensor]:
        return self._checked(super().chunks())

    def _checked(self, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        """The last chunk waits for the verdict, since a reader that has it need not ask for more."""
        checksum, left = new_checksum(self), self.numel
        for chunk in chunks:
            checksum.update(little_endian(chunk))
            left -= len(chunk)
            if not left and checksum.hexdigest() != self.checksum:
                raise WorkbenchError(
                    f"'{self.blob.file.path}' does not match its checksums, at {self.name!r}: it is damaged or was "
                    "changed, or the files are from different saves. Download, copy or save the whole folder again. "
                    "To read the file as it is, copy it to another folder."
                )
            yield chunk


def with_checksums(contents: Contents) -> Contents:
    """Weights that another program has since written into the folder are not the manifest's to judge."""
    if "safetensors" not in contents.format or not (manifest := contents.files[0].with_name("surgery.json")).is_file():
        return contents
    with reading(manifest):
        listed = read_json(DataFile.at(manifest)).get("checksums", {})
        checksums: dict[Path, dict[str, str]] = {
            file: dict(listed[file.name])
            for file in contents.files
            if file.name in listed and metadata_of(file).get(KIND, "").startswith("saved")
        }
    checked = {
        name: _CheckedTensor(tensor, name, checksums[tensor.blob.file.path].get(name, ""))
        for name, tensor in contents.root.items()
        if isinstance(tensor, FileTensor) and tensor.blob.file.path in checksums
    }
    return replace(contents, root=contents.root | checked)
