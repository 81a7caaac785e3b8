"""A folder that keeps the latest and the best checkpoints of one run."""

import itertools
import math
import os
import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from workbench.base import arguments
from workbench.base.errors import WorkbenchError, quoted
from workbench.base.files import OverwriteRule, PathLike, as_path, atomic_write, writing_errors
from workbench.training.resuming import runs
from workbench.training.resuming.latest import (
    BEST,
    DAMAGED,
    SavedCheckpoint,
    file_name,
    latest_whole,
    read_folder,
)
from workbench.training.resuming.resuming import Resumed, resume
from workbench.training.resuming.saving import as_progress, checkpoint_content, write_checkpoint


class CheckpointFolder:
    """A run's folder, which keeps the last `keep` checkpoints and, as best.pth, the one with the best metric.

    `mode` is "max" or "min". Left out, it is the folder's own, or "max" for a new one. All that it knows is in the
    folder, so a restarted run carries on where it was. It refuses to save another run there, or to replace a file that
    it did not write, unless `overwrite=True`.
    """

    def __init__(self, path: PathLike, *, keep: int = 3, mode: str | None = None, overwrite: bool = False) -> None:
        self.path = as_path(path)
        self.keep = arguments.whole_number("keep", keep, low=1)
        self.overwrite = arguments.flag("overwrite", overwrite)
        self._mode = None if mode is None else arguments.choice("mode", mode, ("max", "min"))
        self._position: runs.Position | None = None

    def __repr__(self) -> str:
        return f"CheckpointFolder({str(self.path)!r}, keep={self.keep}, mode={self.mode!r})"

    @property
    def mode(self) -> str:
        return self._mode or _recorded_mode(read_folder(self.path).managed()) or "max"

    @property
    def best(self) -> Path | None:
        """The best checkpoint's path, or None if none was saved with a metric."""
        best = self._read_best()
        return best.path if best else None

    @property
    def best_metric(self) -> float | None:
        """The metric of `best`."""
        best = self._read_best()
        return best.metric if best else None

    def resume(self, model: nn.Module, **state: Any) -> Resumed:
        """Resume from the last save that is whole. It starts afresh only if nothing was ever saved here."""
        contents = read_folder(self.path)
        self._mode_of(contents.managed())
        foreign = [each.path.name for each in contents.readable if each.run is None and each.progress != (None, None)]
        contents.readable = [each for each in contents.readable if each.run is not None]
        if found := latest_whole(contents, resuming=True):
            resumed = resume(found.path, model, **state)
            self._position = runs.position_of(model)
            return resumed
        if foreign and not self.overwrite:
            raise WorkbenchError(
                f"'{self.path}' holds {quoted(foreign)}, from another program's run. To carry that on, call "
                "workbench.resume with the folder or a file. To start afresh, use another folder."
            )
        return Resumed()

    def save(
        self,
        model: nn.Module,
        *,
        epoch: int | None = None,
        step: int | None = None,
        metric: float | None = None,
        overwrite: bool = False,
        **state: Any,
    ) -> Path | None:
        """Save as `save_checkpoint` does, and only then delete what is no longer kept."""
        if epoch is None and step is None:
            raise WorkbenchError("A checkpoint in a folder is named by its place in the run. Pass epoch= or step=.")
        progress, overwrite = as_progress(epoch, step), arguments.flag("overwrite", overwrite) or self.overwrite
        content = checkpoint_content(model, epoch=epoch, step=step, metric=metric, **state)
        if content is None:
            return None
        contents, path = read_folder(self.path), self.path / file_name(progress)
        earlier = contents.managed()
        run, replaced = (earlier[0].run, earlier[0].replaced_runs) if earlier else (runs.run_of(model), ())
        if earlier and (conflict := self._conflict(model, progress, earlier[0])):
            if not overwrite:
                raise WorkbenchError(
                    f"'{self.path}' holds a run at {earlier[0].progress}, and {conflict}. Nothing was saved. Call "
                    "resume() first to carry it on, use another folder, or pass overwrite=True to replace that run."
                )
            run, replaced, earlier = runs.new_run(), (*replaced, run), []

        mode, score = self._mode_of(earlier), content.get("metric")
        best = _best(earlier, mode)
        is_best = _is_ranked(score) and (best is None or _badness(score, mode) < _badness(best.metric, mode))
        is_best |= best is not None and (best.progress, best.metric) == (progress, score)  # saved again after damage
        if is_best or best:
            content.setdefault("best_metric", score if is_best or not best else best.metric)
        serial = 1 + max((each.serial for each in earlier), default=0)
        content[runs.ORIGIN] = {"run": run, "serial": serial, "mode": mode, "replaced_runs": list(replaced)}

        ours = {each.path for each in contents.readable if each.is_managed}
        rule = OverwriteRule("a checkpoint of this folder", ours.__contains__, overwrite)
        for target in [path, self.path / BEST] if is_best or best else [path]:
            if ours and target in contents.damaged:
                _set_aside(target, contents.damaged[target])
            rule.check(target)
        if best and best.path.name != BEST:  # the last save was killed before it got this far
            self._copy_to_best(best.path, rule)
            ours.add(self.path / BEST)
        write_checkpoint(path, content, rule)
        assert run is not None
        self._position = runs.Position(run, progress)
        runs.set_position(model, self._position)
        if is_best:
            self._copy_to_best(path, rule)
        kept = [each.path for each in earlier if each.path.name != BEST and each.path != path][: self.keep - 1]
        for old in ours - {path, *kept, *([self.path / BEST] if is_best or best else [])}:
            with writing_errors(old):
                old.unlink(missing_ok=True)
        return path

    def _conflict(self, model: nn.Module, progress: runs.Progress, last: SavedCheckpoint) -> str:
        """Why this save is no part of the folder's run. A run may go back only by resuming an earlier checkpoint."""
        position = runs.position_of(model) or self._position
        if position is not None and position.run != last.run:
            return "this model was last saved or resumed in another"
        goes_back = progress == last.progress or progress.is_before(last.progress)
        if goes_back and (position is None or progress.is_before(position.progress)):
            return f"a save of {progress} would start it again"
        if position is None and not _is_next(progress, last):
            return f"this model was neither saved nor resumed there, and {progress} is not that run's next save"
        return ""

    def _mode_of(self, files: Sequence[SavedCheckpoint]) -> str:
        recorded = _recorded_mode(files)
        if recorded and self._mode not in (None, recorded):
            raise WorkbenchError(
                f"The run in '{self.path}' ranks its checkpoints with mode={recorded!r}, not {self._mode!r}. "
                "Leave out mode=, or use another folder."
            )
        return recorded or self._mode or "max"

    def _read_best(self) -> SavedCheckpoint | None:
        contents = read_folder(self.path)
        if error := contents.damaged.get(self.path / BEST):
            warnings.warn(f"The best checkpoint is damaged, so the best of the others counts. {error}", stacklevel=3)
        files = contents.managed()
        return _best(files, self._mode_of(files))

    def _copy_to_best(self, source: Path, rule: OverwriteRule) -> None:
        with atomic_write(self.path / BEST, rule) as partial:
            try:
                os.link(source, partial)
            except OSError:  # a file system with no hard links
                shutil.copyfile(source, partial)


