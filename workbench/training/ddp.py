"""Wrapping an edited model in DistributedDataParallel."""

import hashlib
from typing import Any

from torch import nn

from workbench.base.errors import WorkbenchError, quoted
from workbench.model.state.constraints import stored_constraints
from workbench.model.structure.tree import Tree
from workbench.tensors.ranks import from_all_ranks, is_distributed
from workbench.tensors.shards import is_sharded, reshard


def wrap_ddp(model: nn.Module, **options: Any) -> nn.Module:
    """The model in DistributedDataParallel, or the model itself in a single process or if nothing in it trains.

    DDP looks for unused parameters if something is frozen. `options` go to DDP, and win over what is chosen here.
    """
    tree = Tree(model)
    trainable = [parameter.requires_grad for parameter in tree.parameters.values()]
    if not is_distributed() or isinstance(model, nn.parallel.DistributedDataParallel):
        return model
    reshard(model)
    if any(map(is_sharded, tree.parameters.values())):
        raise WorkbenchError("This model is sharded, and FSDP2 already averages its gradients. Leave out wrap_ddp.")
    _require_same_edits(tree, options.get("process_group"))
    if not any(trainable):
        return model
    devices = {parameter.device for parameter in tree.parameters.values()}
    chosen: dict[str, Any] = {
        "device_ids": list(devices) if len(devices) == 1 and next(iter(devices)).type != "cpu" else None,
        "find_unused_parameters": not all(trainable),
    }
    return nn.parallel.DistributedDataParallel(model, **chosen | options)


def _require_same_edits(tree: Tree, group: Any) -> None:
    """DDP copies rank 0's weights to all ranks but not its masks, and unequal masks would let the copies drift."""
    own: dict[str, list[Any]] = {name: [tuple(p.shape), p.requires_grad] for name, p in tree.parameters.items()}
    for kind, stored in stored_constraints(tree).items():
        for name, value in stored.items():
            own.setdefault(name, []).append((kind, hashlib.sha256(value.numpy().data).digest()))
    ranks = from_all_ranks(own, group)
    names = dict.fromkeys(name for each in ranks for name in each)
    if differing := [name for name in names if any(each.get(name) != ranks[0].get(name) for each in ranks)]:
        raise WorkbenchError(
            f"The ranks differ in the masks, shapes or freezing of {quoted(differing)}. Give every rank the same "
            "weights and the same edits, with the same seeds."
        )
