"""The batches of a run: a few that are held out, and an endless stream of the others."""

import itertools
import operator
import random
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from workbench.analysis.measure.calibration_data import Batch, each_batch, require_calibration
from workbench.analysis.measure.held_out import Samples, fitted_samples, samples_of
from workbench.base.errors import WorkbenchError
from workbench.base.formatting import bytes_text
from workbench.model.running.context import ModelContext
from workbench.model.running.example import output_tensors

KEPT_BYTES = 4 << 30  # of batches, for the epochs after the first
_CANDIDATES, _ONE_IN = 32, 8  # of the first batches, so many are held out


class TrainingBatches:
    """The source is read once, and only as far as needed. Read again, a shuffled loader would leak held-out samples."""

    def __init__(self, source: Generator[Batch, None, None], fitted: Samples, seed: int, count: int) -> None:
        self._source, self._order = source, random.Random(seed)
        first = list(itertools.islice(source, _CANDIDATES))
        if len(first) < 2:
            raise WorkbenchError(
                f"Distilling needs at least two batches, since one is held out, but it got {len(first) or 'none'}. "
                "Give a list or a DataLoader."
            )
        # The model looks better than it is on what a repair was fitted to.
        by_freshness = sorted(first, key=lambda batch: bool(samples_of([batch]) & fitted))
        self.held_out = by_freshness[: max(1, len(first) // _ONE_IN)]
        self._first = [batch for batch in first if batch not in self.held_out]
        self._order.shuffle(self._first)
        self._kept: set[Batch] = set()
        self._count = count
        self.seen: set[object] = set()  # the checksums of the samples that were trained on
        self.notes: list[str] = []

    def may_return(self, batch: Batch, steps: int | None) -> bool:
        """Whether a run of so many steps can reach a second epoch that has this batch."""
        return batch in self._kept and (steps is None or steps > self._count - len(self.held_out))

    def __iter__(self) -> Iterator[Batch]:
        kept, size, count = list[Batch](), 0, 0
        for batch in itertools.chain(self._first, self._source):
            count, size = count + 1, size + sum(each.nbytes for each in output_tensors(batch.whole))
            if size <= KEPT_BYTES or not kept:
                kept.append(batch)
                self._kept.add(batch)
            self.seen |= samples_of([batch])
            yield batch
        if len(kept) < count:
            self.notes.append(
                f"Later epochs repeated only the {len(kept):,} of {count:,} batches that fit in "
                f"{bytes_text(KEPT_BYTES)}. To avoid that, give a generator that goes through your data again."
            )
        while True:
            self._order.shuffle(kept)
            yield from kept


def read(
    context: ModelContext,
    batches: Iterable[Any] | None,
    seed: int,
    rank: int,
    unpack: Callable[[Any], Any] | None,
    mask: Callable[[Any], Tensor] | None,
) -> tuple[Generator[Batch, None, None], Samples, int, int]:
    """The arguments of `TrainingBatches`. A list is shuffled, and ranks that have the same list hold out the same."""

    def order(count: int) -> list[int]:
        numbers = random.Random(seed).sample(range(count), count)
        later = numbers[_CANDIDATES:]
        random.Random(seed + rank).shuffle(later)
        return numbers[:_CANDIDATES] + later

    if batches is None:
        batches = own = require_calibration(context, "Distilling without batches of its own").batches
        source = (own[number] for number in order(len(own)))
    else:
        numbers = order(len(batches)) if isinstance(batches, Sequence) else None
        source = each_batch(context, batches, unpack=unpack, mask=mask, order=numbers, tried=False)
    return source, fitted_samples(context), seed + rank, operator.length_hint(batches)
