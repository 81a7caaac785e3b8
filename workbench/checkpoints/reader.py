"""A checkpoint as a lazy mapping from name to tensor."""

import functools
import os
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from workbench.base.errors import WorkbenchError, did_you_mean, quoted
from workbench.base.files import PathLike
from workbench.checkpoints.averages import is_swapped_by_mmengine
from workbench.checkpoints.companions.combining import FittedWeights, after_dropping, find_groups, fitted
from workbench.checkpoints.companions.group import Group, Origin
from workbench.checkpoints.datafile import DataFile, reading
from workbench.checkpoints.downloads import fetch, locate
from workbench.checkpoints.extras import Extras
from workbench.checkpoints.formats.detect import Contents
from workbench.checkpoints.formats.paths import read_path
from workbench.checkpoints.formats.shards import read_json
from workbench.checkpoints.hub import HubSource, NotCached
from workbench.checkpoints.layout import find_weights
from workbench.checkpoints.saved_checksums import with_checksums
from workbench.checkpoints.stored import Shape, StoredTensor, plain, refusal

Source = PathLike | Mapping[str, Any] | nn.Module


class UnknownTensor(WorkbenchError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


class CheckpointReader(Mapping[str, Tensor]):
    """A checkpoint's weights, each read on demand. `workbench.Checkpoint` adds the tables, plots and explorer."""

    def __init__(
        self, contents: Contents, name: str, *, ema: bool = False, key: str | None = None, hub: HubSource | None = None
    ) -> None:
        if key is not None and not isinstance(key, str):
            raise WorkbenchError(f"key={key!r} is not text. Name the entry that holds the weights, as in key='model'.")
        with reading(name):
            layout = find_weights(contents.root, name, ema=ema, key=key)
        self.name = name
        self.format = contents.format
        self.files = contents.files
        self.metadata = contents.metadata
        self.key = layout.key
        self.other_keys = layout.other_keys
        self.is_ema, self.ema_note = layout.is_ema, layout.ema_note
        self.extras = Extras(layout.extras, name)
        self._stored = layout.tensors
        self._objects = Extras(layout.objects, name)
        self._other_copy = layout.other_copy
        self._contents, self._hub = contents, hub
        self._opened_with: dict[str, Any] = {"ema": ema, "key": key}

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._entry(name)
        if tensor.problem:
            raise refusal(name, tensor.problem)
        return tensor.read()

    def dequantized(self, name: str) -> Tensor:
        """The values that a quantized weight stands for, by its name in `table()`. Any other tensor is as it is."""
        group = next((each for each in self._groups if each.is_quantized and name in (each.name, each.main)), None)
        return plain(self[name]) if group is None else group.values()

    def _entry(self, name: str) -> StoredTensor:
        if name not in self._stored:
            hint = f" It is in .extras[{name!r}]." if name in self.extras else did_you_mean(str(name), self._stored)
            raise UnknownTensor(f"'{self.name}' has no tensor {name!r}.{hint}")
        return self._stored[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._stored else default

    def __contains__(self, name: object) -> bool:
        return name in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def __eq__(self, other: object) -> bool:
        return self is other  # a Mapping would read and compare every tensor; `diff` does that properly

    def __hash__(self) -> int:
        return id(self)

    @functools.cached_property
    def _groups(self) -> list[Group]:
        root = self._contents.root
        origin = Origin(functools.cache(self._side_config), root if isinstance(root, nn.Module) else None)
        return find_groups(self._stored, origin)

    def _side_config(self, name: str) -> dict[str, Any]:
        if self._hub is not None:
            with suppress(NotCached):  # whatever needs the file is then refused, with the reason
                self._hub.beside(name)
        path = self.files[0].with_name(name) if self.files else None
        if path is None or not path.is_file():
            return {}
        with reading(path):
            return dict(read_json(DataFile.at(path)))

    @property
    def unreadable(self) -> dict[str, str]:
        """Why, for each tensor whose values cannot be had: packed codes, an unknown class, an empty placeholder."""
        found = {name: tensor.problem for name, tensor in self._stored.items() if tensor.problem}
        return found | {group.main: group.problem for group in self._groups if group.is_quantized and group.problem}

    @property
    def shapes(self) -> dict[str, Shape]:
        """The shape of each tensor. No data is read."""
        return {name: tensor.shape for name, tensor in self._stored.items()}

    @property
    def shared(self) -> list[list[str]]:
        """Groups of names whose tensors share a storage."""
        groups: dict[Hashable, list[str]] = defaultdict(list)
        for name, tensor in self._stored.items():
            groups[tensor.storage].append(name)
        return [names for names in groups.values() if len(names) > 1]

    @property
    def numel(self) -> int:
        """The number of values. A tied tensor counts once, here and in `nbytes`."""
        return sum({tensor.view: tensor.numel for tensor in self._stored.values()}.values())

    @property
    def nbytes(self) -> int:
        """The size of the weights in bytes."""
        return sum({tensor.view: tensor.stored_bytes for tensor in self._stored.values()}.values())


def read_checkpoint(
    source: Source,
    *,
    ema: bool = False,
    key: str | None = None,
    sha256: str | None = None,
    cache_dir: PathLike | None = None,
) -> CheckpointReader:
    """What `workbench.open_checkpoint` does, for code that displays nothing."""
    if sha256 is not None and not isinstance(source, str | os.PathLike):
        if not isinstance(source, CheckpointReader) or len(source.files) != 1:
            raise WorkbenchError("sha256= is the hash of one file, and this source is not one file. Leave it out.")
        fetch(source.files[0], sha256=sha256)
    if isinstance(source, CheckpointReader):
        if key is None and (source.is_ema or not ema):
            return source
        return CheckpointReader(source._contents, source.name, ema=ema, key=key, hub=source._hub)
    model = source if isinstance(source, nn.Module) else getattr(source, "model", None)  # a Workbench has one
    if isinstance(source, Mapping):
        return CheckpointReader(Contents("state dict", source, []), "the state dict", ema=ema, key=key)
    if isinstance(model, nn.Module):
        return CheckpointReader(Contents("model", model, []), type(model).__name__, ema=ema)
    if not isinstance(source, str | os.PathLike):
        raise WorkbenchError(
            f"Cannot open a checkpoint from {type(source).__name__}. Pass a path, a URL, a state dict or a model."
        )
    path, hub = locate(source, sha256, cache_dir)
    name = str(source)
    return CheckpointReader(
        with_checksums(read_path(path)), name.partition("?")[0] if "://" in name else name, ema=ema, key=key, hub=hub
    )


def plain_and_averaged(checkpoint: CheckpointReader) -> list[CheckpointReader]:
    """Both copies of the weights. Empty if the file has only one, or was opened at some other entry."""

    def opened(ema: bool, key: str | None = None) -> CheckpointReader:
        return CheckpointReader(checkpoint._contents, checkpoint.name, ema=ema, key=key, hub=checkpoint._hub)

    root = checkpoint._contents.root
    if checkpoint.format in ("model", "gguf", "onnx") or not (averaged := opened(True)).is_ema:
        return []
    raw = opened(False, "ema_state_dict" if is_swapped_by_mmengine(root) else None)
    return [raw, averaged] if not raw.is_ema and checkpoint.key in (raw.key, averaged.key) else []


def weights_of(checkpoint: CheckpointReader) -> dict[str, StoredTensor]:
    """The stored tensors, for work that makes no sense without any."""
    if not checkpoint:
        holds = f" It holds only {', '.join(list(checkpoint.extras.previews())[:6])}." if checkpoint.extras else ""
        raise WorkbenchError(f"'{checkpoint.name}' has no weights.{holds} Use another file, or key= to name an entry.")
    _require_readable(checkpoint, checkpoint._stored)
    return dict(checkpoint._stored)


def weights_for(
    checkpoint: CheckpointReader, model_names: Iterable[str], dropped: Collection[str] = ()
) -> FittedWeights:
    """The weights for a model with these state dict keys: a group is one tensor, unless the model holds its parts.

    `dropped` are among `droppable(checkpoint)`. A tensor with a `problem` must not be read or counted as loaded.
    """
    weights = fitted(*after_dropping(weights_of(checkpoint), checkpoint._groups, dropped), model_names)
    _require_readable(checkpoint, weights.tensors)
    return weights


def droppable(checkpoint: CheckpointReader) -> list[str]:
    """The stored names, and those of the weights that groups of them stand for."""
    return list(dict.fromkeys([*checkpoint, *(group.name for group in checkpoint._groups)]))


def _require_readable(checkpoint: CheckpointReader, tensors: Mapping[str, StoredTensor]) -> None:
    if tensors and all(tensor.problem for tensor in tensors.values()):
        name, tensor = next(iter(tensors.items()))
        others = f" The same goes for {quoted(list(tensors)[1:], 3)}." if len(tensors) > 1 else ""
        raise WorkbenchError(f"Cannot use {name!r} of '{checkpoint.name}': {tensor.problem}.{others}")
