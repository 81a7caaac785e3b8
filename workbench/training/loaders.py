"""Data loaders cut short, or made endless."""

import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any, Generic, TypeVar

from workbench.base import arguments
from workbench.base.errors import WorkbenchError
from workbench.tensors.batches import map_tensors

T = TypeVar("T")


class LimitedLoader(Generic[T]):
    """The first `steps` batches of each pass over a loader. No batch beyond them is asked for."""

    def __init__(self, loader: Iterable[T], steps: int) -> None:
        self.loader = _checked(loader)
        self.steps = arguments.whole_number("steps", steps)

    def __iter__(self) -> Iterator[T]:
        return itertools.islice(self.loader, self.steps)

    def __len__(self) -> int:
        if not isinstance(self.loader, Sized):
            raise TypeError("The length of this loader is not known.")  # list() and tqdm expect exactly this error
        return min(self.steps, len(self.loader))


def endless(loader: Iterable[T], *, cache: bool = False) -> Iterator[T]:
    """Batches for ever. Each pass starts the loader again, so it shuffles afresh, also with a DistributedSampler.

    With `cache=True`, the first pass is kept in memory and repeated. Changing a batch in place does not spoil it.
    """
    return _cached(_checked(loader)) if arguments.flag("cache", cache) else _restarted(_checked(loader))


def _checked(loader: Iterable[T]) -> Iterable[T]:
    if not isinstance(loader, Iterable):
        raise WorkbenchError(f"The loader must be something to iterate over, but it is a {type(loader).__name__}.")
    return loader


def _restarted(loader: Iterable[T]) -> Iterator[T]:
    source: Any = loader.loader if isinstance(loader, LimitedLoader) else loader
    samplers = (getattr(source, "sampler", None), getattr(getattr(source, "batch_sampler", None), "sampler", None))
    sampler: Any = next((each for each in samplers if hasattr(each, "set_epoch")), None)
    first = getattr(sampler, "epoch", 0)
    for passes in itertools.count():
        if sampler is not None:
            sampler.set_epoch(first + passes)
        empty = True
        for batch in loader:
            empty = False
            yield batch
        if empty:
            hint = " It can be read only once, so use cache=True." if passes else ""
            raise WorkbenchError(f"The loader gives no batches.{hint}")


def _cached(loader: Iterable[T]) -> Iterator[T]:
    kept = []
    for batch in loader:
        kept.append(_copy(batch))
        yield batch
    yield from map(_copy, _restarted(kept))


def _copy(batch: T) -> T:
    copied: T = map_tensors(lambda tensor: tensor.clone(), batch)
    return copied
