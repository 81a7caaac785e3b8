"""The parts of a training run as plain data: weights under their usual names, masks, and random states."""

import random
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from workbench.base.errors import WorkbenchError, describe_error, quoted
from workbench.base.torch_private import pytree, registered
from workbench.model.journal import Journal, wrapping
from workbench.model.state.constraints import CONSTRAINTS, stored_constraints, value_kinds
from workbench.model.state.held_norms import FROZEN_STATISTICS
from workbench.model.state.held_rows import FROZEN_ROWS
from workbench.model.structure.tree import Tree, unwrap
from workbench.model.structure.wrappers import EMA_ATTRIBUTES
from workbench.training.gradual import EditSchedule
from workbench.training.optimizers import as_list

FORMAT_VERSION = 1


def by_name(option: str, given: Mapping[str, Any] | None) -> dict[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise WorkbenchError(f"{option} must be a dict by name, but it is a {type(given).__name__}.")
    return dict(given or {})


def averaged_model(ema: Any, model: nn.Module) -> nn.Module:
    """The copy of the model inside an EMA object, such as torch's AveragedModel or timm's ModelEmaV3."""
    for name in EMA_ATTRIBUTES:
        inner = getattr(ema, name, None)
        if isinstance(inner, nn.Module) and not isinstance(getattr(unwrap(model), name, None), nn.Module):
            return inner
    if not isinstance(ema, nn.Module):
        raise WorkbenchError(
            f"ema must be a copy of the model, or hold one as .module, but it is a {type(ema).__name__}. "
            "If it has a state_dict of its own, pass it in others={'ema': ...}."
        )
    return ema


def counters_of(ema: Any, inner: nn.Module) -> dict[str, Tensor]:
    """The EMA object's own buffers, such as how many updates it has averaged."""
    return dict(ema.named_buffers(recurse=False)) if isinstance(ema, nn.Module) and ema is not inner else {}


def unwrapped_state(model: nn.Module) -> dict[str, Any]:
    """The state dict that the model would have with no parallel, compiled or checkpointing wrapper anywhere in it."""
    state = OrderedDict((_unwrapped_name(model, name), value) for name, value in model.state_dict().items())
    for name, value in state.items():
        if type(value).__name__ in ("DTensor", "ShardedTensor"):
            raise WorkbenchError(
                f"'{name}' is sharded, so rank 0 does not hold all of it. Use workbench.save_distributed, "
                "which goes through torch.distributed.checkpoint."
            )
    # Layers look up their version here to decide whether saved names need upgrading.
    vars(state)["_metadata"] = {path: {"version": layer.module._version} for path, layer in Tree(model).layers.items()}
    return state


def _unwrapped_name(model: nn.Module, name: str) -> str:
    kept = []
    module: nn.Module | None = model
    for part in name.split("."):
        if module is not None and part not in module._modules:
            module = unwrap(module)  # some wrappers already leave themselves out
        child = None if module is None else registered(module._modules, part)
        if module is None or child is None or unwrap(child) is not unwrap(module):
            kept.append(part)
        module = child
    return ".".join(kept)


def constraint_sections(model: nn.Module | None, prefix: str = "") -> dict[str, dict[str, Tensor]]:
    """A section for each constraint on values, such as "masks", or with a prefix "ema_masks"."""
    stored = {} if model is None else stored_constraints(Tree(model), value_kinds())
    return {prefix + kind: stored.get(kind, {}) for kind in value_kinds()}


def constraints_in_use(model: nn.Module) -> list[str]:
    """The kinds that the process which resumes has to know."""
    tree = Tree(model)
    return [kind for kind in value_kinds() if CONSTRAINTS[kind].by_name(tree)]


def freezing_of(model: nn.Module) -> dict[str, Any]:
    """It belongs to the run: a stage that was unfrozen by a click is nowhere in the script that resumes."""
    tree = Tree(model)
    frozen = [name for name, parameter in tree.parameters.items() if not parameter.requires_grad]
    return {"frozen": frozen, "held": stored_constraints(tree, [FROZEN_STATISTICS.name, FROZEN_ROWS.name])}


def set_freezing(model: nn.Module, saved: dict[str, Any] | None, undo: ExitStack) -> list[str]:
    """Goes with the optimizer's state, whose groups hold what trained then. Returns what it newly froze."""
    if saved is None:  # the first release saved none
        return []
    journal, frozen, parameters = Journal(model), set(saved["frozen"]), Tree(model).parameters
    stopped = [name for name, parameter in parameters.items() if parameter.requires_grad and name in frozen]
    with journal.atomic():
        for name, parameter in parameters.items():
            journal.set_trainable(parameter, name not in frozen)
        journal.restore_constraints(saved["held"])
        wrapping.check_synchronized(model, journal.changes)
    undo.callback(wrapping.follow, model, list(journal.changes))
    undo.callback(journal.roll_back)
    wrapping.follow(model, journal.changes)
    return stopped


def announce_freezing(stopped: list[str]) -> None:
    if stopped:
        notice = f"Froze {quoted(stopped)}, as in the saved run. For a new stage, unfreeze after resuming."
        warnings.warn(notice, stacklevel=4)


def is_loaded_late(owner: Any) -> bool:
    """A gradual schedule goes first. Its edits would regroup an optimizer that already has its saved groups."""
    return not isinstance(owner, EditSchedule)


def _accelerators(model: nn.Module) -> list[torch.device]:
    return list(dict.fromkeys(one.device for one in model.parameters() if one.device.type not in ("cpu", "meta")))


def random_state(model: nn.Module) -> dict[str, Any]:
    """Of Python, NumPy, PyTorch and the model's devices, in types that `torch.load(weights_only=True)` accepts."""
    return {
        "python": random.getstate(),
        "numpy": pytree.tree_map_only(np.ndarray, np.ndarray.tolist, np.random.get_state(legacy=False)),
        "torch": torch.get_rng_state(),
        "devices": [(one.type, torch.get_device_module(one).get_rng_state(one)) for one in _accelerators(model)],
    }


def set_random_state(state: dict[str, Any], model: nn.Module) -> None:
    before = random_state(model)
    try:
        _set_generators(state, model)
    except Exception as error:
        _set_generators(before, model)
        raise WorkbenchError(f"The checkpoint's random state is damaged ({describe_error(error)}).") from error


def _set_generators(state: dict[str, Any], model: nn.Module) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    for device, (kind, saved) in zip(_accelerators(model), state["devices"], strict=False):
        if kind == device.type:
            torch.get_device_module(device).set_rng_state(saved, device)


def state_of(name: str, owner: Any) -> Any:
    if isinstance(owner, list | tuple):  # several optimizers or schedulers, listed as Lightning does
        return [state_of(name, each) for each in owner]
    if isinstance(owner, torch.Generator):
        return owner.get_state()
    if isinstance(owner, np.random.Generator):
        return owner.bit_generator.state
    if not hasattr(owner, "state_dict") or not hasattr(owner, "load_state_dict"):
        raise WorkbenchError(
            f"{name} must be a random generator or have state_dict() and load_state_dict(), but it is a "
            f"{type(owner).__name__}. Put plain values in extras=."
        )
    return owner.state_dict()


def set_state(owner: Any, state: Any) -> None:
    if isinstance(owner, list | tuple) or (isinstance(state, list) and isinstance(owner, torch.optim.Optimizer)):
        owners, states = as_list(owner), as_list(state)
        if len(owners) != len(states):
            raise ValueError(f"the saved run had {len(states)}, and this one has {len(owners)}")
        for pair in zip(owners, states, strict=True):
            set_state(*pair)
    elif isinstance(owner, torch.Generator):
        owner.set_state(state)
    elif isinstance(owner, np.random.Generator):
        owner.bit_generator.state = state
    elif isinstance(owner, torch.optim.Optimizer):
        _set_optimizer_state(owner, state)
    else:
        owner.load_state_dict(state)


def _set_optimizer_state(optimizer: torch.optim.Optimizer, state: Any) -> None:
    """PyTorch takes the groups of any other kind of optimizer, and fails only at the next step."""
    before = [set(group) for group in optimizer.param_groups]
    optimizer.load_state_dict(state)
    for own, group in zip(before, optimizer.param_groups, strict=False):
        lacking = own.intersection(getattr(optimizer, "defaults", ())) - group.keys()
        if lacking and group.keys() - own:  # an older version of the same optimizer only lacks some settings
            raise ValueError(f"it is of another kind, with no {quoted(sorted(lacking), last='or')}")
