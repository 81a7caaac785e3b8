"""GGUF tensors under the names, and in the layouts, of the model that they were converted from."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np
import torch

from workbench.base.errors import WorkbenchError
from workbench.checkpoints.datafile import reading
from workbench.checkpoints.foreign.counterparts import Counterparts, NativeTensor, NativeTensors, rearranged
from workbench.checkpoints.formats.gguf_file import GgufEntry
from workbench.checkpoints.stored import Shape, StoredTensor
from workbench.integrations.gguf_layouts import Layout, gguf_names, transformers_layout
from workbench.integrations.key_conversions import transformers_models
from workbench.model.structure.tree import is_within

_CONVERTED = "converted from GGUF's name and layout"
_USUAL = ("llama", "gemma2")  # most other architectures share the one's order of rows, or the other's shifted norms
_FUSED = "gate_up_proj"  # transformers stacks the experts' gate rows on their up rows


def pair_gguf(tensors: Mapping[str, StoredTensor], other: Counterparts) -> NativeTensors:
    entries = {key: each.foreign for key, each in tensors.items() if isinstance(each.foreign, GgufEntry)}
    entries = {key: entry for key, entry in entries.items() if key != entry.name or key not in other.shapes}
    result = NativeTensors({}, {})
    if not entries:
        return result
    metadata = next(iter(entries.values())).metadata
    fused = {name: name for name in other.shapes}
    for name in (name for name in other.shapes if name.endswith(_FUSED)):
        fused |= dict.fromkeys((name.removesuffix(_FUSED) + part for part in ("gate_proj", "up_proj")), name)
    targets = gguf_names(metadata, fused)
    layout = transformers_layout(metadata) if targets else None
    usual = [transformers_layout(metadata, like) for like in _USUAL] if targets and other.tensors and not layout else []
    roots = [layer.path for layer in transformers_models(other.tree)] if other.tree else []
    keys = {entry.name: key for key, entry in entries.items()}
    for key, entry in entries.items():
        names = [fused[name] for name in targets.get(entry.name.removesuffix(".weight"), [])]
        is_renamed = key != entry.name and key in other.shapes  # by the user's rules
        if not is_renamed and (len(names) != 1 or names[0] in tensors):
            continue
        name, sources = key if is_renamed else names[0], [key]
        stored = tensors[key]
        if name.endswith(_FUSED) and entry.name.endswith(("_gate_exps.weight", "ffn_up_exps.weight")):
            sources = [keys.get(entry.name.replace("_gate_", part), "") for part in ("_gate_", "_up_")]
            if "_gate_" not in entry.name or not all(sources) or len({tensors[each].shape for each in sources}) > 1:
                continue
            shape = tuple(size * 2 if axis == 1 else size for axis, size in enumerate(stored.shape))
            stored = rearranged([tensors[each] for each in sources], shape, lambda *parts: torch.cat(parts, 1))
        laid_out = layout and _laid_out(entry.name, stored, layout)
        if laid_out and (laid_out is stored or any(is_within(name, root) for root in roots)):
            chosen: StoredTensor | None = laid_out
        else:  # Meta's own Llama files, for one, have GGUF's order of rows already
            chosen = other.borne_out(name, (stored, *([laid_out] if laid_out else _tried(entry.name, stored, usual))))
        if chosen is not None:
            result.found[name] = NativeTensor(sources, _as_native(chosen, other.shapes[name]), _CONVERTED)
        elif not is_renamed:
            result.failures[key] = (
                f"it is named like {name!r}, but llama.cpp may have reordered or shifted its values, and transformers "
                f"cannot undo that for {str(metadata['general.architecture'])!r} and this model"
            )
    return result


def architecture_of(tensors: Mapping[str, StoredTensor]) -> str | None:
    entries = (each.foreign for each in tensors.values() if isinstance(each.foreign, GgufEntry))
    return next((str(entry.metadata.get("general.architecture")) for entry in entries), None)


def _laid_out(name: str, stored: StoredTensor, layout: Layout) -> StoredTensor:
    blank = np.broadcast_to(np.int8(0), stored.shape)
    with reading(name):
        made = layout(name, blank)
    if made is blank:
        return stored
    return rearranged(
        [stored], made.shape, lambda values: torch.from_numpy(layout(name, values.float().numpy())).to(stored.dtype)
    )


def _tried(name: str, stored: StoredTensor, layouts: list[Layout | None]) -> Iterator[StoredTensor]:
    for layout in filter(None, layouts):
        with suppress(WorkbenchError):
            if (made := _laid_out(name, stored, layout)) is not stored:
                yield made


def _as_native(tensor: StoredTensor, shape: Shape) -> StoredTensor:
    """GGUF does not keep axes of size one."""
    if tensor.shape != shape and [size for size in tensor.shape if size != 1] == [size for size in shape if size != 1]:
        return rearranged([tensor], shape, lambda values: values.reshape(shape))
    tensor = copy.copy(tensor)
    tensor.foreign = None
    return tensor
