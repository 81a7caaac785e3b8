"""pandas tables of a model."""

import math

import pandas as pd

from workbench.model.state.masks import MASKS
from workbench.model.structure.selection import Selection
from workbench.model.structure.tree import Layer
from workbench.surgery.pruning.weights import prunable_slots
from workbench.tensors.chunks import element_count, shape_of, total_elements
from workbench.tensors.deferred import require_readable
from workbench.tensors.shards import is_sharded
from workbench.tensors.sparsity import count_zeros
from workbench.training.attached_optimizers import AttachedOptimizers
from workbench.views.outline import Outline


def layer_table(outline: Outline, selection: Selection) -> pd.DataFrame:
    tree, trace = outline.tree, outline.trace
    counts = outline.zero_counts(selection.parameters.values())
    zeros = outline.totals({key: each.zeros for key, each in counts.items()})
    read = outline.totals({key: each.size for key, each in counts.items()})
    buffers = outline.totals(
        {id(s.tensor): element_count(s.tensor) for s in tree.tensors.values() if not s.is_parameter}
    )
    rows = {}
    for row, layer in enumerate(outline.items):
        if isinstance(layer, Layer) and layer.path in selection._members:
            first = [slot for slot in layer.tensors if slot.is_parameter and slot.name in tree.parameters]
            rates = outline.rate_ranges[row]
            rows[layer.path] = {
                "type": type(layer.module).__name__,
                "parameters": outline.parameters[row],
                "trainable": outline.trainable[row],
                "own_parameters": sum(element_count(slot.tensor) for slot in first),
                "buffers": buffers[row],
                "frozen": outline.is_frozen(row),
                "sparsity": zeros[row] / read[row] if read[row] and read[row] == outline.parameters[row] else math.nan,
                "lr": rates[1] if rates else math.nan,
                "output_shape": trace.output_shapes.get(layer.path) if trace else None,
                "macs": trace.multiply_adds[layer.path] if trace else math.nan,
                "shapes": {slot.key: shape_of(slot.tensor) for slot in layer.tensors},
                "shared_with": outline.shared_with(row),
                "bits": outline.bits[row] or math.nan,
            }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("layer")


def sparsity_table(outline: Outline, selection: Selection) -> pd.DataFrame:
    """One row for each tensor that `prune` would take, or that has a mask."""
    tree = selection._tree
    wanted = {id(slot.tensor) for slot in prunable_slots(selection)}
    tensors = {name: p for name, p in selection.parameters.items() if id(p) in wanted or MASKS.of(tree, p)}
    counts = outline.zero_counts(tensors.values(), exact=True)
    rows = []
    for name, tensor in tensors.items():
        require_readable(name, tensor)
        each, mask = counts[id(tensor)], MASKS.of(tree, tensor)
        size, zeros = tensor.numel(), count_zeros([tensor])[0] if is_sharded(tensor) else each.zeros
        rows.append([tuple(tensor.shape), size, zeros, mask.count() if mask else 0, zeros / max(size, 1)])
    index = pd.Index(list(tensors), name="parameter")
    return pd.DataFrame(rows, index=index, columns=["shape", "weights", "zeros", "masked", "sparsity"])


def group_table(outline: Outline, attached: AttachedOptimizers) -> pd.DataFrame:
    shares = attached.shares(outline.groups)
    rows = [
        [
            group.name,
            group.tower,
            group.depth,
            group.lr,
            group.weight_decay,
            len(group.parameters),
            total_elements(group.parameters.values()),
            group.by_hand,
            list(group.parameters),
        ]
        for group, _ in shares
    ]
    columns = ["name", "tower", "depth", "lr", "weight_decay", "tensors", "parameters", "by_hand", "names"]
    table = pd.DataFrame(rows, columns=columns).astype({"depth": "Int64"})
    for option in dict.fromkeys(name for group in outline.groups for name in group.options):
        table[option] = [group.options.get(option) for group, _ in shares]
    if attached:
        table.insert(0, "optimizer", [holder and holder.label for _, holder in shares])
    return table.set_index("name")
