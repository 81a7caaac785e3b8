"""Reading a peft folder, and finding its layers in a model or a checkpoint."""

import dataclasses
import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import partial

from torch import Tensor

from workbench.base.errors import WorkbenchError, did_you_mean, quoted
from workbench.base.files import as_path, finish_commit
from workbench.checkpoints.adapter_config import CONFIG, ROOT, WEIGHTS, AdapterConfig
from workbench.checkpoints.key_conversions import in_module_layout
from workbench.checkpoints.peft.updates import Update, stacks_transposed, takes_transposed
from workbench.checkpoints.reader import CheckpointReader, Source, read_checkpoint, weights_of
from workbench.checkpoints.stored import Shape, StoredTensor
from workbench.model.structure.tree import Slot, Tree, join
from workbench.tensors.casting import arithmetic_dtype

_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_WRAPPERS = re.compile(r"\.(base_layer|modules_to_save(\.default)?)(?=\.|$)")


@dataclasses.dataclass(frozen=True)
class Adapter:
    """`updates` are by the name of the weight. `whole` are the tensors that are stored in full.

    Of those, peft trains `trained`, and holds `copied` in a copy of their module, where they are tied to nothing.
    With `as_stored`, the layers' classes were unknown to the writer, so `B @ A` is in the layout of the weight.
    """

    name: str
    config: AdapterConfig
    updates: dict[str, Update]
    whole: dict[str, StoredTensor]
    copied: set[str]
    trained: set[str]
    as_stored: bool

    def placed(self, shapes: Mapping[str, Shape], tree: Tree | None = None) -> "Adapter":
        """The same under the names of `shapes`, which may have more or less of a prefix. Each must have a place."""
        stand_ins = {name: StoredTensor(each.shape, each.a.dtype, each.a.read) for name, each in self.updates.items()}
        names = {name: name for name in stand_ins | self.whole}
        if tree is not None and any(not _spelled(name, shapes) for name in names):
            converted = in_module_layout(tree, stand_ins | self.whole)
            names |= {old[0]: new for new, old in converted.sources.items() if new not in converted.rearranged}
        places = self._places(list(names.values()), shapes)
        names = {old: places[new] for old, new in names.items()}
        for name, tensor in self.whole.items():
            if tensor.shape != shapes[names[name]]:
                raise WorkbenchError(
                    f"The adapter '{self.name}' has {name!r} of shape {list(tensor.shape)}, and the model "
                    f"{list(shapes[names[name]])}. Resize it first, as with replace_head() or resize_embedding()."
                )
        updates = {names[name]: update for name, update in self.updates.items()}
        whole = {names[name]: tensor for name, tensor in self.whole.items()}
        for slots in tree.aliases.values() if tree and self.as_stored else ():  # its writer knew of no ties either
            tied = [slot.name for slot in slots if slot.name in shapes]
            if len(tied) > 1 and not whole.keys().isdisjoint(tied):
                updates = {name: update for name, update in updates.items() if name not in tied}
            elif found := [updates[name] for name in tied if name in updates]:
                updates |= dict.fromkeys(tied, found[0])
        return dataclasses.replace(
            self,
            updates=updates,
            whole=whole,
            copied={names[name] for name in self.copied},
            trained={names[name] for name in self.trained},
        )

    def _places(self, names: list[str], known: Collection[str]) -> dict[str, str]:
        parts = min(names, key=len).split(".")
        for dropped in range(max(len(parts) - 1, 1)):
            start, rest = "".join(f"{part}." for part in parts[:dropped]), ".".join(parts[dropped:])
            endings = {name: name.removeprefix(start) for name in names}
            anchors = (rest, _as_attention(rest))
            prefixes = {name.removesuffix(end) for end in anchors for name in known if f".{name}".endswith(f".{end}")}
            fitting = sorted(p for p in prefixes if all(_spelled(p + ending, known) for ending in endings.values()))
            if len(fitting) > 1 and fitting[0]:
                raise WorkbenchError(
                    f"The adapter '{self.name}' fits under each of {quoted(each[:-1] for each in fitting)}. "
                    "Make a Workbench of the part that it is for."
                )
            if fitting:
                return {name: _spelled(fitting[0] + ending, known) for name, ending in endings.items()}
            if prefixes or parts[dropped].isdigit():  # a shorter ending would fit some other layer by chance
                break
        missing = [name for name in names if not _spelled(name, known)] or names
        made_for = f" It was made for {self.config.base!r:.100}." if self.config.base else ""
        raise WorkbenchError(
            f"The adapter '{self.name}' has {quoted(missing)}, which the model lacks."
            f"{did_you_mean(missing[0], known)}{made_for}"
        )

    def oriented(self, name: str, shape: Shape, transposed: bool) -> Update:
        """The update of this weight, for a layer that takes `B @ A` transposed or not. Its shape is checked."""
        update = self.updates[name]
        if transposed and (update.is_stack or (self.as_stored and len(update.shape) == 2)):
            update = update.transposed()
        found = (*update.shape[:-2], *update.shape[:-3:-1]) if transposed else update.shape
        if found != shape:
            raise WorkbenchError(
                f"The adapter '{self.name}' has an update of shape {list(found)} for {name!r}, "
                f"which is {list(shape)}. Check that it is for this model."
            )
        return update


