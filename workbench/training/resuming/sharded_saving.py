"""Saving a run through torch.distributed.checkpoint: each rank writes its own shards, and any number can read them."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from warnings import catch_warnings, filterwarnings

import torch
from torch import Tensor, nn

from workbench.base import arguments
from workbench.base.errors import WorkbenchError, describe_error
from workbench.base.files import OverwriteRule, PathLike, as_path, atomic_folder, finish_commit, writing_errors
from workbench.model.structure.tree import Tree
from workbench.tensors.ranks import from_all_ranks, rank
from workbench.tensors.shards import reshard
from workbench.training.optimizers import as_list
from workbench.training.resuming import runs
from workbench.training.resuming import training_state as parts
from workbench.training.saved_groups import names_by_group

VERSION = 1
_METADATA = ".metadata"


def save_distributed(
    folder: PathLike,
    model: nn.Module,
    *,
    ema: Any = None,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
    scheduler: Any = None,
    scaler: Any = None,
    epoch: int | None = None,
    step: int | None = None,
    others: Mapping[str, Any] | None = None,
    extras: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> Path:
    """As `save_checkpoint`, for a model that may be sharded. Every rank must call it, on a disk that all can reach.

    `resume` reads the folder with any number of processes, and with any wrapper or none. The folder appears only when
    it is whole, and replaces an earlier checkpoint of the same name. Any other folder that holds files needs
    `overwrite=True`.
    """
    import torch.distributed.checkpoint as dcp

    final = as_path(folder)
    tree = Tree(model)
    reshard(model)
    counts = {name: arguments.whole_number(name, n) for name, n in (("epoch", epoch), ("step", step)) if n is not None}
    averaged = None if ema is None else parts.averaged_model(ema, model)
    own = {name: parts.state_of(f"others[{name!r}]", owner) for name, owner in (others or {}).items()}
    owners = {"scheduler": scheduler, "scaler": scaler}
    run = {
        "version": VERSION,
        "constraints": parts.constraints_in_use(model),
        "states": {name: parts.state_of(name, owner) for name, owner in owners.items() if owner is not None},
        "ranks": from_all_ranks({"random": parts.random_state(model), "others": own}),
        "ema_counters": {} if averaged is None else parts.counters_of(ema, averaged),
        "extra_states": {path: module.get_extra_state() for path, module in with_extra_state(tree).items()},
        "extras": dict(extras or {}),
        **counts,
    }
    tensors = model_tensors(model, "model") | ({} if averaged is None else model_tensors(averaged, "ema"))
    for section, stored in (parts.constraint_sections(model) | parts.constraint_sections(averaged, "ema_")).items():
        tensors |= {f"{section}.{name}": value for name, value in stored.items()}
    if optimizer is not None:
        states = enumerate(parts.state_of("optimizer", as_list(optimizer)))
        small = [_without_moments(state, moments_section(number), tensors) for number, state in states]
        run["optimizer"] = small if len(small) > 1 else small[0]
        run["freezing"] = parts.freezing_of(model)
        run["optimizer_names"] = names_by_group(optimizer, tree)
    position = runs.Position(from_all_ranks(runs.run_of(model))[0], runs.Progress(**counts))
    content = _nested(tensors) | counts | {runs.SHARDED_STATE: _as_bytes(run), runs.ORIGIN: {"run": position.run}}

    arguments.flag("overwrite", overwrite)
    with ExitStack() as commit:
        staging = _on_rank_zero(lambda: commit.enter_context(_replacing(final, overwrite)))
        with dcp_errors(f"Cannot save '{final}'", "Any earlier checkpoint is intact. Check the disk's space."):
            # Of what every rank has, such as extras and running statistics, rank 0's counts. By default any would.
            planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)  # type: ignore[attr-defined]
            dcp.save(content, storage_writer=dcp.FileSystemWriter(staging), planner=planner)  # type: ignore[attr-defined]
        _on_rank_zero(commit.close)
    runs.set_position(model, position)
    return final


def model_tensors(model: nn.Module, prefix: str) -> dict[str, Tensor]:
    """By the names that they have with no wrapper. They share memory with the model."""
    slots = Tree(model).tensors
    return {
        f"{prefix}.{name}": slot.tensor.detach()
        for name, slot in slots.items()
        if slot.is_parameter or slot.key not in slot.module._non_persistent_buffers_set
    }


def with_extra_state(tree: Tree) -> dict[str, nn.Module]:
    """The modules whose state dict holds more than their tensors."""
    modules = {path: layer.module for path, layer in tree.layers.items()}
    return {path: each for path, each in modules.items() if type(each).get_extra_state is not nn.Module.get_extra_state}


def _nested(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """By section, so that `open_checkpoint` finds the model's weights under "model"."""
    sections: dict[str, Any] = {}
    for name, tensor in tensors.items():
        sections.setdefault(name.partition(".")[0], {})[name.partition(".")[2]] = tensor
    return sections


