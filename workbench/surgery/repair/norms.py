"""The edit that measures BatchNorm statistics afresh."""

import dataclasses
from collections.abc import Iterable
from contextlib import ExitStack, closing
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from workbench.analysis.calibration.lockstep import Run, StopForward
from workbench.analysis.calibration.moments import not_finite
from workbench.analysis.calibration.sweep import batches_within_budget
from workbench.analysis.measure.calibration_data import Batch, Calibration, calibrated_context, require_calibration
from workbench.base.errors import WorkbenchError, quoted
from workbench.base.formatting import counted
from workbench.base.interrupts import interrupt_safe
from workbench.base.progress import progress
from workbench.base.torch_private import BatchNorm
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.running.example import output_tensors
from workbench.model.running.observing import observing
from workbench.model.running.snapshot import Snapshot
from workbench.model.state import held_norms
from workbench.model.structure.targets import Target
from workbench.surgery.edit import Data, Edit, perform_in
from workbench.surgery.report import Report
from workbench.tensors.casting import widened
from workbench.tensors.devices import widest_float


@dataclasses.dataclass(frozen=True, eq=False)
class ReestimateNorms(Edit):
    kind = "reestimate_norms"
    is_lossy = True
    target: Target | None = None

    @classmethod
    def needs_calibration(cls, request: Data) -> bool:
        return True

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        selection, notes = context.select(self.target), []
        found = {module: path for path, module in reversed(selection.modules.items()) if keeps_statistics(module)}
        if not found:
            raise WorkbenchError(f"There is no BatchNorm with running statistics in {quoted(selection.roots)}.")
        norms = {module: path for module, path in found.items() if not held_norms.is_held(module)}
        if held := [path for module, path in reversed(found.items()) if module not in norms]:
            notes.append(f"Left {quoted(held)} alone: the statistics are frozen. Unfreeze them first.")
        calibration = require_calibration(context, "Re-estimating BatchNorm statistics")
        changed = _reestimate(norms, calibration, journal, notes) if norms else []
        if missed := [path for path in reversed(norms.values()) if path not in changed]:
            notes.append(f"Left {quoted(missed)} alone: the calibration data gives fewer than two values there.")
        if not changed:
            return Report("Nothing changed: no BatchNorm could be measured.", notes=notes)
        return Report(f"Re-estimated the statistics of {counted(len(changed), 'BatchNorm layer')}.", changed, notes)


def keeps_statistics(module: nn.Module) -> bool:
    return isinstance(module, BatchNorm) and module.running_mean is not None


@interrupt_safe()
@torch.inference_mode(False)  # the runs add to the sums outside that mode
def _reestimate(norms: dict[nn.Module, str], calibration: Calibration, journal: Journal, notes: list[str]) -> list[str]:
    """Each gets the exact statistics of all the data, behind the norms already renewed. Batch sizes do not matter."""
    snapshot, changed = Snapshot(journal.model), []
    calls, size = _calls(snapshot, norms, calibration.batches[0])
    # A norm that runs more than once is measured over whole runs, after those that run once.
    once = [norm for norm in calls if calls.count(norm) == 1]
    repeated = [norm for norm in dict.fromkeys(calls) if norm not in once]
    order: dict[nn.Module | None, int] = {None: 0} | {norm: place for place, norm in enumerate(once, 1)}
    batches = batches_within_budget(calibration, size, notes)
    with ExitStack() as stack, progress("Re-estimating", len(once) + len(repeated)) as step:
        runs = [stack.enter_context(closing(Run(snapshot, batch, set(once)))) for batch in batches]
        for norm in (*once, *repeated):
            mean, variance = norm.get_buffer("running_mean"), norm.get_buffer("running_var")
            sums = _Sums(snapshot.values(mean), stop=norm in once)
            for run in runs if norm in once else (Run(snapshot, batch, ()) for batch in batches):
                if run.reach(norm if norm in once else None, order):
                    sums.batch = run.batch
                    run.call_pending(sums, copy=None)
            if (statistics := sums.result(distributed=calibration.is_distributed)) is not None:
                for tensor, values in zip((mean, variance), statistics, strict=True):
                    if not bool((values := values.to(tensor.dtype)).isfinite().all()):
                        raise not_finite(norms[norm])
                    journal.write(tensor, values)
                    snapshot.values(tensor).copy_(values)
                changed.append(norms[norm])
            step()
    return changed


def _calls(snapshot: Snapshot, norms: Iterable[nn.Module], batch: Batch) -> tuple[list[nn.Module], float]:
    """The norms as they run, and the bytes of the largest input for each element of the batch."""
    calls, sizes = [], [0]

    def note(module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        calls.append(module)
        sizes.extend(tensor.nbytes for tensor in output_tensors((args, kwargs)))
        return forward(*args, **kwargs)

    with observing(snapshot.instance(dict.fromkeys(norms, note))), batch.blamed():
        batch.example.call(snapshot.root)
    return calls, max(sizes) / batch.elements


class _Sums(TorchFunctionMode):
    """Of what is normalized with one running mean."""

    batch: Batch

    def __init__(self, running_mean: Tensor, *, stop: bool) -> None:
        super().__init__()
        self._running_mean, self._stop = running_mean, stop
        exact = widest_float(running_mean.device)
        self._sums = running_mean.new_zeros(3, len(running_mean), dtype=exact)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm and args[1] is self._running_mean:
            rows = args[0].movedim(1, -1)
            real = self.batch.padding.real_rows(rows.shape[:-1], in_decoder=False)
            rows = rows.flatten(0, -2) if real is None else rows.flatten(0, -2)[real.to(rows.device)]
            if len(rows):
                variance, mean = torch.var_mean(widened(rows), 0, correction=0)
                mean = mean.to(self._sums)
                self._sums += len(rows) * torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
            if self._stop:
                raise StopForward
        return func(*args, **(kwargs or {}))

    def result(self, *, distributed: bool) -> tuple[Tensor, Tensor] | None:
        if distributed:
            torch.distributed.all_reduce(self._sums)
        count, total, squares = self._sums
        if count[0] < 2:
            return None
        return total / count, ((squares - total.square() / count) / (count - 1)).clamp_min(0)


def reestimate_norms(
    model: nn.Module, batches: Iterable[Any], target: Target | None = None, *, dry_run: bool = False
) -> Report:
    """Give the target's BatchNorm layers the mean and variance of what reaches them on `batches`."""
    context = calibrated_context(model, None, batches)
    return perform_in(ReestimateNorms(target), context, dry_run=dry_run, reversible=True)
