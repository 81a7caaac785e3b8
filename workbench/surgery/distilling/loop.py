"""The training loop: its schedule, its checks on the held-out batches, and the best state."""

import math
import time
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.base.errors import WorkbenchError
from workbench.base.progress import progress
from workbench.surgery.distilling.batches import TrainingBatches
from workbench.surgery.distilling.report import LatestRun, LossCurve
from workbench.surgery.distilling.running import ModelPair
from workbench.surgery.distilling.student import Student
from workbench.tensors.ranks import average_over_ranks

DISTILLING = "Distilling"
_WARMUP = 0.1  # of the run; from there the rate falls linearly to zero
_CHECKS, _STEPS_PER_HELD_BATCH = 8, 8  # the second keeps the checks to about 3% of the time
_BLOWN_UP, _NO_BETTER_THAN_ZEROS = 3, 1.0
_SPIKE = 10  # times that before the end, as a loss often spikes near the peak rate and comes back


@dataclass
class Budget:
    """The run ends with whichever is spent first. The seconds count from `start`."""

    steps: int | None
    seconds: float | None
    start: float


class DistillationLoop:
    """Under `across_ranks`, each figure that it decides by is the mean over the ranks, so all decide alike."""

    def __init__(self, student: Student, pair: ModelPair, batches: TrainingBatches, *, across_ranks: bool) -> None:
        self._student, self._pair, self._batches, self._across_ranks = student, pair, batches, across_ranks
        start = time.monotonic()
        loss = self._held_out_loss()
        self._check_seconds = (time.monotonic() - start) / 2  # the teacher ran too
        if not math.isfinite(loss):
            raise WorkbenchError(
                "The loss is not finite before any step, so no rate is to blame. wb.compare() finds the layer of the "
                "model or its teacher that makes NaN."
            )
        self.curve = LossCurve(pair.measure, held_out={0: loss})

    def _agreed(self, *values: float) -> list[float]:
        if not self._across_ranks:
            return list(values)
        return average_over_ranks(torch.tensor(values, dtype=torch.float64, device="cpu")).tolist()

    def _held_out_loss(self) -> float:
        return self._agreed(self._pair.held_out_loss(self._batches.held_out))[0]

    def run(self, rate: float, budget: Budget, latest: LatestRun) -> tuple[int, dict[str, Tensor]]:
        """The step that was best on the held-out batches, and its weights. There are none for step 0."""
        self._student.start(rate)
        try:
            return self._train(rate, budget, latest)
        finally:
            self.curve.is_running = False
            latest.show(self.curve)

    def _train(self, rate: float, budget: Budget, latest: LatestRun) -> tuple[int, dict[str, Tensor]]:
        curve, best, state = self.curve, 0, dict[str, Tensor]()
        gap = _STEPS_PER_HELD_BATCH * self._agreed(len(self._batches.held_out))[0]
        begun, done, checked = time.monotonic(), 0.0, (0, 0.0)
        total, unit = (math.ceil(budget.seconds), "s") if budget.seconds else (budget.steps or 0, "step")
        with progress(DISTILLING, total, unit=unit) as advance:
            for step, batch in enumerate(self._batches, 1):
                loss = self._pair.backward(batch, keep=self._batches.may_return(batch, budget.steps))
                earlier, (loss, done) = done, self._agreed(loss, self._share_done(step, budget, begun))
                middle = (earlier + min(done, 1)) / 2
                share = min(middle / _WARMUP, (1 - middle) / (1 - _WARMUP))
                if not (math.isfinite(loss) and self._student.step(share)):
                    raise _diverged(step, rate, "it or its gradient is not finite")
                curve.training.append(loss)
                if done >= 1 or (step - checked[0] >= gap and 1 - 0.5 / _CHECKS > done >= checked[1] + 1 / _CHECKS):
                    checked, start = (step, done), time.monotonic()
                    curve.held_out[step] = held = self._held_out_loss()
                    self._check_seconds = time.monotonic() - start
                    limit = max(_BLOWN_UP * curve.held_out[0], _NO_BETTER_THAN_ZEROS)
                    if not held <= limit * (_SPIKE if done < 1 else 1):
                        how = f"on the held-out batches it went from {curve.held_out[0]:.3g} to {held:.3g}"
                        raise _diverged(step, rate, how)
                    if held < curve.held_out[best]:
                        copies = self._student.copies.items()
                        best, state = step, {name: each.detach().to("cpu", copy=done < 1) for name, each in copies}
                advance(round(min(done, 1) * total) - round(earlier * total))
                latest.show(curve)
                if done >= 1:
                    break
        return best, state

    def _share_done(self, step: int, budget: Budget, begun: float) -> float:
        """With this step. Time is left for the last check, and the run ends rather than start a step that overruns."""
        by_steps = step / budget.steps if budget.steps else 0.0
        if budget.seconds is None:
            return by_steps
        spent, allowed = time.monotonic() - begun, budget.start + budget.seconds - self._check_seconds - begun
        return 1.0 if spent * (step + 1) / step >= allowed else max(by_steps, spent / allowed)


def _diverged(step: int, rate: float, how: str) -> WorkbenchError:
    return WorkbenchError(
        f"The loss diverged by step {step:,}: {how}. Nothing was changed. The base rate was {rate:.2g}, so try "
        f"lr={rate / 10:.2g} or less."
    )
