"""For a diff: a transformers folder or an export, and the model that it came from, in one layout."""

from collections import Counter
from typing import NamedTuple

from torch import nn

from workbench.base.errors import WorkbenchError, quoted
from workbench.base.formatting import counted
from workbench.checkpoints.foreign.counterparts import Counterparts
from workbench.checkpoints.key_conversions import Converted, converted, in_layout_of, in_module_layout
from workbench.checkpoints.reader import CheckpointReader
from workbench.checkpoints.stored import Tensors
from workbench.integrations import configs
from workbench.integrations.key_conversions import ConversionPlan, never_saved, transformers_models
from workbench.model.structure.tree import Tree


class CommonLayout(NamedTuple):
    old: Converted
    new: Converted
    notes: list[str]


def in_common_layout(first: CheckpointReader, old: Tensors, second: CheckpointReader, new: Tensors) -> CommonLayout:
    """Both sides as the modules hold them, if more of their tensors then have a counterpart."""
    plain, notes = [converted(side, ConversionPlan()) for side in (old, new)], list[str]()
    tree = _model_of(first, second, old, new, notes)
    sides = plain if tree is None else [in_module_layout(tree, side) for side in (old, new)]
    if _in_common(sides[0].tensors, sides[1].tensors) <= _in_common(old, new):
        sides = plain
    elif not any(each.foreign for side in (old, new) for each in side.values()):
        notes.append("Names and shapes are those of the model's modules, as transformers converts them.")
    for index, reader in enumerate(() if first.format == second.format == "gguf" else (first, second)):
        others = {name: each for name, each in sides[1 - index].tensors.items() if not each.foreign}
        sides[index] = in_layout_of(
            Counterparts({n: each.shape for n, each in others.items()}, None, others), sides[index]
        )
        notes += _foreign_notes(reader, sides[index], sides[1 - index])
    if tree is None:
        return CommonLayout(sides[0], sides[1], notes)
    left_out = []
    for side, other in (sides, sides[::-1]):
        for slots in tree.aliases.values():  # `save_pretrained` writes one name of a tied tensor
            saved = next((slot.name for slot in slots if slot.name in side.tensors), None)
            for name in (slot.name for slot in slots if saved and slot.name in other.tensors):
                side.tensors.setdefault(name, side.tensors[str(saved)])
                side.sources.setdefault(name, [])
        for name in sorted(never_saved(tree) & side.tensors.keys() - other.tensors.keys()):
            left_out.append(name)
            del side.tensors[name]
    if left_out:
        notes.append(f"Not compared: {quoted(left_out)}, which transformers computes and does not save.")
    return CommonLayout(sides[0], sides[1], notes)


def _foreign_notes(reader: CheckpointReader, side: Converted, other: Converted) -> list[str]:
    if reader.format not in ("gguf", "onnx"):
        return []
    counts = Counter(side.rearranged.values())
    notes = [f"In '{reader.name}', {counted(count, 'tensor')} had to be {how}." for how, count in counts.items() if how]
    if unpaired := [name for name in side.failures if name in side.tensors and name not in other.tensors]:
        notes.append(f"Not paired: {quoted(unpaired, 3)}. For the first, {side.failures[unpaired[0]]}.")
    return notes


def _in_common(old: Tensors, new: Tensors) -> int:
    return sum(1 + (old[name].shape == new[name].shape) for name in old.keys() & new.keys())


def _model_of(
    first: CheckpointReader, second: CheckpointReader, old: Tensors, new: Tensors, notes: list[str]
) -> Tree | None:
    """A side that is a transformers model, or else one that is built on the meta device from a side's config.json."""
    if _in_common(old, new) == len(old) + len(new):
        return None
    roots = [side._contents.root for side in (first, second)]
    if all(isinstance(root, nn.Module) for root in roots):
        return None
    for tree in (Tree(root) for root in roots if isinstance(root, nn.Module)):
        return tree if transformers_models(tree) else None
    described = [config for side in (first, second) if "architectures" in (config := side._side_config("config.json"))]
    # Two such folders differ in layout only if each has names of its own. Building a model takes seconds.
    if not described or (len(described) == 2 and (old.keys() <= new.keys() or new.keys() <= old.keys())):
        return None
    try:
        return Tree(configs.model_from_json(described[0]))
    except WorkbenchError as error:
        notes.append(f"The tensors are compared as they are stored. {error}")
        return None
