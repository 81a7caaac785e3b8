"""Carrying on a training run from a checkpoint: ours, timm's, or one in the style of Swin's."""

import copy
import os
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench.base.errors import WorkbenchError, describe_error, quoted
from workbench.base.files import as_path
from workbench.checkpoints.extras import has_placeholder
from workbench.checkpoints.reader import CheckpointReader, Source, read_checkpoint
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.state.constraints import Stored, constraint_named, value_kinds
from workbench.model.structure.tree import Tree
from workbench.surgery.edit import perform
from workbench.surgery.loading.edit import Load
from workbench.surgery.loading.report import LoadReport
from workbench.tensors.ranks import rank
from workbench.training.optimizers import as_list
from workbench.training.resuming import runs
from workbench.training.resuming import training_state as parts
from workbench.training.resuming.latest import is_checkpoint_folder, latest_whole, read_folder, verify
from workbench.training.resuming.runs import recorded_number
from workbench.training.resuming.sharded_resuming import resume_run
from workbench.training.saved_groups import Names, names_by_group

_KEYS = {
    "optimizer": ("optimizer", "optimizer_state_dict", "optimizer_state", "optim", "opt", "optimizer_states"),
    "scheduler": ("scheduler", "lr_scheduler", "scheduler_state_dict", "lr_scheduler_state_dict", "lr_schedulers"),
    "scaler": (
        "amp_scaler",
        "scaler",
        "scaler_state_dict",
        "loss_scaler",
        "grad_scaler",
        "GradScaler",
        "MixedPrecision",
    ),
}
_MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg")


@dataclass
class Resumed:
    """Where the run stands. `restored` names the parts that came from the file, and `report` is the model's load."""

    next_epoch: int = 0
    step: int | None = None
    best_metric: float | None = None
    path: Path | None = None
    restored: list[str] = field(default_factory=list)
    extras: Mapping[Any, Any] = field(default_factory=dict, repr=False)
    report: LoadReport | None = field(default=None, repr=False)