def _is_next(progress: runs.Progress, last: SavedCheckpoint) -> bool:
    """At the run's mean pace, as from a script that has loaded the last save by itself."""
    if not (counts := progress.shared_counts(last.progress)):
        return False
    now, then = counts[-1]
    return 0 < now - then <= math.ceil((then + 1) / max(1, last.serial))


def _is_ranked(metric: float | None) -> bool:
    return metric is not None and not math.isnan(metric)


def _badness(metric: Any, mode: str) -> float:
    return float(metric if mode == "min" else -metric)


def _best(files: Sequence[SavedCheckpoint], mode: str) -> SavedCheckpoint | None:
    ranked = (each for each in reversed(files) if _is_ranked(each.metric))
    return min(ranked, key=lambda each: (_badness(each.metric, mode), each.path.name != BEST), default=None)


def _recorded_mode(files: Sequence[SavedCheckpoint]) -> str | None:
    """Files that do not record it show it wherever a metric fell short of the best until then."""
    if files and files[0].mode:
        return files[0].mode
    best = [each for each in files if each.path.name == BEST]
    pairs = [(each.metric, each.best_metric) for each in files]
    pairs += [(each.metric, top.metric) for top in best for each in files if each.progress.is_before(top.progress)]
    shown = {"max" if a < b else "min" for a, b in pairs if a is not None and b is not None and (a < b or a > b)}
    return shown.pop() if len(shown) == 1 else None


def _set_aside(path: Path, error: WorkbenchError) -> None:
    """Nothing shows any more who wrote it, so it is not ours to delete."""
    names = (path.with_name(f"{path.name}.{number}{DAMAGED}") for number in itertools.count(1))
    with writing_errors(path):
        moved = path.rename(next(name for name in names if not name.exists()))
    warnings.warn(f"A damaged checkpoint was moved to '{moved}'. {error}", stacklevel=3)
