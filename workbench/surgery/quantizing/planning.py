"""Which weights of a target are quantized, and by which scheme."""

import math
from collections.abc import Mapping

from torch import nn

from workbench.base.errors import WorkbenchError, quoted
from workbench.model.running.context import ModelContext
from workbench.model.state.grid import Scheme
from workbench.model.structure import kinds
from workbench.model.structure.selection import Selection
from workbench.model.structure.sparing import named_outright, spared_notes
from workbench.model.structure.targets import literal_names
from workbench.model.structure.tree import Slot, Tree
from workbench.model.structure.weights import Axes, WeightInfo
from workbench.tensors.deferred import require_readable
from workbench.tensors.shards import is_sharded

Schemes = dict[str, Scheme]  # by the name of a weight


def weights_to_quantize(selection: Selection, notes: list[str]) -> list[Slot]:
    """The weights of the target's linear layers, convs and experts, each once.

    Embeddings, a language model's head, routers and constants are taken if the target names them, or holds no other.
    """
    tree, weights = selection._tree, selection._weights
    infos = list({id(slot.tensor): weights[slot] for slot in reversed(selection._slots())}.values())[::-1]
    for info in infos:
        if info.packed:
            raise WorkbenchError(
                f"'{info.slot.name}' is already packed: it {info.obstacle}. Load the model with floating-point "
                "weights, or leave that layer out of the target."
            )
    named, head = {*literal_names(selection._spec), *named_outright(selection)}, _language_head(tree)
    able = [info for info in infos if info.slot.is_parameter and _axes(info) and not info.computed]
    if lazy := [info.slot.name for info in able if nn.parameter.is_lazy(info.slot.tensor)]:
        raise WorkbenchError(f"There are no values yet in {quoted(lazy)}. Call the model once, then quantize.")
    able = [info for info in able if info.slot.tensor.numel() and info.slot.tensor.is_floating_point()]
    usual = [info for info in able if info.is_matrix and info.slot.module is not head]
    chosen = [
        info.slot
        for info in able
        if info in usual
        or info.slot.name in named
        or (info.slot.path and info.slot.path in named and kinds.is_leaf(tree.layers[info.slot.path]))
        or (not usual and not info.spared)
    ]
    taken = {slot.name for slot in chosen}
    left = [info for info in infos if info.slot.name not in taken]
    reasons = {
        "their weight is computed from other tensors. Remove the weight norm, pruning hook or parametrization first": [
            info.slot.name for info in left if info.is_matrix and info.computed
        ],
        "nothing shows which axis holds the inputs. Give example inputs on which the model multiplies by them": [
            info.slot.name for info in left if info.is_matrix and not info.computed and not _axes(info)
        ],
    }
    obstacles = [f"{quoted(names)}: {why}." for why, names in reasons.items() if names]
    if not chosen:
        raise WorkbenchError(
            f"Cannot quantize {obstacles[0]}"
            if obstacles
            else f"There is no weight of a linear layer, a conv or an expert in {quoted(selection.roots)}."
        )
    notes += [f"Left out {text}" for text in obstacles] + spared_notes(left)
    if tables := [info.slot.name for info in left if info.role == "embedding" or (info in able and not info.spared)]:
        notes.append(f"Left out the embeddings and the output head: {quoted(tables)}. Name one to include it.")
    for slot in chosen:
        require_readable(slot.name, slot.tensor)
        if is_sharded(slot.tensor):
            raise WorkbenchError(f"'{slot.name}' is sharded. Quantize before fully_shard: the grids then hold.")
        if slot.tensor.itemsize < 2:
            raise WorkbenchError(f"'{slot.name}' is {slot.tensor.dtype}, which is too coarse to hold a grid.")
    return chosen


def _language_head(tree: Tree) -> nn.Module | None:
    try:
        head = tree.root.module.get_output_embeddings()  # type: ignore[operator]
    except (AttributeError, NotImplementedError, TypeError):
        return None
    return head if isinstance(head, nn.Module) else None


