"""Saving a training run, and keeping a folder of its latest and best checkpoints."""

import math
import os
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench.base import arguments
from workbench.base.errors import WorkbenchError, describe_error, quoted
from workbench.base.files import PathLike, as_path, atomic_write
from workbench.checkpoints.reader import read_checkpoint
from workbench.tensors.ranks import from_all_ranks
from workbench.training.resuming import training_state as parts
from workbench.training.resuming.latest import RUN_FILE
from workbench.training.resuming.resuming import Resumed, resume

_BEST = "best.pth"


def _as_metric(name: str, value: Any) -> float | None:
    try:
        return None if value is None else float(value.detach() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        raise WorkbenchError(f"{name} must be one number, but it is {value!r}. Put others in extras=.") from None


def _as_count(name: str, value: Any) -> int | None:
    return None if value is None else arguments.whole_number(name, value)


def save_checkpoint(
    path: PathLike,
    model: nn.Module,
    *,
    ema: Any = None,
    optimizer: Any = None,
    scheduler: Any = None,
    scaler: Any = None,
    epoch: int | None = None,
    step: int | None = None,
    metric: float | None = None,
    best_metric: float | None = None,
    others: Mapping[str, Any] | None = None,
    extras: Mapping[str, Any] | None = None,
    all_ranks: bool = False,
) -> Path | None:
    """Write all that `resume` needs, atomically. Only rank 0 writes; the others return None.

    `epoch` is the one that has just finished. `others` are more things with a state, such as a data loader's generator,
    and `extras` are plain values. With `all_ranks=True` every rank must make the call, and its random state is kept.
    """
    if not isinstance(model, nn.Module):
        raise WorkbenchError(f"save_checkpoint takes a path and then a model, but got a {type(model).__name__}.")
    others, extras = parts.by_name("others", others), parts.by_name("extras", extras)
    own = {
        "random": parts.random_state(model),
        "others": {name: parts.state_of(f"others[{name!r}]", owner) for name, owner in others.items()},
    }
    ranks = from_all_ranks(own) if all_ranks else [own]
    if parts.rank() != 0:
        return None

    averaged = None if ema is None else parts.averaged_model(ema, model)
    owners = {"optimizer": optimizer, "scheduler": scheduler, "amp_scaler": scaler}
    # The keys are timm's, and its `version` 2 means that `epoch` has finished, so timm resumes these files too.
    content = {
        "state_dict": parts.unwrapped_state(model),
        "state_dict_ema": None if averaged is None else parts.unwrapped_state(averaged),
        **{name: None if owner is None else parts.state_of(name, owner) for name, owner in owners.items()},
        "epoch": _as_count("epoch", epoch),
        "step": _as_count("step", step),
        "metric": _as_metric("metric", metric),
        "best_metric": _as_metric("best_metric", best_metric),
        "version": 2,
        "workbench": {
            "format": parts.FORMAT_VERSION,
            **parts.constraint_sections(model),
            **parts.constraint_sections(averaged, "ema_"),
            "ema_counters": {} if averaged is None else parts.counters_of(ema, averaged),
            "ranks": ranks,
        },
    }
    if taken := [name for name in extras if name in content]:
        raise WorkbenchError(f"extras= cannot use {quoted(taken)}, which the checkpoint needs. Choose another name.")
    with atomic_write(path) as partial, partial.open("wb") as stream:
        try:
            torch.save({name: value for name, value in content.items() if value is not None} | extras, stream)
        except Exception as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise WorkbenchError(
                f"Cannot save '{path}' ({describe_error(cause)}). Any earlier file is intact. "
                "Check the disk's space, and that extras= holds only plain values."
            ) from error
    return as_path(path)


class CheckpointFolder:
    """A run's folder, which keeps the last `keep` checkpoints and, as best.pth, the one with the best metric.

    `mode` is "max" or "min". All that it knows is in the folder, so a restarted run carries on where it was.
    """

    def __init__(self, path: PathLike, *, keep: int = 3, mode: str = "max") -> None:
        self.path = as_path(path)
        self.keep = arguments.whole_number("keep", keep, low=1)
        self.mode = arguments.choice("mode", mode, ("max", "min"))

    def __repr__(self) -> str:
        return f"CheckpointFolder({str(self.path)!r}, keep={self.keep}, mode={self.mode!r})"

    @property
    def best(self) -> Path | None:
        """The best checkpoint's path, or None if none was saved with a metric."""
        return self.path / _BEST if (self.path / _BEST).is_file() else None

    @property
    def best_metric(self) -> float | None:
        """The metric of `best`."""
        try:
            return _as_metric("metric", read_checkpoint(self.best).extras.get("metric")) if self.best else None
        except WorkbenchError as error:
            warnings.warn(f"The best checkpoint is damaged, and the next will replace it. {error}", stacklevel=2)
            return None

    def save(
        self,
        model: nn.Module,
        *,
        epoch: int | None = None,
        step: int | None = None,
        metric: float | None = None,
        **state: Any,
    ) -> Path | None:
        """Save as `save_checkpoint` does, and only then delete what is no longer kept."""
        if epoch is None and step is None:
            raise WorkbenchError("A checkpoint in a folder is named by its place in the run. Pass epoch= or step=.")
        counts = {"epoch": _as_count("epoch", epoch), "step": _as_count("step", step)}
        name = "".join(f"-{kind}{count:04}" for kind, count in counts.items() if count is not None)
        score, best = _as_metric("metric", metric), self.best_metric if parts.rank() == 0 else None
        is_best = score is not None and not math.isnan(score)
        if score is not None and best is not None:
            is_best = score > best if self.mode == "max" else score < best
        state = {"best_metric": score if is_best else best} | state
        saved = save_checkpoint(
            self.path / f"checkpoint{name}.pth", model, epoch=epoch, step=step, metric=score, **state
        )
        if saved is None:
            return None
        if is_best:
            with atomic_write(self.path / _BEST) as partial:
                try:
                    os.link(saved, partial)
                except OSError:  # a file system with no hard links
                    shutil.copyfile(saved, partial)
        self._delete_old(saved)
        return saved

    def resume(self, model: nn.Module, **state: Any) -> Resumed:
        """Resume from the latest readable checkpoint, or start afresh if there is none."""
        return resume(self.path, model, missing_ok=True, **state)

    def _delete_old(self, newest: Path) -> None:
        places = {
            file: (int(named[1] or -1), float(named[2] or "inf"))  # the end of an epoch follows its steps
            for file in self.path.iterdir()
            if (named := RUN_FILE.fullmatch(file.name))
        }
        # Files from further on belong to another attempt, and are not ours to delete.
        earlier = sorted((file for file in places if places[file] <= places[newest]), key=places.__getitem__)
        for file in earlier[: -self.keep]:
            if file != newest:
                file.unlink(missing_ok=True)
