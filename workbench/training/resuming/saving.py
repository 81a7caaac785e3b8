"""Saving a training run as one file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench.base import arguments
from workbench.base.errors import WorkbenchError, describe_error, quoted
from workbench.base.files import OverwriteRule, PathLike, as_path, atomic_write
from workbench.checkpoints.reader import read_checkpoint
from workbench.integrations.origins import pretrained_files
from workbench.model.structure.tree import Tree
from workbench.tensors.ranks import from_all_ranks, rank
from workbench.training.resuming import runs
from workbench.training.resuming import training_state as parts
from workbench.training.saved_groups import names_by_group


def _as_metric(name: str, value: Any) -> float | None:
    try:
        return None if value is None else float(value.detach() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        raise WorkbenchError(f"{name} must be one number, but it is {value!r}. Put others in extras=.") from None


def as_progress(epoch: Any, step: Any) -> runs.Progress:
    counts = {"epoch": epoch, "step": step}
    return runs.Progress(*(None if n is None else arguments.whole_number(name, n) for name, n in counts.items()))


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
    overwrite: bool = False,
) -> Path | None:
    """Write all that `resume` needs, atomically. Only rank 0 writes; the others return None.

    `epoch` is the one that has just finished. `others` are more things with a state, such as a data loader's generator,
    and `extras` are plain values. With `all_ranks=True` every rank must make the call, and its random state is kept.
    `optimizer` and `scheduler` may be lists, which `resume` takes in the same order.
    It replaces an earlier checkpoint that it wrote. Any other file needs `overwrite=True`.
    """
    sources = pretrained_files(Tree(model)) if overwrite and isinstance(model, nn.Module) else ()
    rule = OverwriteRule("a stand-alone training checkpoint", _is_ours, overwrite, sources)
    content = checkpoint_content(
        model,
        ema=ema,
        optimizer=optimizer,
        scheduler=scheduler,
        scaler=scaler,
        epoch=epoch,
        step=step,
        metric=metric,
        best_metric=best_metric,
        others=others,
        extras=extras,
        all_ranks=all_ranks,
    )
    if content is None:
        return None
    write_checkpoint(as_path(path), content, rule)
    runs.set_position(model, runs.Position(content[runs.ORIGIN]["run"], as_progress(epoch, step)))
    return as_path(path)


def _is_ours(path: Path) -> bool:
    """The origin is a file's first entry, so one that was cut short is known too. A folder keeps its own files."""
    with path.open("rb") as file:
        start = file.read(1024)
    if runs.ORIGIN.encode() in start:
        return b"replaced_runs" not in start
    return runs.is_training_checkpoint(read_checkpoint(path))


def checkpoint_content(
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
) -> dict[str, Any] | None:
    """What rank 0 writes. The ranks meet here, so a refusal to write cannot leave the others waiting."""
    if not isinstance(model, nn.Module):
        raise WorkbenchError(f"save_checkpoint takes a path and then a model, but got a {type(model).__name__}.")
    others, extras = parts.by_name("others", others), parts.by_name("extras", extras)
    own = {
        "random": parts.random_state(model),
        "others": {name: parts.state_of(f"others[{name!r}]", owner) for name, owner in others.items()},
    }
    ranks = from_all_ranks(own) if all_ranks else [own]
    if rank() != 0:
        return None

    averaged = None if ema is None else parts.averaged_model(ema, model)
    owners = {"optimizer": optimizer, "scheduler": scheduler, "amp_scaler": scaler}
    # The keys are timm's, and its `version` 2 means that `epoch` has finished, so timm resumes these files too.
    content = {
        runs.ORIGIN: {"run": runs.run_of(model)},
        "state_dict": parts.unwrapped_state(model),
        "state_dict_ema": None if averaged is None else parts.unwrapped_state(averaged),
        **{name: None if owner is None else parts.state_of(name, owner) for name, owner in owners.items()},
        **as_progress(epoch, step)._asdict(),
        "metric": _as_metric("metric", metric),
        "best_metric": _as_metric("best_metric", best_metric),
        "version": 2,
        "workbench": {
            "format": parts.FORMAT_VERSION,
            "constraints": parts.constraints_in_use(model),
            **parts.constraint_sections(model),
            **parts.constraint_sections(averaged, "ema_"),
            "ema_counters": {} if averaged is None else parts.counters_of(ema, averaged),
            "ranks": ranks,
            "freezing": parts.freezing_of(model),
            "optimizer_names": names_by_group(optimizer, Tree(model)) or None,
        },
    }
    if taken := [name for name in extras if name in content]:
        raise WorkbenchError(f"extras= cannot use {quoted(taken)}, which the checkpoint needs. Choose another name.")
    return {name: value for name, value in content.items() if value is not None} | extras


def write_checkpoint(path: Path, content: dict[str, Any], rule: OverwriteRule) -> None:
    with atomic_write(path, rule) as partial, partial.open("wb") as stream:
        try:
            torch.save(content, stream)
        except Exception as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise WorkbenchError(
                f"Cannot save '{path}' ({describe_error(cause)}). Any earlier file is intact. "
                "Check the disk's space, and that extras= holds only plain values."
            ) from error
