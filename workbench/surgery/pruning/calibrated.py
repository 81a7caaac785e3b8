"""Sequential one-shot pruning: in execution order, each layer on the activations of the pruned layers before it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from workbench.analysis.calibration.influence import Influence, measure_influence
from workbench.analysis.calibration.sweep import Sweep, Teacher
from workbench.analysis.calibration.use_tracing import find_sites
from workbench.analysis.calibration.weight_uses import ExecutionOrder, WeightUse
from workbench.analysis.measure.calibration_data import Calibration
from workbench.analysis.solvers.patterns import Pattern
from workbench.analysis.solvers.regression import finite
from workbench.analysis.solvers.sparse import Goal
from workbench.base.errors import WorkbenchError, quoted
from workbench.model.journal import Journal
from workbench.model.running.snapshot import Snapshot
from workbench.model.structure.tree import Slot
from workbench.surgery.pruning.methods import FromInputs, Task
from workbench.tensors.bitmask import BitMask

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
    route = find_sites(student, {slot.name: slot.tensor for slot in slots}, calibration)
    route.sites = [site for site in route.sites if _fits(site, pattern)]
    if missed := [slot.name for slot in slots if all(site.weight is not slot.tensor for site in route.sites)]:
        why = f"on the calibration data, no linear layer or convolution is seen to multiply by {quoted(missed)}"
        if not route.sites:
            raise WorkbenchError(f"This method needs a layer's inputs, but {why}. Use 'magnitude' or 'taylor'.")
        notes.append(f"Used magnitudes where there are no inputs to go by: {why}.")
    influence = Influence()
    if method.follows_original or together:
        influence = measure_influence(student, route.sites, calibration, notes)
    counts = {site: round(amount * site.weight.numel()) for site in route.sites}
    if together:
        counts = _spread(student, route, amount, calibration, influence)

    teacher = Teacher(Snapshot(journal.model)) if method.follows_original else None
    sweep = Sweep(student, route, calibration, notes, teacher, influence if teacher else None)
    masks = {}
    with sweep.sites("Pruning") as sites:
        for site in sites:
            old = journal.mask(site.weight)
            zeros = site.weight.detach() == 0 if old is None else (site.weight == 0) | old.dense(site.weight.device)
            goal = Goal(counts[site], pattern, site.layout.matrices(zeros))
            values = [(site.weight, site.weight.detach())]
            if not goal.is_met():
                moments = sweep.moments(site, gram=method.needs_gram)
                zeros_goi, fitted = method.solve(Task(site, moments, goal, influence.channels.get(id(site.weight))))
                zeros, values = site.layout.weight(zeros_goi), fitted or values
                del moments
                for tensor, new in values:
                    new = new.masked_fill(zeros, 0) if tensor is site.weight else new
                    sweep.write(site, tensor, finite(site, tensor, new), journal)
            masks[site.name] = BitMask.from_dense(zeros)
    return masks


def _fits(site: WeightUse, pattern: Pattern | None) -> bool:
    return pattern is None or not (site.layout.channels % pattern.inputs)


def _spread(
    snapshot: Snapshot, route: ExecutionOrder, amount: float, calibration: Calibration, influence: Influence
) -> dict[WeightUse, int]:
    """Each layer's count of zeros under a global ranking by saliency, the estimated error of zeroing one weight."""
    sweep, samples = Sweep(snapshot, route, calibration, [], influence=influence), []
    with sweep.sites("Ranking layers") as sites:
        for site in sites:
            squares_gi = sweep.moments(site, gram=False).squares_gi
            harm = site.layout.matrices(site.weight.detach()).to(squares_gi).square() * squares_gi[:, None]
            rows_go = influence.channels.get(id(site.weight))
            harm = harm / harm.sum().clamp_min(1e-30) if rows_go is None else harm * rows_go[:, :, None]
            samples.append(_quantiles(harm))
    sizes = np.array([site.weight.numel() for site in route.sites])
    least = np.array([int((site.weight == 0).sum()) for site in route.sites])
    most = np.maximum(least, np.ceil(sizes * (1 - _FLOOR * (1 - amount))).astype(np.int64))
    wanted = round(amount * int(sizes.sum()))
    counts = least.copy()
    for place in np.argsort(np.concatenate(samples), kind="stable").tolist():
        layer, quantile = divmod(place, _QUANTILES)
        if (missing := wanted - int(counts.sum())) <= 0:
            break
        reached = min(-(-sizes[layer] * (quantile + 1) // _QUANTILES), most[layer], counts[layer] + missing)
        counts[layer] = max(counts[layer], reached)
    return dict(zip(route.sites, counts.tolist(), strict=True))


def _quantiles(values: Tensor) -> np.ndarray:
    generator = torch.Generator().manual_seed(0)
    flat = values.flatten()
    if len(flat) > 256 * _QUANTILES:
        flat = flat[torch.randint(len(flat), (256 * _QUANTILES,), generator=generator).to(flat.device)]
    places = (2 * torch.arange(_QUANTILES, device=flat.device) + 1) * len(flat) // (2 * _QUANTILES)
    return flat.sort().values[places].cpu().numpy()
