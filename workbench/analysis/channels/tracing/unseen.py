"""Protects what a branch that did not run may read or write, such as an idle expert or an auxiliary head."""

from collections import defaultdict

import numpy as np
import torch
from torch import nn

from workbench.analysis.channels.tracing.fields import Field, varying
from workbench.analysis.channels.tracing.trace import ChannelTrace
from workbench.model.running.runnable import RunnableModel


def lock_unseen(runnable: RunnableModel, trace: ChannelTrace) -> None:
    """An unused tensor can only be reached by the nearest enclosing code that ran. Lock what it would fit there."""
    ran = {module for record in trace.passes for module in record.events}
    idle: dict[nn.Module, list[str]] = defaultdict(list)
    for name, tensor in runnable.tensors.items():
        if name not in trace.used and tensor.numel() > 1:
            path = name.rpartition(".")[0]
            while path and runnable.modules.get(path) not in ran:
                path = path.rpartition(".")[0]
            idle[runnable.modules[path] if path else runnable.model].append(name)

    for scope, names in idle.items():
        visible: dict[int, list[Field]] = defaultdict(list)
        for record in trace.passes:
            for event in record.events.get(scope, []):
                for field in [] if event.sealed else event.fields:
                    for axis in varying(field):
                        visible[field.shape[axis]].append(field)
        fitted: dict[int, str] = {}
        for name in names:
            for size in runnable.tensors[name].shape[:2] + runnable.tensors[name].shape[-1:]:
                if size in visible:
                    fitted.setdefault(size, name)
        if not fitted:
            # Nothing fits as it is, so an idle layer may read several tensors joined, or one flattened.
            for name in names:
                if isinstance(tensor := runnable.tensors[name], nn.Parameter) and tensor.ndim > 1:
                    fitted.update(dict.fromkeys(_summands(tensor.shape[1], list(visible)), name))
        for size, name in fitted.items():
            reason = f"{name!r} was not used on the example inputs, and may depend on it"
            trace.ledger.locks += [(field, reason) for field in visible[size]]


def lock_scripted(runnable: RunnableModel, trace: ChannelTrace) -> None:
    """TorchScript keeps its tensors and sizes where no stand-in can take their place."""
    for axis in trace.ledger.axes:
        if isinstance(runnable.modules.get(path := axis.tensor.rpartition(".")[0]), torch.jit.ScriptModule):
            labels = np.arange(axis.start, axis.stop, dtype=np.int32)
            trace.ledger.locks.append((labels, f"{path!r} is compiled by TorchScript, which fixes its sizes"))


def _summands(total: int, sizes: list[int]) -> list[int]:
    """The sizes that take part in some sum of `sizes`, repeats allowed, that makes `total`."""
    reachable = 1  # bit n is set if some sum makes n
    for size in sizes:
        while size <= total:
            reachable = (reachable | reachable << size) & ((2 << total) - 1)
            size *= 2
    return [size for size in sizes if size <= total and reachable >> (total - size) & 1]
