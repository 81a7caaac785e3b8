"""Sequential one-shot pruning: in execution order, each layer on the activations of the pruned layers before it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from workbench.analysis.calibration.fisher import ESTIMATING, OutputFisher, estimate_fisher
from workbench.analysis.calibration.sweep import Sweep
from workbench.analysis.calibration.teacher import Teacher
from workbench.analysis.calibration.use_tracing import trace_weight_uses
from workbench.analysis.calibration.weight_uses import ExecutionOrder, WeightUse
from workbench.analysis.measure.calibration_data import Calibration
from workbench.analysis.solvers.patterns import Pattern
from workbench.analysis.solvers.regression import finite
from workbench.analysis.solvers.sparse import SparsityTarget
from workbench.base.errors import WorkbenchError, quoted
from workbench.base.progress import one_bar
from workbench.model.journal import Journal
from workbench.model.running.snapshot import Snapshot
from workbench.model.structure.tree import Slot
from workbench.surgery.pruning.methods import FromInputs, Task
from workbench.tensors.bitmask import BitMask

_RANKING, _PRUNING = "Ranking layers", "Pruning"
_QUANTILES = 1024
_FLOOR = 0.2  # a global ranking leaves each layer at least this share of what an even one would


def prune_in_order(
    slots: Sequence[Slot],
    method: FromInputs,
    amount: float,
    pattern: Pattern | None,
    together: bool,
    calibration: Calibration,
    journal: Journal,
    notes: list[str],
) -> dict[str, BitMask]:
    """Writes the new weights and returns their zeros, for each tensor that the calibration data reaches."""
    for slot in slots:
        if not bool(slot.tensor.isfinite().all()):
            raise WorkbenchError(f"{slot.name!r} holds NaN or infinity, so it cannot be ranked. Reload it first.")
    student = Snapshot(journal.model)
    execution = trace_weight_uses(student, {slot.name: slot.tensor for slot in slots}, calibration)
    execution.uses = [use for use in execution.uses if _fits(use, pattern)]
    if missed := [slot.name for slot in slots if all(use.weight is not slot.tensor for use in execution.uses)]:
        why = f"on the calibration data, no linear layer or convolution is seen to multiply by {quoted(missed)}"
        if not execution.uses:
            raise WorkbenchError(f"This method needs a layer's inputs, but {why}. Use 'magnitude' or 'taylor'.")
        notes.append(f"Used magnitudes where there are no inputs to go by: {why}.")
    needs_fisher = method.follows_original or together
    with one_bar(_PRUNING, [(ESTIMATING, needs_fisher), (_RANKING, 2 * together), (_PRUNING, 12)]):
        fisher = OutputFisher()
        if needs_fisher:
            fisher = estimate_fisher(student, execution.uses, calibration, notes)
        counts = {use: round(amount * use.weight.numel()) for use in execution.uses}
        if together:
            counts = _spread(student, execution, amount, calibration, fisher)

        teacher = Teacher(Snapshot(journal.model)) if method.follows_original else None
        sweep = Sweep(student, execution, calibration, notes, teacher)
        masks = {}
        with sweep.uses(_PRUNING) as uses:
            for use in uses:
                old = journal.mask(use.weight)
                zeros = use.weight.detach() == 0 if old is None else (use.weight == 0) | old.dense(use.weight.device)
                sparsity = SparsityTarget(counts[use], pattern, use.layout.matrices(zeros), use.layout.is_stack)
                values = [(use.weight, use.weight.detach())]
                if not sparsity.is_met():
                    moments = sweep.moments(use, gram=method.needs_gram)
                    zeros_goi, fitted = method.solve(Task(use, moments, sparsity, fisher.channels.get(id(use.weight))))
                    zeros, values = use.layout.weight(zeros_goi), fitted or values
                    del moments
                    for tensor, new in values:
                        new = new.masked_fill(zeros, 0) if tensor is use.weight else new
                        sweep.write(use, tensor, finite(use, tensor, new), journal)
                masks[use.name] = BitMask.from_dense(zeros)
    return masks


def _fits(use: WeightUse, pattern: Pattern | None) -> bool:
    return pattern is None or not (use.layout.channels % pattern.inputs)


def _spread(
    snapshot: Snapshot, execution: ExecutionOrder, amount: float, calibration: Calibration, fisher: OutputFisher
) -> dict[WeightUse, int]:
    """Each layer's count of zeros under a global ranking by saliency, the estimated error of zeroing one weight."""
    sweep, samples = Sweep(snapshot, execution, calibration, []), []
    with sweep.uses(_RANKING) as uses:
        for use in uses:
            squares_gi = sweep.moments(use, gram=False).squares_gi
            harm = use.layout.matrices(use.weight.detach()).to(squares_gi).square() * squares_gi[:, None]
            rows_go = fisher.channels.get(id(use.weight))
            harm = harm / harm.sum().clamp_min(1e-30) if rows_go is None else harm * rows_go[:, :, None]
            samples.append(_quantiles(harm))
    sizes = np.array([use.weight.numel() for use in execution.uses])
    least = np.array([int((use.weight == 0).sum()) for use in execution.uses])
    most = np.maximum(least, np.ceil(sizes * (1 - _FLOOR * (1 - amount))).astype(np.int64))
    wanted = round(amount * int(sizes.sum()))
    counts = least.copy()
    for place in np.argsort(np.concatenate(samples), kind="stable").tolist():
        layer, quantile = divmod(place, _QUANTILES)
        if (missing := wanted - int(counts.sum())) <= 0:
            break
        reached = min(-(-sizes[layer] * (quantile + 1) // _QUANTILES), most[layer], counts[layer] + missing)
        counts[layer] = max(counts[layer], reached)
    return dict(zip(execution.uses, counts.tolist(), strict=True))


def _quantiles(values: Tensor) -> np.ndarray:
    generator = torch.Generator().manual_seed(0)
    flat = values.flatten()
    if len(flat) > 256 * _QUANTILES:
        flat = flat[torch.randint(len(flat), (256 * _QUANTILES,), generator=generator, device="cpu").to(flat.device)]
    places = (2 * torch.arange(_QUANTILES, device=flat.device) + 1) * len(flat) // (2 * _QUANTILES)
    return flat.sort().values[places].cpu().numpy()