def _as_attention(name: str) -> str:
    return name.removesuffix("weight") + "in_proj_weight" if name.endswith(".weight") else name


def _spelled(name: str, known: Collection[str]) -> str:
    """peft names the update of nn.MultiheadAttention's `in_proj_weight` after the layer."""
    return next((each for each in (name, _as_attention(name)) if each in known), "")


def is_adapter(checkpoint: CheckpointReader) -> bool:
    """By its file's name or its keys. `read_adapter` may still refuse it."""
    if checkpoint.files and checkpoint.files[0].name.startswith("adapter_model."):
        return True
    return any(map(_FACTOR.fullmatch, checkpoint)) and not any(".base_layer.weight" in name for name in checkpoint)


def read_adapter(source: Source, tree: Tree | None = None) -> Adapter:
    """From a folder, its weights' file, or `hf://org/name`. No tensor is read yet. Experts need the `tree`."""
    checkpoint = open_adapter(source)
    origin = os.fspath(source) if isinstance(source, str | os.PathLike) else checkpoint.name
    if not (fields := checkpoint._side_config(CONFIG)):
        raise WorkbenchError(
            f"'{origin}' has no {CONFIG} beside its weights, so it is not an adapter as peft saves it. "
            "For a whole checkpoint, use load()."
        )
    config = AdapterConfig(fields, origin)
    factors: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    embeddings, whole = set(), {}
    for key, tensor in weights_of(checkpoint).items():
        name = key.removeprefix(ROOT)
        if found := _FACTOR.fullmatch(name):
            factors[found[1]][found[2] or found[3]] = tensor
            embeddings |= {found[1]} if found[3] else set()
        elif ".lora_" in name:
            raise WorkbenchError(f"The adapter '{origin}' has {key!r}, which is of a variant that is not supported.")
        elif ".original_module." not in name:
            whole[_WRAPPERS.sub("", name)] = tensor
    if lone := [layer for layer, pair in factors.items() if len(pair) < 2]:
        raise WorkbenchError(f"The adapter '{origin}' has only one of the two factors of {quoted(lone)}.")
    pairs = {layer: Update(pair["A"], pair["B"], 1.0, layer in embeddings) for layer, pair in factors.items()}
    updates = _updates(pairs, config, origin, tree)
    if not updates and not whole:
        raise WorkbenchError(f"The adapter '{origin}' holds no LoRA factors.")
    copied = set(filter(config.is_in_saved_module, whole))
    trained = copied | {name for name in whole if config.trains_biases and name.rpartition(".")[2] == "bias"}
    as_stored = checkpoint.metadata.get("workbench_layout") == "as stored"
    return Adapter(origin, config, updates, whole, set() if config.keeps_ties else copied, trained, as_stored)


def open_adapter(source: Source) -> CheckpointReader:
    """The adapter's own file, since its folder may hold a whole model too."""
    if isinstance(source, str | os.PathLike) and "://" not in str(source) and (folder := as_path(source)).is_dir():
        finish_commit(folder)
        source = next((folder / name for name in (WEIGHTS, "adapter_model.bin") if (folder / name).exists()), source)
    return read_checkpoint(source)


