"""Going through a run, two checkpoints at a time."""

import itertools
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from workbench.base import arguments
from workbench.base.errors import WorkbenchError, quoted
from workbench.base.files import PathLike, as_path
from workbench.base.progress import progress
from workbench.checkpoints.compare import Comparison, compare, entries_alone
from workbench.checkpoints.reader import CheckpointReader
from workbench.training.timeline import finding, logs
from workbench.training.timeline.finding import Save
from workbench.training.timeline.measuring import Cell, CheckpointFigures, measure

MEASURES = ("speed", "change", "norm", "growth", "zeros", "nonfinite")


class RunHistory:
    """What each layer did from checkpoint to checkpoint. `workbench.Timeline` adds the tables, plot and heat map."""

    def __init__(self, run: PathLike | Iterable[PathLike], *, ema: bool = False, key: str | None = None) -> None:
        self._ema, self._key = arguments.flag("ema", ema), key
        found, order = _find(run, key)
        self.folder, self.axis, self.skipped = found.folder, order.axis, found.skipped
        self.steps: list[float] = []
        self.duplicates: dict[Path, Path] = {}
        self.notes: list[str] = []
        self._saves: list[Save] = []
        self._cells: list[dict[str, Cell]] = []
        self._last: tuple[CheckpointReader, CheckpointFigures] | None = None
        with progress("Reading checkpoints", len(order.groups)) as advance:
            for position, group in zip(order.positions, order.groups, strict=True):
                self._add(position, group)
                advance()
        if self._last is None:
            raise WorkbenchError(f"No checkpoint in '{self.folder}' can be read. {next(iter(self.skipped.values()))}")
        for save in order.unplaced:
            self._look_for_original(save)
        self._excuse_constants(self._last[1])
        self._last = None
        self.paths: list[Path] = [save.path for save in self._saves]
        self.layers: list[str] = _merged(self._cells)
        self._curves: logs.Curves = {}
        for folder, saves in itertools.groupby(self._saves, lambda save: save.path.parent):
            places = [(each.path, each.progress) for each in saves]
            for name, curve in logs.logged_metrics(folder, places, self.axis, self.notes).items():
                self._curves.setdefault(name, {}).update(curve)
        for step, save in zip(self.steps, self._saves, strict=True):
            for name, value in save.metrics.items():
                self._curves.setdefault(name, {})[step] = value
        if len({save.run for save in self._saves} - {None}) > 1:
            self.notes.append("Not all of these were saved by one run, or by runs that resumed it.")
        steps = [save.progress.step for save in self._saves if save.progress.step is not None]
        if self.axis == "checkpoint" and steps != sorted(steps) and len({s.progress.epoch for s in self._saves}) == 1:
            self.notes.append("These are in the order of the list, which is not that of their steps.")

    def _open(self, save: Save) -> CheckpointReader:
        return save.open(ema=self._ema, key=self._key)

    def _add(self, position: float, group: Sequence[Save]) -> None:
        """The first save that can be read stands for this position. The others have to be copies of it."""
        for save in group:
            try:
                if not self.steps or self.steps[-1] != position:
                    self._measure(save)
                    self.steps.append(position)
                    continue
                is_copy = self._is_copy(save, self._saves[-1])
            except WorkbenchError as error:
                self.skipped[save.path] = str(error)
                continue
            if not is_copy:
                raise WorkbenchError(
                    f"'{self._saves[-1].path.name}' and '{save.path.name}' are both at {self.axis} {position}, with "
                    f"other weights, so '{self.folder}' holds more than one run or model. Pass a list of the paths "
                    "of one, in their order."
                )

    def _measure(self, save: Save) -> None:
        checkpoint, column = self._open(save), None
        if self._last is not None:
            try:
                column = measure(compare(self._last[0], checkpoint)._entries, self._last[1])
            except WorkbenchError as error:  # if this one can be read alone, a running job has deleted the earlier
                column = measure(entries_alone(checkpoint), None)
                self.notes.append(f"'{save.path.name}' was not compared with the checkpoint before it. {error}")
        column = column or measure(entries_alone(checkpoint), None)
        if checkpoint.ema_note and checkpoint.ema_note not in self.notes:
            self.notes.append(checkpoint.ema_note)
        self._last = checkpoint, column
        self._saves.append(save)
        self._cells.append(column.cells)

    def _is_copy(self, save: Save, original: Save) -> bool:
        if not save.path.exists() or not save.path.samefile(original.path):
            difference = compare(self._open(original), self._open(save))
            if difference.changed or difference.reshaped or difference.added or difference.removed:
                return False
            if difference.unreadable:
                raise WorkbenchError(
                    f"'{save.path.name}' may be a copy of '{original.path.name}', but cannot be read whole."
                )
        self.duplicates[save.path] = original.path
        original.metrics = save.metrics | original.metrics
        return True

    def _look_for_original(self, save: Save) -> None:
        """Norms say which checkpoint is worth comparing it with. Of equal ones, a final model is the last."""
        try:
            norms = _norms(measure(entries_alone(self._open(save)), None).cells)
            for cells, original in zip(self._cells[::-1], self._saves[::-1], strict=True):
                others = _norms(cells)
                if len(others) == len(norms) and np.allclose(others, norms, 1e-9, 0) and self._is_copy(save, original):
                    return
            lack = "is not numbered like the others" if self.axis == "checkpoint" else f"gives no {self.axis}"
            self.skipped[save.path] = f"'{save.path.name}' {lack}, and is no copy of another checkpoint."
        except WorkbenchError as error:
            self.skipped[save.path] = str(error)

    def _excuse_constants(self, last: CheckpointFigures) -> None:
        """An attention mask holds -inf from the start, and never changes."""
        if len(self._cells) > 1 and last.infinite:
            self.notes.append(f"The infinities of {quoted(last.infinite)} never change, and are not counted.")
            for layer, count in last.infinite.values():
                for cells in (cells for cells in self._cells if layer in cells):
                    cells[layer] = cells[layer]._replace(nonfinite=max(cells[layer].nonfinite - count, 0))

    @property
    def first_nonfinite(self) -> tuple[float, list[str]] | None:
        """The first of `steps` at which a layer holds NaN or Inf, with all the layers that do, or None."""
        for step, cells in zip(self.steps, self._cells, strict=True):
            if layers := [layer for layer, cell in cells.items() if cell.nonfinite]:
                return step, layers
        return None

    def _stopped(self) -> dict[float, list[str]]:
        """The layers that moved and then never did again, by the step at which they were last seen to have moved."""
        found: dict[float, list[str]] = {}
        for layer, changes in zip(self.layers, self._measure_of("change"), strict=True):
            if changes[-1] == 0 and changes[last := np.flatnonzero(changes)[-1]] > 0:
                found.setdefault(self.steps[last], []).append(layer)
        return dict(sorted(found.items()))

    def _field(self, name: str) -> NDArray[np.generic]:
        """Layers by checkpoints."""
        absent, index = Cell(), Cell._fields.index(name)
        found = [cells.get(layer, absent)[index] for layer in self.layers for cells in self._cells]
        return np.array(found).reshape(len(self.layers), len(self._cells))

    def _measure_of(self, name: str) -> NDArray[np.float64]:
        arguments.choice("measure", name, MEASURES)
        values = self._field({"speed": "change", "growth": "norm"}.get(name, name)).astype(np.float64)
        if name == "speed":
            return values / np.diff(self.steps, prepend=math.nan)
        if name == "growth":
            first = np.take_along_axis(values, (values > 0).argmax(1)[:, None], 1)
            return values / np.where(first > 0, first, math.nan)
        return values

    def _column_at(self, step: float) -> int:
        if step not in self.steps:
            shown = ", ".join(map(str, self.steps if len(self.steps) < 9 else [*self.steps[:4], "…", self.steps[-1]]))
            raise WorkbenchError(f"There is no checkpoint at {self.axis} {step!r}. They are at {shown}.")
        return self.steps.index(step)

    def _compare(self, step: float, since: float | None = None) -> Comparison:
        column = self._column_at(step)
        if since is None and not column:
            raise WorkbenchError(f"The checkpoint at {self.axis} {step} is the first, so none comes before it.")
        earlier = self._saves[column - 1 if since is None else self._column_at(since)]
        return compare(self._open(earlier), self._open(self._saves[column]))


def _find(run: PathLike | Iterable[PathLike], key: str | None) -> tuple[finding.Saves, finding.Order]:
    if isinstance(run, str | os.PathLike) or not isinstance(run, Iterable):
        found = finding.in_folder(as_path(run), key)
        return found, finding.in_order(found)
    if not (paths := [as_path(each) for each in run]):
        raise WorkbenchError("The list of checkpoints is empty. Give their paths, or the folder that holds them.")
    return finding.from_list(paths, key)


def _norms(cells: dict[str, Cell]) -> list[float]:
    return sorted(cell.norm for cell in cells.values() if math.isfinite(cell.norm))


def _merged(columns: Sequence[dict[str, Cell]]) -> list[str]:
    """One order of depth. A layer that comes later goes after its neighbor in the checkpoint that first has it."""
    layers = list(columns[0])
    for cells in columns[1:]:
        if new := cells.keys() - set(layers):
            following: dict[str | None, list[str]] = {}
            known = None
            for layer in cells:
                if layer in new:
                    following.setdefault(known, []).append(layer)
                else:
                    known = layer
            layers = following.get(None, []) + [each for old in layers for each in (old, *following.get(old, ()))]
    return layers
