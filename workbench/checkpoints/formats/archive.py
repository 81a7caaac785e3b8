"""The directory of a zip archive, which torch.save, TorchScript and .npz files all are."""

import zipfile

from workbench.checkpoints.datafile import Blob, DataFile
from workbench.checkpoints.limits import Damaged

_BEST_DEFLATE_RATIO = 1032


def list_members(file: DataFile) -> dict[str, Blob]:
    with file.open() as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                members = archive.infolist()
        except zipfile.BadZipFile as error:
            stream.seek(max(0, file.size - 2**16))
            if b"PK\x05\x06" in stream.read()[:-18]:
                raise Damaged(f"it is corrupt ({error})") from None
            raise Damaged(
                f"it is truncated, like half a download: it ends after {file.size:,} bytes, before its zip directory"
            ) from None
    blobs = {}
    for member in members:
        file.require(member.header_offset, member.compress_size)
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or member.flag_bits & 1:
            raise Damaged("it is an archive that is encrypted, or compressed with something other than deflate")
        if member.file_size > member.compress_size * (_BEST_DEFLATE_RATIO if member.compress_type else 1):
            raise Damaged(f"it is corrupt (its part {member.filename!r} claims more bytes than it can hold)")
        blobs[member.filename] = Blob(file, member.file_size, member=member)
    return blobs
