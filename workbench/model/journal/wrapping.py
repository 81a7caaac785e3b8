"""Keeping edits safe under DistributedDataParallel and FSDP2, which both fix a list of parameters when they wrap.

DDP is told of parameters that were frozen, cut or removed, by building its reducer again. What neither can follow is
refused. With no process group, nothing here costs anything.
"""

import gc
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from workbench.base.errors import WorkbenchError, quoted
from workbench.model.journal import changes
from workbench.model.journal.changes import Change
from workbench.model.structure.tree import Tree
from workbench.tensors.ranks import from_all_ranks, is_distributed
from workbench.tensors.shards import is_sharded, reshard

_STRUCTURAL = (changes.Resize, changes.SetChild, changes.SetChildren)
_FIXED = "This DistributedDataParallel has a static graph or built-in hooks, so its parameters cannot change."
_replicas: "weakref.WeakKeyDictionary[nn.Module, _Replica]" = weakref.WeakKeyDictionary()


def is_sharded_model(model: nn.Module) -> bool:
    return is_distributed() and any(map(is_sharded, model.parameters()))


def before_restructuring(model: nn.Module, kind: str) -> None:
    if is_sharded_model(model):
        raise WorkbenchError(
            f"{kind!r} changes the model's structure, and FSDP2 has already sharded it. Apply it before wrapping, "
            "that is, before fully_shard()."
        )
    _wrappers(model)  # notes what each synchronizes, while that can still be seen


def before_stepping(model: nn.Module, made: Iterable[Change], made_on_shards: bool) -> None:
    """For undo and redo."""
    reshard(model)
    if is_sharded_model(model) and not made_on_shards:
        raise WorkbenchError(
            "That step was made before fully_shard(), which replaced the parameters. Undo and redo it before wrapping."
        )
    if any(isinstance(change, _STRUCTURAL) for change in made):
        _wrappers(model)


def shared_seed(model: nn.Module, seed: int) -> int:
    """A seed that was drawn on each rank becomes the first rank's, if the model is wrapped."""
    if is_sharded_model(model):
        return int(from_all_ranks(seed)[0])
    for wrapper in _wrappers(model):
        return int(from_all_ranks(seed, wrapper.process_group)[0])
    return seed


def check_synchronized(model: nn.Module, made: Iterable[Change]) -> None:
    """Refuse changes after which DDP would not average every gradient."""
    made = list(made)
    if any(_objection(wrapper, made) for wrapper in _affected(model, made)):
        gc.collect()  # a wrapper that was dropped may not have been freed yet
        for wrapper in _affected(model, made):
            if objection := _objection(wrapper, made):
                raise WorkbenchError(f"{objection} Apply this edit before wrapping. Nothing was changed.")


def follow(model: nn.Module, made: Iterable[Change]) -> None:
    made = list(made)
    for wrapper in _affected(model, made):
        if _is_stale(wrapper, made):
            _rebuild(wrapper)
        elif any(isinstance(change, changes.Resize) for change in made):
            _replicas[wrapper].present.clear()  # nothing trains now, so it is built when something does


def before_converting(model: nn.Module) -> None:
    """For a change of the parameters' dtype, which takes DDP's hooks off them."""
    if any(map(_is_fixed, _wrappers(model))):
        gc.collect()
        if any(map(_is_fixed, _wrappers(model))):
            raise WorkbenchError(f"{_FIXED} Change the precision before wrapping.")


def follow_conversion(model: nn.Module) -> None:
    for wrapper in _wrappers(model):
        if _is_fixed(wrapper):
            warnings.warn(f"{_FIXED} It no longer averages gradients: to train on, wrap the model again.", stacklevel=4)
        elif _trainable(wrapper):
            _rebuild(wrapper)
        else:
            _replicas[wrapper].present.clear()


class _Replica:
    """`ever` are the parameters that a wrapper started with, and `present` those in its reducer now. By id."""

    def __init__(self, wrapper: Any) -> None:
        buckets = wrapper.reducer._get_zeros_like_grad_buckets() if hasattr(wrapper, "reducer") else ()
        self.ever: dict[int, Tensor] = {id(p): p for bucket in buckets for p in bucket.parameters()}
        self.present = set(self.ever)


def _wrappers(model: nn.Module) -> list[Any]:
    """Of the model or of its parts. A workbench may have been given the model inside one, which does not know of it."""
    if not is_distributed():
        return []
    found = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
    if not found:
        everywhere = (each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel))
        found = [each for each in everywhere if "reducer" in vars(each) and any(m is model for m in each.modules())]
    for wrapper in found:
        if wrapper not in _replicas:
            _replicas[wrapper] = _Replica(wrapper)
    return found


def _affected(model: nn.Module, made: list[Change]) -> list[Any]:
    matters = (*_STRUCTURAL, changes.SetTrainable, changes.SetItem)
    return _wrappers(model) if any(isinstance(change, matters) for change in made) else []


def _trainable(wrapper: Any) -> dict[int, Tensor]:
    named = wrapper.module.named_parameters()
    return {id(p): p for name, p in named if p.requires_grad and name not in wrapper.parameters_to_ignore}


def _is_stale(wrapper: Any, made: list[Change]) -> bool:
    trainable = _trainable(wrapper)
    resized = any(isinstance(change, changes.Resize) for change in made)
    return bool(trainable) and (resized or trainable.keys() != _replicas[wrapper].present)


def _objection(wrapper: Any, made: list[Change]) -> str:
    if new := [p for identity, p in _trainable(wrapper).items() if identity not in _replicas[wrapper].ever]:
        names = quoted(map(Tree(wrapper).first_name, new))
        return f"DistributedDataParallel would not synchronize {names}, which did not train when the model was wrapped."
    return _FIXED if _is_fixed(wrapper) and _is_stale(wrapper, made) else ""


def _is_fixed(wrapper: Any) -> bool:
    """Whether its reducer holds something that building it again would lose."""
    has_native_hook = wrapper._get_ddp_logging_data().get("comm_hook") and not wrapper._comm_hooks
    return bool(wrapper.static_graph or wrapper.mixed_precision or wrapper._delay_all_reduce_params or has_native_hook)


def _rebuild(wrapper: Any) -> None:
    """What DDP itself does when it is unpickled. It involves no other rank."""
    wrapper._remove_autograd_hooks()
    parameters, expect_sparse = wrapper._build_params_for_reducer()
    wrapper._ddp_init_helper(parameters, expect_sparse, wrapper._build_debug_param_to_name_mapping(parameters), False)
    wrapper._has_rebuilt_buckets = False
    hooks, wrapper._comm_hooks = wrapper._comm_hooks, []
    for hook, state in hooks:
        wrapper.register_comm_hook(state, hook)
    _replicas[wrapper].present = set(map(id, parameters))
