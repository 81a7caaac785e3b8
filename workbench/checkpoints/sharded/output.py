"""Planning and writing safetensors shards with their index, in the layout that transformers and diffusers read."""

import json
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from workbench.base.errors import WorkbenchError
from workbench.base.files import staging_folder, writing_errors
from workbench.base.formatting import bytes_text
from workbench.checkpoints.formats.safetensors_file import require_writable
from workbench.checkpoints.sharded.writer import write_safetensors
from workbench.checkpoints.stored import StoredTensor

Shard = dict[str, StoredTensor]
INDEX = "model.safetensors.index.json"
DIFFUSERS_STEM = "diffusion_pytorch_model"
_HEADER_BYTES = 400  # for each tensor, in its shard's header and in the index, besides its name


def plan_shards(tensors: Mapping[str, StoredTensor], shard_size: int, stem: str) -> dict[str, Shard]:
    from huggingface_hub import split_state_dict_into_shards_factory

    require_writable(tensors)
    split = split_state_dict_into_shards_factory(
        dict(tensors),
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern=f"{stem}{{suffix}}.safetensors",
        max_shard_size=shard_size,
    )
    return {
        file if split.is_sharded else f"{stem}-00001-of-00001.safetensors": {name: tensors[name] for name in names}
        for file, names in split.filename_to_tensors.items()
    }


def index_text(shards: Mapping[str, Shard]) -> str:
    index = {
        "metadata": {"total_size": sum(map(size_of, shards.values()))},
        "weight_map": {name: file for file, shard in shards.items() for name in shard},
    }
    return json.dumps(index, indent=2) + "\n"


def size_of(shard: Shard) -> int:
    return sum(tensor.nbytes for tensor in shard.values())


def require_room(folder: Path, shards: Mapping[str, Shard], other_bytes: int) -> None:
    """Refuse now what would otherwise fail hours later."""
    with writing_errors(folder):
        staging = staging_folder(folder)
        above = next(each for each in staging.parents if each.exists())
        if not above.is_dir() or not os.access(above, os.W_OK):
            raise WorkbenchError(f"Cannot write '{folder}': '{above}' is not a writable folder. Name another.")
        headers = sum(_HEADER_BYTES + 3 * len(name) for shard in shards.values() for name in shard)
        needed = sum(map(size_of, shards.values())) + headers + other_bytes + (1 << 16)
        left_over = sum(file.stat().st_size for file in staging.iterdir()) if staging.is_dir() else 0
        if needed > (free := shutil.disk_usage(above).free + left_over):
            raise WorkbenchError(
                f"'{folder}' needs {bytes_text(needed)}, and its disk has {bytes_text(free)} free. "
                "Make room, or write to another disk. Nothing was written."
            )


def write_shard(
    path: Path, shard: Shard, metadata: Mapping[str, str], held: Mapping[str, int], progress: Callable[[int], object]
) -> dict[str, str]:
    """It gets its name only when it is whole, so that a second run can keep it. Returns the tensors' checksums."""
    partial = path.with_name(".writing")
    try:
        checksums = write_safetensors(partial, shard, metadata, held, progress)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return checksums