def resume(
    source: Source,
    model: nn.Module,
    *,
    ema: Any = None,
    optimizer: Any = None,
    scheduler: Any = None,
    scaler: Any = None,
    others: Mapping[str, Any] | None = None,
    finetune: bool = False,
    missing_ok: bool = False,
) -> Resumed:
    """Restore everything that is passed, and the random state, or nothing. A run's folder means its latest checkpoint.

    With `finetune=True` only the weights are taken, adapted as by `wb.load`, into the model and the EMA copy. With
    `missing_ok=True`, a path with no checkpoint yet starts at epoch 0.
    """
    others, (found, is_verified) = parts.by_name("others", others), _locate(source, missing_ok, finetune)
    if found is None:
        return Resumed()
    checkpoint = read_checkpoint(found)
    result = Resumed(path=found if isinstance(found, Path) else None, extras=checkpoint.extras)
    owners = {"optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
    position = None if finetune else runs.recorded_position(checkpoint)
    if position is not None and checkpoint.format == "distributed":
        if not is_verified:  # PyTorch reads shards straight into the model, and looks at no checksum
            verify(checkpoint, collective=True)
        run, restored = resume_run(checkpoint, model, ema, owners, others)
        runs.set_position(model, position)
        return Resumed(run.get("epoch", -1) + 1, run.get("step"), None, result.path, restored, run["extras"])
    ours = {} if finetune else _our_section(checkpoint)
    with ExitStack() as undo:
        result.report = _load_weights(checkpoint, model, _constraints(ours), undo, exactly=not finetune)
        result.restored.append("model")
        if ema is not None:
            result.restored += _load_ema(checkpoint, ema, model, ours, undo, afresh=finetune)
        if not finetune:
            result.next_epoch = _next_epoch(checkpoint)
            result.step = recorded_number(checkpoint, "step", "global_step")
            result.best_metric = _best_metric(checkpoint)
            result.restored += _load_states(checkpoint, owners, others, model, ours, undo)
        undo.pop_all()
    runs.set_position(model, position)
    return result


def _locate(source: Source, missing_ok: bool, finetune: bool) -> tuple[Source | None, bool]:
    """The checkpoint, and whether its checksums were verified on the way."""
    if not isinstance(source, str | os.PathLike) or "://" in str(source):
        return source, False
    path = as_path(source)
    if not path.is_dir() or is_checkpoint_folder(path):
        return None if missing_ok and not path.exists() else path, False
    latest = latest_whole(read_folder(path), resuming=True, collective=not finetune)  # one rank may fine-tune alone
    if latest is None and not missing_ok:
        raise WorkbenchError(f"'{path}' holds no checkpoint. To start afresh then, pass missing_ok=True.")
    return latest.path if latest else None, True


def _our_section(checkpoint: CheckpointReader) -> dict[str, Any]:
    section = checkpoint.extras.get("workbench")
    if section is not None and not (isinstance(section, dict) and section.get("format") == parts.FORMAT_VERSION):
        raise WorkbenchError(
            f"'{checkpoint.name}' was saved by a newer version of this package. Upgrade it, or use finetune=True."
        )
    return section or {}


def _next_epoch(checkpoint: CheckpointReader) -> int:
    epoch = recorded_number(checkpoint, "epoch")
    if epoch is None:
        return 0
    # Before version 2, timm saved the epoch to come, as PyTorch's ImageNet example does under the same keys.
    is_timm = checkpoint.key == "state_dict" and "pytorch-lightning_version" not in checkpoint.extras
    return int(epoch) + (not is_timm or (recorded_number(checkpoint, "version") or 1) > 1)


def _best_metric(checkpoint: CheckpointReader) -> float | None:
    best = recorded_number(checkpoint, "best_metric", "max_accuracy", "best_acc1", "best_acc", "best_score")
    if best is None and "workbench" not in checkpoint.extras:
        # timm's saver notes its best before it ranks the epoch being saved, and does not say which way is better.
        saver = checkpoint.extras.get("saver")
        best = saver.get("best_metric") if isinstance(saver, dict) else None
        latest = recorded_number(checkpoint, "metric")
        if best is not None and latest is not None:
            measure = str(getattr(checkpoint.extras.get("args"), "eval_metric", ""))
            return float(min(best, latest) if "loss" in measure else max(best, latest))
        best = latest if best is None else best
    return None if best is None else float(best)


def _constraints(ours: dict[str, Any], prefix: str = "") -> Stored:
    """None in another library's file, which leaves the model's own as they are."""
    for kind in ours.get("constraints", ()):
        constraint_named(kind)
    return {kind: ours.get(prefix + kind, {}) for kind in value_kinds()} if ours else {}


def _load_weights(
    source: Source, model: nn.Module, constraints: Stored, undo: ExitStack, *, exactly: bool
) -> LoadReport:
    context, journal = ModelContext(model), Journal(model)
    undo.callback(journal.roll_back)
    # A load would apply them, and the saved values need not obey them: an EMA copy is off its grid.
    journal.restore_constraints({kind: {} for kind in constraints})
    try:
        report = perform(Load(source, strict=exactly, adapt=not exactly), context, journal)[1]
    except WorkbenchError as error:
        raise WorkbenchError(str(error).replace("use strict=False", "use finetune=True")) from None
    journal.restore_constraints(constraints)
    assert isinstance(report, LoadReport)
    return report


def _load_ema(
    checkpoint: CheckpointReader, ema: Any, model: nn.Module, ours: dict[str, Any], undo: ExitStack, *, afresh: bool
) -> list[str]:
    averaged = parts.averaged_model(ema, model)
    saved = read_checkpoint(checkpoint, ema=True)
    if afresh or not saved.is_ema:
        _load_weights(model, averaged, parts.constraint_sections(model), undo, exactly=True)
        return []
    _load_weights(saved, averaged, _constraints(ours, "ema_"), undo, exactly=True)
    for name, counter in parts.counters_of(ema, averaged).items():
        value = ours.get("ema_counters", saved.extras).get(name)
        if value is not None:
            undo.callback(counter.copy_, counter.clone())
            counter.copy_(value)
    return ["ema"]


def _load_states(
    checkpoint: CheckpointReader,
    owners: dict[str, Any],
    others: Mapping[str, Any],
    model: nn.Module,
    ours: dict[str, Any],
    undo: ExitStack,
) -> list[str]:
    ranks = ours.get("ranks", [])
    own = ranks[rank()] if rank() < len(ranks) else None
    wanted = [(name, owner, _saved_state(checkpoint, name)) for name, owner in owners.items() if owner is not None]
    saved_others = (own or ranks[0])["others"] if ranks else {}
    wanted += [(name, owner, saved_others.get(name)) for name, owner in others.items()]
    restored, stopped = [], []
    for name, owner, state in sorted(wanted, key=lambda each: parts.is_loaded_late(each[1])):
        present = parts.state_of(name, owner)
        if state is None or (isinstance(state, dict) and not state):  # a disabled scaler saves nothing
            continue
        if name == "optimizer":
            stopped = parts.set_freezing(model, ours.get("freezing"), undo)
        # An optimizer replaces its state on loading, so what it holds now needs no copy.
        undo.callback(parts.set_state, owner, copy.deepcopy(present) if isinstance(owner, nn.Module) else present)
        try:
            if isinstance(present, list) and name in owners:
                state = as_list(state)
            parts.set_state(owner, _without_placeholders(state, present, name, checkpoint.name))
            for each in as_list(owner):
                _check_moments(each)
            if name == "optimizer" and ours.get("optimizer_names") and (names := names_by_group(owner, Tree(model))):
                _check_order(ours["optimizer_names"], names)
        except Exception as error:
            raise WorkbenchError(
                f"The {name} in '{checkpoint.name}' does not fit the one given ({describe_error(error)}). Nothing was "
                "restored. Build it as the saved run did, or leave it out."
            ) from error
        restored.append(name)
    restored = [name for name, _, _ in wanted if name in restored]
    absent = [name for name, owner, _ in wanted if name not in restored and not _is_stateless(name, owner)]
    if own is not None:
        parts.set_random_state(own["random"], model)
        restored.append("random state")
    elif ranks:
        absent.append(f"random state of rank {rank()}, which all_ranks=True would save")
    parts.announce_freezing(stopped)
    if absent:
        warnings.warn(f"'{checkpoint.name}' has no {quoted(absent, last='or')}, so that starts afresh.", stacklevel=3)
    return restored


def _is_stateless(name: str, owner: Any) -> bool:
    return isinstance(state := parts.state_of(name, owner), dict) and not state


def _saved_state(checkpoint: CheckpointReader, name: str) -> Any:
    states = (checkpoint.extras.get(key) for key in _KEYS[name])
    state = next((state for state in states if isinstance(state, dict | list)), None)
    state = state[0] if isinstance(state, list) and len(state) == 1 else state  # Lightning lists them
    return copy.deepcopy(state) if not checkpoint.files else state


def _without_placeholders(state: Any, present: Any, name: str, origin: str) -> Any:
    """The saved state, with the live object wherever the file has a function or a class instance."""
    if not has_placeholder(state):
        return state
    if isinstance(state, dict) and isinstance(present, dict):
        return {key: _without_placeholders(item, present.get(key), name, origin) for key, item in state.items()}
    if isinstance(state, list) and isinstance(present, list) and len(state) == len(present):
        return [_without_placeholders(*pair, name, origin) for pair in zip(state, present, strict=True)]
    if not callable(present):
        warnings.warn(f"The {name} in '{origin}' holds {state!r:.80}, which is not rebuilt from a file.", stacklevel=2)
    return present


def _check_order(saved: Names, present: Names) -> None:
    """Parameters of one shape would swap their moments unnoticed."""
    for before, now in zip(chain(*saved), chain(*present), strict=True):
        if before and now and before != now:
            raise ValueError(f"it has {now!r} where the saved one had {before!r}")


def _check_moments(owner: Any) -> None:
    """PyTorch pairs saved moments with parameters by position, and notices a wrong shape only at the next step."""
    if isinstance(owner, torch.optim.Optimizer):
        for parameter, state in owner.state.items():
            for key in _MOMENTS if isinstance(parameter, torch.Tensor) else ():
                moment = state.get(key)
                if isinstance(moment, torch.Tensor) and moment.numel() > 1 and moment.shape != parameter.shape:
                    raise ValueError(f"{key} is {list(moment.shape)} for a parameter of {list(parameter.shape)}")