def _axes(info: WeightInfo) -> Axes | None:
    """An embedding has a scale for each row, as has the head that may be tied to it."""
    if info.role == "embedding":
        return Axes()
    return info.axes if info.axes and sorted(info.axes) in ([0, 1], [1, 2]) and info.role != "other" else None


def plan(
    context: ModelContext,
    selection: Selection,
    bits: int | Mapping[str, int],
    group_size: int | None,
    symmetric: bool | None,
    activations: bool,
    notes: list[str],
) -> Schemes:
    """The scheme of each weight, for options that have been checked. No values are read."""
    tree, slots = selection._tree, weights_to_quantize(selection, notes)
    if isinstance(bits, int):
        widths = {id(slot.tensor): bits for slot in slots}
    else:
        widths, inside = {}, {id(slot.tensor) for slot in selection._slots()}
        for part, count in bits.items():
            found = [slot for slot in weights_to_quantize(context.select(part), []) if id(slot.tensor) in inside]
            if not found:
                raise WorkbenchError(f"bits names {part!r}, which holds no weight of the target.")
            slots += [slot for slot in found if all(slot.tensor is not each.tensor for each in slots)]
            widths |= {id(slot.tensor): count for slot in found}
    schemes, floats = {}, []
    for slot in (slot for slot in slots if id(slot.tensor) in widths):
        count, info = widths[id(slot.tensor)], selection._weights[slot]
        rounds = activations and _takes_its_input(slot, tree)
        if activations and not rounds and info.role != "embedding":
            floats.append(slot.name)
        # Integer kernels want no zero points, and compressed-tensors has none for fused experts.
        is_symmetric = (count == 8 or activations or info.role == "experts") if symmetric is None else symmetric
        schemes[slot.name] = Scheme(count, group_size, is_symmetric, _axes(info) or Axes(), rounds)
    if floats:
        notes.append(f"The inputs of {quoted(floats)} stay floats: no linear layer or conv of their own is called.")
    return _with_whole_groups(schemes, tree, group_size, notes) if group_size else schemes


def _takes_its_input(slot: Slot, tree: Tree) -> bool:
    """Whether a hook on the layer sees what the weight multiplies. PyTorch's attention never calls its `out_proj`."""
    layers = [tree.layers[each.path] for each in tree.aliases[id(slot.tensor)]]
    return slot.key == "weight" and all(
        kinds.is_quantizable(layer.module)
        and not (layer.parent and isinstance(layer.parent.module, nn.MultiheadAttention))
        for layer in layers
    )


def _with_whole_groups(schemes: Schemes, tree: Tree, size: int, notes: list[str]) -> Schemes:
    """A stem or a depthwise conv has too few inputs for even one group, so it goes by channel."""
    inputs = {name: tree.tensors[name].tensor.shape[scheme.axes.inputs] for name, scheme in schemes.items()}
    narrow = [name for name, count in inputs.items() if count < size and kinds.is_conv(tree.tensors[name].module)]
    narrow = narrow if len(narrow) < len(inputs) else []
    if uneven := [name for name, count in inputs.items() if count % size and name not in narrow]:
        common = math.gcd(*(count for name, count in inputs.items() if name not in narrow))
        fitting = max(each for each in range(1, min(size, common) + 1) if not common % each)
        raise WorkbenchError(
            f"group_size={size} does not divide the {inputs[uneven[0]]:,} inputs of {uneven[0]!r}"
            f"{f', nor those of {quoted(uneven[1:])}' if uneven[1:] else ''}. Use "
            f"{f'group_size={fitting}, ' * (fitting >= 8)}group_size=None for a scale per channel, or another target. "
            f"If a cut made that width, cut with multiple_of={size}."
        )
    if narrow:
        notes.append(f"{quoted(narrow)}: with fewer than {size} input channels, each filter is one group.")
    return {name: each._replace(group_size=None) if name in narrow else each for name, each in schemes.items()}
