"""Resuming from what `save_distributed` wrote. Each rank reads only the shards that it is to hold."""

import copy
import dataclasses
import enum
import io
import pickle
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from workbench.base.errors import WorkbenchError, describe_error, quoted
from workbench.checkpoints.datafile import reading
from workbench.checkpoints.reader import CheckpointReader
from workbench.model.journal import Journal
from workbench.model.state.constraints import constraint_named, value_kinds
from workbench.model.structure.tree import Tree
from workbench.tensors.ranks import rank, world_size
from workbench.tensors.shards import is_sharded, reshard
from workbench.training.optimizers import as_list
from workbench.training.resuming import training_state as parts
from workbench.training.resuming.runs import SHARDED_STATE
from workbench.training.resuming.sharded_saving import (
    VERSION,
    dcp_errors,
    model_tensors,
    moments_section,
    with_extra_state,
)
from workbench.training.saved_groups import names_by_group

_ALLOWED = {("torch", "Size"), ("torch.serialization", "_get_layout")}


class _MetadataUnpickler(pickle.Unpickler):
    """PyTorch's own reader would run any code that the `.metadata` file names."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name.endswith("Path"):
            return lambda *pieces: "/".join(pieces)
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if module in ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem"):
            found = super().find_class(module, name)
            if isinstance(found, type) and (dataclasses.is_dataclass(found) or issubclass(found, enum.Enum)):
                return found
        if (module, name) in _ALLOWED:
            return super().find_class(module, name)
        raise ValueError(f"it names {module}.{name}, which is no part of a checkpoint's description")


class _Folder:
    def __init__(self, metadata_file: Path) -> None:
        self.path = metadata_file.parent
        with reading(metadata_file), metadata_file.open("rb") as stream:
            self._metadata = _MetadataUnpickler(stream).load()
        self.entries: dict[str, Any] = self._metadata.state_dict_metadata

    def under(self, prefix: str) -> list[str]:
        return [name.removeprefix(f"{prefix}.") for name in self.entries if name.startswith(f"{prefix}.")]

    def room_for(self, name: str, like: Tensor | None = None) -> Tensor:
        """An empty tensor for an entry, sharded as `like` is if it has that shape."""
        size, dtype = self.entries[name].size, self.entries[name].properties.dtype
        if like is not None and like.shape == size:
            return torch.empty_like(like, dtype=dtype, requires_grad=False)
        if is_sharded(like):
            raise WorkbenchError(f"{name!r} in '{self.path}' does not fit its parameter. Leave out the optimizer.")
        return torch.empty(size, dtype=dtype, device="cpu")

    def fill(self, tensors: dict[str, Tensor], advice: str = "Nothing was restored.") -> dict[str, Tensor]:
        import torch.distributed.checkpoint as dcp

        reader = dcp.FileSystemReader(self.path)  # type: ignore[attr-defined]
        vars(reader)["read_metadata"] = lambda *_, **__: self._metadata
        with dcp_errors(f"Cannot read '{self.path}'", f"{advice} Resume from an earlier checkpoint."):
            dcp.load(tensors, storage_reader=reader)  # type: ignore[attr-defined]
        return tensors

    def read(self, prefix: str) -> dict[str, Tensor]:
        tensors = self.fill({f"{prefix}.{name}": self.room_for(f"{prefix}.{name}") for name in self.under(prefix)})
        return {name.removeprefix(f"{prefix}."): tensor for name, tensor in tensors.items()}


def resume_run(
    checkpoint: CheckpointReader, model: nn.Module, ema: Any, owners: Mapping[str, Any], others: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """Returns the run's small state, and the names of what was restored. Weights go last, when all else has fitted."""
    reshard(model)
    folder = _Folder(checkpoint.files[0])
    run = _read_run(checkpoint)
    for kind in run.get("constraints", ()):
        constraint_named(kind)
    models = {"model": model} | ({} if ema is None else {"ema": parts.averaged_model(ema, model)})
    absent = ["ema"] if ema is not None and not folder.under("ema") else []
    weights = {}
    for section, owner in models.items():
        weights[section] = _fitting(folder, owner, "model" if section in absent else section)

    ranks = run["ranks"]
    own = ranks[rank()] if len(ranks) == world_size() else None
    saved = run["states"] | (own or ranks[0])["others"] | {"optimizer": run.get("optimizer")}
    given = {name: owner for name, owner in {**owners, **others}.items() if owner is not None}
    absent += [name for name in given if saved.get(name) is None]
    stopped = []
    with ExitStack() as undo:
        for name in sorted((n for n in given if n not in absent), key=lambda name: parts.is_loaded_late(given[name])):
            if name == "optimizer":
                stopped = parts.set_freezing(model, run.get("freezing"), undo)
            present = parts.state_of(name, given[name])
            if isinstance(given[name], nn.Module):  # its state shares its memory, so loading would overwrite it
                present = copy.deepcopy(present)
            undo.callback(parts.set_state, given[name], present)
            state = _with_moments(folder, run, model) if name == "optimizer" else saved[name]
            try:
                if not isinstance(state, dict) or state:  # a disabled scaler saves nothing
                    parts.set_state(given[name], state)
                if name == "optimizer" and names_by_group(given[name], Tree(model)) != run["optimizer_names"]:
                    raise ValueError("its groups hold other parameters")
            except Exception as error:
                raise WorkbenchError(
                    f"The {name} in '{folder.path}' does not fit the one given ({describe_error(error)}). Nothing was "
                    "restored. Build it as the saved run did, or leave it out."
                ) from error
        for section, owner in models.items():
            journal = Journal(owner)
            undo.callback(journal.roll_back)
            prefix = "" if section == "model" or section in absent else "ema_"
            journal.restore_constraints({kind: folder.read(prefix + kind) for kind in value_kinds()})
        for path, module in with_extra_state(Tree(model)).items():
            if path in run.get("extra_states", ()):
                undo.callback(module.set_extra_state, copy.deepcopy(module.get_extra_state()))
                module.set_extra_state(run["extra_states"][path])
        for tensors in weights.values():
            folder.fill(tensors, "The weights may be partly overwritten.")
        undo.pop_all()
    for name, counter in parts.counters_of(ema, models["ema"]).items() if ema is not None else ():
        counter.copy_(run["ema_counters"].get(name, counter))
    if own is not None:
        parts.set_random_state(own["random"], model)
    parts.announce_freezing(stopped)
    if absent:
        warnings.warn(f"'{folder.path}' has no {quoted(absent, last='or')}, so that starts afresh.", stacklevel=3)
    return run, [name for name in (*models, *given) if name not in absent] + ["random state"] * (own is not None)


