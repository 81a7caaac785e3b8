"""Working out the next chunks on a second thread, while the first writes."""

import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from torch import Tensor

from workbench.checkpoints.stored import StoredTensor

_AHEAD = 64  # chunks of 2 MB at most. They may keep one finished tensor alive beside the one in hand.
_Queue = queue.Queue[Tensor | BaseException | None]  # None ends a tensor


@contextmanager
def reading_ahead(
    tensors: Mapping[str, StoredTensor], order: list[str], progress: Callable[[int], object]
) -> Iterator[dict[str, StoredTensor]]:
    """Stand-ins whose chunks must be taken in that order. `progress` is told of their bytes."""
    ready, stop = _Queue(_AHEAD), threading.Event()

    def produce() -> None:
        try:
            for name in order:
                for chunk in tensors[name].chunks():
                    if stop.is_set():
                        return
                    ready.put(chunk)
                chunk = Tensor()  # lets go of the tensor
                ready.put(None)
        except BaseException as error:
            ready.put(error)

    thread = threading.Thread(target=produce, daemon=True)
    thread.start()
    try:
        yield {name: _Queued(tensor, ready, progress) for name, tensor in tensors.items()}
    finally:
        stop.set()
        while thread.is_alive():
            with suppress(queue.Empty):
                ready.get_nowait()
            thread.join(0.001)


class _Queued(StoredTensor):
    __slots__ = ("_progress", "_ready")

    def __init__(self, like: StoredTensor, ready: _Queue, progress: Callable[[int], object]) -> None:
        super().__init__(like.shape, like.dtype, like.read)
        self._ready, self._progress = ready, progress

    def chunks(self) -> Iterator[Tensor]:
        while (chunk := self._ready.get()) is not None:
            if isinstance(chunk, BaseException):
                raise chunk
            yield chunk
            self._progress(chunk.nbytes)
