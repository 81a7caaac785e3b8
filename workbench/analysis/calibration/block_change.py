"""How little each block changes its input. Those that change it least are the first to remove."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.analysis.calibration.moments import not_finite
from workbench.analysis.measure.calibration_data import Batch, require_calibration
from workbench.base.errors import WorkbenchError, quoted
from workbench.base.progress import progress
from workbench.model.running.context import ModelContext
from workbench.model.running.example import output_tensors
from workbench.model.running.observing import observing
from workbench.model.running.snapshot import Snapshot
from workbench.model.structure import kinds
from workbench.model.structure.blocks import Structure
from workbench.model.structure.selection import Selection
from workbench.model.structure.tree import Layer
from workbench.tensors.chunks import total_elements


class BlockChange(NamedTuple):
    block: str
    score: float  # the mean, over positions, of one minus the cosine between input and output
    change: float  # the mean size of the difference, relative to the input's
    parameters: int
    locked: str | None


def blocks_among(selection: Selection) -> list[Layer]:
    """The selected layers that have like siblings, apart from stages that are themselves runs of blocks."""
    structure, tree, whole = Structure(), selection._tree, selection.modules
    return [
        layer
        for layer in tree.layers.values()
        if layer.path in whole and layer.parent and layer in structure.repeated(layer.parent)
        if not structure.is_stage(layer) and len(tree.places[id(layer.module)]) == 1
    ]


def block_changes(context: ModelContext, selection: Selection) -> list[BlockChange]:
    calibration, blocks = require_calibration(context, "Scoring blocks"), blocks_among(selection)
    if not blocks:
        raise WorkbenchError(f"There are no repeated blocks in {quoted(selection.roots)}.")
    snapshot = Snapshot(context.model)
    rows = {block.module: row for row, block in enumerate(blocks)}
    sums = [[0.0] * 4 for _ in blocks]  # positions, score, change, and calls that gave another shape

    def watcher(batch: Batch) -> Callable[..., Any]:
        def watch(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            before = [tensor.clone() for tensor in output_tensors((args, kwargs))[:1]]
            after = output_tensors(result := forward(*args, **kwargs))[:1]
            own, block = sums[rows[module]], blocks[rows[module]]
            if before and after and before[0].shape == after[0].shape and before[0].ndim > 1:
                old, new = (_rows(tensor, block, batch) for tensor in (before[0].to(after[0].device), after[0]))
                own[0] += len(old)
                own[1] += float((1 - F.cosine_similarity(old, new)).sum())
                own[2] += float(((new - old).norm(dim=1) / old.norm(dim=1).clamp_min(1e-12)).sum())
            else:
                own[3] += 1
            return result

        return watch

    with progress("Scoring blocks", len(calibration.batches)) as step:
        for batch in calibration.batches:
            with observing(snapshot.instance(dict.fromkeys(rows, watcher(batch)))), batch.blamed():
                batch.example.call(snapshot.root)
            step()
    found = []
    for block, own in zip(blocks, sums, strict=True):
        count, score, change, reshaped = map(calibration.averaged, own)
        if score != score:
            raise not_finite(block.path)
        locked = "its output has another shape than its input" if reshaped else None if count else "it does not run"
        count = torch.nan if locked else count
        size = total_elements(block.module.parameters())
        found.append(BlockChange(block.path, score / count, change / count, size, locked))
    return found


def _rows(tensor: Tensor, block: Layer, batch: Batch) -> Tensor:
    """One row for each token. A convolution's single pixels may be all zero, so there it is one for each sample."""
    if tensor.ndim > 3 or not any(kinds.is_linear(module) for module in block.module.modules()):
        return tensor.flatten(1).float()
    real = batch.padding.real_rows(tensor.shape[:-1], in_decoder="decoder" in block.path)
    rows = tensor.flatten(0, -2).float()
    return rows if real is None else rows[real.to(rows.device)]
