"""A cut as plain data, which is what a recipe keeps, and making that cut through the journal."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn

from workbench.analysis.channels.analysis import Kept
from workbench.analysis.channels.computed_weights import select
from workbench.analysis.channels.tracing.fields import Indices
from workbench.base.errors import WorkbenchError, did_you_mean, quoted
from workbench.integrations import configs
from workbench.model.journal import Journal
from workbench.model.journal.changes import SetClass
from workbench.model.running.instance import caches
from workbench.model.state.attention import SlimMultiheadAttention
from workbench.model.structure.layer_sizes import needs_drop_in
from workbench.model.structure.size_attributes import Sizes, as_attributes, is_settings, is_size, without_numpy
from workbench.model.structure.tree import Slot, Tree, is_within
from workbench.model.structure.weights import Weights
from workbench.surgery.streaming import Stream
from workbench.tensors import deferred
from workbench.tensors.chunks import Shape

_LARGEST_SIZE = 1 << 40


@dataclass
class Cut:
    shapes: dict[str, Shape] = field(default_factory=dict)  # of the tensors, before the cut
    kept: Kept = field(default_factory=dict)
    sizes: dict[str, Sizes] = field(default_factory=dict)  # by module path

    def to_data(self, tree: Tree) -> dict[str, Any]:
        """Many axes keep the same indices, so each list is written once, and axes refer to it by number.

        A tied tensor lists its other names under "also", since a checkpoint may hold it under any of them.
        """
        lists: dict[bytes, int] = {}
        tensors: dict[str, dict[str, Any]] = {}
        for name, axes in self.kept.items():
            numbers = [
                lists.setdefault(axes[dim].tobytes(), len(lists)) if dim in axes else None
                for dim in range(max(axes) + 1)
            ]
            tensors[name] = {"shape": self.shapes[name], "kept": numbers}
            if others := [slot.name for slot in tree.aliases[id(tree.tensors[name].tensor)] if slot.name != name]:
                tensors[name]["also"] = others
        return {"kept": [np.frombuffer(key, np.intp) for key in lists], "tensors": tensors, "sizes": self.sizes}

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "Cut":
        lists, tensors = data.get("kept"), data.get("tensors")
        if not isinstance(lists, list) or not isinstance(tensors, dict):
            damaged("it needs a list under 'kept' and a mapping under 'tensors'")
        for indices in lists:
            if not (_are_counts(indices) and indices and indices == sorted(set(indices))):
                damaged("each list under 'kept' must hold rising whole numbers")
        cut = cls(sizes=checked_sizes(data.get("sizes", {})))
        for name, entry in tensors.items():
            shape, numbers = (entry.get(key) if isinstance(entry, dict) else None for key in ("shape", "kept"))
            if not (isinstance(shape, list) and isinstance(numbers, list) and _are_counts(shape)):
                damaged(f"{name!r} needs a 'shape' and a list under 'kept'")
            cut.shapes[name], cut.kept[name] = tuple(shape), {}
            for dim, number in enumerate(numbers):
                if number is not None:
                    fits = type(number) is int and 0 <= number < len(lists) and dim < len(shape)
                    if not fits or lists[number][-1] >= shape[dim]:
                        damaged(f"the indices for axis {dim} of {name!r} do not fit its shape")
                    cut.kept[name][dim] = np.array(lists[number], np.intp)
        return cut

    def apply(self, tree: Tree, journal: Journal) -> None:
        for name, axes in self.kept.items():
            if name not in tree.tensors:
                raise WorkbenchError(
                    f"The recorded cut names {name!r}, which this model lacks.{did_you_mean(str(name), tree.tensors)} "
                    "Build the architecture that the cut was made on."
                )
            tensor, before = tree.tensors[name].tensor, self.shapes[name]
            after = tuple(len(axes[dim]) if dim in axes else size for dim, size in enumerate(before))
            if tensor.shape == before:
                _cut_computed_weight(tree.tensors[name], axes, tree, journal)
                journal.keep(tensor, {dim: torch.from_numpy(indices) for dim, indices in axes.items()})
            elif tensor.shape != after:  # a model built from the updated config is already this narrow
                raise WorkbenchError(
                    f"The recorded cut expects {name!r} to have the shape {before}, but it has {tuple(tensor.shape)}. "
                    "Build the architecture that the cut was made on."
                )
        set_sizes(self.sizes, tree, journal)
        _reset_derived_state(list(self.kept), tree, journal)


def _cut_computed_weight(slot: Slot, axes: Mapping[int, Indices], tree: Tree, journal: Journal) -> None:
    """The hooks of torch.nn.utils leave their result in an attribute, which would be stale until the next run."""
    key = Weights(tree).owner(slot)[1]
    if isinstance(weight := vars(slot.module).get(key), torch.Tensor) and weight.shape == slot.tensor.shape:
        journal.set_attribute(slot.module, key, select(weight.detach(), axes))


def repeat_cut(result: object, tree: Tree, journal: Journal) -> None:
    """Make a recorded cut again, config and all."""
    if not isinstance(result, Mapping):
        damaged("a cut must be a mapping")
    Cut.from_data(result).apply(tree, journal)
    configs.replay(result, tree, journal)


def stream_cut(result: Mapping[str, Any], stream: Stream) -> None:
    """Make a recorded cut on a checkpoint."""
    if result.get("tensors") == {}:
        return
    if result.get("rescaled"):
        raise WorkbenchError(
            f"It cannot be streamed, as it rescales {quoted(result['rescaled'])} for their norm. Apply it in memory."
        )
    names, cut = stream.expected(result), Cut.from_data(result)
    for name, each in names.items():
        tensor = stream.tensors[each[0]]
        if tensor.shape != cut.shapes[name]:
            raise ValueError(f"it gives {name!r} two shapes")
        if tensor.dtype.itemsize == 1 and name.endswith("weight"):
            raise WorkbenchError(f"{name!r} is quantized, and its scales would not be cut. Use the float weights.")
        kept = {axis: torch.from_numpy(indices) for axis, indices in cut.kept[name].items()}
        stream.tensors |= dict.fromkeys(each, deferred.IndexSelected(tensor, kept))


def damaged(cause: str) -> NoReturn:
    raise WorkbenchError(f"The recorded result is damaged: {cause}. Save the recipe again.")


def _are_counts(values: object) -> bool:
    return isinstance(values, list) and all(type(value) is int and 0 <= value < _LARGEST_SIZE for value in values)


def checked_sizes(data: object) -> dict[str, Sizes]:
    """Sizes by module path, as read from a recipe."""
    if not isinstance(data, dict) or not all(isinstance(sizes, dict) for sizes in data.values()):
        damaged("sizes must be listed by layer and then by name")
    for path, sizes in data.items():
        for name, value in sizes.items():
            if not _is_plain_name(name):
                damaged(f"{name!r}, of {path!r}, is not the name of a size")
            if not is_size(value) or max(map(abs, value if isinstance(value, list) else [value])) >= _LARGEST_SIZE:
                damaged(f"{name!r}, of {path!r}, must be a whole number or a list of them")
    return data


def _is_plain_name(name: object) -> bool:
    return isinstance(name, str) and all(part.isidentifier() and part[:2] != "__" for part in name.split("."))


def _like(path: str, name: str, present: Any, value: Any) -> Any:
    """`value` in the container that the attribute uses now. Only a size can be overwritten, and only by a size."""
    if not is_size(present) or isinstance(present, int) != isinstance(value, int):
        raise WorkbenchError(
            f"The recorded cut sets {name!r} of {path!r}, which is not a size in this model. "
            "Build the architecture that the cut was made on."
        )
    return value if isinstance(value, int) else type(present)(value)


def set_sizes(sizes_by_path: Mapping[str, Sizes], tree: Tree, journal: Journal) -> None:
    for path, sizes in sizes_by_path.items():
        module, changed = tree.layer(path).module, {}
        for name, value in sizes.items():
            holder, dot, inner = name.partition(".")
            present = vars(module).get(holder)
            if dot:
                present = getattr(present, inner, None) if is_settings(present) and "." not in inner else None
            present = without_numpy(present)
            if (fitted := _like(path, name, present, value)) != present:
                changed[name] = fitted
        for name, value in as_attributes(module, changed).items():
            journal.set_attribute(module, name, value)


def _reset_derived_state(names: list[str], tree: Tree, journal: Journal) -> None:
    """Bring up to date what depends on the shapes of these tensors, apart from plain sizes."""
    paths = {slot.path for name in names for slot in tree.aliases[id(tree.tensors[name].tensor)]}
    for path in sorted(paths):
        module = tree.layers[path].module
        for name in caches(module):
            journal.set_attribute(module, name, {})
        if needs_drop_in(module, lambda tensor: tuple(tensor.shape)):
            journal.record(SetClass(module, SlimMultiheadAttention))
            # These two flags send PyTorch's transformer layers to a fused kernel, which needs the usual sizes.
            journal.set_attribute(module, "_qkv_same_embed_dim", False)
            for layer in tree.layers.values():
                if isinstance(layer.module, nn.TransformerEncoder) and is_within(path, layer.path):
                    journal.set_attribute(layer.module, "use_nested_tensor", False)