def moments_section(number: int) -> str:
    """Where the tensors of the first optimizer go, or of a further one."""
    return f"moments_{number}" if number else "moments"


def _without_moments(state: dict[str, Any], section: str, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Moves the optimizer's large tensors into `tensors`."""
    rest: dict[int, dict[str, Any]] = {}
    for index, entries in state["state"].items():
        large = {key: value for key, value in entries.items() if isinstance(value, Tensor) and value.ndim}
        tensors |= {f"{section}.{index}.{key}": value for key, value in large.items()}
        rest[index] = {key: value for key, value in entries.items() if key not in large}
    return state | {"state": rest}


def _as_bytes(run: dict[str, Any]) -> Tensor:
    stream = io.BytesIO()
    try:
        torch.save(run, stream)
        torch.load(io.BytesIO(stream.getvalue()), "cpu", weights_only=True)
    except Exception as error:
        raise WorkbenchError(
            "The run's state holds an object that could not be read back without running code, so nothing was saved. "
            "Keep to tensors, numbers, text, lists and dicts in extras=, the states of others= and get_extra_state()."
        ) from error
    return torch.frombuffer(bytearray(stream.getvalue()), dtype=torch.uint8)


@contextmanager
def _replacing(final: Path, overwrite: bool) -> Iterator[Path]:
    """The shards of an earlier save go, since it may have had more ranks. Other files stay."""
    finish_commit(final)
    with writing_errors(final):
        names = (
            [file.name for file in final.iterdir() if not file.name.startswith(".workbench")] if final.is_dir() else []
        )
        is_ours = _METADATA in names and runs.SHARDED_STATE.encode() in (final / _METADATA).read_bytes()
    if names and not is_ours and not overwrite:
        raise WorkbenchError(
            f"'{final}' already exists, and is not a distributed checkpoint that workbench wrote. "
            "Choose another path, or pass overwrite=True to save there."
        )
    rule = OverwriteRule("a distributed checkpoint", lambda _: is_ours, overwrite)
    with atomic_folder(final, rule, remove=[name for name in names if name.endswith(".distcp")]) as staging:
        yield staging


def _on_rank_zero(work: Callable[[], Any]) -> Any:
    """The other ranks wait, and get its result or its error."""
    try:
        outcome = work() if rank() == 0 else None
    except WorkbenchError as error:
        outcome = error
    if isinstance(outcome := from_all_ranks(outcome)[0], WorkbenchError):
        raise outcome
    return outcome


@contextmanager
def dcp_errors(what: str, advice: str) -> Iterator[None]:
    from torch.distributed.checkpoint.api import CheckpointException

    try:
        with catch_warnings():
            filterwarnings("ignore", "torch.distributed is")  # a single process is meant
            yield
    except CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        cause = cause.__context__ if isinstance(cause.__context__, OSError) else cause
        raise WorkbenchError(f"{what} ({describe_error(cause)}). {advice}") from error