def _read_run(checkpoint: CheckpointReader) -> dict[str, Any]:
    with reading(checkpoint.name):
        stream = io.BytesIO(checkpoint.extras[SHARDED_STATE].numpy().tobytes())
        try:
            run: dict[str, Any] = torch.load(stream, "cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise ValueError(error) from error
        version = run["version"]
    if version != VERSION:
        raise WorkbenchError(f"'{checkpoint.name}' was saved by a newer version of this package. Upgrade it.")
    return run


def _fitting(folder: _Folder, model: nn.Module, section: str) -> dict[str, Tensor]:
    tensors = model_tensors(model, section)
    saved = {f"{section}.{name}": folder.entries[f"{section}.{name}"].size for name in folder.under(section)}
    if empty := [name for name, tensor in tensors.items() if tensor.is_meta]:
        raise WorkbenchError(f"{quoted(empty)} are on the meta device. Call model.to_empty(device=...) first.")
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    if wrong := [name.partition(".")[2] for name in shapes | saved if shapes.get(name) != saved.get(name)]:
        raise WorkbenchError(
            f"'{folder.path}' does not fit the model, at {quoted(wrong)}. Nothing was restored. "
            "Apply the recipe of the saved run first."
        )
    return tensors


def _with_moments(folder: _Folder, run: dict[str, Any], model: nn.Module) -> Any:
    parameters, moments = Tree(model).parameters, {}
    in_order = (name for group in run["optimizer_names"] for name in group)
    for number, state in enumerate(as_list(run["optimizer"])):
        names = {index: next(in_order) for group in state["param_groups"] for index in group["params"]}
        for entry in folder.under(section := moments_section(number)):
            index, _, key = entry.partition(".")
            room = folder.room_for(f"{section}.{entry}", parameters.get(names[int(index)]))
            moments[f"{section}.{entry}"] = state["state"][int(index)][key] = room
    folder.fill(moments)
    return run["optimizer"]
