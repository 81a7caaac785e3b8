"""Read whatever lies at a path: a file of any format, an index of shards, or a folder that holds one of those."""

import re
from collections.abc import Iterable
from pathlib import Path

from workbench.base.errors import WorkbenchError, did_you_mean, quoted
from workbench.base.files import finish_commit
from workbench.checkpoints.datafile import DataFile, reading
from workbench.checkpoints.formats.detect import Contents, read_file, sniff
from workbench.checkpoints.formats.distributed import is_metadata, read_distributed, read_unindexed
from workbench.checkpoints.formats.gguf_file import part_names
from workbench.checkpoints.formats.shards import read_sharded

_MODEL_STEMS = (
    *("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin", "diffusion_pytorch_model.bin"),
    *("open_clip_model.safetensors", "open_clip_pytorch_model.bin"),
)
MODEL_FILES = tuple(f"{stem}{index}" for stem in _MODEL_STEMS for index in ("", ".index.json"))
_USUAL_NAMES = (".metadata", "__0.metadata", *MODEL_FILES, "adapter_model.safetensors", "adapter_model.bin")
# A variant goes before the last suffix: model.fp16.safetensors, model.safetensors.index.fp16.json.
_VARIANT = re.compile(r"(.+?)\.(\w+)(\.safetensors|\.bin|\.json|\.index\.json)")
_ONE_OF_MANY = re.compile(r"-\d+-of-0*(?!1\b)[1-9]\d*\b|\.distcp$|^__\d+\.metadata$")
_OF_A_TRAINER = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?)\.(bin|pt|pth)")
INDEX_NAME = re.compile(r".+\.index(\.\w+)?\.json")
WEIGHT_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".npz", ".pth.tar")
ONNX_FILE = "onnx/model.onnx"  # where optimum puts it
_EXPORT_SUFFIXES = (".gguf", ".onnx")


def usual_choice(names: Iterable[str]) -> str | None:
    """The file that a model's folder or repository is opened by, when its name says so.

    A variant, such as fp16, is chosen only if there is no plain file and no other variant.
    """
    present = set(names)
    if plain := next((name for name in _USUAL_NAMES if name in present), None):
        return plain
    varied = [found for name in present if (found := _VARIANT.fullmatch(name)) and found[1] + found[3] in MODEL_FILES]
    if varied:
        first = min(varied, key=lambda found: MODEL_FILES.index(found[1] + found[3]))
        return first[0] if len({found[2] for found in varied}) == 1 else None
    indexes = [name for name in present if INDEX_NAME.fullmatch(name)]
    return indexes[0] if len(indexes) == 1 else None


def exports_among(names: Iterable[str]) -> list[str]:
    """GGUF and ONNX files, which a folder is opened by only if it has no other weights. A split one counts once."""
    exports = [name for name in names if name.endswith(_EXPORT_SUFFIXES) and not name.startswith(".")]
    if "model.onnx" in exports:  # the others are its quantized variants
        return ["model.onnx"]
    return list(dict.fromkeys(next(iter(part_names(Path(name))), name) for name in exports))


def only_choice(names: list[str], place: object) -> str:
    """Of checkpoint files and indexes."""
    if any(map(INDEX_NAME.fullmatch, names)):
        names = [name for name in names if not _ONE_OF_MANY.search(name)]
    names = [name for name in names if not _OF_A_TRAINER.fullmatch(name)] or names
    if len(names) > 1 and any("zero_pp_rank_" in name for name in names):
        raise WorkbenchError(
            f"'{place}' is a DeepSpeed ZeRO checkpoint, whose weights are partitioned over ranks. Gather them with its "
            "zero_to_fp32.py, or name a file that holds them whole, such as 'mp_rank_00_model_states.pt'."
        )
    if not names:
        raise WorkbenchError(f"'{place}' holds no checkpoint. Name a file, or the folder that holds the weights.")
    if all(_ONE_OF_MANY.search(name) and not name.endswith(".gguf") for name in names):
        raise WorkbenchError(
            f"'{place}' holds the shards {quoted(sorted(names))}, but their index is missing. "
            "Download or copy the whole folder again, with its hidden files."
        )
    if len(names) > 1:
        raise WorkbenchError(
            f"'{place}' holds several checkpoints: {quoted(sorted(names), 6)}. "
            "Name one, or use workbench.latest_checkpoint(folder)."
        )
    return names[0]


def is_side_file(name: str) -> bool:
    """A shard, or a trainer's own state, which is no checkpoint by itself."""
    return bool(_ONE_OF_MANY.search(name) or _OF_A_TRAINER.fullmatch(name))


def looks_like_checkpoint(path: Path) -> bool:
    """By content, or by name so that a damaged file is reported rather than overlooked."""
    if path.name.startswith(".") or not path.is_file():
        return False
    return path.name.endswith(WEIGHT_SUFFIXES) or sniff(DataFile.at(path))[0] in ("zip", "safetensors", "pickle")


def _choose_file(folder: Path) -> Path:
    # A saved model's masks and buffers must not stand in for weights that are missing.
    entries = sorted(entry for entry in folder.iterdir() if entry.is_file() and entry.name != "surgery.safetensors")
    usual = usual_choice(entry.name for entry in entries)
    if usual is not None:
        return folder / usual
    indexes = [entry.name for entry in entries if not entry.name.startswith(".") and _is_index(entry)]
    if len(indexes) == 1:
        return folder / indexes[0]
    names = indexes or [entry.name for entry in entries if looks_like_checkpoint(entry)]
    names = names or exports_among(entry.name for entry in entries) or [ONNX_FILE] * (folder / ONNX_FILE).is_file()
    return folder / only_choice(names, folder)


def _is_index(path: Path) -> bool:
    kind, start = sniff(DataFile.at(path))
    return kind == "json" and b'"weight_map"' in start


def read_path(path: Path) -> Contents:
    with reading(path):
        finish_commit(path if path.is_dir() else path.parent)
        if path.is_dir():
            names = [entry.name for entry in path.iterdir()]
            if usual_choice(names) in (None, "__0.metadata") and (gathered := read_unindexed(path, names)):
                return gathered
            path = _choose_file(path)
        if not path.exists():
            beside = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
            hint = did_you_mean(path.name, beside) or " Give a file, a folder, a URL or 'hf://org/name'."
            if (
                len(path.parts) == 2
                and not path.parent.exists()
                and not path.name.endswith(WEIGHT_SUFFIXES + _EXPORT_SUFFIXES)
            ):
                hint = f" For a model on the hub, write 'hf://{path.as_posix()}'."
            raise WorkbenchError(f"'{path}' does not exist.{hint}")
        if not path.is_file():
            raise WorkbenchError(f"'{path}' is a pipe or a device. Save it to a file, and open that.")
        file = DataFile.at(path)
    if sniff(file)[0] == "json":
        return read_sharded(file)
    contents = read_file(file)
    return read_distributed({file.path: contents.root}) if is_metadata(contents.root) else contents
