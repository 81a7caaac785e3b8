"""Which quantized weights the format holds exactly. The others stay floats, or the hand-off is refused."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from workbench.analysis.channels.tracing.fields import Indices
from workbench.base.errors import WorkbenchError, quoted
from workbench.base.formatting import bytes_text
from workbench.integrations.configs.building import Architecture
from workbench.integrations.key_conversions import Conversion, ConversionPlan
from workbench.model.state.grid import Grid
from workbench.model.state.grids import GRIDS
from workbench.model.structure.tree import Slot, Tree
from workbench.model.structure.weights import Axes
from workbench.saving.pretrained.packing.regridding import packed_bytes, padded, symmetric_bits
from workbench.saving.pretrained.plain import PlainModel

_STACK = Axes(2, 1)


def live_grids(live: nn.Module) -> dict[str, tuple[Tensor, Grid]]:
    """By the library's name for the weight. A tied one is there once."""
    found: dict[int, tuple[str, tuple[Tensor, Grid]]] = {}
    for name, slot in Architecture(live).tensors.items():
        if (grid := GRIDS.on(slot.module).get(slot.key)) and GRIDS.fits(grid, slot.tensor):
            found.setdefault(id(slot.tensor), (name, (slot.tensor, grid)))
    return dict(found.values())


def experts_conversion(name: str, files: ConversionPlan) -> Conversion | None:
    """What splits this stack into a linear layer's weight for each expert, if the library's files have those."""
    found = next((each for each in files.conversions if each.inputs == [name]), None)
    is_split = found and all(key.endswith(".weight") and each.ndim == 2 for key, each in found.outputs.items())
    return found if is_split else None


def packable(
    plain: PlainModel, grids: Mapping[str, tuple[Tensor, Grid]], files: ConversionPlan, notes: list[str]
) -> dict[str, Grid]:
    """The grids to pack, for the plain model's weights."""
    tree, chosen, floats = Tree(plain.model), {}, defaultdict(list)
    for name, (_, grid) in grids.items():
        if plain.library != "transformers":
            why = f"{plain.library} does not read the format"
        elif (slot := tree.tensors.get(name)) is None:
            why = "the architecture has no such layer, so it was multiplied into another"
        elif not (why := _obstacle(slot, grid, tree, files)):
            grid, why = _fitted(grid, slot.tensor, plain.placed.get(name, {}))
        if why:
            floats[why].append(name)
        else:
            chosen[name] = grid
    for why, names in floats.items():
        if rounding := [name for name in names if grids[name][1].scheme.activations]:
            raise WorkbenchError(
                f"Nothing was written: compressed-tensors cannot hold the int8 activations of {quoted(rounding, 3)}, "
                f"since {why}. Leave those out of the target that gets activations=True, or use wb.export()."
            )
        if not chosen:
            raise WorkbenchError(
                f"Nothing was written: compressed-tensors can pack none of the quantized weights, so the folder would "
                f"be no smaller. For {quoted(names, 3)}, {why}. Use wb.export() for integer ONNX, or call "
                "wb.release_grids() first to write the rounded values as floats."
            )
        pairs = [grids[name] for name in names]
        extra = sum(weight.nbytes - packed_bytes(grid.scheme, weight) for weight, grid in pairs)
        cost = f", which takes {bytes_text(extra)} more" * (extra > 0)
        notes.append(f"Stored {quoted(names, 3)} as exact floats{cost}: {why}.")
    if regrouped := [name for name, grid in chosen.items() if grid.scheme != grids[name][1].scheme]:
        notes.append(f"The groups of {quoted(regrouped, 3)} were split, exactly, so that they divide the width.")
    return chosen


def _obstacle(slot: Slot, grid: Grid, tree: Tree, files: ConversionPlan) -> str:
    if len(tree.aliases[id(slot.tensor)]) > 1:
        return "transformers cannot tie a packed weight"
    if 0 not in grid.scheme.axes:
        if grid.scheme.axes != _STACK or not experts_conversion(slot.name, files):
            return "transformers unpacks experts only where its files have a linear layer for each"
        return "transformers reads no zero points of experts" * (symmetric_bits(grid.scheme) > 8)
    if not isinstance(slot.module, nn.Linear | nn.Embedding) or slot.key != "weight" or grid.scheme.axes != Axes():
        return f"the format holds linear layers and embeddings, and no {type(slot.module).__name__}"
    return ""


def _fitted(grid: Grid, weight: Tensor, placed: Mapping[int, Indices]) -> tuple[Grid, str]:
    """The grid for the weight as it is written, and why it cannot be packed."""
    off_grid = "the values are off their grid, after a cast, a merged adapter or a change by hand"
    if any(len(placed.get(axis, range(size))) != grid.shape[axis] for axis, size in enumerate(weight.shape)):
        return grid, off_grid
    grid = padded(grid, weight.shape, placed)
    steps = grid.codes(weight).to(weight.dtype) - grid.spread(grid.zero_points, weight).to(weight.dtype)
    if not torch.equal(steps * grid.spread(grid.scales, weight).to(weight.dtype), weight):  # as a reader computes it
        return grid, off_grid
    return grid, "the scales would outweigh the saving" * (packed_bytes(grid.scheme, weight) >= weight.nbytes)