def _updates(factors: dict[str, Update], config: AdapterConfig, origin: str, tree: Tree | None) -> dict[str, Update]:
    """By the name of the weight, and with their scales. `factors` are by peft's name for the wrapper."""
    if config.parameters and tree is None:
        raise WorkbenchError(
            f"The adapter '{origin}' sets target_parameters, and only the model tells which factors are for which. "
            "Load it into the model, with load_adapter()."
        )
    updates = {}
    for wrapper, update in factors.items():
        path = _WRAPPERS.sub("", wrapper)
        slots = tree.layers[path].tensors if tree and path in tree.layers else []
        # peft wraps a module once for each parameter, the first innermost.
        bare = [slot for slot in reversed(slots) if slot.is_parameter and config.targets_parameter(slot.name)]
        depth = wrapper.count(".base_layer")
        slot = bare[depth] if depth < len(bare) else None
        setting = slot.name if slot else wrapper
        experts = len(slot.tensor) if slot and slot.tensor.ndim == 3 else 0
        _check_pair(update, wrapper, config.rank(setting) * (experts or 1), origin)
        update = update.unstacked(experts) if experts else update
        if slot and experts:
            is_square = update.shape[1] == update.shape[2]
            transposed = _square_is_transposed(slot, config, origin) if is_square else update.shape != slot.tensor.shape
            update = update.transposed() if transposed else update
        scale = config.scale(setting, update.rank)
        updates[slot.name if slot else join(path, "weight")] = update._replace(scale=scale)
    return updates


def _square_is_transposed(slot: Slot, config: AdapterConfig, origin: str) -> bool:
    if stacks_transposed(slot.module) or not config.is_early:
        return stacks_transposed(slot.module)
    raise WorkbenchError(
        f"The adapter '{origin}' is from a version of peft that may have transposed the square update of "
        f"{slot.name!r}. Merge it with the peft that wrote it, and load the merged weights."
    )


def _check_pair(update: Update, layer: str, rank: float, origin: str) -> None:
    a, b = update.a.shape, update.b.shape
    if len(a) > 2 and len(b) == len(a) and 0 < b[1] < a[0]:
        raise WorkbenchError(
            f"The adapter '{origin}' has LoRA on the grouped convolution {layer!r}, which is not supported: peft's "
            "update mixes the groups, so no weight can hold it."
        )
    if len(a) < 2 or not a[0] or b[1:] != (a[0], *[1] * (len(a) - 2)) or a[0] != rank:
        raise WorkbenchError(
            f"The adapter '{origin}' has factors of shapes {list(a)} and {list(b)} for {layer!r}, which are not a "
            f"pair of the rank that its config gives, {rank:g}."
        )


def with_adapter(
    base: Mapping[str, StoredTensor], adapter: Adapter, tree: Tree | None = None
) -> dict[str, StoredTensor]:
    """The base's tensors with the adapter merged, each when it is read. `tree` is the model, if there is one."""
    adapter = adapter.placed({name: tensor.shape for name, tensor in base.items()}, tree)
    result = {**base, **adapter.whole}
    # The config has one flag for all layers. The shapes that are not square show whether that is true of them all.
    layouts = {
        update.shape != base[name].shape
        for name, update in adapter.updates.items()
        if not update.is_embedding and len(update.shape) == 2 == len(set(update.shape))
    }
    for name, update in adapter.updates.items():
        shape = base[name].shape
        if tree is not None and name in tree.tensors:
            transposed = takes_transposed(tree.tensors[name].module)
        elif update.is_embedding or len(shape) != 2 or adapter.as_stored:
            transposed = update.is_embedding
        elif shape[0] != shape[1]:
            transposed = update.shape != shape
        elif layouts <= {adapter.config.fan_in_fan_out}:
            transposed = adapter.config.fan_in_fan_out
        else:
            raise WorkbenchError(
                f"The adapter '{adapter.name}' is for both Conv1D and Linear layers, and its files do not say which "
                f"{name!r} is. Load it into the model, with load_adapter()."
            )
        read = partial(
            _updated, result[name], adapter.oriented(name, shape, transposed), transposed, name, adapter.name
        )
        result[name] = StoredTensor(shape, result[name].dtype, read)
    return result


def _updated(base: StoredTensor, update: Update, transposed: bool, name: str, origin: str) -> Tensor:
    weight = base.values()
    exact = arithmetic_dtype(weight.dtype)
    a, b = (x.flatten(1 + update.is_stack).to(weight.device, exact) for x in update.finite_factors(name, origin))
    change = b @ a * update.scale
    return (change.T if transposed else change).reshape(weight.shape).add_(weight).to(weight.dtype)
