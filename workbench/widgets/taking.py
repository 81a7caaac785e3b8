"""In the diff of a workbench: taking the picked layers from the other side."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from workbench.base.errors import WorkbenchError
from workbench.checkpoints.compare import Comparison, TensorDiff
from workbench.checkpoints.reader import read_checkpoint
from workbench.checkpoints.rule_summary import summarize
from workbench.checkpoints.rules import covering
from workbench.editing.history import Entry
from workbench.facade.methods import WorkbenchMethods
from workbench.surgery.loading.report import LoadReport
from workbench.surgery.report import Report
from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.live import Live


class Taking:
    """`side` is 0 if the workbench is A, and 1 if it is B."""

    def __init__(self, wb: WorkbenchMethods, side: int) -> None:
        self.wb, self.side = wb, side
        self.revision = wb._editor.revision  # at which the model was compared
        self._taken: list[Entry] = []

    @staticmethod
    def of(difference: Comparison) -> "Taking | None":
        sides = enumerate(difference._sources)
        return next((Taking(each, side) for side, each in sides if isinstance(each, WorkbenchMethods)), None)

    def draw(self, difference: Comparison, *, is_picked: bool) -> Iterator[Block]:
        if self.wb._editor.is_closed:
            return
        if self.revision != self.wb._editor.revision:
            stale = blocks.text("The model has changed since it was compared.", "warning")
            yield blocks.row(stale, blocks.button("Compare again", "compare_again"))
        hint = f"Load the picked layers from {(difference.b, difference.a)[self.side]} into the workbench's model"
        label = f"Take these layers from {'BA'[self.side]}"
        yield blocks.row(
            blocks.button(label, "take", primary=True, disabled=not is_picked, hint=hint),
            blocks.button("Undo", "undo", disabled=not self._can_undo),
        )

    @property
    def _can_undo(self) -> bool:
        return any(entry in self._taken for entry in self.wb._editor.history.done[-1:])

    def _names(self, entry: TensorDiff) -> tuple[str | None, str | None]:
        """In the model, and on the other side."""
        a, b = (entry.old_name or entry.name) if entry.before else None, entry.name if entry.after else None
        return (b, a) if self.side else (a, b)

    def take(self, difference: Comparison, picked: Iterable[TensorDiff]) -> Report:
        """Tensors are paired as the diff shows them, which may have been by their values."""
        pairs = [self._names(entry) for entry in difference._entries]
        chosen = dict.fromkeys(own for own, _ in map(self._names, picked) if own)
        if not chosen:
            raise WorkbenchError("The model has nothing of what is picked, so there is nowhere to put it.")
        target = covering(chosen, (own for own, _ in pairs if own and own not in chosen))
        source = difference._sources[1 - self.side]
        ema = difference.is_ema[1 - self.side]
        stored = read_checkpoint(source, ema=ema)
        wanted = {other: own for own, other in pairs if own and other and other in stored}
        views = {own: stored._stored[other].view for other, own in wanted.items() if own in chosen and own != other}
        load, rename = partial(self.wb.load, source, target=target, ema=ema), None
        if views and not _pairs_alike(load, views):
            rename = summarize(wanted, (name for name in stored if name not in wanted))
        done = list(self.wb._editor.history.done)
        with self._clicking():
            report = load(rename=rename)
        self._taken += [entry for entry in self.wb._editor.history.done[-1:] if entry not in done]
        return report

    def undo(self, force: bool) -> Report:
        if not self._can_undo:
            raise WorkbenchError("The model has had other edits since. Undo those first, in the workbench.")
        with self._clicking():
            return self.wb.undo(force=force)

    @contextmanager
    def _clicking(self) -> Iterator[None]:
        live = Live.of(self.wb._screen)
        with live.one_outline(), live.clicking():
            yield
        live.draw_changes()


def _pairs_alike(load: Callable[..., LoadReport], views: Mapping[str, Hashable]) -> bool:
    """Whether a load with no rules fills each of these names from the same values."""
    try:
        planned = {step.name: step.stored.view for step in load(dry_run=True)._steps if step.stored}
    except WorkbenchError:
        return False
    return views.items() <= planned.items()
